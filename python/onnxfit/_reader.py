"""Users' own data formats."""

import abc
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import _cells
from ._arrays import Array


class ChunkReader(abc.ABC):
    """A data set that is read in chunks. The loader calls it from several threads at once.

    The same chunk must always hold the same records: that is what makes order and resumption exact. A `ValueError`
    marks bad data, which `on_bad_sample="skip"` passes over.
    """

    #: Whether an array of bytes that is shaped like an image is taken for one.
    _gives_decoded_images = False

    @abc.abstractmethod
    def chunk_count(self) -> int:
        """The number of chunks."""

    @abc.abstractmethod
    def read_chunk(self, index: int) -> Sequence[Any] | Mapping[str, Any]:
        """One chunk's records, left undecoded; or a dict of arrays, each with a row for every record."""

    def decode(self, record: Any, random: np.random.Generator) -> Mapping[str, ArrayLike]:
        """One sample's arrays. `random` depends only on the seed, the epoch and the sample's position.

        For `train`, `evaluate` and `predict`, a value can also be a string or a Pillow image.
        """
        if not isinstance(record, Mapping):
            raise TypeError(f"a record is {type(record).__name__}, not a dict of arrays, so the reader needs `decode`")
        return record

    def _decode_plain(self, record: Any, random: np.random.Generator) -> Mapping[str, ArrayLike]:
        """A sample that is held out or looked at, and so should not be augmented."""
        return self.decode(record, random)

    def collate(self, samples: Sequence[Mapping[str, ArrayLike]]) -> Mapping[str, ArrayLike]:
        """A batch of decoded samples. They are stacked, so override this to pad them."""
        return {name: np.stack([np.asarray(sample[name]) for sample in samples]) for name in samples[0]}

    def chunk_len(self, index: int) -> int | None:
        """The number of records in a chunk, if it is known without reading. An epoch has a length only with it."""
        return None

    def weight(self, record: Any) -> float:
        """How often an undecoded record is drawn by a `WeightedSampler`, beside the others."""
        return 1.0

    def fingerprint(self) -> Mapping[str, object]:
        """Named facts that change when the data does. A saved state is refused if they have."""
        return {}

    def reset(self, epoch: int) -> None:
        """Called before an epoch starts or resumes, to reopen files or connections."""
        return


def _size(value: object) -> int:
    """About how many bytes a record holds."""
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple):
        return len(value) * _size(value[0]) if len(value) > 16 else sum(map(_size, value))
    return int(getattr(value, "nbytes", 0)) or sys.getsizeof(value)


def _record(chunk: Any, row: int) -> Any:
    return {name: column[row] for name, column in chunk.items()} if isinstance(chunk, Mapping) else chunk[row]


class Adapter:
    """What the native loader calls."""

    def __init__(self, reader: ChunkReader, *, for_task: bool = False) -> None:
        """A task prepares strings and images for its model. Otherwise a batch holds only what the reader stacks."""
        self._reader, self._for_task = reader, for_task
        self.reset = reader.reset

    def facts(self) -> list[tuple[str, str]]:
        return [(name, str(value)) for name, value in self._reader.fingerprint().items()]

    def lengths(self) -> list[int | None]:
        return [self._reader.chunk_len(index) for index in range(self._reader.chunk_count())]

    def read(self, index: int) -> tuple[object, int, int, list[float]]:
        chunk = self._reader.read_chunk(index)
        counts = {len(column) for column in chunk.values()} if isinstance(chunk, Mapping) else {len(chunk)}
        if len(counts) > 1:
            raise ValueError(f"its arrays have different numbers of rows: {sorted(counts)}")
        count, has_weights = max(counts, default=0), type(self._reader).weight is not ChunkReader.weight
        weights = [float(self._reader.weight(_record(chunk, row))) for row in range(count)] if has_weights else []
        return chunk, count, _size(chunk), weights

    def decode(
        self, picks: list[tuple[Any, int, int]], are_plain: bool
    ) -> tuple[Mapping[str, ArrayLike], list[tuple[str, list[str]]], list[tuple[str, list[Array]]]]:
        """A batch's arrays, its columns of strings, and its column of images."""
        # Making a generator takes longer than taking a row, so only a reader that decodes gets one of its own.
        shared = np.random.default_rng(0) if type(self._reader).decode is ChunkReader.decode else None
        decode = self._reader._decode_plain if are_plain and self._for_task else self._reader.decode
        samples = [decode(_record(chunk, row), shared or np.random.default_rng(seed)) for chunk, row, seed in picks]
        if not self._for_task:
            return self._reader.collate(samples), [], []
        images = []
        if type(self._reader).collate is ChunkReader.collate and (
            name := _cells.image_name(samples[0], may_be_array=self._reader._gives_decoded_images)
        ):
            images.append((name, [_cells.pixels(sample[name]) for sample in samples]))
            samples = [{own: value for own, value in sample.items() if own != name} for sample in samples]
        arrays = dict(self._reader.collate(samples))
        texts = [(own, found) for own, column in arrays.items() if (found := _cells.texts(column))]
        for own, _ in texts:
            del arrays[own]
        return arrays, texts, images
