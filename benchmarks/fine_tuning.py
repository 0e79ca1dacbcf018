"""Default fine-tuning on a few hundred images, beside a linear probe and fastai. Linux only.

    pip install fastai
    cargo build --release
    python benchmarks/fine_tuning.py --flowers DIR --photos DIR --signs DIR --neu DIR [--size 224]

flowers     lab3/flowers of github.com/daniele-gilio/Machine-Learning-Class: 720 to train on and 240 to test on.
photos-25   TensorFlow's flower_photos, at 25 a class, and tested on 100 others of each.
photos-100  The same at 100 a class.
signs       dataset of github.com/hoanglehaithanh/Traffic-Sign-Detection. Its files are frames of videos, so up to 30
            of a class come from its first half, and up to 30 to test on from its last third.
neu         The folder of NEU-DET's images, whose names give their classes: 50 of each, and 60 others to test on.

onnxfit gets an export of the model with timm's config.json beside it, the training folder, and a seed. Its figure is
that of best.onnx, and its seconds are those of the whole command. The probe is scikit-learn's cross-validated logistic
regression on the untouched model's features. fastai runs its book's recipe: random crops, `aug_transforms` and
`fine_tune`. It and the probe train on all images, of which onnxfit holds out a tenth.
"""

import argparse
import json
import random
import re
import shutil
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from common import BINARY, launch, print_head, print_row
from huggingface_hub import hf_hub_download
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timm.data.transforms_factory import create_transform
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

MODELS = {"resnet18": "resnet18.a1_in1k", "vit-tiny": "vit_tiny_patch16_224.augreg_in21k_ft_in1k"}
CORES = 2
Classes = dict[str, list[Path]]


def in_folders(root: Path) -> Classes:
    def number(path: Path) -> tuple[list[int], str]:
        return [int(digits) for digits in re.findall(r"\d+", path.name)], path.name

    folders = (folder for folder in sorted(root.iterdir()) if folder.is_dir())
    return {f.name: sorted((p for p in f.iterdir() if p.suffix in (".jpg", ".png")), key=number) for f in folders}


def by_file_name(root: Path) -> Classes:
    classes = defaultdict(list)
    for path in sorted(root.rglob("*.jpg")):
        classes[path.stem.rpartition("_")[0]].append(path)
    return classes


def drawn(classes: Classes, train: int, test: int, seed: int) -> tuple[Classes, Classes]:
    chosen = {name: random.Random(seed).sample(files, train + test) for name, files in classes.items()}
    return {name: files[:train] for name, files in chosen.items()}, {n: files[train:] for n, files in chosen.items()}


