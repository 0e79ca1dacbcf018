"""The `onnxfit` command."""

import signal
import sys

from . import _native, _process


def main() -> None:
    """Runs the command on this process's arguments, and exits with its code."""
    # Python's own handler would only set a flag that nobody reads.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _process.fill_closed_streams()
    sys.exit(_native.command(["onnxfit", *sys.argv[1:]], [sys.executable, "-P", "-m", "onnxfit"]))


if __name__ == "__main__":
    main()
