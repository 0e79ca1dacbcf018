"""What the commands do: training, scoring, predicting and inspecting."""

import contextlib
import functools
import logging
import os
import tempfile
import tomllib
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path as FilePath
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from . import _background, _hooks, _learner, _native, _process, _worker
from ._arrays import Array, as_array
from ._errors import InputError
from ._loader import Loader
from ._models import Model, Path, path_or_bytes
from ._reader import ChunkReader
from ._result import Result

Data: TypeAlias = Path | Mapping[str, ArrayLike]
Train: TypeAlias = Callable[["Surroundings"], dict[str, Any]]


class _Files:
    """Puts what was given in memory into a folder, from which every worker reads it as the command would."""

    def __init__(self, folder: str) -> None:
        self.folder = FilePath(folder)

    def model(self, model: object) -> str:
        source = path_or_bytes(model)
        if isinstance(source, str):
            return source
        (self.folder / "model.onnx").write_bytes(source)
        return os.fspath(self.folder / "model.onnx")

    def data(self, data: object, stem: str = "data") -> str:
        if isinstance(data, str | os.PathLike):
            return os.fsdecode(data)
        if not isinstance(data, Mapping):
            raise InputError(f"an ONNX model's data is a path or a dict of arrays, not {type(data).__name__}")
        with zipfile.ZipFile(self.folder / f"{stem}.npz", "w") as archive:
            for name, value in data.items():
                array = as_array(name, value)
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    np.save(member, array.astype(str) if array.dtype.hasobject else array)
        return os.fspath(self.folder / f"{stem}.npz")

    def options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The values as a configuration file would hold them. `None` leaves the choice to the default."""
        given = {name: value for name, value in options.items() if value is not None}
        if isinstance(size := given.get("image_size"), tuple | list):
            given["image_size"] = "x".join(map(str, size))
        if isinstance(labels := given.get("labels"), tuple | list):
            given["labels"] = self.folder / "labels.txt"
            given["labels"].write_text("\n".join(map(str, labels)), "utf-8")
        if "val" in given:
            sets = [str(data) if isinstance(data, float) else data for data in _several(given["val"])]
            given["val"] = [self.data(data, f"val{index}") for index, data in enumerate(sets, 1)]
        return given


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


@contextlib.contextmanager
def _files() -> Iterator[_Files]:
    _native.forward_log()
    with tempfile.TemporaryDirectory(prefix="onnxfit-", ignore_cleanup_errors=True) as folder:
        try:
            yield _Files(folder)
        except InputError as error:
            # What was given in memory has no path that the caller knows.
            error.args = (str(error).replace(folder + os.sep, ""),)
            raise


@contextlib.contextmanager
def _showing_notes() -> Iterator[None]:
    """Shows what a run chose, unless the program has set up its own logging."""
    logger, handler = logging.getLogger("onnxfit"), logging.StreamHandler()
    level = logger.level
    if not logger.hasHandlers():
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@dataclass(repr=False)
class Surroundings:
    """What a native run needs besides its model and its data."""

    options: dict[str, Any]
    config: str | None
    hooks: list[_hooks.Adapter]
    interrupt: _native.Interrupt
    progress: bool
    worker_command: list[str]


def _train_learner(learner: _learner.Learner, loaders: Sequence[Loader], run: Surroundings) -> dict[str, Any]:
    names = ["train", "val", *(f"val{number}" for number in range(2, len(loaders)))]
    fresh = [(name, loader._new_native()) for name, loader in zip(names, loaders, strict=False)]
    return _native.train_learner(_learner.Adapter(learner), fresh, run)


def _train_model(model: str | None, data: str, run: Surroundings) -> dict[str, Any]:
    return _native.train(model, data, run)


def _train_as_worker(train: Train, options: dict[str, Any], config: str | None) -> None:
    train(Surroundings(options, config, [], _native.Interrupt(), False, []))


def _configured_workers(config: str | None) -> object:
    """A file that cannot be read is reported by the run itself."""
    with contextlib.suppress(OSError, ValueError):
        return tomllib.loads(FilePath(config).read_text("utf-8-sig")).get("workers", 1) if config else 1
    return 1


def _loaders(data: Any, options: dict[str, Any]) -> list[Loader]:
    """Takes the options that a learner's loaders stand for out of `options`."""
    order = {name: options.pop(name) for name in ("batch_size", "seed") if options.get(name) is not None}
    if order and isinstance(data, Loader):
        raise InputError(f"give `{next(iter(order))}` to the Loader itself")
    given = options.pop("val", None)
    sources = [data, *([] if given is None else _several(given))]
    return [one if isinstance(one, Loader) else Loader(one, shuffle=one is data, **order) for one in sources]