def early_and_late(classes: Classes, most: int, seed: int) -> tuple[Classes, Classes]:
    def some(files: list[Path]) -> list[Path]:
        return random.Random(seed).sample(files, min(most, len(files)))

    early = {name: some(files[: len(files) // 2]) for name, files in classes.items()}
    return early, {name: some(files[-len(files) // 3 :]) for name, files in classes.items()}


def data_sets(args: argparse.Namespace, seed: int) -> dict[str, tuple[Classes, Classes]]:
    found = {}
    if args.flowers:
        found["flowers"] = in_folders(args.flowers / "train"), in_folders(args.flowers / "test")
    if args.photos:
        found |= {f"photos-{each}": drawn(in_folders(args.photos), each, 100, seed) for each in (25, 100)}
    if args.signs:
        found["signs"] = early_and_late(in_folders(args.signs), 30, seed)
    if args.neu:
        found["neu"] = drawn(by_file_name(args.neu), 50, 60, seed)
    return found


def written(classes: Classes, folder: Path) -> Path:
    for name, files in classes.items():
        (folder / name).mkdir(parents=True)
        for file in files:
            shutil.copy(file, folder / name)
    return folder


def size_option(name: str, size: int) -> dict[str, Any]:
    return {"img_size": size} if name.startswith("vit") else {}


def exported(name: str, size: int, folder: Path) -> Path:
    """As users export: in eval mode, for one image, so that BatchNorm is folded away."""
    folder.mkdir(parents=True)
    model = timm.create_model(name, pretrained=True, **size_option(name, size)).eval()
    torch.onnx.export(model, (torch.zeros(1, 3, size, size),), folder / "model.onnx", verbose=False)
    shutil.copy(hf_hub_download(f"timm/{name}", "config.json"), folder)
    return folder / "model.onnx"


def with_probe(name: str, size: int, train: Path, test: Path) -> float:
    model = timm.create_model(name, pretrained=True, num_classes=0, **size_option(name, size)).eval()
    stated: Any = model.pretrained_cfg
    transform = create_transform(size, **{key: stated[key] for key in ("mean", "std", "crop_pct", "interpolation")})

    def features(folder: Path) -> tuple[torch.Tensor, list[int]]:
        images = ImageFolder(folder, transform)
        with torch.inference_mode():
            return torch.cat([model(batch) for batch, _ in DataLoader(images, 32)]), images.targets

    probe = make_pipeline(StandardScaler(), LogisticRegressionCV(Cs=np.logspace(-3, 2, 6), max_iter=300))
    return float(probe.fit(*features(train)).score(*features(test)))


def with_fastai(name: str, size: int, train: Path, test: Path, epochs: int, seed: int) -> tuple[float, float]:
    """The accuracy, and the seconds of training."""
    # fastai imports this for activations that the recipe does not use, and PyTorch no longer has it.
    vars(torch.jit).setdefault("script", lambda function: function)
    from fastai.vision import all as fastai

    fastai.set_seed(seed)
    start = time.perf_counter()
    files = fastai.get_image_files(train)
    block = fastai.DataBlock(
        blocks=(fastai.ImageBlock, fastai.CategoryBlock),
        splitter=lambda items: (list(range(len(items))), [0, 1]),
        get_y=fastai.parent_label,
        item_tfms=fastai.RandomResizedCrop(size, min_scale=0.5),
        batch_tfms=fastai.aug_transforms(),
    )
    # Its own batch size of 64 would leave the smallest set one step for each epoch.
    loaders = block.dataloaders(files, bs=16 if len(files) < 500 else 32, num_workers=0)
    learner = fastai.vision_learner(loaders, name, **size_option(name, size))
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(epochs)
        seconds = time.perf_counter() - start
        scores, labels = learner.get_preds(dl=loaders.test_dl(fastai.get_image_files(test), with_labels=True))
    return float((scores.argmax(dim=1) == labels).double().mean()), seconds


def with_onnxfit(model: Path, train: Path, test: Path, run: Path, seed: int) -> tuple[float, float]:
    training = launch(CORES, BINARY, "train", model, train, "--out", run, "--seed", seed)
    scoring = launch(CORES, BINARY, "eval", run / "best.onnx", test, "--json")
    shutil.rmtree(run)
    return json.loads(scoring.output)["accuracy"], training.seconds


def print_means(*names: str, rows: list[list[float]]) -> None:
    probe, theirs, their_seconds, ours, our_seconds = np.mean(rows, axis=0)
    print_row(*names, f"{probe:.1%}", f"{theirs:.1%}", f"{ours:.1%}", f"{their_seconds:.1f}", f"{our_seconds:.1f}")


def compare(args: argparse.Namespace, folder: Path) -> None:
    sets = defaultdict(list)
    for seed in range(args.seeds):
        for data, (train, test) in data_sets(args, seed).items():
            place = folder / f"{data}-{seed}"
            sets[data].append((written(train, place / "train"), written(test, place / "test")))
    print_head("Model", "Data", "Probe", "fastai", "onnxfit", "fastai's seconds", "onnxfit's seconds")
    everything = []
    for short, name in MODELS.items():
        model = exported(name, args.size, folder / short)
        for data, draws in sets.items():
            rows = [
                [
                    with_probe(name, args.size, *parts),
                    *with_fastai(name, args.size, *parts, args.epochs, seed),
                    *with_onnxfit(model, *parts, folder / "run", seed),
                ]
                for seed, parts in enumerate(draws)
            ]
            print_means(short, data, rows=rows)
            everything += rows
    print_means("Mean", "", rows=everything)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option in ("--flowers", "--photos", "--signs", "--neu"):
        parser.add_argument(option, type=Path, metavar="DIR")
    parser.add_argument("--size", type=int, default=224, help="of the images, in pixels")
    parser.add_argument("--epochs", type=int, default=4, help="of fastai's fine_tune, after its frozen one")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if not data_sets(args, 0):
        parser.error("give the folder of at least one data set")
    warnings.simplefilter("ignore")
    torch.set_num_threads(CORES)
    with tempfile.TemporaryDirectory() as folder:
        compare(args, Path(folder))


if __name__ == "__main__":
    main()
