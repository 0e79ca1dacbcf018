"""`--memory-limit`, and memory that runs out. Linux only."""

import re
import resource
import subprocess
import sys

import detection_support
import numpy as np
import onnxfit as package
import pytest
import torch
from conftest import command, export, onnxfit, refused
from PIL import Image
from test_text import WORDS, make_tokenizer, write_table
from torch import nn

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="measures and limits memory as Linux does")
MIB = 1 << 20
# A child's peak starts from its parent's, so the parent has to be small.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""


def measured(*arguments, **options):
    """The peak MiB of a command's largest process, and its messages."""
    words = [sys.executable, "-S", "-c", MEASURE, *command(*arguments, **options)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return int(done.stdout), done.stderr


def need(messages):
    return int(re.search(r"this needs (\d+) MiB", messages)[1])


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def resnet(outputs):
    def layer(inputs):
        return [nn.Conv2d(inputs, 16, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]

    blocks = [Residual(*layer(16), *layer(16)) for _ in range(10)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, outputs)]
    return nn.Sequential(*layer(1), nn.MaxPool2d(3, 2, 1), *blocks, *head), (1, 96, 96)


def pre_norm_blocks(outputs):
    def block():
        return Residual(nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))

    blocks = [block() for _ in range(16)]
    return nn.Sequential(nn.Linear(2, 16), *blocks, nn.Flatten(), nn.Linear(16 * 512, outputs)), (512, 2)


def assert_least_limit_is_named_and_kept_and_changes_no_bit(job, folder, **options):
    options = dict(steps=3, eval_every=1, checkpoint_every=1, threads=1) | options
    workers = options.get("workers", 1)
    plain, _ = measured("train", *job, out=folder / "plain", **options)

    messages = refused("train", *job, out=folder / "tight", memory_limit=f"{90 * workers}MiB", **options)
    assert f"the limit is {90 * workers} MiB" in messages and "--accumulate" in messages
    assert not (folder / "tight").exists()

    peak, notes = measured("train", *job, out=folder / "tight", memory_limit=f"{need(messages)}MiB", **options)
    assert peak * workers <= need(messages) < 0.8 * plain * workers and "recompute" in notes
    for name in ("last.onnx", "best.onnx"):
        assert (folder / "tight" / name).read_bytes() == (folder / "plain" / name).read_bytes()


@pytest.mark.parametrize(
    ("network", "options"),
    [
        (resnet, {}),
        (pre_norm_blocks, dict(clip_norm=1, ema=0.5)),
        (resnet, dict(accumulate=2, batch_size=128)),
        (resnet, dict(workers=2, batch_size=128)),
    ],
)
def test_classifiers_keep_to_the_least_limit(make_case, tmp_path, network, options):
    case, options = make_case(network, samples=150), dict(batch_size=64) | options
    assert_least_limit_is_named_and_kept_and_changes_no_bit((case.model, case.data), tmp_path, **options)


def test_many_threads_keep_to_the_least_limit(make_case, tmp_path):
    def wide(outputs):
        layers = [nn.Conv2d(inputs, 256, 3, padding=1) for inputs in (1, 256, 256)]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, outputs)), (1, 14, 14)

    case, options = make_case(wide, samples=32), dict(steps=4, batch_size=16, val="none", threads=64)
    limit = need(refused("train", case.model, case.data, out=tmp_path / "run", memory_limit="90MiB", **options)) + 2
    assert (
        measured("train", case.model, case.data, out=tmp_path / "run", memory_limit=f"{limit}MiB", **options)[0]
        <= limit
    )


def test_a_detector_keeps_to_the_least_limit(tmp_path):
    detection_support.write_shapes(tmp_path, "train", 40)
    detection_support.export(detection_support.classifier(), tmp_path / "model.onnx")
    job = tmp_path / "model.onnx", tmp_path / "train.json"
    assert_least_limit_is_named_and_kept_and_changes_no_bit(job, tmp_path, image_size=320, batch_size=16)


