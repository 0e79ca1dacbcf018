"""Matching one image's objects in Python, for evaluators that replace some step of it. The native one is far faster."""

from typing import Any

import numpy as np

from .._arrays import Array
from ._dataset import Entry


def best_first(detections: list[Entry], limit: int) -> list[Entry]:
    """Equal scores stay in their order."""
    order = np.argsort([-detection["score"] for detection in detections], kind="stable")
    return [detections[index] for index in order[:limit]]


def keypoint_similarities(detections: list[Entry], truth: Entry, sigmas: Any) -> Array:
    """The OKS of each detection with one true object."""
    found = np.array([detection["keypoints"] for detection in detections], np.float64).reshape(len(detections), -1, 3)
    points = np.reshape(truth["keypoints"], (-1, 3))
    counted = points[:, 2] > 0
    if counted.any():
        offsets = found[..., :2] - points[:, :2]
    else:
        # With no labelled point, what counts is the distance from the box and as much again on each side.
        corner, size = np.reshape(truth["bbox"], (2, 2))
        offsets, counted = found[..., :2] - np.clip(found[..., :2], corner - size, corner + size * 2), ~counted
    exponents = (offsets**2).sum(axis=2) / (np.asarray(sigmas) * 2) ** 2 / (truth["area"] + np.spacing(1)) / 2
    return np.array([np.exp(-row[counted]).mean() for row in exponents])


def matched(detections: list[Entry], truths: list[Entry], ious: Any, bounds: Any, thresholds: Any) -> Entry:
    """The arrays of one item of `evalImgs`. `ious` has a row for each detection and a column for each truth."""

    def is_outside(entry: Entry) -> bool:
        return bool(entry["area"] < bounds[0] or entry["area"] > bounds[1])

    for truth in truths:
        truth["_ignore"] = int(bool(truth["ignore"]) or is_outside(truth))
    order = sorted(range(len(truths)), key=lambda column: truths[column]["_ignore"])
    truths = [truths[column] for column in order]
    rows = np.asarray(ious)[:, order].tolist() if len(ious) > 0 else []
    found, hit = np.zeros((len(thresholds), len(detections))), np.zeros((len(thresholds), len(truths)))
    ignored = np.zeros(found.shape, bool)
    for level, threshold in enumerate(thresholds if rows else ()):
        free = list(range(len(truths)))
        for row, detection in enumerate(detections):
            near = [column for column in free if rows[row][column] >= min(threshold, 1 - 1e-10)]
            if not near:
                continue
            # An object that counts wins over an ignored one. Then the closest does, and of equals the last.
            *_, column = max((-truths[column]["_ignore"], rows[row][column], column) for column in near)
            truth = truths[column]
            found[level, row], hit[level, column], ignored[level, row] = truth["id"], detection["id"], truth["_ignore"]
            if hit[level, column] > 0 and not truth.get("iscrowd"):
                free.remove(column)
    return {
        "dtIds": [detection["id"] for detection in detections],
        "gtIds": [truth["id"] for truth in truths],
        "dtMatches": found,
        "gtMatches": hit,
        "dtScores": [detection["score"] for detection in detections],
        "gtIgnore": np.array([truth["_ignore"] for truth in truths]),
        "dtIgnore": ignored | ((found == 0) & np.array([is_outside(detection) for detection in detections], bool)),
    }
