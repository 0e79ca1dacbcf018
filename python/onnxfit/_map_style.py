"""Data sets that give a sample for an index, as PyTorch's map-style ones do."""

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from ._augmentation import without_augmentation
from ._reader import ChunkReader

# Transforms draw from the process's own generators, so one sample is made at a time.
_GENERATORS = threading.Lock()


@runtime_checkable
class MapStyle(Protocol):
    """Each sample is `(x, y)`, a dict, or an input alone. Its parts are arrays, numbers, strings or an image."""

    def __len__(self) -> int:
        """The number of samples."""

    def __getitem__(self, index: int, /) -> Any:
        """One sample."""


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Makes random transforms depend on the seed alone, which is what lets a run resume exactly."""
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    with _GENERATORS, contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        if generator is not None:
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield


class MapStyleReader(ChunkReader):
    """All indices are one chunk, so they are shuffled together."""

    _gives_decoded_images = True

    def __init__(self, samples: MapStyle) -> None:
        self._samples = samples

    def chunk_count(self) -> int:
        return 1

    def chunk_len(self, index: int) -> int:
        return len(self._samples)

    def read_chunk(self, index: int) -> range:
        return range(len(self._samples))

    def decode(self, record: int, random: np.random.Generator) -> Mapping[str, ArrayLike]:
        return self._sample(self._samples, record, random)

    def _decode_plain(self, record: int, random: np.random.Generator) -> Mapping[str, ArrayLike]:
        return self._sample(self._plain, record, random)

    @functools.cached_property
    def _plain(self) -> MapStyle:
        """Where a target is more than labels or numbers, undoing the transforms may be what the model is to learn."""
        plain: MapStyle = without_augmentation(self._samples)
        if plain is self._samples:
            return plain
        try:
            one, other = (self._sample(own, 0, np.random.default_rng(0)) for own in (plain, self._samples))
        except ValueError:
            return self._samples
        targets = [name for name in ("target", "label", "labels", "y") if name in one]
        is_kept = [np.ndim(one[name]) <= 1 and np.array_equal(one[name], other[name]) for name in targets]
        return plain if is_kept and all(is_kept) else self._samples

    @staticmethod
    def _sample(samples: MapStyle, record: int, random: np.random.Generator) -> Mapping[str, ArrayLike]:
        with _seeded(int(random.integers(1 << 32))):
            sample = samples[record]
        if not isinstance(sample, tuple | list):
            return sample if isinstance(sample, Mapping) else {"input": sample}
        if len(sample) not in (1, 2):
            raise TypeError(f"a sample has {len(sample)} parts; give (x, y), or a dict with the model's input names")
        inputs = sample[0] if isinstance(sample[0], Mapping) else {"input": sample[0]}
        return {**inputs, **dict(zip(["target"], sample[1:], strict=False))}
