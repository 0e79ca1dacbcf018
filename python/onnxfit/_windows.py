"""What Windows does in place of nameless files, inherited descriptors and SIGHUP."""

import contextlib
import ctypes
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import BinaryIO

assert sys.platform == "win32"

import msvcrt  # noqa: E402
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID  # noqa: E402

_GENERIC_READ_WRITE = 0xC0000000
_NO_SHARING = 0
_CREATE_NEW = 1
_FILE_ATTRIBUTE_TEMPORARY = 0x100
_FILE_FLAG_DELETE_ON_CLOSE = 0x04000000

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.argtypes = [LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE]
_kernel.CreateFileW.restype = HANDLE


def private_file() -> BinaryIO:
    """A file that nobody can open by its name, and that is gone with its last handle."""
    path = os.path.join(tempfile.gettempdir(), f"onnxfit-job-{secrets.token_hex(8)}")
    flags = _FILE_ATTRIBUTE_TEMPORARY | _FILE_FLAG_DELETE_ON_CLOSE
    handle = _kernel.CreateFileW(path, _GENERIC_READ_WRITE, _NO_SHARING, None, _CREATE_NEW, flags, None)
    if handle == HANDLE(-1).value:
        raise ctypes.WinError(ctypes.get_last_error())
    return open(msvcrt.open_osfhandle(handle, os.O_RDWR), "wb")


def inheritable(file: BinaryIO) -> int:
    """The handle by which new processes have the file."""
    handle = msvcrt.get_osfhandle(file.fileno())
    os.set_handle_inheritable(handle, True)
    return handle


@ctypes.WINFUNCTYPE(BOOL, DWORD)  # type: ignore[untyped-decorator]
def _on_console_event(event: int) -> bool:
    if event == signal.CTRL_C_EVENT or signal.getsignal(signal.SIGBREAK) != signal.SIG_DFL:
        return False
    signal.raise_signal(signal.SIGTERM)
    if event != signal.CTRL_BREAK_EVENT:
        # The system ends the process as soon as this returns.
        threading.Event().wait()
    return True


@contextlib.contextmanager
def closing_as_sigterm() -> Iterator[None]:
    """Makes Ctrl-Break and a closed window raise SIGTERM, unless the program handles them as SIGBREAK."""
    _kernel.SetConsoleCtrlHandler(_on_console_event, True)
    try:
        yield
    finally:
        _kernel.SetConsoleCtrlHandler(_on_console_event, False)
