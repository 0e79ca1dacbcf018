"""Checks the inner loops of the NEON micro-kernel for spills, and estimates their speed with llvm-mca, on any CPU.

    cargo rustc --release -p onnxfit-kernels --target aarch64-unknown-linux-gnu -- --emit asm
    python benchmarks/neon.py target/aarch64-unknown-linux-gnu/release/deps/onnxfit_kernels-*.s

A loop is the straight run of a turn's multiply-adds, without the prefetches between two turns. llvm-mca takes every
load to hit the first-level cache, so its share of the peak is the most that a real core could reach. It needs LLVM 17
or later for these cores.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from common import print_head, print_row

# The vector multiply-adds that each core can start in a cycle.
CORES = {"neoverse-n1": 2, "neoverse-n2": 2, "neoverse-v1": 4, "neoverse-v2": 4}
TERMS_IN_A_TURN = 4


def tiles(assembly: str) -> Iterator[str]:
    """The body of each instance of the micro-kernel."""
    return (found[1] for found in re.finditer(r"^_\S*4tile4neon\S*:\n(.*?)^\.Lfunc_end", assembly, re.M | re.S))


def loops(function: str) -> Iterator[list[str]]:
    """The instructions of each basic block that has a whole turn's multiply-adds."""
    for block in re.split(r"^\.L\w+:\n|^\t(?:b\.\w+|b|cbn?z|tbn?z)\t.*\n", function, flags=re.M):
        lines = [line.strip() for line in block.splitlines() if line.startswith("\t") and line[1] != "."]
        sums = {line.split()[1] for line in lines if line.startswith("fmla")}
        if sums and count(lines, "fmla") >= TERMS_IN_A_TURN * 4 and count(lines, "fmla") > len(sums):
            yield lines


def count(lines: list[str], pattern: str) -> int:
    return sum(bool(re.match(pattern, line)) for line in lines)


def spills(lines: list[str]) -> int:
    return count(lines, r"(ld|st)\w+\s+[qv]\d.*\[sp")


def share_of_peak(lines: list[str], core: str, program: str) -> float:
    command = [program, "-mtriple=aarch64", f"-mcpu={core}", "-iterations=100"]
    report = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True).stdout
    cycles = int(re.findall(r"Total Cycles:\s+(\d+)", report)[0])
    return 100 * count(lines, "fmla") / CORES[core] / cycles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, help="the assembly")
    parser.add_argument("--llvm-mca", default="llvm-mca", metavar="PROGRAM")
    args = parser.parse_args()
    found = [loop for file in args.files for tile in tiles(file.read_text()) for loop in loops(tile)]
    print(f"{sum(spills(loop) > 0 for loop in found)} of {len(found)} loops spill a vector. The largest tiles:\n")
    print_head("Multiply-adds", "Loads", "Instructions", "Spills", *CORES)
    most = max(count(loop, "fmla") for loop in found)
    for loop in sorted((loop for loop in found if count(loop, "fmla") == most), key=len):
        shares = (f"{share_of_peak(loop, core, args.llvm_mca):.0%}" for core in CORES)
        print_row(most, count(loop, "ld"), len(loop), spills(loop), *shares)


if __name__ == "__main__":
    main()
