"""Every command on the first GPU, against the same on the CPU."""

import json
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pixel_support
import pytest
import test_text
import test_torchvision_detectors as rcnn
import torch
import torchvision
from conftest import checked_output, cnn, command, logged, mlp, onnxfit, refused, weights
from detection_support import Yolo, write_shapes
from detection_support import export as export_detector
from gpu_support import GPUS, faulty_driver, needs_gpu
from test_interruptions import assert_same_run, newest_checkpoint
from torch import nn

THREE_STEPS = dict(
    steps=3, batch_size=8, optimizer="sgd", momentum=0.9, lr=0.02, schedule="constant", batchnorm="keep", head="keep"
) | dict(val="none", threads=1)
RESUMABLE = dict(steps=300, batch_size=16, ema=0.9, eval_every=70, checkpoint_every=20, threads=1, resume=True)


def attempt(*arguments, env=None, **options):
    return subprocess.run(command(*arguments, **options), env=env, capture_output=True, text=True, timeout=600)


def succeed(*arguments, **options):
    done = attempt(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done


def grouped(outputs):
    first = [nn.Conv2d(4, 12, 3, padding=2, dilation=2, groups=2, bias=False), nn.BatchNorm2d(12), nn.SiLU()]
    second = [nn.Conv2d(12, 9, 3, 2, groups=3), nn.GroupNorm(3, 9), nn.Dropout(0.3), nn.ConvTranspose2d(9, 6, 2, 2)]
    return nn.Sequential(*first, *second, nn.AvgPool2d(3), nn.Flatten(), nn.Linear(72, outputs)), (4, 13, 11)


class Recurrent(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.gru, self.head = nn.GRU(5, 12, batch_first=True, bidirectional=True), nn.Linear(24, outputs)

    def forward(self, x):
        return self.head(self.gru(x)[0].mean(1))


def gru(outputs):
    return Recurrent(outputs), (6, 5)


def audio(outputs):
    first = [nn.Conv1d(1, 8, 40, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(4)]
    return nn.Sequential(*first, nn.Conv1d(8, 8, 3), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, outputs)), (
        1,
        801,
    )


def convnext(outputs):
    stages = [torchvision.models.convnext.CNBlockConfig(*stage) for stage in [(8, 16, 1), (16, None, 1)]]
    return torchvision.models.ConvNeXt(stages, layer_scale=0.5, num_classes=outputs), (3, 32, 32)


def mobilenet(outputs):
    blocks = [(8, 3, 16, 8, False, "RE", 1), (8, 5, 24, 16, True, "HS", 2)]
    blocks = [torchvision.models.mobilenetv3.InvertedResidualConfig(*block, 1, 1.0) for block in blocks]
    return torchvision.models.MobileNetV3(blocks, 32, outputs), (3, 24, 24)


def vit(outputs):
    model = torchvision.models.VisionTransformer(16, 4, 1, 2, 16, 32, num_classes=outputs)
    nn.init.normal_(model.heads.head.weight, std=0.3)
    return model, (3, 16, 16)


@needs_gpu
@pytest.mark.parametrize("network", [grouped, gru, audio, convnext, mobilenet, vit])
def test_three_steps_follow_the_cpu(make_case, network):
    case = make_case(network, samples=24)
    runs = [case.model.parent / device for device in ("cpu", "gpu")]
    said = [
        succeed("train", case.model, case.data, out=run, device=run.name, profile=True, **THREE_STEPS) for run in runs
    ]
    start, cpu, gpu = (checked_output(path, case.inputs) for path in [case.model, *(run / "last.onnx" for run in runs)])
    assert np.linalg.norm(gpu - cpu) < 2e-3 * np.linalg.norm(cpu - start)
    assert " 0 host calls" in said[1].stdout


@needs_gpu
def test_a_text_encoder_follows_the_cpu(tmp_path):
    test_text.export("BertModel", tmp_path / "model.onnx", free_length=False)
    test_text.make_tokenizer().save(str(tmp_path / "tokenizer.json"))
    test_text.write_table(tmp_path / "train.csv", 24, 0)
    for device in "cpu", "gpu":
        options = dict(out=tmp_path / device, device=device, steps=3, batch_size=8, val="none", profile=True)
        said = succeed("train", tmp_path / "model.onnx", tmp_path / "train.csv", **options)
    assert_same_losses(tmp_path / "gpu", tmp_path / "cpu")
    assert " 0 host calls" in said.stdout


@needs_gpu
def test_a_detector_leaves_the_gpu_only_to_assign(tmp_path):
    model, data = export_detector(Yolo(3), tmp_path / "model.onnx"), write_shapes(tmp_path, "train", 12)
    for device in "cpu", "gpu":
        options = dict(device=device, steps=3, batch_size=4, val="none", batchnorm="keep", profile=True)
        said = succeed("train", model, data, out=tmp_path / device, **options)
    assert_same_losses(tmp_path / "gpu", tmp_path / "cpu")
    assert " 1 host calls" in said.stdout and "host call\n" in said.stdout and "reference" not in said.stdout


def assert_same_losses(run, expected):
    got, wanted = ([row["loss"] for row in logged(folder, "train")] for folder in (run, expected))
    np.testing.assert_allclose(got, wanted, rtol=1e-3)


def noisy_cnn(outputs):
    module, shape = cnn(outputs)
    return nn.Sequential(*module[:-1], nn.Dropout(0.2), module[-1]), shape


def until_checkpoint(case, run, step, env=None, **options):
    words = command("train", case.model, case.data, out=run, **RESUMABLE | options)
    process = subprocess.Popen(words, env=env, stderr=subprocess.PIPE, text=True)
    while newest_checkpoint(run) < step and process.poll() is None:
        time.sleep(0.002)
    return process


@needs_gpu
@pytest.mark.parametrize("task", ["segment", "semantic"])
def test_regions_and_pixels_follow_the_cpu(tmp_path, task):
    if task == "segment":
        data = write_shapes(tmp_path, "shapes", 4, sizes=[(64, 64)])
        model = rcnn.export(rcnn.make(rcnn.mask_rcnn), tmp_path / "model.onnx")
    else:
        pixel_support.masks_beside_images(data := tmp_path / "set")
        model = pixel_support.exported(pixel_support.built(pixel_support.UNet, 3), tmp_path / "model.onnx")
    options = THREE_STEPS | dict(task=task, batch_size=2, steps=2, head="auto", augment="none")
    for device in "cpu", "gpu":
        succeed("train", model, data, out=tmp_path / device, device=device, **options)
    assert_same_losses(tmp_path / "gpu", tmp_path / "cpu")


@needs_gpu
def test_kills_and_a_lost_device_change_nothing(make_case, tmp_path):
    case, run = make_case(noisy_cnn, samples=160), tmp_path / "stopped"
    succeed("train", case.model, case.data, out=tmp_path / "alone", device="gpu", **RESUMABLE)
    process = until_checkpoint(case, run, 40, device="gpu")
    process.kill()
    assert process.wait() == -signal.SIGKILL

    # A resume keeps the run's device.
    env = faulty_driver(tmp_path) | {"LOST_ONCE_THERE_IS": str(tmp_path / "lost")}
    process = until_checkpoint(case, run, newest_checkpoint(run) + 20, env)
    (tmp_path / "lost").touch()
    said = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and f"the GPU {GPUS[0]['name']}" in said and "was lost" in said, said
    assert "panic" not in said
    succeed("train", case.model, case.data, out=run, **RESUMABLE)
    assert_same_run(run, tmp_path / "alone", RESUMABLE["steps"])


@needs_gpu
def test_a_checkpoint_moves_between_the_devices(make_case):
    case = make_case(noisy_cnn, samples=160)
    options = THREE_STEPS | dict(batch_size=16, resume=True)
    for steps, device in (2, "cpu"), (4, "gpu"), (6, "cpu"):
        run = case.train("moved", **options | dict(steps=steps, device=device))
    alone = case.train("alone", **options | dict(steps=6))
    assert_same_losses(run, alone)
    for name, expected in weights(alone / "last.onnx").items():
        np.testing.assert_allclose(weights(run / "last.onnx")[name], expected, atol=1e-4)


@needs_gpu
@pytest.mark.parametrize("parallel", ["sync", "hogwild"])
def test_workers(make_case, parallel):
    case = make_case(mlp, samples=160)
    options = THREE_STEPS | dict(steps=40, batch_size=16, workers=2, parallel=parallel, lr=0.1)
    run = case.train("gpu", device="gpu", **options)
    if parallel == "sync":
        assert_same_losses(run, case.train("cpu", **options))
    assert (checked_output(run / "last.onnx", case.inputs).argmax(1) == case.targets).mean() > 0.5


@needs_gpu
def test_eval_predict_and_run(make_case, tmp_path):
    case = make_case(cnn, samples=20)
    model = case.train(**THREE_STEPS) / "last.onnx"
    cpu, gpu = (json.loads(onnxfit("eval", model, case.data, json=True, device=device)) for device in ("cpu", "GPU:0"))
    assert gpu == pytest.approx(cpu, rel=1e-4)
    expected, said = checked_output(model, case.inputs), succeed("predict", model, case.data, device="gpu")
    assert [int(json.loads(line)["label"]) for line in said.stdout.splitlines()] == expected.argmax(1).tolist()
    assert ("software driver" in said.stderr) == (GPUS[0]["kind"] == "software")
    onnxfit("run", model, inputs=case.data, outputs=tmp_path / "out.npz", device="gpu")
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], expected, atol=1e-5)


