"""Takes three steps of SGD with momentum on the CPU and on a GPU, and says how far the results are apart.

    cargo build --release
    python benchmarks/gpu_agreement.py [MODEL ...]

The gap is that between the two saved models' outputs in onnxruntime, as a share of what the CPU's steps changed. The
images are small, so that a software driver can do it.
"""

import argparse
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import timm
import torch
from common import BINARY, launch, print_head, print_row
from torch import nn
from workloads import CLASSES, PLAIN_SGD, Workload, export, from_torchvision

STEPS = 3


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(32, 64, 2, batch_first=True, bidirectional=True), nn.Linear(128, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.gru(x)[0].mean(1))
        return logits


def dilated() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, 32, 3, 2)]
    for groups, dilation in (4, 2), (8, 4), (2, 3):
        layers += [nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, 1, dilation, dilation, groups)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, CLASSES))


def audio() -> nn.Module:
    """M5, of Dai and others."""
    layers: list[nn.Module] = []
    for shape in (1, 32, 80, 16), (32, 32, 3, 1), (32, 64, 3, 1), (64, 64, 3, 1):
        layers += [nn.Conv1d(*shape), nn.BatchNorm1d(shape[1]), nn.ReLU(), nn.MaxPool1d(4)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, CLASSES))


def from_timm(name: str, **options: Any) -> Workload:
    return Workload(lambda: timm.create_model(name, num_classes=CLASSES, **options), 8, (3, 64, 64))


MODELS = {
    "grouped-dilated": Workload(dilated, 8, (3, 64, 64)),
    "gru": Workload(Recurrent, 8, (20, 32)),
    "audio": Workload(audio, 8, (1, 16000)),
    "resnet18": Workload(from_torchvision("resnet18"), 8, (3, 64, 64)),
    "convnext-atto": from_timm("convnext_atto", ls_init_value=0.1),
    "mobilenetv3-small": Workload(from_torchvision("mobilenet_v3_small"), 8, (3, 64, 64)),
    "vit-tiny": from_timm("vit_tiny_patch16_224", img_size=64),
}


def compare(name: str, folder: Path, device: str) -> None:
    workload, model, data = MODELS[name], folder / f"{name}.onnx", folder / f"{name}.npz"
    samples = workload.samples(STEPS * workload.batch_size)
    export(workload.model(), workload.sample_shape, model)
    np.savez(data, **samples)
    options = [*PLAIN_SGD, "--steps", STEPS, "--batch-size", workload.batch_size, "--val", "none", "--profile"]
    paths = [model]
    for own in "cpu", device:
        run = folder / f"{name}-{own}"
        profile = launch(os.cpu_count() or 1, BINARY, "train", model, data, *options, "--device", own, "--out", run)
        paths.append(run / "last.onnx")
    start, cpu, gpu = (onnxruntime.InferenceSession(path).run(None, {"input": samples["input"]})[0] for path in paths)
    gap = np.linalg.norm(gpu - cpu) / np.linalg.norm(cpu - start)
    print_row(name, f"{gap:.0e}", *re.findall(r"(\d+) (?:dispatches|host calls|bytes read)", profile.output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--device", default="gpu")
    args = parser.parse_args()
    print_head("Model", "Gap", "Dispatches", "Host calls", "Bytes read back")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.models:
            compare(name, Path(folder), args.device)


if __name__ == "__main__":
    main()
