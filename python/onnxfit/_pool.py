"""Running a function over data on several processes."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Self, TypeVar

from ._evaluator import AsyncEvaluator

Item = TypeVar("Item")
T = TypeVar("T")


class Pool:
    """Processes that stay, and apply your functions to the items that you give them.

    They are spawned, so a function must be importable, and a script needs `if __name__ == "__main__":`.
    """

    def __init__(self, workers: int) -> None:
        """The processes start with the first items."""
        self._tasks, self._ahead, self._tags = AsyncEvaluator(workers, workers), 2 * workers, itertools.count()

    def map(self, function: Callable[[Item], T], items: Iterable[Item]) -> Iterator[T]:
        """Each item's result, in order. Only a few are read ahead, so `items` can be a `Loader` of any size.

        An exception in the function is raised here, with its traceback. So is the death of a process.
        """
        pending = collections.deque[int]()
        try:
            for item in items:
                pending.append(next(self._tags))
                self._tasks.submit(pending[-1], function, item)
                if len(pending) == self._ahead:
                    yield self._tasks.wait(pending.popleft())
            while pending:
                yield self._tasks.wait(pending.popleft())
        finally:
            for tag in pending:
                self._tasks.cancel(tag)

    def close(self) -> None:
        """Ends the processes."""
        self._tasks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
