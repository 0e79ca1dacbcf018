"""The other processes of a run on many workers. Each is a new interpreter that makes the same call as the first."""

import contextlib
import copyreg
import os
import pickle
import runpy
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, BinaryIO

from ._errors import InputError
from ._location import Location

# The search path comes first, since it may be what finds this package. All workers share the descriptor's position,
# so each maps the job instead of reading it.
_START = """
import mmap, pickle, sys
job = mmap.mmap(int(sys.argv[1]), 0, access=mmap.ACCESS_READ)
sys.path[:], sys.argv[:], script = pickle.load(job)
from onnxfit._worker import serve
serve(job, script)
"""


def _nameless_file() -> BinaryIO:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        return open(os.memfd_create("onnxfit-job"), "wb")
    return tempfile.TemporaryFile()


@contextlib.contextmanager
def command(call: Callable[[], object]) -> Iterator[list[str]]:
    """The command of a process that makes this call. The call may hold credentials, so no folder lists its pickle."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    with _nameless_file() as job:
        pickle.dump((sys.path, sys.argv, script), job)
        pickler = pickle.Pickler(job)
        pickler.dispatch_table = copyreg.dispatch_table | {Location: Location.reduce_for_child}
        try:
            pickler.dump(call)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InputError(
                f"each worker needs a copy of the learner and the data, so they must pickle: {error}"
            ) from error
        job.flush()
        os.set_inheritable(job.fileno(), True)
        yield [sys.executable, "-P", "-c", _START, str(job.fileno())]


class _Unpickler(pickle.Unpickler):
    """Runs the user's script, under another name, only if the call needs a class that is defined there."""

    script: str | None

    @cached_property
    def _main(self) -> dict[str, Any]:
        if self.script is None:
            raise InputError("workers cannot find a class that was defined interactively; put it in a module")
        return runpy.run_path(self.script, run_name="__mp_main__")

    def find_class(self, module: str, name: str) -> Any:
        return self._main[name] if module == "__main__" else super().find_class(module, name)


def serve(job: BinaryIO, script: str | None) -> None:
    """Makes the call, which ends this process when the run is over."""
    unpickler = _Unpickler(job)
    unpickler.script = script
    unpickler.load()()