# In a process of its own, since a driver may need a newer C++ library than PyTorch has loaded.
SESSION = """
import sys, numpy as np, onnxfit
b = onnxfit.Builder(sys.argv[1])
b.set_loss(b.cross_entropy(b.outputs[0], b.input("target", np.int64, [-1])))
data = dict(np.load(sys.argv[2]))
spoilt = data | {"x": data["x"].copy()}
spoilt["x"][3, 0, 2, 2] = np.nan
trained = []
for device in "cpu", onnxfit.devices()[1]["device"]:
    session = onnxfit.Session(b, onnxfit.Adam(0.01), device=device)
    session.run(data)
    before = session.read_weights()
    try:
        session.run(spoilt)
    except onnxfit.Error:
        pass
    after = session.read_weights()
    assert all(np.array_equal(after[name], before[name]) for name in before if "running" not in name), device
    trained.append(before)
for name in trained[0]:
    np.testing.assert_allclose(trained[1][name], trained[0][name], atol=1e-3)
"""


@needs_gpu
def test_a_nan_in_the_data_skips_the_step(make_case):
    case = make_case(cnn, samples=8)
    subprocess.run([sys.executable, "-c", SESSION, case.model, case.data], check=True)


@needs_gpu
def test_a_resnet_takes_few_dispatches_and_reads_back_only_its_loss(make_case):
    def thin_resnet18(outputs):
        """It has every layer of the real one, at a fraction of the work."""
        model = torchvision.models.resnet18()
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight = nn.Parameter(layer.weight[:8, :8].clone())
            elif isinstance(layer, nn.BatchNorm2d):
                layer.__init__(8)
        model.fc = nn.Linear(8, outputs)
        return model, (3, 64, 64)

    case = make_case(thin_resnet18, samples=16)
    said = succeed(
        "train", case.model, case.data, out=case.model.parent / "run", device="gpu", profile=True, **THREE_STEPS
    )
    dispatches = re.search(r"(\d+) dispatches, 2 submissions, 0 host calls, 24 bytes read back", said.stdout)
    assert int(dispatches[1]) <= 250