def test_the_need_of_texts_is_that_of_the_longest(tmp_path):
    layers = [Residual(nn.LayerNorm(16), nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16)) for _ in range(8)]
    model, axes = nn.Sequential(nn.Embedding(len(WORDS), 16), *layers), {"input_ids": {0: "batch", 1: "tokens"}}
    example, job = (torch.ones(2, 12, dtype=torch.long),), (tmp_path / "model.onnx", tmp_path / "texts.csv")
    torch.onnx.export(model, example, job[0], input_names=["input_ids"], dynamic_axes=axes, dynamo=False)
    make_tokenizer().save(str(tmp_path / "tokenizer.json"))
    write_table(job[1], 127, seed=0)
    options = dict(batch_size=64, max_length=4096, val=job[1])
    # Short texts fit, however long they are allowed to be.
    assert (
        "recompute" not in measured("train", *job, out=tmp_path / "short", memory_limit="150MiB", steps=1, **options)[1]
    )
    with job[1].open("a") as file:
        file.write("visa " * 250 + ",card\n")
    assert_least_limit_is_named_and_kept_and_changes_no_bit(job, tmp_path, **options)


def test_a_resume_may_change_the_limit_and_does_not_inherit_it(make_case, tmp_path):
    case = make_case(resnet)
    options = dict(batch_size=64, schedule="constant", val="none", resume=True)
    (tmp_path / "limit.toml").write_text('memory-limit = "200MiB"')
    job = ("train", case.model, case.data)
    assert "recompute" in measured(*job, out=tmp_path / "run", steps=1, config=tmp_path / "limit.toml", **options)[1]
    assert "recompute" not in measured(*job, out=tmp_path / "run", steps=2, **options)[1]
    whole = case.train("whole", steps=2, **options)
    assert (tmp_path / "run/last.onnx").read_bytes() == (whole / "last.onnx").read_bytes()


@pytest.fixture
def large_images(tmp_path):
    """Each image becomes 12 MiB."""
    layers = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)]
    export(nn.Sequential(*layers), (3, 1024, 1024), tmp_path / "model.onnx")
    for number in range(48):
        (tmp_path / f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (number, 0, 0)).save(tmp_path / f"photos/{number % 2}/{number}.png")
    return tmp_path / "model.onnx", tmp_path / "photos"


def capped(mebibytes, *arguments, **options):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (mebibytes * MIB,) * 2)

    words = command(*arguments, threads=1, **options)
    return subprocess.run(words, preexec_fn=limit, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("action", ["train", "eval", "predict"])
def test_a_batch_beyond_the_memory_is_an_error(large_images, tmp_path, action):
    options = dict(batch_size=48) | (dict(out=tmp_path / "run", steps=1, val="none") if action == "train" else {})
    messages = refused(action, *large_images, memory_limit="300MiB", **options)
    assert need(messages) > 576 and "the limit is 300 MiB" in messages and "--batch-size" in messages

    noticed = capped(512, action, *large_images, **options)
    assert noticed.returncode == 2 and "this needs" in noticed.stderr, noticed.stderr

    # With a limit that promises too much, the allocation itself fails.
    failed = capped(512, action, *large_images, memory_limit="8GiB", **options)
    assert failed.returncode == 1 and "error: out of memory" in failed.stderr, failed.stderr


@pytest.mark.parametrize("mebibytes", [450, 600])
def test_threads_do_not_use_up_the_address_space(make_case, tmp_path, mebibytes):
    case = make_case(resnet, samples=256)
    done = capped(mebibytes, "train", case.model, case.data, out=tmp_path / "run", steps=1, batch_size=200)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("action", ["eval", "predict"])
def test_the_need_that_a_refusal_names_is_enough(make_case, action):
    case = make_case(resnet, samples=128)
    job, options = (action, case.model, case.data), dict(batch_size=128, threads=1)
    least = need(refused(*job, memory_limit="100MiB", **options))
    assert measured(*job, memory_limit=f"{least}MiB", **options)[0] <= least


def test_a_cameras_photos_count_while_they_are_decoded(tmp_path):
    export(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)), (3, 32, 32), tmp_path / "model.onnx")
    for name in "ab":
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(2):
            Image.new("RGB", (6000, 4000)).save(tmp_path / f"photos/{name}/{number}.jpg")
    job = ("train", tmp_path / "model.onnx", tmp_path / "photos")
    options = dict(out=tmp_path / "run", steps=4, batch_size=1, val="none", loader_threads=4)
    least = need(refused(*job, memory_limit="100MiB", **options))
    assert measured(*job, memory_limit=f"{least}MiB", **options)[0] <= least


