"""A model that is loaded once, and answers many calls."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, Unpack

import numpy as np

from . import _background, _cells, _data, _native
from ._arrays import Array
from ._data import Data
from ._errors import InputError
from ._models import Model, Path
from ._options import EvalOptions


class _Image(Protocol):
    """One of Pillow's."""

    def getbands(self) -> tuple[str, ...]:
        """The names of its channels."""


Inputs: TypeAlias = Data | Array | _Image | Sequence[Data | Array]


def _from_series(series: Any) -> Any:
    """A series is a frame's row if its index holds names and has none itself, and otherwise a column."""
    cells, index = series.to_list(), getattr(series, "index", [0])
    are_texts = all(isinstance(cell, str) for cell in cells)
    if all(isinstance(name, str) for name in index) and getattr(index, "name", None) is None:
        if are_texts and len(cells) > 1:
            raise InputError("this series may be a row or a column; give its to_dict() or its to_frame()")
        return dict(zip(index, cells, strict=True))
    return {"text": cells} if are_texts else np.asarray(series)


def _each_input(inputs: Any) -> list[Any]:
    """Two arrays of samples alike are two inputs, and not `(x, y)`."""
    if isinstance(inputs, _data.Frame) and not _data.is_frame(inputs):
        inputs = _from_series(inputs)
    if _cells.is_pillow_image(inputs) or _data.is_record(inputs):
        return [[inputs]]
    are_alike = _data.is_pair(inputs) and all(isinstance(one, np.ndarray) for one in inputs)
    given = inputs if are_alike and inputs[0].shape[1:] == inputs[1].shape[1:] else _data.several(inputs)
    return [{"input": one} if hasattr(one, "__array__") and not isinstance(one, _data.Frame) else one for one in given]


def _source(data: Any, stem: str, files: _data.Files) -> object:
    """A list of texts gets no file, which would take a good part of the time of a short one."""
    if isinstance(data, dict) and len(data) == 1:
        ((column, cells),) = data.items()
        if isinstance(cells, list) and cells and all(isinstance(cell, str) for cell in cells):
            return f"{stem}.npz", str(column), cells
    return _data.to_native(files.data(data, stem))


class Predictor:
    """A model that keeps its weights and plans from one call to the next. Several threads may call it at once."""

    def __init__(self, model: Model, **options: Unpack[EvalOptions]) -> None:
        """`options` are those of `onnxfit predict`. A model that onnxfit saved needs none."""

        def load(_: _native.Interrupt) -> _native.Predictor:
            with _data.files() as files:
                return _native.Predictor(files.model(model), files.options(options))

        self._native = _background.call(load)

    def predict(
        self,
        inputs: Inputs,
        *,
        min_score: float | None = None,
        top_k: int | None = None,
        embeddings: bool = False,
        out: Path | None = None,
    ) -> list[dict[str, Any]]:
        """The rows that `onnxfit.predict` gives."""
        wanted = {"min_score": min_score, "top_k": top_k, "embeddings": embeddings, "out": out}
        return self._rows(inputs, wanted, _native.Interrupt())

    def _rows(self, inputs: Inputs, wanted: dict[str, Any], interrupt: _native.Interrupt) -> list[dict[str, Any]]:
        with _data.files() as files:
            sources = [_source(one, f"inputs{number or ''}", files) for number, one in enumerate(_each_input(inputs))]
            return self._native.predict(sources, wanted, interrupt)


def predict(
    model: Model,
    inputs: Inputs,
    *,
    min_score: float | None = None,
    top_k: int | None = None,
    embeddings: bool = False,
    out: Path | None = None,
    **options: Unpack[EvalOptions],
) -> list[dict[str, Any]]:
    """A model's answer for each sample of an array or an image, of any data that `train` takes, or of a list of those.

    A string is a path, so texts are given as `{"text": [...]}`. One row of a table may be a dict.

    Each row has `input`, and `label` and `score`, or `value`, or the `detections` that reach `min_score`. With
    `top_k`, a classifier's rows also have `top`: so many of the likeliest classes, each with `label` and `score`. With
    `embeddings`, they have `embedding`: the vector that the model makes of the sample before its head.
    A model's masks or images are written to the folder `out`, and each row's `mask` or `image` is then the path.
    """
    predictor = Predictor(model, **options)
    wanted = {"min_score": min_score, "top_k": top_k, "embeddings": embeddings, "out": out}
    return _background.call(lambda interrupt: predictor._rows(inputs, wanted, interrupt))
