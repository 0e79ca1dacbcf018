"""Workers and ranks that are killed, stopped or silent, and MPI jobs. Linux only."""

import contextlib
import os
import random
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import cnn, command, logged
from test_interruptions import assert_same_run, newest_checkpoint

STEPS = 600
OPTIONS = dict(steps=STEPS, batch_size=24, ema=0.9, eval_every=35, checkpoint_every=20, threads=1, resume=True)
ENDLESS = OPTIONS | dict(steps=10**7)
# Debian's names. The two variables let Open MPI run as root, as in a container, and on few cores.
LAUNCHERS = {"mpich": ["mpirun.mpich"], "openmpi": ["mpirun.openmpi", "--oversubscribe", "--bind-to", "none"]}
AS_ROOT = dict(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")


@pytest.fixture
def case(make_case):
    return make_case(cnn, samples=500)


@pytest.fixture(params=LAUNCHERS)
def mpirun(request):
    launcher = LAUNCHERS[request.param]
    if not shutil.which(launcher[0]):
        pytest.skip(f"{launcher[0]} is not installed")
    return launcher


def until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return result


class Job:
    """`onnxfit train` in the background, with all the processes that write to, or work for, its run folder."""

    def __init__(self, case, run, launcher=(), env=None, **options):
        self.run, self.log = run, run.with_suffix(".log")
        self.words = command("train", case.model, case.data, out=run, **options)
        with self.log.open("w") as log:
            env = os.environ | AS_ROOT | (env or {})
            streams = dict(stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            self.main = subprocess.Popen([*launcher, *self.words], env=env, start_new_session=True, **streams)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.main.kill()
        for process in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)

    def processes(self):
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (folder / "cmdline").read_bytes().split(b"\0")[1:-1] == [word.encode() for word in self.words[1:]]:
                    found.append(int(folder.name))
        return sorted(found)

    def workers(self):
        return [process for process in self.processes() if process != self.main.pid]

    def reach(self, step):
        until(lambda: newest_checkpoint(self.run) >= step or self.main.poll() is not None)

    def kill_a_worker(self, choose=min):
        """Says whether the run was still going."""
        workers = until(lambda: self.workers() or self.main.poll() is not None)
        if workers is not True:
            with contextlib.suppress(ProcessLookupError):
                os.kill(victim := choose(workers), signal.SIGKILL)
            until(lambda: f"(process {victim}) died" in self.log.read_text() or self.main.poll() is not None)
        return self.main.poll() is None

    def end(self):
        """The exit code and the messages, once no process is left."""
        code = self.main.wait(timeout=60)
        until(lambda: not self.processes())
        return code, self.log.read_text()


def finish(*arguments, **options):
    with Job(*arguments, **options) as job:
        return job.end()


def test_kills_and_signals_at_random_moments_change_nothing(case, tmp_path):
    options = OPTIONS | dict(workers=3)
    alone, moments = case.train("alone", **options), random.Random(0)
    longest_delay = logged(alone, "train")[-1]["seconds"] / 50

    with Job(case, tmp_path / "workers", **options) as job:
        for step in [0, 0, *sorted(moments.randrange(STEPS * 3 // 4) for _ in range(6))]:
            job.reach(step)
            time.sleep(moments.uniform(0, longest_delay))
            job.kill_a_worker(moments.choice)
        code, messages = job.end()
    assert code == 0 and "(restart 8 of 10)" in messages, messages
    assert_same_run(job.run, alone, STEPS)

    for number, step in enumerate(sorted(moments.randrange(-STEPS // 10, STEPS * 3 // 4) for _ in range(8))):
        with Job(case, tmp_path / "main", **options) as job:
            job.reach(step)
            time.sleep(moments.uniform(0, longest_delay))
            if number % 4 == 3:
                job.reach(newest_checkpoint(job.run) + 1)
                # As a terminal sends Ctrl-C.
                os.killpg(job.main.pid, signal.SIGINT)
            else:
                job.main.kill()
            code, messages = job.end()
        assert code == (128 + signal.SIGINT if number % 4 == 3 else -signal.SIGKILL), messages
    assert_same_run(case.train("main", **options), alone, STEPS)


@pytest.mark.parametrize("parallel", ["sync", "hogwild"])
def test_restarts_are_bounded_and_the_steps_so_far_are_saved(case, tmp_path, parallel):
    with Job(case, tmp_path / "run", workers=2, parallel=parallel, **ENDLESS) as job:
        job.reach(20)
        job.kill_a_worker()
        job.reach(newest_checkpoint(job.run) + 40)
        while job.kill_a_worker():
            pass
        code, messages = job.end()
    assert code == 1 and messages.count(" died (signal: 9") == 11, messages
    assert newest_checkpoint(job.run) >= logged(job.run, "train")[-1]["step"] >= 60


def test_a_silent_worker_ends_the_job(case, tmp_path):
    with Job(case, tmp_path / "run", workers=2, worker_timeout=2, **ENDLESS) as job:
        job.reach(20)
        os.kill(job.workers()[0], signal.SIGSTOP)
        code, messages = job.end()
    assert code == 1 and "worker 1 has been silent for 2 s" in messages, messages
    assert newest_checkpoint(job.run) >= logged(job.run, "train")[-1]["step"]


def test_ranks_give_the_bits_that_local_workers_give(case, tmp_path, mpirun):
    options = OPTIONS | dict(steps=40, eval_every=15)
    for steps in (25, 40):
        code, messages = finish(case, tmp_path / "ranks", [*mpirun, "-n", "3"], **options | dict(steps=steps))
        assert code == 0 and messages.count("workers: 3") == 1, messages
        local = case.train("local", workers=3, **options | dict(steps=steps))
    assert_same_run(tmp_path / "ranks", local, 40)


def test_ranks_that_differ_are_refused(case, tmp_path, mpirun):
    other, run = tmp_path / "other.npz", tmp_path / "run"
    np.savez(other, x=case.inputs[::-1], target=case.targets)
    first = command("train", case.model, other, out=run, lr=0.5, **OPTIONS)
    code, messages = finish(case, run, [*mpirun, "-n", "1", *first, ":", "-n", "1"], lr=0.25, **OPTIONS)
    assert code == 2 and messages.count("error:") == 1, messages
    assert "`lr` is 0.5 on worker 0 and 0.25 on worker 1" in messages and "in the training data" in messages
    assert not (run / "config.toml").exists()

    first = command("train", case.model, case.data, out=run, **OPTIONS)
    case.data = tmp_path / "missing.npz"
    code, messages = finish(case, run, [*mpirun, "-n", "1", *first, ":", "-n", "1"], **OPTIONS)
    assert code == 2 and "error: worker 1: " in messages and "missing.npz" in messages, messages


def test_a_silent_rank_ends_the_job(case, tmp_path, mpirun):
    with Job(case, tmp_path / "run", [*mpirun, "-n", "2"], worker_timeout=3, **ENDLESS) as job:
        job.reach(20)
        os.kill(job.processes()[-1], signal.SIGSTOP)
        code, messages = job.end()
    assert code != 0 and "has been silent for" in messages, messages


def test_a_signal_to_one_rank_saves_and_stops_all(case, tmp_path, mpirun):
    with Job(case, tmp_path / "run", [*mpirun, "-n", "2"], **ENDLESS) as job:
        job.reach(20)
        os.kill(job.processes()[-1], signal.SIGTERM)
        code, messages = job.end()
    assert code == 128 + signal.SIGTERM and f"signal 15: {newest_checkpoint(job.run)} steps" in messages, messages


@pytest.mark.parametrize(
    "variable", ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "MV2_COMM_WORLD_SIZE"]
)
def test_a_rank_with_no_library_does_not_train_alone(case, tmp_path, variable):
    env = {variable: "4", "ONNXFIT_MPI_LIBRARY": "libabsent.so"}
    code, messages = finish(case, tmp_path / "run", env=env, steps=1)
    assert code == 1 and "one of 4 ranks" in messages and "libabsent.so" in messages, messages
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "variable", ["PALS_RANKID", "ALPS_APP_PE", "MV2_COMM_WORLD_RANK", "MVP_COMM_WORLD_RANK", "MPIRUN_RANK"]
)
@pytest.mark.parametrize("rank", ["0", "3"])
def test_a_launcher_that_gives_only_the_rank_is_noticed(case, tmp_path, variable, rank):
    code, messages = finish(
        case, tmp_path / "run", env={variable: rank, "ONNXFIT_MPI_LIBRARY": "libabsent.so"}, steps=1
    )
    assert code == 1 and f"{variable} says that this is one of several ranks" in messages, messages


def test_ranks_predict_each_row_once(case, tmp_path, mpirun):
    def rows(*words):
        done = subprocess.run(words, env=os.environ | AS_ROOT, capture_output=True, text=True, timeout=120, check=True)
        return sorted(done.stdout.splitlines())

    for name, part in [("a", case.inputs[:3]), ("b", case.inputs[3:5])]:
        np.savez(tmp_path / name, x=part)
    first, second = (command("predict", case.model, tmp_path / name) for name in ("a.npz", "b.npz"))
    alone = sorted(rows(*first) + rows(*second))
    assert rows(*mpirun, "-n", "2", *first, ":", "-n", "2", *second) == alone and len(alone) == 5
    assert rows(*mpirun, "-n", "2", "timeout", "60", *first) == rows(*first)
    assert rows(*mpirun, "-n", "2", "env", "ONNXFIT_MPI_LIBRARY=libabsent.so", *first) == rows(*first)
    script = f'[ "$PMI_RANK$OMPI_COMM_WORLD_RANK" = 0 ] || exit 0; {shlex.join(first)}; {shlex.join(second)}; true'
    assert rows(*mpirun, "-n", "2", "sh", "-c", script) == alone


def test_ranks_share_the_cores_that_they_are_confined_to(case, tmp_path, mpirun):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    confined = ["taskset", "-c", ",".join(map(str, cpus))]
    code, messages = finish(case, tmp_path / "run", [*confined, *mpirun, "-n", "2"], steps=1)
    assert code == 0 and "with --threads 1 each" in messages, messages


def test_the_standard_interface_of_mpi_5(case, tmp_path):
    prefix = Path(os.environ.get("ONNXFIT_TEST_MPI5", "/absent"))
    if not (prefix / "lib/libmpi_abi.so").exists():
        pytest.skip("ONNXFIT_TEST_MPI5 names no installation of MPICH 5")
    options, env = OPTIONS | dict(steps=20), {"ONNXFIT_MPI_LIBRARY": str(prefix / "lib/libmpi_abi.so")}
    code, messages = finish(case, tmp_path / "ranks", [prefix / "bin/mpirun", "-n", "3"], env=env, **options)
    assert code == 0, messages
    assert_same_run(tmp_path / "ranks", case.train("local", workers=3, **options), 20)


@pytest.mark.parametrize("name", ["libmpi_cray.so.12", "libmpi_gnu_123.so.12"])
def test_crays_names_for_the_library_are_tried(case, tmp_path, name):
    if not (found := list(Path("/usr/lib").glob("*/libmpich.so.12"))):
        pytest.skip("MPICH is not installed")
    # Empty files hide the system's libraries.
    for usual in ["libmpi.so", "libmpi.so.40", "libmpi.so.12", "libmpich.so.12", "libmpich.so"]:
        (tmp_path / usual).touch()
    (tmp_path / name).symlink_to(found[0])
    launcher = ["mpirun.mpich", "-n", "2", "env", f"LD_LIBRARY_PATH={tmp_path}"]
    code, messages = finish(case, tmp_path / "run", launcher, steps=1)
    assert code == 0 and "workers: 2" in messages, messages


def test_a_shell_that_srun_started_can_train_alone(case, tmp_path):
    code, messages = finish(
        case, tmp_path / "run", env={"SLURM_STEP_NUM_TASKS": "4", "ONNXFIT_MPI_LIBRARY": "none"}, steps=1
    )
    assert code == 0 and newest_checkpoint(tmp_path / "run") == 1, messages


def test_another_launcher_inside_a_slurm_step_of_one_task_is_noticed(case, tmp_path):
    env = {"SLURM_STEP_NUM_TASKS": "1", "PMI_ID": "0", "ONNXFIT_MPI_LIBRARY": "libabsent.so"}
    code, messages = finish(case, tmp_path / "run", env=env, steps=1)
    assert code == 1 and "one of several ranks" in messages, messages


def test_a_library_that_does_not_fit_the_launcher_is_refused(case, tmp_path, mpirun):
    library = "libmpich.so.12" if "mpich" in mpirun[0] else "libmpi.so.40"
    env = {"SLURM_STEP_NUM_TASKS": "4", "ONNXFIT_MPI_LIBRARY": library}
    code, messages = finish(case, tmp_path / "run", env=env, steps=1)
    assert code == 1 and "sees a job of 1" in messages, messages
