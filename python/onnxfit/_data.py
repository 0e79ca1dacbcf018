"""The forms in which data is given, and how each reaches the native library."""

import contextlib
import datetime
import json
import logging
import math
import numbers
import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path as FilePath
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from . import _cells, _native
from ._arrays import Array, as_array
from ._errors import InputError
from ._map_style import MapStyle, MapStyleReader
from ._models import Path, path_or_bytes
from ._reader import Adapter, ChunkReader


@runtime_checkable
class Frame(Protocol):
    """A table with Arrow's PyCapsule interface, such as a pandas or Polars frame."""

    def __arrow_c_stream__(self) -> object:
        """Its record batches."""


Arrays: TypeAlias = Mapping[str, ArrayLike]
Data: TypeAlias = Path | Arrays | tuple[ArrayLike | Arrays | Frame, ArrayLike] | Frame | ChunkReader | MapStyle


class Copy(NamedTuple):
    """A temporary file or folder of data. Messages give only its name, and its paths start at the working folder."""

    path: FilePath


#: A path, a copy or a reader.
Source: TypeAlias = str | Copy | ChunkReader
_TARGETS = ("target", "label", "labels", "y")
_FOLDER_PREFIX = "onnxfit-given-"
_FOLDER = re.compile(rf"(?:{re.escape(os.path.join(tempfile.gettempdir(), ''))})?{_FOLDER_PREFIX}\w+[/\\]")  # noqa: PTH118


def _without_folder(text: str) -> str:
    """What was given in memory has no path that the caller knows."""
    return _FOLDER.sub("", text)


def _log_without_folder(record: logging.LogRecord) -> bool:
    record.msg = _without_folder(str(record.msg))
    return True


logging.getLogger("onnxfit").addFilter(_log_without_folder)


def _is_from_hub(data: object) -> bool:
    """A Hugging Face `Dataset`, whose own writer keeps the names of its classes."""
    return hasattr(data, "features") and hasattr(data, "to_parquet") and hasattr(data, "with_format")


def is_pair(value: object) -> bool:
    """Whether it is `(x, y)`, and not two data sets."""
    if not isinstance(value, tuple) or len(value) != 2:
        return False
    if isinstance(value[0], str | os.PathLike | tuple) or isinstance(value[1], str):
        return False
    if are_samples(value[0]) and are_samples(value[1]):
        return False
    return isinstance(value[1], Sequence) or (hasattr(value[1], "__array__") and not _are_frames(*value))


def _are_frames(first: object, second: object) -> bool:
    """Two frames are two data sets if they have the same columns."""
    columns = [list(getattr(frame, "column_names", getattr(frame, "columns", ()))) for frame in (first, second)]
    return bool(columns[0]) and columns[0] == columns[1]


def is_frame(value: object) -> bool:
    """A pandas Series has the interface too, but is an array."""
    return isinstance(value, Frame) and len(getattr(value, "shape", (0, 0))) == 2


def _rows(value: Any) -> int | None:
    """`None` for what can only be part of one sample."""
    if isinstance(value, Mapping):
        return _rows(next(iter(value.values()), None))
    is_column = isinstance(value, list | tuple) or hasattr(value, "__len__") and getattr(value, "shape", None) != ()
    return len(value) if is_column and not isinstance(value, str) else None


def is_record(value: object) -> bool:
    """Whether it is one row of a table: a dict of single numbers, strings, dates and gaps."""
    kinds = str | numbers.Real | datetime.date | np.bool_ | np.datetime64 | None
    cells = value.values() if isinstance(value, Mapping) else ()
    return bool(cells) and all(isinstance(cell, kinds) or type(cell).__name__ == "NAType" for cell in cells)


def _is_table(data: object) -> bool:
    """Records of plain numbers stay samples, since each number may be an input of its own."""
    if not isinstance(data, list) or not all(map(is_record, data)):
        return False
    cells = (cell for record in data for name, cell in record.items() if name not in _TARGETS)
    return any(not isinstance(cell, numbers.Real | np.bool_) or math.isnan(cell) for cell in cells)


def _json_cell(cell: object) -> object:
    if isinstance(cell, np.number | np.bool_):
        return cell.item()
    return None if str(cell) in ("NaT", "<NA>") else str(cell)


