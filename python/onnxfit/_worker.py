"""The other processes of a run on many workers. Each is a new interpreter that makes the same call as the first."""

import contextlib
import copyreg
import itertools
import os
import pickle
import runpy
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from ._errors import Error, InputError
from ._location import Location

# The search path comes first, since it may be what finds this package. All workers share the descriptor's position,
# so each maps the job instead of reading it.
_START = """
import mmap, os, pickle, sys
descriptor = int(sys.argv[1])
if sys.platform == "win32":
    import msvcrt
    descriptor = msvcrt.open_osfhandle(descriptor, os.O_RDONLY)
job = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
sys.path[:], sys.argv[:], script, folder = pickle.load(job)
from onnxfit._worker import serve
serve(job, script, folder)
"""

# In a worker, where it records exceptions. Skipped samples raise many, so only the latest are kept.
_recording: list[Path] = []
_RECORDS = 64
_numbers = itertools.count()


if sys.platform == "win32":
    from ._windows import inheritable as _inheritable
    from ._windows import private_file as _nameless_file
else:

    def _nameless_file() -> BinaryIO:
        if sys.platform == "linux" and hasattr(os, "memfd_create"):
            return open(os.memfd_create("onnxfit-job"), "wb")
        return tempfile.TemporaryFile()

    def _inheritable(file: BinaryIO) -> int:
        os.set_inheritable(file.fileno(), True)
        return file.fileno()


@contextlib.contextmanager
def command(call: Callable[[], object], folder: Path) -> Iterator[list[str]]:
    """The command of a process that makes this call. The call may hold credentials, so no path leads to its pickle.

    A worker leaves the exceptions of the user's code in `folder`, and the one that ends the run is raised here.
    """
    script = getattr(sys.modules["__main__"], "__file__", None)
    with _nameless_file() as job:
        pickle.dump((sys.path, sys.argv, script, folder), job)
        pickler = pickle.Pickler(job)
        pickler.dispatch_table = copyreg.dispatch_table | {Location: Location.reduce_for_child}
        try:
            pickler.dump(call)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InputError(
                f"each worker needs a copy of the learner, data, loss and metrics, so they must pickle: {error}"
            ) from error
        job.flush()
        try:
            yield [sys.executable, "-P", "-c", _START, str(_inheritable(job))]
        except Error as error:
            _raise_recorded(error, folder)
            raise


class WorkerTraceback(Exception):  # noqa: N818
    """Where an exception was raised in another process."""


def record(exception: BaseException, text: str) -> None:
    """In a worker, leaves an exception where the main process finds it by its `text`."""
    if _recording:
        try:
            copy = pickle.dumps(exception)
        except (pickle.PicklingError, AttributeError, TypeError):
            copy = b""
        path = _recording[0] / f"{os.getpid()}-{next(_numbers) % _RECORDS}.raised"
        path.write_bytes(pickle.dumps((text, "".join(traceback.format_exception(exception)), copy)))


def _raise_recorded(error: Error, folder: Path) -> None:
    for path in folder.glob("*.raised"):
        text, where, exception = "\0", "", error
        # A worker may have been ended as it wrote, and not every exception can be made again.
        with contextlib.suppress(Exception):
            text, where, copy = pickle.loads(path.read_bytes())
            exception = pickle.loads(copy)
        if text in str(error):
            raise exception from WorkerTraceback(f"\n{where}")


class _Unpickler(pickle.Unpickler):
    """Runs the user's script, under another name, only if the call needs a class that is defined there."""

    script: str | None

    @cached_property
    def _main(self) -> dict[str, Any]:
        if self.script is None:
            raise InputError("workers cannot find a class that was defined interactively; put it in a module")
        names = runpy.run_path(self.script, run_name="__mp_main__")
        # Its exceptions pickle by this name.
        vars(sys.modules.setdefault("__mp_main__", sys.modules["__main__"])).update(names)
        return names

    def find_class(self, module: str, name: str) -> Any:
        return self._main[name] if module == "__main__" else super().find_class(module, name)


def serve(job: BinaryIO, script: str | None, folder: Path) -> None:
    """Makes the call, which ends this process when the run is over."""
    _recording.append(folder)
    unpickler = _Unpickler(job)
    unpickler.script = script
    unpickler.load()()
