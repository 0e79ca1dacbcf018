"""Running the command, reading its logs, and printing tables."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BINARY = os.environ.get("ONNXFIT_BIN", str(Path(__file__).parents[1] / "target/release/onnxfit"))

# Linux counts a parent's memory in its child's peak, so a small process stands between this one and the command.
LAUNCHER = """
import os, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime)
sys.exit(status != 0)
"""


@dataclass
class Process:
    seconds: float
    mebibytes: float
    output: str
    cpu_seconds: float


def launch(cores: int, *command: object) -> Process:
    """Runs a command on so many cores."""
    words = [str(word) for word in command]
    done = subprocess.run([sys.executable, "-S", "-c", LAUNCHER, str(cores), *words], capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr}")
    output, _, usage = done.stdout.rstrip().rpartition("\n")
    seconds, mebibytes, cpu_seconds = map(float, usage.split())
    return Process(seconds, mebibytes, output, cpu_seconds)


def train_rows(run: Path) -> list[dict[str, Any]]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["kind"] == "train"]


def seconds_per_step(run: Path, first_step: int) -> float:
    first, *_, last = (row for row in train_rows(run) if row["step"] >= first_step)
    return float((last["seconds"] - first["seconds"]) / (last["step"] - first["step"]))


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_head(*columns: str) -> None:
    print_row(*columns)
    print(f"{'|---' * len(columns)}|")