def are_samples(value: Any) -> bool:
    """Whether it is a list of samples, and not of data sets, whose parts would each have a row for every sample."""
    if not isinstance(value, list) or not value:
        return False
    if is_record(first := value[0]):
        return True
    if isinstance(first, Mapping) and not any(map(_is_from_hub, first.values())):
        # A data set may hold one number for all its samples, such as a sampling rate.
        telling = (one for name, one in first.items() if name in _TARGETS or not isinstance(one, numbers.Number))
        counts = set(map(_rows, telling))
    else:
        counts = set(map(_rows, first)) if isinstance(first, tuple) else set()
    return None in counts or len(counts) > 1 or _cells.is_pillow_image(first)


def several(value: Any) -> list[Any]:
    """The data sets of a list or a tuple, or else the one."""
    is_one = not isinstance(value, list | tuple) or is_pair(value) or are_samples(value)
    return [value] if is_one else list(value)


def is_map_style(data: object) -> bool:
    """Whether it gives a sample for each index."""
    if isinstance(data, list):
        return bool(data) and (isinstance(data[0], tuple | Mapping) or _cells.is_pillow_image(data[0]))
    is_other = isinstance(data, str | bytes | tuple | Mapping | ChunkReader) or hasattr(data, "__array__")
    return isinstance(data, MapStyle) and not is_other


def named(x: Any, y: Any) -> dict[str, Any]:
    """A pair's arrays under the names by which they feed a model."""
    return {**(x if isinstance(x, Mapping) else {"input": x}), "target": y}


def _is_transformed(data: Any) -> bool:
    """A Hugging Face data set whose samples are made as they are read, and so are not what it stores."""
    return _is_from_hub(data) and getattr(data, "format", {}).get("type") == "custom"


def _storable(name: str, value: object) -> Array:
    """Python's objects as numbers, with NaN for `None`, or else as strings, with an empty one for a missing value."""
    array = as_array(name, value)
    if not array.dtype.hasobject:
        return array
    if all(cell is None or isinstance(cell, numbers.Real) for cell in array.flat):
        return array.astype(np.float64)
    # pandas marks a gap among strings by NaN or by its own NA.
    texts = ["" if not isinstance(cell, str) and str(cell) in ("None", "nan", "<NA>") else cell for cell in array.flat]
    return np.array([str(text) for text in texts]).reshape(array.shape)


def _as_in_csv(frame: Any) -> Any:
    """Arrow keeps pandas' periods, durations and intervals as bare numbers, where its CSV spells them out."""
    pd = sys.modules.get("pandas")
    if pd is not None and isinstance(frame, pd.Series):
        return _as_in_csv(frame.to_frame()).iloc[:, 0]
    if pd is None or not isinstance(frame, pd.DataFrame):
        return frame
    frame = frame.copy(deep=False)
    for position, dtype in enumerate(frame.dtypes):
        own = dtype.categories.dtype if isinstance(dtype, pd.CategoricalDtype) else dtype
        if isinstance(own, pd.PeriodDtype | pd.IntervalDtype) or own.kind == "m":
            column = frame.iloc[:, position]
            frame.isetitem(position, column.astype(str).where(column.notna()))
    return frame


def _write_frame(frame: Any, target: Any, path: FilePath) -> None:
    if _is_transformed(frame):
        raise InputError("a data set with a transform is given alone, and its validation part as `val`")
    if _is_from_hub(frame) and (shown := getattr(frame, "format", {}).get("columns")):
        frame = frame if frame.format["output_all_columns"] else frame.select_columns(shown)
    if target is not None and _is_from_hub(frame):
        frame = frame.with_format("arrow")[:]
    if target is None and _is_from_hub(frame):
        frame.to_parquet(path)
    elif target is None and hasattr(frame, "write_parquet"):
        # Polars needs no pyarrow.
        frame.write_parquet(path)
    else:
        _write_with_pyarrow(frame, target, path)


