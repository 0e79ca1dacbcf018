"""Scores and CPU time of runs on masks, or on pairs that are made from photographs. Other options go to `train`.

python benchmarks/pixels.py masks resnet18.onnx CamVid/
python benchmarks/pixels.py noise photos/
python benchmarks/pixels.py upscale photos/
"""

import argparse
import resource
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from common import BINARY
from PIL import Image

PARTS = {"train": 200, "val": 40}
NOISE = 25


def degraded(clean: Image.Image, how: str, random: np.random.Generator) -> Image.Image:
    if how == "upscale":
        return clean.resize((clean.width // 2, clean.height // 2), Image.Resampling.BICUBIC)
    levels = np.array(clean) + random.normal(0, NOISE, (clean.height, clean.width, 3))
    return Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))


def make_pairs(photos: Path, how: str, root: Path) -> None:
    random, files = np.random.default_rng(0), sorted(photos.rglob("*.jpg"))
    order = iter(random.permutation(len(files)))
    for part, count in PARTS.items():
        for number in range(count):
            photo = Image.open(files[next(order)]).convert("RGB")
            clean = photo.crop((0, 0, photo.width // 2 * 2, photo.height // 2 * 2))
            for folder, image in (("input", degraded(clean, how, random)), ("target", clean)):
                (root / part / folder).mkdir(parents=True, exist_ok=True)
                image.save(root / part / folder / f"{number}.png", compress_level=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["masks", "noise", "upscale"])
    parser.add_argument("paths", nargs="+", type=Path, help="[MODEL] DATA for masks, or else a folder of photographs")
    parser.add_argument("--out", type=Path, help="keep the run folder here")
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        paths = arguments.paths
        if arguments.kind != "masks":
            paths = [Path(folder, "pairs")]
            make_pairs(arguments.paths[0], arguments.kind, paths[0])
        run = arguments.out or Path(folder, "run")
        subprocess.run([BINARY, "train", *paths, "--out", run, "--threads", "1", *options], check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"CPU seconds: {usage.ru_utime + usage.ru_stime:.0f}")


if __name__ == "__main__":
    main()