def deep(outputs):
    layers = [layer for _ in range(8) for layer in (nn.BatchNorm2d(4), nn.Tanh())]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, outputs)), (4, 256, 256)


def peak_mebibytes(said):
    return int(re.search(r"GPU memory: at most (\d+) MiB", said.stdout)[1])


@needs_gpu
def test_less_memory_gives_the_same_bytes_and_too_little_a_message(make_case, tmp_path):
    case, options = make_case(deep, samples=16), THREE_STEPS | dict(steps=1, batch_size=16, device="gpu", profile=True)

    def train(name, mebibytes):
        env = faulty_driver(tmp_path) | {"DEVICE_BYTES": str(mebibytes << 20)}
        return attempt("train", case.model, case.data, out=tmp_path / name, env=env, **options)

    plenty = peak_mebibytes(train("plenty", 4096))
    assert peak_mebibytes(train("less", plenty)) < plenty
    said = refused("train", case.model, case.data, out=tmp_path / "no", memory_limit="150MiB", **options)
    limit = re.search(r"this needs (\d+) MiB", said)[1] + "MiB"
    limited = succeed("train", case.model, case.data, out=tmp_path / "limited", memory_limit=limit, **options)
    assert peak_mebibytes(limited) < plenty and "recompute" in limited.stderr
    for run in "less", "limited":
        assert (tmp_path / run / "last.onnx").read_bytes() == (tmp_path / "plenty/last.onnx").read_bytes()
    done = train("little", 70)
    assert done.returncode == 1 and "is out of memory; lower --batch-size" in done.stderr, done.stderr


