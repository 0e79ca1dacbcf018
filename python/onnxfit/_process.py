"""Keeping a run safe from what happens to its process."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator

from . import _background

_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]

if sys.platform == "win32":
    from ._windows import closing_as_sigterm as _closing_as_sigterm
else:
    _closing_as_sigterm = contextlib.nullcontext


def fill_closed_streams() -> None:
    """A closed standard stream's descriptor would go to a run's file, and then so would the messages."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


@contextlib.contextmanager
def ending_after_saving() -> Iterator[None]:
    """Puts off SIGTERM and SIGHUP until the run is saved, unless the program handles or ignores them itself.

    On Windows, the same goes for Ctrl-Break and a closed window.
    """
    is_main = threading.current_thread() is threading.main_thread()
    taken = [number for number in _ENDING_SIGNALS if is_main and signal.getsignal(number) == signal.SIG_DFL]
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:
            raise SystemExit(128 + number)

    for number in taken:
        signal.signal(number, stop)
    with _closing_as_sigterm() if signal.SIGTERM in taken else contextlib.nullcontext():
        try:
            yield
        finally:
            if received:
                _background.wait_for_stopping()
            for number in taken:
                signal.signal(number, signal.SIG_DFL)
            if received:
                signal.raise_signal(received[0])
