"""Measures the memory and the disk that a model of 300 MB takes when only its head trains. Linux only.

    cargo build --release
    python benchmarks/frozen.py

Each run has validation and three checkpoints, of which two are kept. Figures are multiples of the model's file.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from common import BINARY, launch, print_head, print_row
from torch import nn

CLASSES, SAMPLES, THREADS = 10, 400, 2
ROWS = 100_000


class Bag(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(ROWS, 750)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.mean(self.table(ids), 1)


def bodies() -> dict[str, tuple[nn.Module, int, torch.Tensor]]:
    """Each with its number of features, and its inputs."""
    layers = [layer for _ in range(18) for layer in (nn.Linear(2048, 2048), nn.ReLU())]
    return {
        "18 layers": (nn.Sequential(*layers), 2048, torch.randn(SAMPLES, 2048)),
        "one matrix": (nn.Sequential(nn.Linear(2048, 36864), nn.ReLU()), 36864, torch.randn(SAMPLES, 2048)),
        "one embedding table": (Bag(), 750, torch.randint(ROWS, (SAMPLES, 16))),
    }


def main() -> None:
    torch.manual_seed(0)
    print_head("Frozen", "File, MB", "`train`", "Run folder", "`predict`")
    for name, (body, features, inputs) in bodies().items():
        with tempfile.TemporaryDirectory() as folder:
            model, data, run = (Path(folder, file) for file in ("model.onnx", "data.npz", "run"))
            network = nn.Sequential(body, nn.Linear(features, CLASSES))
            torch.onnx.export(network, (inputs[:2],), model, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
            np.savez(data, x=inputs.numpy(), target=np.arange(SAMPLES) % CLASSES)
            options = ["--freeze", "*", "--unfreeze", "1.*", "--steps", 30, "--checkpoint-every", 10, "--out", run]
            peaks = [launch(THREADS, BINARY, "train", model, data, *options).mebibytes]
            peaks.append(launch(THREADS, BINARY, "predict", run / "best.onnx", data).mebibytes)
            stored = sum(file.stat().st_size for file in run.rglob("*") if file.is_file())
            size = model.stat().st_size
            shares = [peaks[0] * 2**20 / size, stored / size, peaks[1] * 2**20 / size]
            print_row(name, round(size / 1e6), *(f"{share:.2f}" for share in shares))


if __name__ == "__main__":
    main()
