"""Inference and training sessions."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

from numpy.typing import ArrayLike

from . import _native
from ._arrays import Arrays
from ._builder import Builder
from ._models import Model, Path
from ._optimizers import Optimizer

Returned: TypeAlias = Literal["all", "final", "sum"] | int
Anchors: TypeAlias = Mapping[str, Returned] | Iterable[str]


def gradient_of(value: str) -> str:
    """The name that anchors the gradient of the loss with respect to a value."""
    return f"gradient({value})"


def anchor_dict(anchors: Anchors) -> dict[str, Returned]:
    """Anchors that are only named return all their values."""
    if isinstance(anchors, Mapping):
        return dict(anchors)
    return dict.fromkeys([anchors] if isinstance(anchors, str) else anchors, "all")


def settings(
    anchors: Anchors = (),
    batches_per_step: int = 1,
    accumulate: int = 1,
    clip_norm: float = 0.0,
    seed: int = 0,
    device: str = "cpu",
    precision: str = "f32",
    threads: int | None = None,
    passes: str | Mapping[str, bool] = "all",
) -> dict[str, Any]:
    """A session's options, as the native library takes them."""
    return {
        "anchors": list(anchor_dict(anchors).items()),
        "batches_per_step": batches_per_step,
        "accumulate": accumulate,
        "clip_norm": clip_norm,
        "seed": seed,
        "device": device,
        "precision": precision,
        "threads": threads,
        "passes": passes if isinstance(passes, str) else "all",
        "switched": [] if isinstance(passes, str) else list(passes.items()),
    }


class Session:
    """A graph on a device, with its own copy of the weights. It trains if it has an optimizer."""

    def __init__(
        self,
        graph: Builder | Model,
        optimizer: Optimizer | None = None,
        *,
        anchors: Anchors = (),
        batches_per_step: int = 1,
        accumulate: int = 1,
        clip_norm: float = 0.0,
        seed: int = 0,
        device: str = "cpu",
        precision: Literal["f32", "bf16"] = "f32",
        threads: int | None = None,
        passes: Literal["all", "minimal", "none"] | Mapping[str, bool] = "all",
    ) -> None:
        """Checks the graph. It is compiled by the first `run`, or by `prepare`.

        `anchors` names the values and gradients that a run returns, each as "all", "final", "sum", or a number N for
        every Nth batch. By default they are the outputs and the loss. With `batches_per_step` or `accumulate` above
        1, inputs have leading axes of those sizes. `passes` is a level, or switches single passes on or off:
        `dead_code`, `fold_constants`, `simplify` and `common_subexpressions`. `device` is "cpu", "gpu", "gpu:N", or the
        slow "reference".
        """
        builder = graph if isinstance(graph, Builder) else Builder(graph)
        self._settings = settings(
            anchors, batches_per_step, accumulate, clip_norm, seed, device, precision, threads, passes
        )
        self._native = _native.Session(builder._native, optimizer._settings() if optimizer else None, self._settings)

    def prepare(self, inputs: Mapping[str, ArrayLike] | None = None) -> None:
        """Compiles now what a run on inputs of these shapes would. Inputs of a fixed shape can be left out."""
        self._native.prepare(inputs or {})

    def run(self, inputs: Mapping[str, ArrayLike] | None = None) -> Arrays:
        """Runs one step, and gives the anchors. They hold the values from before each update, and never change."""
        return self._native.run(inputs or {})

    @property
    def compilations(self) -> int:
        """How often the graph has been compiled: normally once for each set of input shapes."""
        return self._native.compilations()

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """Changes the hyperparameters without compiling again. Another rule is compiled, and starts with no state."""
        self._native.set_optimizer(optimizer._settings())

    def read_weights(self) -> Arrays:
        """A copy of the current weights and running statistics."""
        return self._native.read_weights()

    def write_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replaces some of the weights, or none if one does not fit. The optimizer keeps its state."""
        self._native.write_weights(weights)

    def optimizer_state(self) -> Arrays:
        """All but the weights that later updates depend on. With both, another session goes on to the same bytes."""
        return self._native.optimizer_state()

    def load_optimizer_state(self, state: Mapping[str, ArrayLike]) -> None:
        """Takes over what `optimizer_state` gave, or nothing if it does not fit. The hyperparameters stay."""
        self._native.load_optimizer_state(state)

    def reset_weights(self) -> None:
        """Goes back to the first weights, and starts the optimizer's state and the random numbers anew."""
        self._native.reset_weights()

    def to_builder(self) -> Builder:
        """The graph that the session was made from, with the current weights."""
        return Builder._around(self._native.to_builder())

    def save(self, path: Path) -> None:
        """Saves the model with the current weights."""
        self.to_builder().save(path)
