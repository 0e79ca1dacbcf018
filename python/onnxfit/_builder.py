"""Making and extending ONNX graphs."""

import contextlib
import numbers
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _native
from ._arrays import Array, Arrays, as_array
from ._errors import InputError
from ._models import Model, Path, path_or_bytes


def _stored(name: str, value: ArrayLike) -> Array:
    """Python's floats have no width of their own, and models are nearly always `float32`."""
    array = as_array(name, value)
    return array.astype(np.float32) if array.dtype == np.float64 and not hasattr(value, "dtype") else array


def _attribute(name: str, value: Any) -> _native.Attribute:
    if isinstance(value, _native.Attribute):
        return value
    if isinstance(value, np.ndarray):
        return _native.Attribute("tensor", value)
    if isinstance(value, np.dtype | type):
        return _native.Attribute("dtype", np.empty(0, value))
    is_list = isinstance(value, list | tuple | range)
    items = list(value) if is_list else [value]
    for kind, held in [("int", numbers.Integral), ("float", numbers.Real), ("str", str)]:
        if all(isinstance(item, held) for item in items):
            return _native.Attribute(f"{kind}s", items) if is_list else _native.Attribute(kind, value)
    raise InputError(f"the attribute `{name}` cannot be {value!r}")


class Builder:
    """An ONNX graph in the making, with its loss and the default data of its inputs.

    Values go by their ONNX names, and each method that adds one returns its name. The graph is checked when a
    `Session` takes it or it is saved.
    """

    def __init__(self, model: Model | None = None, *, opset: int | None = None) -> None:
        """Starts from `model` in its own opset, or else from an empty graph in `opset`, which is 18 by default."""
        self._has_loss = False
        if model is None:
            self._native = _native.Builder(18 if opset is None else opset)
            return
        source = path_or_bytes(model)
        self._native = _native.Builder.load(source) if isinstance(source, str) else _native.Builder.from_bytes(source)
        if opset not in (None, self.opset):
            raise InputError(f"the model is in opset {self.opset}, and cannot be changed to {opset}")

    @classmethod
    def _around(cls, native: _native.Builder) -> Self:
        builder = cls()
        builder._native = native
        return builder

    @property
    def opset(self) -> int:
        """The version of the default operator set."""
        return self._native.opset()

    @property
    def inputs(self) -> list[str]:
        """The names of the inputs."""
        return self._native.inputs()

    @property
    def outputs(self) -> list[str]:
        """The names of the outputs."""
        return self._native.outputs()

    def dtype(self, value: str) -> np.dtype[Any]:
        """A value's element type."""
        return self._native.type_of(value)[0].dtype

    def shape(self, value: str) -> tuple[int | None, ...]:
        """A value's shape. An axis is `None` if its size follows from an input's free axis, or from the data."""
        return tuple(self._native.type_of(value)[1])

    def __getstate__(self) -> tuple[bool, tuple[bytes, str, Arrays]]:
        return self._has_loss, self._native.to_parts()

    def __setstate__(self, state: tuple[bool, tuple[bytes, str, Arrays]]) -> None:
        self._has_loss, self._native = state[0], _native.Builder.from_parts(*state[1])

    @contextlib.contextmanager
    def prefix(self, prefix: str) -> Iterator[None]:
        """Puts `prefix/` before the names of what is added within the `with` block."""
        self._native.push_prefix(prefix)
        try:
            yield
        finally:
            self._native.pop_prefix()

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | None]) -> str:
        """Adds an input. An axis of size `None` or -1 can have any size."""
        return self._native.input(name, np.dtype(dtype).name, [-1 if size is None else size for size in shape])

    def input_with_default(self, name: str, data: ArrayLike) -> str:
        """Adds an input of the type and shape of `data`, which runs use unless they give another."""
        array = _stored(name, data)
        name = self.input(name, array.dtype, array.shape)
        self.set_default(name, array)
        return name

    def set_default(self, name: str, data: ArrayLike) -> None:
        """Sets one batch of data for an input. A run that does not give the input uses it for each of its batches."""
        self._native.set_default(name, _stored(name, data))

    def weight(self, name: str, initial: ArrayLike) -> str:
        """Adds an initializer. If it holds floats, training changes it."""
        return self._native.weight(name, _stored(name, initial))

    def constant(self, value: ArrayLike) -> str:
        """Adds a tensor that never changes."""
        return self._native.constant(_stored("the constant", value))

    def set_trainable(self, name: str, trainable: bool) -> None:
        """Says whether training changes a stored tensor. In a loaded model, that is otherwise guessed from its uses."""
        self._native.set_trainable(name, trainable)

    def op(self, op_type: str, /, *inputs: str, name: str = "", domain: str = "", **attributes: Any) -> str:
        """Adds a node with one result, as in `op("Conv", x, w, pads=[1, 1, 1, 1])`. An input left out is `""`."""
        return self.multi_op(op_type, 1, *inputs, name=name, domain=domain, **attributes)[0]

    def multi_op(
        self, op_type: str, count: int, /, *inputs: str, name: str = "", domain: str = "", **attributes: Any
    ) -> list[str]:
        """Adds a node with its first `count` results."""
        converted = [(key, _attribute(key, value)) for key, value in attributes.items()]
        return self._native.op(op_type, list(inputs), count, name, domain, converted)

    def subgraph(self, build: Callable[[Self], Sequence[str]]) -> object:
        """An attribute for If, Loop or Scan. What `build` adds belongs to it, and `build` returns its outputs."""
        return self._native.subgraph(lambda: list(build(self)))

    def add(self, left: str, right: str) -> str:
        """`left + right`, with broadcasting."""
        return self.op("Add", left, right)

    def sub(self, left: str, right: str) -> str:
        """`left - right`, with broadcasting."""
        return self.op("Sub", left, right)

    def mul(self, left: str, right: str) -> str:
        """`left * right`, with broadcasting."""
        return self.op("Mul", left, right)

    def matmul(self, left: str, right: str) -> str:
        """The matrix product."""
        return self.op("MatMul", left, right)

    def relu(self, x: str) -> str:
        """`max(x, 0)`."""
        return self.op("Relu", x)

    def mean_squared_error(self, prediction: str, target: str) -> str:
        """The mean squared difference of two values of the same shape."""
        return self._native.loss("mean_squared_error", prediction, target)

    def mean_absolute_error(self, prediction: str, target: str) -> str:
        """The mean absolute difference of two values of the same shape."""
        return self._native.loss("mean_absolute_error", prediction, target)

    def binary_cross_entropy(self, logits: str, target: str) -> str:
        """The mean binary cross-entropy of logits against probabilities of the same shape."""
        return self._native.loss("binary_cross_entropy", logits, target)

    def cross_entropy(self, logits: str, labels: str) -> str:
        """The mean cross-entropy of `[N, C, ...]` logits against `[N, ...]` labels. The label -100 is ignored."""
        return self._native.loss("cross_entropy", logits, labels)

    def output(self, value: str) -> None:
        """Makes a value an output."""
        self._native.output(value)

    def remove_output(self, name: str) -> None:
        """Makes an output an inner value again, as when a new head takes its place."""
        self._native.remove_output(name)

    def set_loss(self, value: str) -> None:
        """Names the value that training lowers. If it has several elements, the loss is their sum."""
        self._native.set_loss(value)
        self._has_loss = True

    def save(self, path: Path) -> None:
        """Writes the model, with what its outputs need. A loss is left out unless it is an output."""
        self._native.save(os.fspath(path))

    def to_bytes(self) -> bytes:
        """What `save` writes, for a model below 2 GB."""
        return self._native.to_bytes()
