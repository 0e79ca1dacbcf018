"""Ultralytics' models, made from their definitions with random weights, and data in its form. It stays offline."""

import functools
import json
import os
import tempfile
from copy import deepcopy

import numpy as np
import torch
import yaml
from PIL import Image, ImageDraw

NAMES = ["wedge", 'it\'s "grün"']
COLOURS = [(230, 60, 60), (60, 220, 80)]
# An object is a triangle. Its keypoints are its corners and a spot, which only a wedge has.
KEYPOINTS = ["tip", "left_foot", "right_foot", "spot"]


@functools.cache
def library():
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=tempfile.mkdtemp())
    import ultralytics.cfg
    import ultralytics.nn.tasks

    ultralytics.settings.update(sync=False)
    return ultralytics


def build(name, folder, **settings):
    """A family's smallest model at half its width. `settings` change its definition."""
    definition = library().nn.tasks.yaml_model_load(f"{name}.yaml") | settings
    depth, _, most = definition["scales"]["n"]
    # The attention of YOLO12 needs its width.
    definition["scales"] = {"n": [depth, 0.25 if "12" in name else 0.125, most]}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(definition))
    torch.manual_seed(0)
    return library().YOLO(folder / f"{name}.yaml", verbose=False)


def export(model, path, size=64, **options):
    copy = deepcopy(model)
    copy.model.pt_path = str(path.with_suffix(".pt"))
    copy.export(format="onnx", imgsz=size, simplify=False, verbose=False, **options)
    return path


def triangles(count, size, seed):
    """For each image its pixels, and for each object its class, its outline and its keypoints."""
    random, (width, height) = np.random.default_rng(seed), size
    for _ in range(count):
        image, objects = Image.fromarray(random.integers(20, 70, (height, width, 3), dtype=np.uint8)), []
        for half in range(2):
            label, sides = int(random.integers(2)), random.uniform(0.27, 0.46, 2) * width
            corner = (half * width / 2, 0) + random.uniform(0, 1, 2) * ((width / 2, height) - sides)
            tip, has_spot = random.uniform(0.1, 0.9), label == 0
            points = np.array([[tip, 0], [0, 1], [1, 1], [(1 + tip) / 3, 0.7]]) * sides + corner
            draw = ImageDraw.Draw(image)
            draw.polygon((points[:3] - 0.5).flatten().tolist(), COLOURS[label])
            if has_spot:
                draw.circle(tuple(points[3] - 0.5), 2.5, "white")
            visibility = np.array([[2], [2], [1], [2 * has_spot]])
            objects.append((label, points[:3], np.hstack([points * (visibility > 0), visibility])))
        yield image, objects


def box_of(outline):
    return np.concatenate([outline.min(0), np.ptp(outline, axis=0)])


def write_yolo(folder, task, count=8, size=(64, 64), numbers=3, **settings):
    """A data set that is validated on its training images."""
    for part in ("images", "labels"):
        (folder / part).mkdir(parents=True)
    for number, (image, objects) in enumerate(triangles(count, size, 0)):
        image.save(folder / f"images/{number}.png")
        lines = []
        for label, outline, points in objects:
            left, top, width, height = box_of(outline / size)
            box, points = [left + width / 2, top + height / 2, width, height], points / [*size, 1]
            points = points if numbers == 3 else np.where(points[:, 2:] > 0, points[:, :2], -0.005)
            row = {"detect": box, "segment": (outline / size).flatten(), "pose": [*box, *points.flatten()]}[task]
            lines.append(" ".join(map(str, [label, *row])))
        (folder / f"labels/{number}.txt").write_text("\n".join(lines))
    settings = {"path": str(folder), "train": "images", "val": "images", "names": NAMES, **settings}
    shape = {"kpt_shape": [len(KEYPOINTS), numbers]} if task == "pose" else {}
    (folder / "data.yaml").write_text(yaml.safe_dump(shape | settings))
    return folder / "data.yaml"


def write_coco(folder, name, count, size=(64, 48), **category):
    """The same objects with their keypoints, in COCO's form."""
    images, annotations = [], []
    for number, (image, objects) in enumerate(triangles(count, size, list(name.encode()))):
        image.save(folder / f"{name}{number}.png")
        images.append({"id": number, "file_name": f"{name}{number}.png", "width": size[0], "height": size[1]})
        for label, outline, points in objects:
            box, ids = box_of(outline).tolist(), {"id": len(annotations) + 1, "image_id": number, "category_id": label}
            geometry = {"bbox": box, "area": box[2] * box[3] / 2, "segmentation": [outline.flatten().tolist()]}
            labelled = {"keypoints": points.flatten().tolist(), "num_keypoints": int((points[:, 2] > 0).sum())}
            annotations.append({**ids, **geometry, **labelled, "iscrowd": 0})
    categories = [{"id": id, "name": name, "keypoints": KEYPOINTS, **category} for id, name in enumerate(NAMES)]
    path = folder / f"{name}.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path
