"""What the commands do: training, scoring and inspecting."""

import contextlib
import dataclasses
import functools
import logging
import os
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path as FilePath
from typing import Any, TypeAlias, Unpack

from . import _background, _data, _hooks, _learner, _native, _notebook, _process, _worker
from ._builder import Builder
from ._data import Data, Source
from ._errors import InputError
from ._loader import Loader
from ._models import Model, ModelProto, Path
from ._optimizers import Optimizer
from ._options import EvalOptions, TrainOptions
from ._own import Metric, Own
from ._result import Result
from ._session import settings

Train: TypeAlias = Callable[["Surroundings"], dict[str, Any]]
_OF_LOADERS = ("batch_size", "seed", "target", "columns")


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


@dataclasses.dataclass(repr=False)
class Surroundings:
    """What a native run needs besides its model and its data."""

    options: dict[str, Any]
    config: str | None
    own: Own
    hooks: list[_hooks.Adapter]
    interrupt: _native.Interrupt
    progress: bool
    worker_command: list[str]


def _fresh(loaders: Sequence[Loader]) -> list[tuple[str, _native.Loader]]:
    names = ["train", "val", *(f"val{number}" for number in range(2, len(loaders)))]
    return [(name, loader._new_native()) for name, loader in zip(names, loaders, strict=False)]


def _train_learner(learner: _learner.Learner, loaders: Sequence[Loader], run: Surroundings) -> dict[str, Any]:
    if run.own.metrics or run.own.build_loss:
        raise InputError("a Learner computes its own loss and metrics, in `accumulate` and `score`")
    return _native.train_learner(_learner.Adapter(learner), _fresh(loaders), run)


def _train_graph(
    graph: Builder, optimizer: Optimizer, session: dict[str, Any], loaders: Sequence[Loader], run: Surroundings
) -> dict[str, Any]:
    if run.own.build_loss:
        raise InputError("a Builder has its own loss, which `set_loss` names")
    return _native.train_graph(graph._native, optimizer._settings(), session, _fresh(loaders), run)


def _train_model(model: str | None, data: Source, val: list[Source], run: Surroundings) -> dict[str, Any]:
    return _native.train(model, _data.to_native(data), [_data.to_native(one) for one in val], run)


def _train_as_worker(train: Train, options: dict[str, Any], config: str | None, own: Own) -> None:
    train(Surroundings(options, config, own, [], _native.Interrupt(), False, []))


def _configured_workers(config: str | None) -> object:
    """A file that cannot be read is reported by the run itself."""
    with contextlib.suppress(OSError, ValueError):
        return tomllib.loads(FilePath(config).read_text("utf-8-sig")).get("workers", 1) if config else 1
    return 1


def _loaders(data: Any, options: dict[str, Any]) -> list[Loader]:
    """Takes the options that a learner's loaders stand for out of `options`."""
    order = {name: options.pop(name) for name in _OF_LOADERS if options.get(name) is not None}
    if order and isinstance(data, Loader):
        raise InputError(f"give `{next(iter(order))}` to the Loader itself")
    given = options.pop("val", None)
    others = [] if given is None or (isinstance(given, str) and given == "none") else _data.several(given)
    first = data if isinstance(data, Loader) else Loader(data, **order)
    # Validation data may lack a class, and must number the others as the training data does.
    order |= {"labels": first.labels or None, "shuffle": False}
    return [first, *(one if isinstance(one, Loader) else Loader(one, **order) for one in others)]


def _training(model: Any, data: Any, options: dict[str, Any], files: _data.Files) -> Train:
    """Takes the options that are not the runner's out of `options`."""
    if isinstance(model, _learner.Learner):
        return functools.partial(_train_learner, model, _loaders(data, options))
    if isinstance(model, Builder):
        if not isinstance(optimizer := options.pop("optimizer", None), Optimizer):
            raise InputError("a Builder needs an optimizer, such as optimizer=onnxfit.Adam(1e-3)")
        options.setdefault("lr", optimizer.lr)
        session: dict[str, Any] = {
            name: options.pop(name) for name in ("clip_norm", "device", "precision", "threads") if name in options
        }
        # A Loader has a seed of its own, so this one is then only for the graph's random operators.
        session["seed"] = options.pop("seed", 0) if isinstance(data, Loader) else options.get("seed", 0)
        return functools.partial(_train_graph, model, optimizer, settings(**session), _loaders(data, options))
    if isinstance(options.get("optimizer"), Optimizer):
        raise InputError("an ONNX model takes an optimizer's name, such as optimizer='sgd', and `lr`")
    path = None if model is None else files.model(model)
    return functools.partial(_train_model, path, files.data(data), files.validation(options.pop("val", None)))


