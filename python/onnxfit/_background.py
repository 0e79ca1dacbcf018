"""Long native calls that Ctrl-C can interrupt."""

import contextvars
import signal
import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from . import _native

T = TypeVar("T")

# How long interrupted work may take to stop before the caller goes on without it, in seconds.
_GRACE = 0.7

# Runs that were interrupted, and may still be writing their last checkpoint.
_stopping: list[futures.Future[object]] = []


def wait_for_stopping() -> None:
    """Returns once every interrupted run has been saved."""
    futures.wait(_stopping)
    _stopping.clear()


def call(work: Callable[[_native.Interrupt], T], *, must_finish: bool = False) -> T:
    """Does the work on another thread, since Python handles signals only on the main one, and only between calls.

    With `must_finish`, both the interpreter's exit and the next such call wait for interrupted work to stop.
    """
    if must_finish:
        wait_for_stopping()
    interrupt, outcome = _native.Interrupt(), futures.Future[T]()

    def run() -> None:
        try:
            outcome.set_result(work(interrupt))
        except BaseException as exception:
            outcome.set_exception(exception)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="onnxfit", daemon=not must_finish).start()
    try:
        # A signal that another thread has received does not end an untimed wait.
        while not futures.wait([outcome], 0.1).done:
            pass
    except BaseException:
        interrupt.send(signal.SIGINT)
        if must_finish:
            _stopping.append(outcome)  # type: ignore[arg-type]
        futures.wait([outcome], _GRACE)
        raise
    return outcome.result()
