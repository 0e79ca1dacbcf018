"""Measures the data loader beside PyTorch's and WebDataset's, on photographs and on data that it makes.

    cargo build --release --bin onnxfit --example dump
    python benchmarks/loader.py SCRATCH [images] [rows] [memory] [sorted] --photos FOLDER

FOLDER has a folder of JPEG files for each class, and is too large to cache. The loader's times are whole runs, opening
and indexing included. Those of training are of one epoch. The peers' imports and set-up are not timed. The sides take
turns, and each figure is the best of the repeats. Linux only.
"""

import gzip
import io
import json
import os
import shutil
import struct
import subprocess
import tarfile
import time
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import webdataset
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_jpeg, read_file
from torchvision.transforms import v2

ONNXFIT = Path(__file__).parents[1] / "target/release/onnxfit"
DUMP = ONNXFIT.parent / "examples/dump"
FASHION = Path("/usr/share/datasets/fashion-mnist")
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
BATCH, SHARD_ROWS, WIDTH = 64, 10_000, 32
# The least area of a random crop: torchvision's default, and that of `--augment crop`.
LEAST_AREA, LEAST_AREA_IN_TRAINING = 0.08, 0.3


def dump(data: Path, **settings: Any) -> Any:
    settings = {"shuffle": True, "count_only": True, "batch_size": BATCH} | settings
    return json.loads(subprocess.run([DUMP, data, json.dumps(settings)], stdout=subprocess.PIPE, check=True).stdout)


def our_rate(data: Path, **settings: Any) -> float:
    report = dump(data, **settings)
    return float(report["samples"] / report["seconds"])


def peer_rate(batches: Callable[[], Iterable[Any]]) -> float:
    loader = batches()
    start = time.perf_counter()
    samples = sum(len(batch[1]) for batch in loader)
    return samples / (time.perf_counter() - start)


def compare(title: str, options: Namespace, contenders: Callable[[int], dict[str, Callable[[], float]]]) -> None:
    """Prints samples a second on each number of cores. The first contender is ours."""
    allowed = sorted(os.sched_getaffinity(0))
    for cores in [count for count in options.cores if count <= len(allowed)]:
        os.sched_setaffinity(0, allowed[:cores])
        runs = contenders(cores)
        best = np.max([[run() for run in runs.values()] for _ in range(options.repeats)], axis=0)
        figures = [f"{name} {rate:,.0f}/s ({best[0] / rate:.2f}x)" for name, rate in zip(runs, best, strict=True)]
        print(f"{title}, {cores} core(s): {', '.join(figures)}", flush=True)
    os.sched_setaffinity(0, allowed)


def workers(cores: int) -> int:
    """On one core, a worker process would only add copying."""
    return 0 if cores == 1 else cores


def tuned_torchvision(folder: Path, cores: int) -> Iterator[Any]:
    """libjpeg-turbo straight to tensors, resizing in bytes, and normalising each batch into one buffer."""
    augment = v2.Compose([v2.RandomResizedCrop(224, (LEAST_AREA, 1)), v2.RandomHorizontalFlip()])
    data = ImageFolder(folder, augment, loader=lambda path: decode_jpeg(read_file(path), ImageReadMode.RGB))
    buffer = torch.zeros(BATCH, 3, 224, 224)
    mean, scale = torch.tensor(MEAN).view(3, 1, 1) * 255, 1 / (torch.tensor(STD).view(3, 1, 1) * 255)
    loader = DataLoader(data, BATCH, shuffle=True, num_workers=workers(cores))
    return ((buffer[: len(y)].copy_(x).sub_(mean).mul_(scale), y) for batches in [loader] for x, y in batches)


def stock_torchvision(folder: Path, cores: int, least_area: float = LEAST_AREA) -> Any:
    steps = [transforms.RandomResizedCrop(224, (least_area, 1)), transforms.RandomHorizontalFlip()]
    data = ImageFolder(folder, transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)]))
    return DataLoader(data, BATCH, shuffle=True, num_workers=workers(cores))


def trivial_model(folder: Path) -> Any:
    """It does little, but as in a real one a convolution reads every pixel, forward and backward."""
    nn, classes = torch.nn, sum(path.is_dir() for path in folder.iterdir())
    return nn.Sequential(
        nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, classes)
    )