def _model_and_data(model: object, data: object) -> tuple[object, object]:
    """A lone argument is the data, as on the command line."""
    if data is not None:
        return model, data
    if isinstance(model, bytes | bytearray | memoryview | ModelProto | Builder | _learner.Learner | None):
        raise InputError("the data is missing: give train(data) or train(model, data)")
    return None, model


def train(
    model: Model | Builder | _learner.Learner | Data | None = None,
    data: Data | Loader | None = None,
    *,
    hooks: Iterable[object] = (),
    metrics: Mapping[str, Metric] | None = None,
    config: Path | None = None,
    progress: bool = True,
    **options: Unpack[TrainOptions],
) -> Result:
    """Trains a model on a data set, and writes a run folder.

    The model is a path, "hf://OWNER/NAME[/FILE]", bytes or an `onnx.ModelProto`. With none, as in `train(data)`, a
    starter that suits the data is trained. The data is anything that the command takes, a dict with an array for each
    input and one named "target", an `(x, y)` tuple, a frame, a `ChunkReader`, a map-style data set or a list of
    samples.

    `options` are those of `onnxfit train`, with underscores, and win over those in the file `config`. `loss` can also
    be a function on a builder. `metrics` are your own, by name. `hooks` are objects with methods of `Hook`, and run in
    this process.

    The model can also be a `Builder` with a loss, which needs an `Optimizer`, or a `Learner`, which needs `lr`. Both
    need `epochs` or `steps`, and their data can be a `Loader` too.

    Ctrl-C, SIGTERM and SIGHUP save a checkpoint, from which `resume=True` goes on.
    """
    source, dataset = _model_and_data(model, data)
    in_notebook = _notebook.progress() if progress else None
    adapters = [_hooks.Adapter(hook, position) for position, hook in enumerate([*hooks, *filter(None, [in_notebook])])]
    config = None if config is None else os.fsdecode(config)
    chosen = {name: value for name, value in options.items() if value is not None}
    own = Own(chosen, metrics)

    def work(interrupt: _native.Interrupt) -> dict[str, Any]:
        with _data.files() as files, contextlib.ExitStack() as stack:
            run = _training(source, dataset, chosen, files)
            given, command = files.options(chosen), []
            if given.get("workers", _configured_workers(config)) != 1:
                call = functools.partial(_train_as_worker, run, given, config, own)
                command = stack.enter_context(_worker.command(call, files.folder))
            return run(Surroundings(given, config, own, adapters, interrupt, progress and not in_notebook, command))

    _process.fill_closed_streams()
    with _process.ending_after_saving(), _showing_notes() if progress else contextlib.nullcontext():
        return Result._from_outcome(_background.call(work, must_finish=True))


def evaluate(
    model: Model,
    data: Data,
    *,
    metrics: Mapping[str, Metric] | None = None,
    results: Path | None = None,
    **options: Unpack[EvalOptions],
) -> dict[str, float]:
    """A model's metrics on a data set's validation part, else its test part, else all of it.

    `options` are those of `onnxfit eval`. A model that onnxfit saved needs none. `metrics` are your own, by name. For
    a detector, `results` names a COCO results file to write.
    """
    chosen: dict[str, Any] = dict(options)
    own = Own(chosen, metrics)

    def work(_: _native.Interrupt) -> dict[str, float | None]:
        with _data.files() as files:
            source = _data.to_native(files.data(data))
            return _native.evaluate(files.model(model), source, results, files.options(chosen), own)

    return _hooks.metrics_from(_background.call(work))


def inspect(model_or_data: Model | Data, **options: Unpack[EvalOptions]) -> dict[str, Any]:
    """What would train in a model and why, or what a data set holds: what `onnxfit inspect --json` prints."""

    def work(_: _native.Interrupt) -> dict[str, Any]:
        with _data.files() as files:
            is_model = isinstance(model_or_data, bytes | bytearray | memoryview | ModelProto)
            source = files.model(model_or_data) if is_model else _data.to_native(files.data(model_or_data))
            return _native.inspect(source, files.options(options))

    return _background.call(work)


def devices() -> list[dict[str, Any]]:
    """The CPU and then each GPU, as `onnxfit devices --json` gives them. Each one's "device" is what to ask for."""
    return _native.devices()
