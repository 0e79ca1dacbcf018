"""onnxfit as an `onnx.backend`. This module needs the onnx package."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from . import _native
from ._arrays import Array
from ._errors import InputError


class BackendRep(base.BackendRep):
    """A model that is ready to run, any number of times."""

    def __init__(self, model: onnx.ModelProto, threads: int | None = None, device: str = "cpu") -> None:
        """Refuses a model with an operator that onnxfit does not have."""
        self._model = _native.LoadedModel(model.SerializeToString(), device, threads)
        stored = {tensor.name for tensor in model.graph.initializer}
        self._inputs = [value.name for value in model.graph.input if value.name not in stored]
        self._outputs = [value.name for value in model.graph.output]

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Array, ...]:
        """The outputs, by position or by name. `inputs` is a dict, a list in the graph's order, or a lone array."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(self._inputs):
                raise InputError(f"the model takes the inputs {self._inputs}, but {len(arrays)} were given")
            inputs = dict(zip(self._inputs, arrays, strict=True))
        outputs = self._model.run(inputs)
        named: tuple[Array, ...] = base.namedtupledict("Outputs", self._outputs)(*(outputs[n] for n in self._outputs))
        return named


class Backend(base.Backend):
    """Runs models on the "CPU", or on a "GPU" or "GPU:N", with each node as it is written."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether this is the CPU, or a GPU that the machine has."""
        kind, _, number = device.partition(":")
        if kind == "GPU":
            return any(own["device"] == f"gpu:{number or 0}" for own in _native.devices())
        return kind == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Loads a model. The keyword `threads` sets how many compute."""
        if not cls.supports_device(device):
            raise InputError(f"the device is CPU, or a GPU or GPU:N that `onnxfit devices` lists, not {device}")
        return BackendRep(model, kwargs.get("threads"), device if device.startswith("GPU") else "cpu")

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether onnxfit has the model's operators and the device."""
        try:
            cls.prepare(model, device, **kwargs)
        except InputError:
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Array, ...]:
        """Runs one node on a list or a dict of inputs, in the newest opset or in `opset_version`."""
        given = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs, strict=True))
        declared = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(np.asarray(x).dtype), None)
            for name, x in given.items()
        ]
        outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opsets = [onnx.helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))]
        opsets += [onnx.helper.make_opsetid(node.domain, 1)] if node.domain else []
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", declared, outputs), opset_imports=opsets)
        return cls.prepare(model, device).run(given)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
