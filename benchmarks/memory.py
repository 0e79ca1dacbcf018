"""What `--memory-limit` costs: ResNet-18 at 224x224 and batch 256, on a folder of JPEGs. Linux only.

    cargo build --release
    python benchmarks/memory.py

The limits take turns. Each run has default options, validation and a closing checkpoint, and must save the same bytes.
"""

import argparse
import resource
import statistics
import tempfile
from pathlib import Path

import numpy as np
from common import BINARY, launch, print_head, print_row, seconds_per_step
from PIL import Image
from workloads import WORKLOADS, export

WORKLOAD = WORKLOADS["resnet18-224"]
BATCH_SIZE = 256


def prepare(folder: Path, steps: int) -> None:
    """The model, and enough images for so many whole batches once a tenth is held out."""
    export(WORKLOAD.model(), WORKLOAD.sample_shape, folder / "model.onnx")
    random = np.random.default_rng(0)
    for number in range(steps * BATCH_SIZE * 9 // 8):
        path = folder / "photos" / str(number % 10) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize((340, 256)).save(path)


def measure(folder: Path, limit: str, steps: int, cores: int) -> tuple[list[float], bytes]:
    """The peak MiB, the seconds of a step and the CPU seconds of the process; and the saved model."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with tempfile.TemporaryDirectory() as name:
        run, options = Path(name), ["--batch-size", BATCH_SIZE, "--steps", steps]
        options += [] if limit == "none" else ["--memory-limit", limit]
        process = launch(cores, BINARY, "train", folder / "model.onnx", folder / "photos", "--out", run, *options)
        cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        return [process.mebibytes, seconds_per_step(run, 1), cpu_seconds], (run / "last.onnx").read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--limits", nargs="+", default=["none", "3GiB", "2GiB"])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cores", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        prepare(Path(name), args.steps)
        rounds = [
            [measure(Path(name), limit, args.steps, args.cores) for limit in args.limits] for _ in range(args.rounds)
        ]
    assert len({model for runs in rounds for _, model in runs}) == 1, "the saved models differ"
    print_head("Limit", "Peak, MiB", "Step, s (range)", "CPU time of the run, s")
    for limit, runs in zip(args.limits, zip(*rounds, strict=True), strict=True):
        peaks, steps, cpu_seconds = zip(*(figures for figures, _ in runs), strict=True)
        step = f"{statistics.median(steps):.1f} ({min(steps):.1f} to {max(steps):.1f})"
        print_row(limit, f"{max(peaks):,.0f}", step, f"{statistics.median(cpu_seconds):.1f}")


if __name__ == "__main__":
    main()