def _model_and_data(model: object, data: object) -> tuple[object, object]:
    """A lone argument is the data, as on the command line."""
    if data is not None:
        return model, data
    if not isinstance(model, str | os.PathLike | Mapping):
        raise InputError("the data is missing: give train(data) or train(model, data)")
    return None, model


def train(
    model: Model | _learner.Learner | Data | None = None,
    data: Data | Loader | ChunkReader | None = None,
    *,
    hooks: Iterable[object] = (),
    config: Path | None = None,
    progress: bool = True,
    **options: Any,
) -> Result:
    """Trains a model on a data set, and writes a run folder.

    The model is a path, "hf://OWNER/NAME[/FILE]", bytes or an `onnx.ModelProto`. With none, as in `train(data)`, a
    starter that suits the data is trained. The data is anything that the command takes, or a dict with an array for
    each input and one named "target". `options` are those of `onnxfit train`, with underscores, and win over those in
    the file `config`. `hooks` are objects with methods of `Hook`, and run in this process.

    The model can also be a `Learner`, whose data can be a `Loader` or a `ChunkReader` too. It needs `lr`, and `epochs`
    or `steps`.

    Ctrl-C, SIGTERM and SIGHUP save a checkpoint, from which `resume=True` goes on.
    """
    source, dataset = _model_and_data(model, data)
    adapters = [_hooks.Adapter(hook, position) for position, hook in enumerate(hooks)]
    config = None if config is None else os.fsdecode(config)

    def work(interrupt: _native.Interrupt) -> dict[str, Any]:
        with _files() as files, contextlib.ExitStack() as stack:
            run: Train
            if isinstance(source, _learner.Learner):
                run = functools.partial(_train_learner, source, _loaders(dataset, options))
            else:
                path = None if source is None else files.model(source)
                run = functools.partial(_train_model, path, files.data(dataset))
            given, command = files.options(options), []
            if given.get("workers", _configured_workers(config)) != 1:
                command = stack.enter_context(_worker.command(functools.partial(_train_as_worker, run, given, config)))
            return run(Surroundings(given, config, adapters, interrupt, progress, command))

    _process.fill_closed_streams()
    with _process.ending_after_saving(), _showing_notes() if progress else contextlib.nullcontext():
        return Result._from_outcome(_background.call(work, must_finish=True))


def evaluate(model: Model, data: Data, *, results: Path | None = None, **options: Any) -> dict[str, float]:
    """A model's metrics on a data set's validation part, else its test part, else all of it.

    `options` are those of `onnxfit eval`. A model that onnxfit saved needs none. For a detector, `results` names a
    COCO results file to write.
    """

    def work(_: _native.Interrupt) -> dict[str, float | None]:
        with _files() as files:
            return _native.evaluate(files.model(model), files.data(data), results, files.options(options))

    return _hooks.metrics_from(_background.call(work))


def predict(
    model: Model,
    inputs: Data | Array | Sequence[Path],
    *,
    min_score: float | None = None,
    top_k: int | None = None,
    out: Path | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """A model's answer for each sample of images, tables, folders, globs, a dict of arrays or one array.

    Each row has `input`, and `label` and `score`, or `value`, or the `detections` that reach `min_score`. With
    `top_k`, a classifier's rows also have `top`: so many of the likeliest classes, each with `label` and `score`.
    A model's masks or images are written to the folder `out`, and each row's `mask` or `image` is then the path.
    """

    def work(interrupt: _native.Interrupt) -> list[dict[str, Any]]:
        with _files() as files:
            given = [{"input": one} if isinstance(one, np.ndarray) else one for one in _several(inputs)]
            paths = [files.data(one, f"inputs{number or ''}") for number, one in enumerate(given)]
            settings, folder = files.options(options), None if out is None else os.fspath(out)
            rows = _native.predict(files.model(model), paths, settings, min_score, top_k, folder, interrupt)
            return [row | {"input": row["input"].removeprefix(f"{files.folder}{os.sep}")} for row in rows]

    return _background.call(work)


def inspect(model_or_data: Model | Data, **options: Any) -> dict[str, Any]:
    """What would train in a model and why, or what a data set holds: what `onnxfit inspect --json` prints."""

    def work(_: _native.Interrupt) -> dict[str, Any]:
        with _files() as files:
            path = (files.data if isinstance(model_or_data, Mapping) else files.model)(model_or_data)
            return _native.inspect(path, files.options(options))

    return _background.call(work)


def devices() -> list[dict[str, Any]]:
    """The CPU and then each GPU, as `onnxfit devices --json` gives them. Each one's "device" is what to ask for."""
    return _native.devices()
