"""What a loader visits in an epoch, and in what order."""

import abc
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._arrays import Array, as_array
from ._errors import InputError
from ._reader import ChunkReader


class Sampler(abc.ABC):
    """Orders a loader's chunks, or the samples of the chunks that are shuffled together. Arrays are one chunk."""

    @property
    def name(self) -> str:
        """Names the sampler in a saved state, so that a change is noticed. Add any settings of your own."""
        return type(self).__name__

    @abc.abstractmethod
    def order(self, weights: Array, random: np.random.Generator) -> ArrayLike:
        """Indices into `weights`, which has each item's `ChunkReader.weight`. `random` must be the only randomness."""

    def draws(self, count: int) -> int:
        """How many indices `order` gives for `count` items."""
        return count


@dataclass(frozen=True)
class WeightedSampler:
    """As many draws as there are items, with replacement, in proportion to their weights.

    For arrays, give a weight for each sample. For files, give a dict from classes' names to weights, where any other
    class weighs 1. A `ChunkReader` has its method `weight`. As a sampler of chunks, give a weight for each chunk.
    """

    weights: ArrayLike | Mapping[str, float] | None = None


class Adapter:
    """What the native loader calls."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self.name, self.draws = sampler, sampler.name, sampler.draws

    def order(self, weights: list[float], seed: int) -> Any:
        self.draws(len(weights))
        return np.asarray(self._sampler.order(np.array(weights), np.random.default_rng(seed))).tolist()


class _WeighedArrays(ChunkReader):
    def __init__(self, arrays: Mapping[str, ArrayLike], weights: Any) -> None:
        self._arrays = {name: as_array(name, value) for name, value in arrays.items()}
        self._weights = np.asarray(weights, np.float64)
        if wrong := [name for name, array in self._arrays.items() if array.shape[:1] != self._weights.shape]:
            raise InputError(
                f"the sampler's weights have shape {self._weights.shape}, not one for each of `{wrong[0]}`"
            )

    def chunk_count(self) -> int:
        return 1

    def chunk_len(self, index: int) -> int:
        return len(self._weights)

    def read_chunk(self, index: int) -> Sequence[int]:
        return range(len(self._weights))

    def decode(self, record: int, random: np.random.Generator) -> Mapping[str, ArrayLike]:
        return {name: array[record] for name, array in self._arrays.items()}

    def weight(self, record: int) -> float:
        return float(self._weights[record])

    def fingerprint(self) -> Mapping[str, object]:
        arrays = self._arrays | {"the sampler's weights": self._weights}
        return {name: zlib.crc32(array.reshape(-1).view(np.uint8).data) for name, array in arrays.items()}


def weighed(data: Any, sampler: object) -> tuple[Any, dict[str, float]]:
    """The data with the sampler's weights for its samples, and the weights of its classes."""
    if not isinstance(sampler, WeightedSampler):
        return data, {}
    weights = sampler.weights
    if isinstance(data, ChunkReader) and weights is None and type(data).weight is not ChunkReader.weight:
        return data, {}
    if isinstance(data, Mapping) and weights is not None and not isinstance(weights, Mapping):
        return _WeighedArrays(data, weights), {}
    if not isinstance(data, ChunkReader | Mapping) and isinstance(weights, Mapping):
        return data, {str(name): weight for name, weight in weights.items()}
    raise InputError(
        "a WeightedSampler needs a weight for each sample of arrays, a dict of weights for the classes of files, or a "
        "ChunkReader with a method `weight`"
    )


def to_native(sampler: object, *, of_chunks: bool) -> Adapter | list[float] | None:
    """A list stands for the weighted sampler."""
    if isinstance(sampler, WeightedSampler):
        return [float(weight) for weight in np.ravel(np.asarray(sampler.weights, np.float64))] if of_chunks else []
    if sampler is not None and not isinstance(sampler, Sampler):
        raise InputError(f"a sampler is an onnxfit.Sampler or WeightedSampler, not {type(sampler).__name__}")
    return None if sampler is None else Adapter(sampler)
