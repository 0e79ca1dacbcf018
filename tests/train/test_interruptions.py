"""A run that is killed or stopped, and resumed, against one that is left alone."""

import random
import re
import signal
import subprocess
import time

import pytest
from conftest import cnn, command, logged

STEPS, KILLS = 3000, 50
# Shuffling, Adam's moments, an average, running statistics and pending evaluations all have to survive.
OPTIONS = dict(steps=STEPS, batch_size=16, ema=0.9, eval_every=35, checkpoint_every=20, threads=1, resume=True)


@pytest.fixture
def case(make_case):
    return make_case(cnn, samples=500)


def newest_checkpoint(run):
    # A second checkpoint of one step replaces the first, under a name such as step-00000080-1.
    names = (re.fullmatch(r"step-(\d+)(-\d+)?", path.name) for path in run.glob("checkpoints/step-*"))
    return max((int(name[1]) for name in names if name), default=0)


def interrupt(case, run, signal_number, after_step, delay=0):
    """Signals a run some time after it has a checkpoint of that step. Gives its exit code and its messages."""
    log = run.with_suffix(".log")
    with log.open("w") as messages:
        words = command("train", case.model, case.data, out=run, **OPTIONS)
        process = subprocess.Popen(words, stdout=messages, stderr=messages)
    try:
        deadline = time.monotonic() + 60
        while newest_checkpoint(run) < after_step and process.poll() is None:
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.002)
        time.sleep(delay)
        process.send_signal(signal_number)
        return process.wait(timeout=60), log.read_text()
    finally:
        process.kill()


def assert_same_run(run, expected, last_step=STEPS):
    for name in ("last.onnx", "best.onnx"):
        assert (run / name).read_bytes() == (expected / name).read_bytes(), name
    for kind in ("train", "eval"):
        rows, expected_rows = ([row | {"seconds": 0} for row in logged(folder, kind)] for folder in (run, expected))
        assert rows == expected_rows
        steps = [row["step"] for row in rows]
        assert steps == sorted(set(steps)) and steps[-1] == last_step


def test_fifty_kills_change_nothing(case, tmp_path):
    alone = case.train("alone", **OPTIONS)
    assert (alone / "best.onnx").read_bytes() != (alone / "last.onnx").read_bytes()
    longest_delay = logged(alone, "train")[-1]["seconds"] / KILLS / 2

    # Tying each kill to a step spreads them over the run on any machine. Where that step is already saved, the kill
    # falls in the start-up. The last quarter is left, so that the run cannot end first.
    moments, run = random.Random(0), tmp_path / "killed"
    for step in sorted(moments.randrange(-STEPS // 20, STEPS * 3 // 4) for _ in range(KILLS)):
        code, messages = interrupt(case, run, signal.SIGKILL, step, moments.uniform(0, longest_delay))
        assert code == -signal.SIGKILL, messages
    assert_same_run(case.train("killed", **OPTIONS), alone)


def test_a_signal_saves_the_run_and_sets_the_exit_code(case, tmp_path):
    run = tmp_path / "stopped"
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        code, messages = interrupt(case, run, signal_number, after_step=newest_checkpoint(run) + 100)
        assert code == 128 + signal_number, messages
        assert logged(run, "train")[-1]["step"] <= newest_checkpoint(run) < STEPS
    assert_same_run(case.train("stopped", **OPTIONS), case.train("alone", **OPTIONS))
