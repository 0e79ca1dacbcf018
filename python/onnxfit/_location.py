"""Paths and URLs that cannot show their credentials."""

import os
from multiprocessing.reduction import ForkingPickler
from typing import Self

from . import _native
from ._models import Path


class Location:
    """Its repr and its pickle have `***` for a URL's credentials, except on the way to a child process."""

    __slots__ = ("_given",)

    def __init__(self, given: Path) -> None:
        self._given = os.fsdecode(given)

    def expose_secret(self) -> str:
        """The text as it was given, to open the data with."""
        return self._given

    def reduce_for_child(self) -> tuple[type[Self], tuple[str]]:
        """For a pickle that never reaches a file."""
        return type(self), (self._given,)

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (_native.masked(self._given),)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Location({_native.masked(self._given)!r})"


ForkingPickler.register(Location, Location.reduce_for_child)
