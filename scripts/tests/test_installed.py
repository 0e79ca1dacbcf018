"""What differs between systems, tried on an installed package: paths, signals, resuming and workers.

These need only pytest, so they run wherever the package does. ONNXFIT_BIN names a binary to try in place of the
package's own command.
"""

import ctypes
import json
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import onnxfit
import pytest

ROOT = Path(__file__).parents[2]
DIGITS = [ROOT / "examples/digits/model.onnx", ROOT / "examples/digits/digits.csv"]
STORED = ROOT / "crates/onnxfit/tests/stored/1"
COMMAND = [os.environ["ONNXFIT_BIN"]] if "ONNXFIT_BIN" in os.environ else [sys.executable, "-m", "onnxfit"]

SIGHUP, SIGINT, SIGTERM = 1, 2, 15

# Sends Ctrl-C to everything in another process's console, as the keys would.
CTRL_C = """
import ctypes, sys
kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def run(*arguments, cwd=None):
    done = subprocess.run([*COMMAND, *map(str, arguments)], cwd=cwd, capture_output=True, encoding="utf-8", timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def training(out, *options):
    return ["train", *DIGITS, "--out", out, "--steps", 300, "--checkpoint-every", 20, "--threads", 1, *options]


def accuracy(model):
    return json.loads(run("eval", model, DIGITS[1], "--json"))["accuracy"]


def start(command, out):
    """A process with a console or a session of its own, once its run has a checkpoint."""
    if sys.platform == "win32":
        # A process that ignores Ctrl-C hands that down.
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
        apart = {"creationflags": subprocess.CREATE_NO_WINDOW}
    else:
        apart = {"start_new_session": True}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    process = subprocess.Popen(list(map(str, command)), encoding="utf-8", **streams, **apart)
    while not (out / ".checkpointed").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    return process


def interrupt(process, number):
    if sys.platform != "win32":
        os.killpg(process.pid, number)
    elif number == SIGINT:
        subprocess.run([sys.executable, "-c", CTRL_C, str(process.pid)], check=True, timeout=60)
    else:
        # No call closes a window, and Wine sends no Ctrl-Break. The system delivers both by a thread that starts here.
        routine = ctypes.cast(ctypes.windll.kernelbase.CtrlRoutine, ctypes.c_void_p)
        handle, event = ctypes.c_void_p(process._handle), ctypes.c_void_p({SIGTERM: 1, SIGHUP: 2}[number])
        assert ctypes.windll.kernel32.CreateRemoteThread(handle, None, None, routine, event, 0, None)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_killed_run_resumes_to_the_same_bytes(tmp_path, workers):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    run(*training(whole, "--workers", workers))
    process = start([*COMMAND, *training(cut, "--workers", workers)], cut)
    process.kill()
    process.communicate(timeout=60)
    run(*training(cut, "--workers", workers, "--resume"))
    assert (cut / "last.onnx").read_bytes() == (whole / "last.onnx").read_bytes()
    assert accuracy(cut / "best.onnx") > 0.9


def test_hogwild_learns(tmp_path):
    run(*training(tmp_path, "--workers", 2, "--parallel", "hogwild"))
    assert accuracy(tmp_path / "best.onnx") > 0.9


@pytest.mark.parametrize("number", [SIGHUP, SIGINT, SIGTERM])
def test_a_key_or_a_signal_stops_all_workers_and_saves(tmp_path, number):
    process = start([*COMMAND, *training(tmp_path, "--workers", 2, "--steps", 10**6, "--patience", 0)], tmp_path)
    try:
        with pytest.raises(AssertionError, match="in use by another run"):
            run(*training(tmp_path, "--resume"))
        interrupt(process, number)
        messages = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 128 + number and "the run is saved" in messages and "died" not in messages, messages


def test_globs_and_paths_are_spelt_as_the_system_does(tmp_path):
    photos = shutil.copytree(STORED / "photos", tmp_path / "my photos é")
    run("train", STORED / "cnn.onnx", Path(photos.name, "*", "*.png"), "--steps", 2, cwd=tmp_path)
    model = tmp_path / "runs" / photos.name / "last.onnx"
    rows = map(json.loads, run("predict", model, photos / "red" / "{0..2}.png").splitlines())
    assert [Path(row["input"]) for row in rows] == [photos / "red" / f"{number}.png" for number in range(3)]


def test_python_trains_on_two_workers_as_the_command_does(tmp_path):
    run(*training(tmp_path / "command", "--workers", 2))
    result = onnxfit.train(*DIGITS, out=tmp_path / "python", steps=300, threads=1, workers=2)
    assert result.last_model.read_bytes() == (tmp_path / "command/last.onnx").read_bytes()


@pytest.mark.parametrize("number", [SIGHUP, SIGINT, SIGTERM])
def test_python_saves_before_a_key_or_a_signal_ends_it(tmp_path, number):
    code = "import onnxfit, sys; onnxfit.train(*sys.argv[1:3], out=sys.argv[3], steps=10**6, patience=0, threads=1, "
    process = start([sys.executable, "-c", code + "checkpoint_every=20)", *DIGITS, tmp_path], tmp_path)
    try:
        interrupt(process, number)
        messages = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert "stopped by signal" in messages, messages


def test_a_pool_maps_in_order():
    with onnxfit.Pool(2) as pool:
        assert list(pool.map(math.isqrt, [n * n for n in range(20)])) == list(range(20))