def test_measuring_a_cameras_photos_keeps_to_the_limit(tmp_path):
    export(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)), (3, 64, 64), tmp_path / "model.onnx")
    Image.new("RGB", (4000, 3000)).save(tmp_path / "black.jpg")
    for name in "ab":
        (tmp_path / "photos" / name).mkdir(parents=True)
        for number in range(8):
            (tmp_path / f"photos/{name}/{number}.jpg").hardlink_to(tmp_path / "black.jpg")
    options = dict(out=tmp_path / "run", steps=1, batch_size=1, val="none", loader_threads=8, memory_limit="240MiB")
    assert measured("train", tmp_path / "model.onnx", tmp_path / "photos", **options)[0] <= 240


def test_each_worker_has_the_whole_address_space_to_itself(make_case, tmp_path):
    case = make_case(resnet, samples=256)
    done = capped(900, "train", case.model, case.data, out=tmp_path / "run", steps=1, workers=8, loader_threads=0)
    assert done.returncode == 0, done.stderr


def test_run_keeps_to_the_limit(tmp_path):
    export(nn.Sequential(nn.Conv2d(1, 512, 1), nn.MaxPool2d(512)), (1, 512, 512), tmp_path / "wide.onnx")
    np.savez(tmp_path / "in.npz", x=np.zeros((1, 1, 512, 512), np.float32))
    job, files = ("run", tmp_path / "wide.onnx"), dict(inputs=tmp_path / "in.npz", outputs=tmp_path / "out.npz")
    assert need(refused(*job, memory_limit="200MiB", **files)) > 512
    done = capped(400, *job, **files)
    assert done.returncode in (1, 2) and "memory" in done.stderr, done.stderr
    onnxfit(*job, memory_limit="1GiB", **files)


def test_python_raises(large_images, tmp_path):
    with pytest.raises(package.InputError, match="the limit is 100 MiB"):
        package.train(*large_images, out=tmp_path / "run", batch_size=48, memory_limit="100MiB")
    with pytest.raises(package.InputError, match="the limit is 100 MiB"):
        package.evaluate(*large_images, memory_limit=100 * MIB)


def test_frozen_weights_are_held_once_and_checkpoints_leave_them_out(tmp_path):
    def figures(layers):
        body = [nn.Linear(1024, 1024) for _ in range(layers)]
        model, run = tmp_path / f"{layers}.onnx", tmp_path / f"run-{layers}"
        network = nn.Sequential(nn.Sequential(*body), nn.Linear(1024, 4))
        torch.onnx.export(network, (torch.zeros(2, 1024),), model, dynamo=False)
        options = dict(freeze="0.*", steps=6, eval_every=1, checkpoint_every=2, batch_size=4)
        training, _ = measured("train", model, tmp_path / "data.npz", out=run, **options)
        predicting, _ = measured("predict", run / "best.onnx", tmp_path / "data.npz")
        stored = sum(file.stat().st_size for file in run.rglob("*") if file.is_file())
        return np.array([model.stat().st_size / MIB, training, predicting, stored / MIB])

    np.savez(
        tmp_path / "data.npz", x=np.random.default_rng(0).standard_normal((40, 1024), "f"), target=np.arange(40) % 4
    )
    size, training, predicting, stored = figures(26) - figures(2)
    assert training < 1.4 * size and predicting < 1.3 * size and stored < 2.05 * size
