"""The models that the benchmarks train, with seeded weights and data."""

import importlib
import itertools
import os
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

CLASSES, LR, MOMENTUM = 10, 1e-3, 0.9
DATA_BYTES = 16 << 20
PLAIN_SGD = f"--optimizer sgd --lr {LR} --momentum {MOMENTUM} --schedule constant --batchnorm keep --head keep".split()


def export(model: nn.Module, sample_shape: tuple[int, ...], path: Path) -> None:
    """Writes a model with a free batch axis, its BatchNorm layers unfolded, and no equal weights merged."""
    import onnx

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.eval(),
            (torch.zeros(2, *sample_shape),),
            path,
            input_names=["input"],
            output_names=["logits"],
            dynamic_axes={"input": {0: "batch"}, "logits": {0: "batch"}},
            dynamo=False,
            do_constant_folding=False,
            keep_initializers_as_inputs=True,
        )
    exported = onnx.load(path)
    del exported.graph.input[1:]
    onnx.save(exported, path)


def mlp() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([784, 512, 512, CLASSES]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def small_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([1, 32, 64]):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, CLASSES))


class Encoder(nn.Module):
    """Two transformer layers of MiniLM's width, and a head on the mean token."""

    def __init__(self, width: int = 384) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for _ in range(2):
            self.layers.append(
                nn.TransformerEncoderLayer(width, 12, 4 * width, dropout=0.0, activation="gelu", batch_first=True)
            )
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.layers(tokens).mean(dim=1))
        return logits


def from_torchvision(name: str, **options: float) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        # Imported late, so that it adds nothing to PyTorch's memory on the other models.
        import torchvision

        model: nn.Module = torchvision.models.get_model(name, num_classes=CLASSES, **options)
        return model

    return build


def vit_tiny() -> nn.Module:
    from torchvision.models import VisionTransformer

    model: nn.Module = VisionTransformer(224, 16, 12, 3, 192, 768, num_classes=CLASSES)
    # It starts at zero, which would make every other gradient zero.
    nn.init.normal_(model.get_parameter("heads.head.weight"), std=0.02)
    return model


class Yolo(nn.Module):
    """All layers of YOLO11n, with a classifier on the means of its boxes and scores in place of a detector's loss."""

    def __init__(self) -> None:
        super().__init__()
        with tempfile.TemporaryDirectory() as settings:
            os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=settings)
            importlib.import_module("ultralytics").settings.update(sync=False)
            tasks = importlib.import_module("ultralytics.nn.tasks")
            layers = tasks.DetectionModel("yolo11n.yaml", nc=CLASSES, verbose=False).model
        self.body, self.levels, self.boxes, self.scores = layers[:-1], layers[-1].f, layers[-1].cv2, layers[-1].cv3
        self.head = nn.Linear(4 * layers[-1].reg_max + CLASSES, CLASSES)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        made = [images]
        for layer in self.body:
            # A layer names its operands by the numbers of earlier layers, or -1 for the last.
            earlier = made[1:] or made
            made.append(layer(earlier[layer.f] if isinstance(layer.f, int) else [earlier[at] for at in layer.f]))
        means = [
            torch.cat([branch(made[1 + level]).mean(dim=(2, 3)) for branch in branches], dim=1)
            for level, *branches in zip(self.levels, self.boxes, self.scores, strict=True)
        ]
        logits: torch.Tensor = self.head(means[0] + means[1] + means[2])
        return logits


@dataclass
class Workload:
    build: Callable[[], nn.Module]
    batch_size: int
    sample_shape: tuple[int, ...]

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build()

    def samples(self, count: int) -> dict[str, Any]:
        random = np.random.default_rng(0)
        inputs = random.standard_normal((count, *self.sample_shape), dtype=np.float32)
        return {"input": inputs, "target": np.arange(count) % CLASSES}

    def data(self) -> dict[str, Any]:
        batch_bytes = 4 * self.batch_size * int(np.prod(self.sample_shape))
        return self.samples(self.batch_size * max(2, DATA_BYTES // batch_bytes))

    def modes(self, compiled: bool) -> list[str]:
        eager = ["contiguous", "channels-last"] if len(self.sample_shape) == 3 else ["contiguous"]
        return eager + [f"{mode}, compiled" for mode in eager if compiled]


WORKLOADS = {
    "mlp": Workload(mlp, 64, (784,)),
    "small-cnn": Workload(small_cnn, 64, (1, 28, 28)),
    "resnet18-64": Workload(from_torchvision("resnet18"), 16, (3, 64, 64)),
    "resnet18-224": Workload(from_torchvision("resnet18"), 16, (3, 224, 224)),
    "resnet34-224": Workload(from_torchvision("resnet34"), 8, (3, 224, 224)),
    "resnet50-224": Workload(from_torchvision("resnet50"), 8, (3, 224, 224)),
    "mobilenetv3-224": Workload(from_torchvision("mobilenet_v3_small"), 16, (3, 224, 224)),
    # An export has no stochastic depth, so neither side has.
    "efficientnet-224": Workload(from_torchvision("efficientnet_b0", stochastic_depth_prob=0.0), 8, (3, 224, 224)),
    "convnext-224": Workload(from_torchvision("convnext_tiny", stochastic_depth_prob=0.0), 8, (3, 224, 224)),
    "yolo11n-320": Workload(Yolo, 8, (3, 320, 320)),
    "vit-tiny-224": Workload(vit_tiny, 8, (3, 224, 224)),
    "transformer": Workload(Encoder, 16, (64, 384)),
    "long-attention": Workload(Encoder, 2, (2048, 384)),
}


def files_of(name: str, folder: Path) -> list[Path]:
    workload, files = WORKLOADS[name], [folder / f"{name}.onnx", folder / f"{name}.npz"]
    if not all(file.exists() for file in files):
        export(workload.model(), workload.sample_shape, files[0])
        np.savez(files[1], **workload.data())
    return files
