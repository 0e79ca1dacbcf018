"""The manual's Rust programs and its exports run as they stand. Its other Python is in `test_python_package.py`."""

import json
import os
import re
import subprocess
from collections import OrderedDict

import numpy as np
import onnxfit as library
import pytest
import torch
import torchvision
from conftest import BINARY, ROOT, cnn, export, onnxfit
from PIL import Image

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXPORTS = {"images.md": "resnet18.onnx", "torchvision-detectors.md": "model.onnx"}


def blocks(page, language):
    return re.findall(rf"```{language}\S*\n(.*?)```", PAGES[page], re.DOTALL)


RUST = {
    f"{page[:-3].lower().replace('-', '_')}_{number}": code
    for page in PAGES
    for number, code in enumerate(blocks(page, "rust"), 1)
}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """One binary for all, since linking takes most of the time. Workers inherit the variable that names a program."""
    folder = tmp_path_factory.mktemp("manual")
    modules = "".join(f"mod {name} {{\n{code.replace('fn main', 'pub fn main')}}}\n" for name, code in RUST.items())
    arms = "".join(f'"{name}" => {name}::main().unwrap(),' for name in RUST)
    main = f'fn main() {{ match &*std::env::var("PROGRAM").unwrap() {{ {arms} _ => unreachable!() }} }}'
    (folder / "manual.rs").write_text(modules + main)
    crate = ["-L", BINARY.parent / "deps", "--extern", f"onnxfit={BINARY.parent / 'libonnxfit.rlib'}"]
    flags = ["--edition=2024", "-Dwarnings", "-Cstrip=symbols", "--out-dir", folder]
    subprocess.run(["rustc", folder / "manual.rs", *crate, *flags], cwd=ROOT, check=True)
    return folder / "manual"


@pytest.fixture
def folder(tmp_path):
    """Holds the files that the programs name."""
    random = np.random.default_rng(0)
    for number in range(24):
        image = Image.fromarray(random.integers(0, 255, (14, 11, 3), np.uint8))
        for data in "photos", "more-photos", "pets":
            (tmp_path / f"{data}/{number % 2}").mkdir(parents=True, exist_ok=True)
            image.save(tmp_path / f"{data}/{number % 2}/{number}.png")
    image.save(tmp_path / "cat.jpg")
    network, shape = cnn(2)
    export(torch.nn.Sequential(OrderedDict(conv1=network[0], rest=network[1:])), shape, tmp_path / "resnet18.onnx")

    b = library.Builder()
    pooled = b.op("Flatten", b.op("GlobalAveragePool", b.input("image", np.float32, [None, 3, None, None])))
    features = b.op("MatMul", pooled, b.weight("body", np.ones((3, 512), np.float32)), name="features")
    b.output(b.op("MatMul", features, b.weight("classes", np.eye(512, 10, dtype=np.float32)), name="logits"))
    b.save(tmp_path / "model.onnx")

    boxes = [{"id": at + 1, "image_id": at, "category_id": 1, "bbox": [10, 10, 50, 40], "area": 2000} for at in (0, 1)]
    truth = {"images": [{"id": 0}, {"id": 1}], "categories": [{"id": 1, "name": "cat"}], "annotations": boxes}
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    return tmp_path


@pytest.mark.parametrize("name", RUST)
def test_a_rust_program_runs(programs, folder, name):
    done = subprocess.run(programs, cwd=folder, env=os.environ | {"PROGRAM": name}, capture_output=True, timeout=120)
    assert done.returncode == 0 and done.stdout, done.stderr


@pytest.mark.parametrize("page", EXPORTS)
def test_an_export_gives_a_model_that_can_train(tmp_path, monkeypatch, page):
    # The weights stay random, so that nothing is downloaded.
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: None)
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec("".join(blocks(page, "python")), {})
    found = json.loads(onnxfit("inspect", EXPORTS[page], json=True))
    assert found["trainable_values"] > 11e6 and found["unsupported"] is None
    assert (found["detector"] is None) == (page == "images.md")
