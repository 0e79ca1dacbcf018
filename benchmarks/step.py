"""Times a training step of `onnxfit train` beside the fastest mode of PyTorch, taking turns. Linux only.

    cargo build --release --bins --examples
    python benchmarks/step.py [MODEL ...]

Both sides train the same weights on the same batches, by SGD with momentum. A time is the mean step after a warm-up,
and the median of the rounds. onnxfit's comes from its metrics.jsonl, so it includes the loader and the runner, which
share the cores that compute. PyTorch's is that of a bare loop with a fused optimizer, in whichever mode is fastest.
Memory is the peak of a whole process. The share of the peak counts a convolution's multiply-adds as it is defined, so
skipped padding and Winograd's savings can take it past 100%.

With `--device gpu`, onnxfit takes that GPU and PyTorch its own accelerator, in float32 with TF32 off. Both upload each
batch. Where PyTorch has no accelerator, its column is left empty.
"""

import argparse
import itertools
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from common import BINARY, launch, print_head, print_row, seconds_per_step
from torch import nn
from workloads import LR, MOMENTUM, PLAIN_SGD, WORKLOADS, Workload, files_of

WARM_UP_STEPS, LEAST_STEPS = 2, 2
ONLY_AT_THE_END = ["--val", "none", "--eval-every", "0", "--checkpoint-every", "0"]
# What holds onnxfit, and each library under PyTorch, to AVX2.
AVX2 = {
    "ONNXFIT_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def torch_steps(workload: Workload, mode: str, precision: str, device: str = "cpu") -> Iterator[None]:
    """Takes a step for each item."""
    model, data = workload.model().to(device), workload.data()
    inputs, targets = (torch.from_numpy(data.pop(name)) for name in ("input", "target"))
    if "channels-last" in mode:
        model = model.to(memory_format=torch.channels_last)
        inputs = inputs.to(memory_format=torch.channels_last)
    if device == "cuda":
        inputs, targets = inputs.pin_memory(), targets.pin_memory()
    optimizer = torch.optim.SGD(model.parameters(), lr=LR, momentum=MOMENTUM, fused=True)
    forward = torch.compile(model) if "compiled" in mode else model
    for start in itertools.cycle(range(0, len(inputs), workload.batch_size)):
        batch = slice(start, start + workload.batch_size)
        optimizer.zero_grad()
        x, y = (tensor[batch].to(device, non_blocking=True) for tensor in (inputs, targets))
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = nn.functional.cross_entropy(forward(x), y)
        torch.autograd.backward(loss)
        optimizer.step()
        yield


def warmed_up(steps: Iterator[None]) -> Iterator[None]:
    for _ in range(WARM_UP_STEPS):
        next(steps)
    return steps


def time_torch(steps: Iterator[None], seconds: float) -> float:
    """The seconds of one step."""
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or count < LEAST_STEPS:
        next(steps)
        count += 1
    return elapsed / count


def peak_rate(args: argparse.Namespace) -> float:
    """The GFLOP/s of one core."""
    lines = launch(1, Path(BINARY).parent / "examples/peak").output.splitlines()
    rates = {name: float(rate) for name, rate in map(str.split, lines)}
    wanted = "avx2" if args.avx2 else "bf16" if args.precision == "bf16" else "avx512"
    return rates.get(wanted, max(rates.values()))


@dataclass
class Timing:
    seconds: float
    mebibytes: float


def time_onnxfit(files: list[Path], batch_size: int, threads: int, precision: str, steps: int) -> Timing:
    """The time of one step, and the peak memory."""
    warm_up = max(WARM_UP_STEPS, steps // 10)
    options = [*PLAIN_SGD, "--batch-size", batch_size, "--steps", warm_up + steps, "--threads", threads]
    options += [*ONLY_AT_THE_END, "--precision", precision]
    with tempfile.TemporaryDirectory() as run:
        process = launch(threads, BINARY, "train", *files, *options, "--out", run)
        return Timing(seconds_per_step(Path(run), warm_up), process.mebibytes)


def gflop_of_a_step(files: list[Path], batch_size: int) -> float:
    """A profile takes memory to measure the machine, so it has a run of its own."""
    options = [*PLAIN_SGD, *ONLY_AT_THE_END, "--batch-size", batch_size, "--steps", 1, "--threads", 1, "--profile"]
    with tempfile.TemporaryDirectory() as run:
        lines = launch(1, BINARY, "train", *files, *options, "--out", run).output.splitlines()
    milliseconds, _, rate, _ = next(line for line in lines if line.endswith(" all")).split()
    return float(milliseconds) / 1e3 * float(rate)


def compare(name: str, folder: Path, peak: float, args: argparse.Namespace) -> None:
    """Prints a model's rows of the table."""
    workload, files = WORKLOADS[name], files_of(name, folder)
    loops = {mode: warmed_up(torch_steps(workload, mode, args.precision)) for mode in workload.modes(args.compile)}
    gflop = gflop_of_a_step(files, workload.batch_size)
    for threads in args.threads:
        torch.set_num_threads(threads)
        trials = {mode: time_torch(loop, args.seconds) for mode, loop in loops.items()}
        fastest = min(trials, key=trials.__getitem__)
        steps = max(LEAST_STEPS, round(2 * args.seconds / trials[fastest]))
        ours, theirs = [], []
        for _ in range(args.rounds):
            ours.append(time_onnxfit(files, workload.batch_size, threads, args.precision, steps))
            theirs.append(time_torch(loops[fastest], args.seconds))

        our_step, their_step = statistics.median(our.seconds for our in ours), statistics.median(theirs)
        ratios = [their / our.seconds for their, our in zip(theirs, ours, strict=True)]
        their_memory = "-"
        if not args.no_memory and threads == args.threads[-1]:
            alone = ["--threads", threads, "--precision", args.precision, "--torch-alone", fastest]
            their_memory = f"{launch(threads, sys.executable, __file__, name, *alone).mebibytes:.0f}"
        print_row(
            f"{name}, {workload.batch_size}",
            threads,
            f"{1e3 * our_step:.2f}",
            f"{1e3 * their_step:.2f} ({fastest})",
            f"{their_step / our_step:.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{gflop / our_step / (threads * peak):.0%}",
            f"{max(our.mebibytes for our in ours):.0f}",
            their_memory,
        )


def time_on_accelerator(steps: Iterator[None], count: int) -> float:
    torch.accelerator.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        next(steps)
    torch.accelerator.synchronize()
    return (time.perf_counter() - start) / count


def compare_on_gpu(name: str, folder: Path, args: argparse.Namespace) -> None:
    """Prints a model's row. A profile makes the host wait for the GPU, so it has a run of its own."""
    workload, files = WORKLOADS[name], files_of(name, folder)

    def train(steps: int, *more: object) -> tuple[float, str]:
        options = [*PLAIN_SGD, *ONLY_AT_THE_END, "--batch-size", workload.batch_size, "--device", args.device, *more]
        with tempfile.TemporaryDirectory() as run:
            length = ["--steps", WARM_UP_STEPS + steps, "--out", run]
            process = launch(os.cpu_count() or 1, BINARY, "train", *files, *options, *length)
            return seconds_per_step(Path(run), WARM_UP_STEPS), process.output

    trial, profile = train(LEAST_STEPS, "--profile")
    steps, loops = max(LEAST_STEPS, round(args.seconds / trial)), {}
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
        modes = workload.modes(args.compile)
        loops = {mode: warmed_up(torch_steps(workload, mode, "f32", accelerator.type)) for mode in modes}
    ours, theirs = [], []
    for _ in range(args.rounds):
        ours.append(train(steps)[0])
        theirs.append(min((time_on_accelerator(loop, steps) for loop in loops.values()), default=0.0))
    our_step, their_step = statistics.median(ours), statistics.median(theirs)
    beside = [f"{1e3 * their_step:.2f}", f"{their_step / our_step:.2f}"] if loops else ["-", "-"]
    counts = re.findall(r"(\d+) (?:dispatches|MiB)", profile)
    print_row(f"{name}, {workload.batch_size}", f"{1e3 * our_step:.2f}", *beside, *counts)


def table_on_cpu(folder: Path, args: argparse.Namespace) -> None:
    peak = peak_rate(args)
    print(f"One core peaks at {peak:.0f} GFLOP/s.\n")
    times = ["onnxfit, ms", "PyTorch, ms (mode)", "Times as fast (range of rounds)"]
    print_head("Model, batch", "Threads", *times, "Share of the peak", "onnxfit, MiB", "PyTorch, MiB")
    for name in args.models:
        compare(name, folder, peak, args)
    if not args.no_memory:
        idle = launch(1, sys.executable, "-c", "import torch")
        print(f"\nImporting PyTorch {torch.__version__} alone takes {idle.mebibytes:.0f} MiB.")


def table_on_gpu(folder: Path, args: argparse.Namespace) -> None:
    print(launch(1, BINARY, "devices").output, end="\n\n")
    print_head("Model, batch", "onnxfit, ms", "PyTorch, ms", "Times as fast", "Dispatches", "GPU memory, MiB")
    for name in args.models:
        compare_on_gpu(name, folder, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--device", default="cpu", help="cpu, gpu or gpu:N")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32")
    parser.add_argument("--avx2", action="store_true", help="hold both sides to AVX2")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.7, help="about how long each side is timed in a round")
    parser.add_argument("--compile", action="store_true", help="also try torch.compile")
    parser.add_argument("--no-memory", action="store_true", help="do not measure PyTorch's memory")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the models and data here, and reuse them")
    parser.add_argument("--torch-alone", metavar="MODE", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.models) - set(WORKLOADS):
        parser.error(f"there is no model {', '.join(unknown)}; choose from {', '.join(WORKLOADS)}")
    if args.avx2 and not AVX2.items() <= os.environ.items():
        # PyTorch has read these by now.
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | AVX2)
    if args.torch_alone:
        torch.set_num_threads(args.threads[0])
        warmed_up(torch_steps(WORKLOADS[args.models[0]], args.torch_alone, args.precision))
        return

    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        (table_on_cpu if args.device == "cpu" else table_on_gpu)(folder, args)


if __name__ == "__main__":
    main()
