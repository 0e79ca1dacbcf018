"""A built graph with its own loss, a reader of its own, two workers, a hook, and a metric scored in the background.

`python examples/five_parts.py runs/wave`. Stop it at any time, and the same command goes on.
"""

import sys

import numpy as np
import onnxfit
from numpy.typing import ArrayLike, NDArray


class Wave(onnxfit.ChunkReader):
    """Points on a sine wave. Each is moved a little, anew in each epoch."""

    def chunk_count(self) -> int:
        return 8

    def read_chunk(self, index: int) -> range:
        return range(64 * index, 64 * (index + 1))

    def decode(self, record: int, random: np.random.Generator) -> dict[str, ArrayLike]:
        x = (record + random.random(1)) / 128 - 2
        return {"x": x, "target": np.sin(2 * x)}


def graph() -> onnxfit.Builder:
    b, random = onnxfit.Builder(), np.random.default_rng(0)
    x, target = (b.input(name, np.float32, [None, 1]) for name in ("x", "target"))
    first, bias, last = (
        b.weight(name, random.uniform(-size, size, shape).astype(np.float32))
        for name, shape, size in [("first", (1, 32), 2), ("bias", (1, 32), 2), ("last", (32, 1), 0.1)]
    )
    b.output(y := b.matmul(b.op("Tanh", b.op("Gemm", x, first, bias)), last))
    # The logarithm of the error's hyperbolic cosine, which forgives outliers.
    b.set_loss(b.op("Log", b.op("Cosh", b.sub(y, target))))
    return b


class HalveTheRate(onnxfit.Hook):
    def before_step(self, run: onnxfit.Run) -> None:
        run.lr = 0.02 * 0.5 ** (run.epoch // 10)


def worst_error(output: NDArray[np.float32], target: NDArray[np.float64]) -> float:
    return float(np.abs(output - target).max())


if __name__ == "__main__":
    result = onnxfit.train(
        graph(),
        Wave(),
        val=onnxfit.Loader(Wave(), 64, seed=1),
        optimizer=onnxfit.Adam(0.02),
        epochs=60,
        workers=2,
        hooks=[HalveTheRate()],
        metrics={"worst_error": onnxfit.Metric(worst_error, "lower")},
        best_by="worst_error",
        out=sys.argv[1] if len(sys.argv) > 1 else "runs/wave",
        resume=True,
    )
    print(result.metrics)
