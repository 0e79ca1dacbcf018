"""The data loader."""

import atexit
import contextlib
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self, cast

from . import _background, _cells, _native, _samplers
from ._arrays import Arrays
from ._data import Data, Files, is_frame, is_map_style, is_pair, named
from ._errors import InputError
from ._location import Location
from ._map_style import MapStyle, MapStyleReader
from ._models import Path
from ._reader import Adapter, ChunkReader
from ._samplers import Sampler, WeightedSampler

_open: "weakref.WeakSet[Loader]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """A loader's threads must not be inside a Python reader when the interpreter ends."""
    for loader in list(_open):
        loader.close()
    _native.end_readers()


class Loader:
    """Shuffled batches of NumPy arrays, read ahead on other threads. Each `for` loop finishes one epoch.

    The arrays of a batch are its own, so `torch.from_numpy` takes them without a copy. Order and augmentation depend
    only on the seed, the epoch and the position, so `load_state_dict` goes on exactly where `state_dict` was called.
    """

    def __init__(
        self,
        data: Data,
        batch_size: int = 32,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        sampler: Sampler | WeightedSampler | None = None,
        chunk_sampler: Sampler | WeightedSampler | None = None,
        worker: tuple[int, int] = (0, 1),
        loader_threads: int | None = None,
        cache_size: int | None = None,
        shuffle_chunks: int | None = None,
        on_bad_sample: Literal["fail", "skip"] = "fail",
        split: Literal["all", "train", "val", "test"] = "all",
        target: str | None = None,
        columns: Sequence[str] = (),
        labels: Sequence[str] | None = None,
        images: Path | None = None,
        masks: bool = False,
        image_size: int | tuple[int, int] = 224,
        resize: Literal["crop", "stretch", "letterbox"] | None = None,
        normalize: Literal["auto", "imagenet", "unit", "symmetric", "none"] = "auto",
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        channels: Literal["rgb", "bgr", "gray"] = "rgb",
        layout: Literal["nchw", "nhwc"] = "nchw",
        augment: str | Mapping[str, float] = "none",
    ) -> None:
        """`data` is anything that `train` takes, such as files, a frame, arrays or a `ChunkReader`.

        `sampler` orders the samples, and `chunk_sampler` the chunks that they are read in.
        `worker=(i, n)` gives worker i of n its share of each batch. The options from `split` on apply to files and
        frames, and mean what the command's do. `split="all"` is all of the data, or its training part if it has parts;
        "train" and "val" hold out a seeded tenth if it has none.
        """
        if isinstance(data, tuple) and is_pair(data):
            data = named(*data)
        elif is_map_style(data) and not is_frame(data):
            data = MapStyleReader(cast(MapStyle, data))
        if not isinstance(data, str | os.PathLike | Mapping | ChunkReader) and not is_frame(data):
            raise InputError(
                f"the data is a path, a frame, a dict of arrays or a ChunkReader, not {type(data).__name__}"
            )
        self._data: Any = Location(data) if isinstance(data, str | os.PathLike) else data
        self._settings: dict[str, Any] = {
            "sampler": sampler,
            "chunk_sampler": chunk_sampler,
            "batch_size": batch_size,
            "shuffle": shuffle,
            "seed": seed,
            "drop_last": drop_last,
            "worker": worker,
            "loader_threads": loader_threads,
            "cache_size": cache_size,
            "shuffle_chunks": shuffle_chunks,
            "on_bad_sample": on_bad_sample,
            "split": split,
            "target": target,
            "columns": list(columns),
            "labels": None if labels is None else list(labels),
            "images": None if images is None else Location(images),
            "masks": masks,
            "image_size": (image_size, image_size) if isinstance(image_size, int) else image_size,
            "resize": resize,
            "normalize": normalize,
            "mean": mean,
            "std": std,
            "channels": channels,
            "layout": layout,
            "augment": augment if isinstance(augment, str) else dict(augment),
        }
        self._start()

    def _start(self) -> None:
        _native.forward_log()
        # A frame, or arrays whose targets are names, is read from a copy. That lasts as long as the loader, since a run
        # may open it anew.
        stack = contextlib.ExitStack()
        weakref.finalize(self, stack.close)
        has_names = isinstance(self._data, Mapping) and _cells.texts(self._data.get("target"))
        self._copy = Files(stack).data(self._data) if is_frame(self._data) or has_names else None
        self._native = _background.call(lambda _: self._new_native())
        _open.add(self)

    def _new_native(self) -> _native.Loader:
        settings, images = dict(self._settings), self._settings["images"]
        sampler, chunk_sampler = settings.pop("sampler", None), settings.pop("chunk_sampler", None)
        samplers = [_samplers.to_native(sampler, of_chunks=False), _samplers.to_native(chunk_sampler, of_chunks=True)]
        data, settings["class_weights"] = _samplers.weighed(self._copy or self._data, sampler)
        settings["images"] = images.expose_secret() if isinstance(images, Location) else images
        if isinstance(data, ChunkReader):
            return _native.Loader(Adapter(data), settings, samplers)
        if isinstance(data, Mapping):
            return _native.Loader(dict(data), settings, samplers)
        return _native.Loader(self._copy or data.expose_secret(), settings, samplers)

    def __iter__(self) -> Iterator[Arrays]:
        """The rest of this epoch's batches. A loop that is left early goes on from there the next time."""
        while (batch := self._native.next_batch()) is not None:
            yield batch

    def __len__(self) -> int:
        """The number of batches in a whole epoch."""
        if (batches := self._native.counts()[3]) is None:
            raise TypeError("an epoch has no known length, since the reader has no `chunk_len`")
        return batches

    def __bool__(self) -> bool:
        return True

    @property
    def labels(self) -> list[str]:
        """The names of the classes that `target` numbers, if the data is files of classes or objects."""
        return self._native.labels

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, counted from 0."""
        return self._native.counts()[0]

    @property
    def position(self) -> int:
        """The number of samples of this epoch that were handed out, over all workers."""
        return self._native.counts()[1]

    @property
    def skipped(self) -> int:
        """The number of bad samples that were skipped."""
        return self._native.counts()[2]

    def start_epoch(self, epoch: int) -> None:
        """Goes to the start of an epoch."""
        self._native.start_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, as plain numbers and texts."""
        return self._native.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a state, with any number of threads or workers. Changed data is refused, with what changed."""
        self._native.load_state(dict(state))

    def close(self) -> None:
        """Stops the threads and frees the cache."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> tuple[object, ...]:
        return self._data, self._settings, self.state_dict()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        data, self._settings, position = state
        self._data = Location(data) if isinstance(data, str | os.PathLike) else data
        self._start()
        self.load_state_dict(position)
