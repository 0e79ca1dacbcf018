"""A user's own loss and metrics."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat, TypeAlias

from . import _native
from ._arrays import Array
from ._builder import Builder
from ._errors import InputError

#: Takes a builder with the names of the model's output and of the target, and gives the name of the loss.
Loss: TypeAlias = Callable[[Builder, str, str], str]
Score: TypeAlias = Callable[[Array, Array], SupportsFloat]


@dataclass(frozen=True)
class Metric:
    """A function of the model's output and the target, each with a row for every sample of a validation set.

    It is called in the background. `goal` says which way it is better, for `best_by`.
    """

    score: Score
    goal: Literal["higher", "lower"]

    def __post_init__(self) -> None:
        if self.goal not in ("higher", "lower"):
            raise InputError(f"a goal is `higher` or `lower`, not {self.goal!r}")


class Own:
    """What the native library calls."""

    def __init__(self, options: dict[str, Any], metrics: Mapping[str, Metric] | None) -> None:
        """Takes a loss that is a function out of `options`."""
        is_function = not isinstance(options.get("loss"), str | os.PathLike | None)
        self._loss: Loss | None = options.pop("loss") if is_function else None
        for name, metric in (metrics or {}).items():
            if not isinstance(metric, Metric):
                raise InputError(
                    f"say which way `{name}` is better: give onnxfit.Metric(function, 'higher') or 'lower'"
                )
        self.metrics = [(name, metric.goal == "higher", metric.score) for name, metric in (metrics or {}).items()]

    @property
    def build_loss(self) -> Callable[[_native.Builder, str, str], str] | None:
        loss = self._loss
        return None if loss is None else lambda native, output, target: loss(Builder._around(native), output, target)