@needs_gpu
@pytest.mark.parametrize(("grid", "cause"), [(2, "wrong; update its driver"), (100, "disagree on the first step")])
def test_a_driver_that_computes_wrongly_is_refused(make_case, tmp_path, grid, cause):
    def wide(outputs):
        return nn.Sequential(nn.Conv2d(4, 4, 1), nn.Tanh(), nn.Flatten(), nn.Linear(4 * 90 * 90, outputs)), (4, 90, 90)

    case, env = make_case(wide, samples=8), faulty_driver(tmp_path) | {"DROPS_GRIDS_OF": str(grid)}
    done = attempt("train", case.model, case.data, out=tmp_path / "run", device="gpu", env=env, **THREE_STEPS)
    assert done.returncode == 1 and GPUS[0]["name"] in done.stderr and cause in done.stderr, done.stderr
    assert not (tmp_path / "run").exists()


@needs_gpu
@pytest.mark.parametrize("margin", [16, 18, 20, 22])
def test_a_gradient_that_is_all_rounding_does_not_refuse_the_gpu(tmp_path, margin):
    random, layer = np.random.default_rng(margin), nn.Linear(30, 30)
    layer.weight.data = margin * torch.eye(30) + torch.from_numpy(random.standard_normal((30, 30), np.float32))
    torch.onnx.export(layer, torch.eye(30), tmp_path / "sure.onnx", dynamo=False)
    classes = np.arange(150) % 30
    np.savez(tmp_path / "sure.npz", x=np.eye(30, dtype=np.float32)[classes], target=classes)
    succeed("train", tmp_path / "sure.onnx", tmp_path / "sure.npz", out=tmp_path / "run", device="gpu", **THREE_STEPS)


FORKING = """
import os, signal, onnxfit
def relu():
    b = onnxfit.Builder()
    b.output(b.relu(b.input_with_default("x", [1.0])))
    return onnxfit.Session(b, device="gpu", threads=1)
session = relu()
session.run()
if not os.fork():
    signal.alarm(60)
    try:
        relu()
    except onnxfit.InputError as error:
        del session
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


@needs_gpu
def test_a_forked_process_is_told_to_spawn():
    done = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True, timeout=120)
    assert "spawn the process instead" in done.stdout, done.stderr


def test_a_device_that_is_not_there_is_refused(make_case, tmp_path):
    case = make_case(mlp)
    assert "the choices are cpu, gpu and gpu:N" in refused("train", case.model, case.data, device="cuda")
    nothing = {"VK_DRIVER_FILES": str(tmp_path / "none.json"), "WGPU_BACKEND": "vulkan"}
    done = attempt("train", case.model, case.data, out=tmp_path / "run", device="gpu", env=nothing)
    assert done.returncode == 2 and "no GPU was found" in done.stderr and not (tmp_path / "run").exists()
    assert re.fullmatch(r"cpu +\w+\nNo GPU was found.\n", succeed("devices", env=nothing).stdout)
    if GPUS:
        assert f"gpu:0 is {GPUS[0]['name']}" in refused("eval", case.model, case.data, device="gpu:99")