def _write_with_pyarrow(frame: Any, target: Any, path: FilePath) -> None:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError as error:
        raise InputError(f"reading a {type(frame).__name__} needs the pyarrow package") from error
    try:
        batches = pa.RecordBatchReader.from_stream(_as_in_csv(frame))
        if target is not None:
            if "target" in batches.schema.names:
                raise InputError("x has a column `target` of its own; drop it, or give the frame alone")
            values = as_array("y", _as_in_csv(target))
            column = pa.array(list(values) if values.ndim > 1 else values, from_pandas=True)
            batches = batches.read_all().append_column("target", column).to_reader()
        with pq.ParquetWriter(path, batches.schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
    except pa.ArrowException as error:
        raise InputError(f"the {type(frame).__name__} cannot be read as a table: {error}") from error


def to_native(source: Source) -> str | Copy | Adapter:
    """What the native library takes for it."""
    return source if isinstance(source, str | Copy) else Adapter(source, for_task=True)


class Files:
    """Puts what was given in memory into a folder, from which every worker reads it as the command would."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack

    @cached_property
    def folder(self) -> FilePath:
        """Only this user can read it. It is made when it is first needed."""
        return FilePath(
            self._stack.enter_context(tempfile.TemporaryDirectory(prefix=_FOLDER_PREFIX, ignore_cleanup_errors=True))
        )

    def model(self, model: object) -> str:
        source = path_or_bytes(model)
        if isinstance(source, str):
            return source
        (self.folder / "model.onnx").write_bytes(source)
        return os.fspath(self.folder / "model.onnx")

    def data(self, data: Any, stem: str = "data") -> Source:
        if isinstance(data, str | os.PathLike):
            return os.fsdecode(data)
        if isinstance(data, ChunkReader):
            return data
        if _is_transformed(data):
            return MapStyleReader(data)
        if isinstance(data, Mapping) and data and all(map(_is_from_hub, data.values())):
            return self._splits(data, self.folder / stem)
        x, y = data if is_pair(data) else (data, None)
        if _is_from_hub(x) or is_frame(x):
            _write_frame(x, y, self.folder / f"{stem}.parquet")
            return Copy(self.folder / f"{stem}.parquet")
        if y is not None or isinstance(x, Mapping):
            return self._arrays(x if y is None else named(x, y), self.folder / f"{stem}.npz")
        if _is_table(data):
            with (self.folder / f"{stem}.jsonl").open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(dict(record), default=_json_cell) + "\n" for record in data)
            return Copy(self.folder / f"{stem}.jsonl")
        if is_map_style(data):
            return MapStyleReader(data)
        raise InputError(
            "an ONNX model's data is a path or a dict of arrays, an (x, y) tuple, a frame, a ChunkReader, a "
            f"map-style data set or a list of (x, y) samples, not {type(data).__name__}"
        )

    @staticmethod
    def _splits(splits: Mapping[str, Any], folder: FilePath) -> Copy:
        folder.mkdir()
        for name, split in splits.items():
            _write_frame(split, None, folder / f"{name}.parquet")
        return Copy(folder)

    @staticmethod
    def _arrays(arrays: Arrays, path: FilePath) -> Copy:
        with zipfile.ZipFile(path, "w") as archive:
            for name, value in arrays.items():
                array = _storable(name, value)
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    np.save(member, array)
        return Copy(path)

    def options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The values as the native options take them. `None` leaves the choice to the default."""
        given = {name: value for name, value in options.items() if value is not None}
        if isinstance(size := given.get("image_size"), tuple | list):
            given["image_size"] = "x".join(map(str, size))
        if isinstance(labels := given.get("labels"), tuple | list):
            given["labels"] = self.folder / "labels.txt"
            given["labels"].write_text("\n".join(map(str, labels)), "utf-8")
        return given

    def validation(self, val: Any) -> list[Source]:
        """The validation sets, or the share that is held out."""
        sets = [] if val is None else [str(data) if isinstance(data, numbers.Real) else data for data in several(val)]
        return [self.data(data, f"val{index}") for index, data in enumerate(sets, 1)]


@contextlib.contextmanager
def files() -> Iterator[Files]:
    """The files of one call."""
    _native.forward_log()
    with contextlib.ExitStack() as stack:
        try:
            yield Files(stack)
        except InputError as error:
            error.args = (_without_folder(str(error)),)
            raise