def stock_training(folder: Path, cores: int) -> Iterator[Any]:
    model, loader = trivial_model(folder), stock_torchvision(folder, cores, LEAST_AREA_IN_TRAINING)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(batch: Any) -> Any:
        optimizer.zero_grad()
        torch.autograd.backward(torch.nn.functional.cross_entropy(model(batch[0]), batch[1]))
        optimizer.step()
        return batch

    return (step(batch) for batches in [loader] for batch in batches)


def our_training_rate(model: Path, folder: Path, cores: int) -> float:
    out = model.parent / "run"
    shutil.rmtree(out, ignore_errors=True)
    options = f"--epochs 1 --batch-size {BATCH} --optimizer sgd --lr 0.01 --val none --augment crop,mirror"
    options += f" --resize crop --normalize imagenet --threads 1 --loader-threads {cores}"
    subprocess.run([ONNXFIT, "train", model, folder, "--out", out, *options.split()], capture_output=True, check=True)
    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    return len(ImageFolder(folder)) / float(last["seconds"])


def jpegs(options: Namespace) -> None:
    folder, model = options.photos, options.scratch / "trivial.onnx"
    pipeline = {"height": 224, "width": 224, "resize": "crop", "crop_fraction": 1, "filter": "bilinear"}
    pipeline |= {"channels": "rgb", "layout": "nchw", "mean": MEAN, "std": STD}
    pipeline["augment"] = {"min_crop_area": LEAST_AREA, "flip": True}
    # So that no side waits for the disk.
    for path, _ in ImageFolder(folder).samples:
        Path(path).read_bytes()
    compare(
        "JPEG to a random 224 crop",
        options,
        lambda cores: {
            "onnxfit": partial(our_rate, folder, pipeline=pipeline, threads=cores),
            "tuned torchvision": partial(peer_rate, partial(tuned_torchvision, folder, cores)),
            "stock DataLoader": partial(peer_rate, partial(stock_torchvision, folder, cores)),
        },
    )
    torch.onnx.export(trivial_model(folder).eval(), (torch.zeros(1, 3, 224, 224),), model, verbose=False)
    compare(
        "With a trivial model's step",
        options,
        lambda cores: {
            "onnxfit train": partial(our_training_rate, model, folder, cores),
            "stock DataLoader and PyTorch": partial(peer_rate, partial(stock_training, folder, cores)),
        },
    )


def make_shards(scratch: Path, form: str, count: int) -> Path:
    """A folder of `count` shards, all links to one, whose rows are a vector and a class."""
    shard, folder = scratch / f"shard.{form}", scratch / f"{form}-{count}"
    x = np.random.default_rng(0).random((SHARD_ROWS, WIDTH), np.float32)
    if form == "parquet" and not shard.exists():
        vectors = pa.FixedSizeListArray.from_arrays(x.ravel(), WIDTH)
        pq.write_table(pa.table({"x": vectors, "label": np.arange(SHARD_ROWS) % 10}), shard)
    elif not shard.exists():
        with tarfile.open(shard, "w") as archive:
            for row, vector in enumerate(x):
                array = io.BytesIO()
                np.save(array, vector)
                for extension, contents in [("npy", array.getvalue()), ("cls", b"%d" % (row % 10))]:
                    info = tarfile.TarInfo(f"{row:06}.{extension}")
                    info.size = len(contents)
                    archive.addfile(info, io.BytesIO(contents))
    if not folder.exists():
        folder.mkdir()
        for index in range(count):
            (folder / f"{index:04}.{form}").hardlink_to(shard)
    return folder


class ParquetRows(IterableDataset):  # type: ignore[misc,unused-ignore,type-arg]
    """Decodes each shard by columns with PyArrow, and yields its rows in a random order."""

    def __init__(self, folder: Path) -> None:
        self.files = sorted(folder.iterdir())

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        for file in self.files[worker.id :: worker.num_workers] if worker else self.files:
            table = pq.read_table(file, use_threads=False)
            x = table["x"].combine_chunks().flatten().to_numpy().reshape(-1, WIDTH).copy()
            labels = table["label"].to_numpy()
            yield from ((x[row], labels[row]) for row in np.random.permutation(len(x)))


