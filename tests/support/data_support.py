"""Drives the data crate's `dump` example, which reads one epoch and saves it."""

import io
import json
import subprocess
import tarfile
import tempfile

import numpy as np
from conftest import BINARY

DUMP = BINARY.parent / "examples/dump"


def pipeline(height, width, **changes):
    """Settings that keep the values from 0 to 255, with channels last as in Pillow."""
    settings = dict(resize="stretch", crop_fraction=1, filter="bilinear", channels="rgb", layout="nhwc")
    return dict(height=height, width=width, mean=[0], std=[1 / 255], **settings) | changes


def run(data, settings, env=None):
    return subprocess.run([DUMP, data, json.dumps(settings)], capture_output=True, text=True, timeout=120, env=env)


def load(data, env=None, **settings):
    """The report, with each tensor of the whole epoch added under its name."""
    with tempfile.TemporaryDirectory() as folder:
        out = f"{folder}/out.npz"
        done = run(data, settings | {"out": out}, env)
        assert done.returncode == 0, done.stderr
        with np.load(out) as tensors:
            return json.loads(done.stdout) | dict(tensors)


def refusal(data, env=None, **settings):
    """The message for bad input."""
    done = run(data, settings, env)
    assert done.returncode == 2 and "panicked" not in done.stderr, done.stderr
    return done.stderr


def class_names(report):
    return [entry["name"] for entry in report["description"]["target"]["classes"]]


def saved(save):
    """What `save` writes to a file."""
    file = io.BytesIO()
    save(file)
    return file.getvalue()


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, contents in members:
            info = tarfile.TarInfo(name)
            info.size = len(contents)
            archive.addfile(info, io.BytesIO(contents))
    return path
