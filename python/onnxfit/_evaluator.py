"""A pool that runs tagged tasks in the background."""

import math
import multiprocessing
import pickle
import signal
import sys
import time
from collections.abc import Callable, Collection, Hashable
from concurrent import futures
from typing import Any, Self

from ._errors import InputError

# The pool waits for all its processes in one call, which on Windows takes no more.
_MOST_PROCESSES = 61 if sys.platform == "win32" else sys.maxsize
_WAIT_INTERVAL = 0.1


def _wait_for_any(tasks: Collection[futures.Future[Any]], timeout: float | None = None) -> bool:
    """Whether one has finished in time. It waits in short spells, since on Windows Ctrl-C does not end a wait."""
    end = time.monotonic() + (math.inf if timeout is None else timeout)
    while not futures.wait(tasks, min(_WAIT_INTERVAL, max(end - time.monotonic(), 0)), futures.FIRST_COMPLETED).done:
        if time.monotonic() >= end:
            return False
    return True


def _call_pickled(call: bytes) -> Any:
    function, arguments, keywords = pickle.loads(call)
    return function(*arguments, **keywords)


def _leave_interrupts_to_the_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


class AsyncEvaluator:
    """Runs functions in the background, starting them in order, and keeps each result under its tag until it is taken.

    They run in spawned processes, so that they cannot hold up training. So a function must be importable, and a script
    needs `if __name__ == "__main__":`. Arguments are copied when they are submitted. With `processes=False`, functions
    run on threads, and share their arguments.
    """

    def __init__(self, workers: int = 1, queue: int = 2, *, processes: bool = True) -> None:
        """At most `queue` tasks may be waiting for one of the `workers`."""
        if workers < 1 or queue < 1:
            raise InputError(f"`workers` and `queue` must be at least 1, not {workers} and {queue}")
        self._workers, self._queue, self._processes = workers, queue, processes
        self._tasks: dict[Hashable, futures.Future[Any]] = {}
        self._pool = self._new_pool()

    def _new_pool(self) -> futures.Executor:
        if not self._processes:
            return futures.ThreadPoolExecutor(self._workers)
        context = multiprocessing.get_context("spawn")
        return futures.ProcessPoolExecutor(
            min(self._workers, _MOST_PROCESSES), context, _leave_interrupts_to_the_parent
        )

    def submit(self, tag: Hashable, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> None:
        """Queues a call, waiting while the queue is full. A tag is in use until its task is taken or cancelled."""
        if tag in self._tasks:
            raise InputError(f"there is already a task tagged {tag!r}")
        if self._processes:
            # The pool would pickle them later, when training has changed them.
            function, arguments, keywords = _call_pickled, (pickle.dumps((function, arguments, keywords)),), {}
        while len(busy := [task for task in self._tasks.values() if not task.done()]) >= self._workers + self._queue:
            _wait_for_any(busy)
        try:
            self._tasks[tag] = self._pool.submit(function, *arguments, **keywords)
        except futures.BrokenExecutor:
            # A process died. The tasks of that time have failed, but later ones need not.
            self._pool = self._new_pool()
            self._tasks[tag] = self._pool.submit(function, *arguments, **keywords)

    @property
    def tags(self) -> list[Hashable]:
        """The tags in use, in the order of submission."""
        return list(self._tasks)

    def is_done(self, tag: Hashable) -> bool:
        """Whether this task's result is ready to be taken."""
        return tag in self._tasks and self._tasks[tag].done()

    def wait(self, tag: Hashable, timeout: float | None = None) -> Any:
        """Takes a task's result, or raises its exception with its traceback. After a `TimeoutError`, it goes on."""
        if tag not in self._tasks:
            raise InputError(f"there is no task tagged {tag!r}")
        if not _wait_for_any([self._tasks[tag]], timeout):
            raise TimeoutError(f"the task tagged {tag!r} did not finish in time")
        return self._tasks.pop(tag).result()

    def take_finished(self) -> dict[Hashable, Any]:
        """Takes the results that are ready, without waiting. If a task has failed, raises that and takes no other."""
        done = [tag for tag, task in self._tasks.items() if task.done()]
        done.sort(key=lambda tag: self._tasks[tag].exception() is None)
        return {tag: self.wait(tag) for tag in done}

    def wait_all(self) -> dict[Hashable, Any]:
        """Waits for every task, and then does as `take_finished`."""
        for task in self._tasks.values():
            _wait_for_any([task])
        return self.take_finished()

    def cancel(self, tag: Hashable) -> bool:
        """Forgets a task, and says whether there was one. If it has started, it runs to its end."""
        if (task := self._tasks.pop(tag, None)) is not None:
            task.cancel()
        return task is not None

    def close(self) -> None:
        """Cancels every task. Processes are ended, and threads are waited for."""
        self._tasks.clear()
        # The pool has no public way to do this before Python 3.14.
        for process in list((getattr(self._pool, "_processes", None) or {}).values()):
            process.terminate()
        self._pool.shutdown(cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