def parquet_loader(folder: Path, cores: int) -> Any:
    return DataLoader(ParquetRows(folder), BATCH, num_workers=workers(cores))


def web_dataset(folder: Path, cores: int) -> Any:
    shards = webdataset.WebDataset([str(file) for file in folder.iterdir()], shardshuffle=100)
    batches = shards.shuffle(1000).decode().to_tuple("npy", "cls").batched(BATCH)
    return DataLoader(batches, None, num_workers=workers(cores))


def rows(options: Namespace) -> None:
    for form, count, name, peer in [
        ("tar", 2, "WebDataset", web_dataset),
        ("parquet", 20, "DataLoader", parquet_loader),
    ]:
        folder = make_shards(options.scratch, form, count)

        def contenders(cores: int, folder: Path = folder, name: str = name, peer: Any = peer) -> Any:
            ours = partial(our_rate, folder, threads=workers(cores))
            return {"onnxfit": ours, name: partial(peer_rate, partial(peer, folder, cores))}

        compare(f"{form} rows", options, contenders)


def memory(options: Namespace) -> None:
    """Even the smaller sets are above 32 MiB, below which the loader would keep all of the data.

    The consumer is slower than the loader, as training is, so that every buffer fills up.
    """
    for form, count, step_micros in [("tar", 4, 1500), ("parquet", 40, 100)]:
        folders = (make_shards(options.scratch, form, count * factor) for factor in (1, 10))
        small, large = (dump(folder, threads=1, step_micros=step_micros) for folder in folders)
        peaks = [f"{run['samples']:,} rows {run['peak_kib'] / 1024:.1f} MiB" for run in (small, large)]
        print(f"{form} peak memory: {', '.join(peaks)} ({large['peak_kib'] / small['peak_kib'] - 1:+.1%})", flush=True)


def fashion(part: str) -> tuple[Any, Any]:
    def read(name: str, offset: int) -> Any:
        return np.frombuffer(gzip.decompress((FASHION / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8)[offset:]

    return read("images-idx3", 16).reshape(-1, 784).copy(), read("labels-idx1", 8).copy()


def accuracy_after_an_epoch(order: Any, seed: int, train: tuple[Any, Any], test: tuple[Any, Any]) -> float:
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(784, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    batches = torch.split(torch.as_tensor(order), 128)
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 0.2 * (1 - step / len(batches))
        optimizer.zero_grad()
        logits = model(train[0][batch] / 255)
        torch.autograd.backward(torch.nn.functional.cross_entropy(logits, train[1][batch].long()))
        optimizer.step()
    return float((model(test[0] / 255).argmax(1) == test[1]).float().mean())


def sorted_classes(options: Namespace) -> None:
    """Trains one model on Fashion-MNIST sorted by class, in the loader's order and in others."""
    images, labels = fashion("train")
    by_class = np.argsort(labels, kind="stable")
    images, labels = images[by_class], labels[by_class]
    folder = options.scratch / "sorted"
    folder.mkdir(exist_ok=True)
    (folder / "images-idx2-ubyte").write_bytes(struct.pack(">3I", 0x802, *images.shape) + images.tobytes())
    (folder / "labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, len(labels)) + labels.tobytes())
    orders: dict[str, Callable[[int], Any]] = {
        "onnxfit": lambda seed: [int(at.split()[-1]) for at in dump(folder, seed=seed, count_only=False)["origins"]],
        "full shuffle": lambda seed: np.random.default_rng(seed).permutation(len(labels)),
        "file order": lambda _: np.arange(len(labels)),
    }
    train, test = ((torch.from_numpy(x), torch.from_numpy(y)) for x, y in [(images, labels), fashion("t10k")])
    for name, order in orders.items():
        scores = [accuracy_after_an_epoch(order(seed), seed, train, test) for seed in range(options.repeats)]
        print(f"sorted by class, {name}: accuracy {np.mean(scores):.2%} ({min(scores):.2%} to {max(scores):.2%})")


def main() -> None:
    parts = {"images": jpegs, "rows": rows, "memory": memory, "sorted": sorted_classes}
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    if "images" in options.parts and not options.photos:
        parser.error("the part `images` needs --photos")
    options.scratch.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for part in options.parts:
        parts[part](options)


if __name__ == "__main__":
    main()
