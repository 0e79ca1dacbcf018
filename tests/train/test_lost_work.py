"""Runs that meet bad data, lose their terminal, or have their files replaced. Linux only."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import tarfile
from types import SimpleNamespace

import detection_support
import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet
import pytest
from conftest import cnn, command, export, logged, mlp, onnxfit, refused
from data_support import saved, write_tar
from onnxfit import Error, Loader, train
from PIL import Image
from test_interruptions import assert_same_run, newest_checkpoint
from test_workers_faults import until

ENDLESS = dict(steps=10**7, eval_every=20, checkpoint_every=0, threads=1)


def write_photos(folder, count):
    noise = np.random.default_rng(count)
    for name, colour in [("moth", (200, 0, 0)), ("wasp", (0, 200, 0))]:
        (folder / name).mkdir(parents=True)
        for index in range(count):
            pixels = noise.integers(0, 50, (14, 11, 3)) + colour
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{index}.png")


@pytest.mark.parametrize(
    ("part", "options"),
    [
        ("train", {}),
        ("train", dict(workers=2)),
        ("val", {}),
        ("val", dict(workers=2)),
        ("val", dict(eval_every=0)),
        ("val", dict(eval_every=3, patience=50)),
    ],
)
def test_a_corrupt_image_costs_nothing(tmp_path, part, options):
    write_photos(tmp_path / "set/train", 30)
    write_photos(tmp_path / "set/val", 20)
    broken = tmp_path / "set" / part / "wasp/17.png"
    broken.write_bytes(broken.read_bytes()[:60])
    export(*cnn(2), tmp_path / "model.onnx")
    job, run = ("train", tmp_path / "model.onnx", tmp_path / "set"), tmp_path / "run"
    options = dict(epochs=3, batch_size=4, checkpoint_every=0, threads=1) | options

    messages = refused(*job, out=run, **options)
    assert str(broken) in messages and "--resume --on-bad-sample skip" in messages
    assert newest_checkpoint(run) >= max([1] + [row["step"] for row in logged(run, "train")])
    assert str(broken) in refused(*job, out=run, resume=True, **options)
    onnxfit(*job, out=run, resume=True, on_bad_sample="skip", **options)
    onnxfit(*job, out=tmp_path / "skipping", on_bad_sample="skip", **options)
    assert_same_run(run, tmp_path / "skipping", 45)


def test_a_missing_value_in_the_validation_table_costs_nothing(make_case, tmp_path):
    case, run = make_case(mlp), tmp_path / "run"
    case.inputs[70, 3] = np.nan
    np.savez(tmp_path / "val.npz", x=case.inputs, target=case.targets)
    options = dict(val=tmp_path / "val.npz", steps=40, eval_every=10, checkpoint_every=0, batch_size=8)
    assert "val.npz, row 70" in refused("train", case.model, case.data, out=run, **options)
    assert newest_checkpoint(run) >= 10
    case.train(resume=True, on_bad_sample="skip")
    assert_same_run(run, case.train("skipping", on_bad_sample="skip", **options), 40)


def scores(run):
    return (run / "metrics.jsonl").read_text().count('"eval"') if (run / "metrics.jsonl").exists() else 0


@contextlib.contextmanager
def running(words, run, hang_up=signal.SIG_DFL, closed=(), **streams):
    """A process in a session of its own, once its run has been scored."""

    def prepare():
        signal.signal(signal.SIGHUP, hang_up)
        for descriptor in closed:
            os.close(descriptor)

    with subprocess.Popen(words, start_new_session=True, preexec_fn=prepare, **streams) as process:
        try:
            until(lambda: scores(run) or process.poll() is not None)
            yield process
        finally:
            process.kill()


@pytest.fixture
def endless(make_case, tmp_path):
    case, run = make_case(mlp), tmp_path / "run"
    return command("train", case.model, case.data, out=run, **ENDLESS), run


@pytest.mark.parametrize("workers", [1, 2])
def test_a_closed_terminal_saves_the_run(endless, workers):
    (words, run), (terminal, seat) = endless, pty.openpty()
    with running([*words, f"--workers={workers}"], run, stdin=seat, stdout=seat, stderr=seat) as process:
        os.close(seat)
        os.close(terminal)
        # The kernel sends one, and the shell another.
        until(lambda: os.killpg(process.pid, signal.SIGHUP) or process.poll() is not None)
        assert process.returncode == 128 + signal.SIGHUP
    assert newest_checkpoint(run) >= logged(run, "train")[-1]["step"] > 0


def test_nohup_is_respected(endless):
    with running(*endless, hang_up=signal.SIG_IGN) as process:
        process.send_signal(signal.SIGHUP)
        before = scores(endless[1])
        until(lambda: scores(endless[1]) > before + 5 or process.poll() is not None)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM


@pytest.mark.parametrize("entry", ["command", "module", "function"])
@pytest.mark.parametrize("closed", [(), (0, 1, 2)], ids=["readers_leave", "never_open"])
def test_closed_streams_cost_no_checkpoint(endless, entry, closed):
    words, run = endless
    call = f"import onnxfit; onnxfit.train(*{words[2:4]}, out={str(run)!r}, **{ENDLESS})"
    words = dict(
        command=words, module=[sys.executable, "-m", "onnxfit", *words[1:]], function=[sys.executable, "-c", call]
    )
    with running(words[entry], run, closed=closed, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        process.stderr.close()
        before = scores(run)
        until(lambda: scores(run) > before + 2 or process.poll() is not None)
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == (-signal.SIGHUP if entry == "function" else 128 + signal.SIGHUP)
    assert newest_checkpoint(run) >= logged(run, "train")[-1]["step"] > 0
    assert (run / ".lock").read_text() == ""


@pytest.mark.parametrize("event", ["after_step", "on_loss", "after_epoch", "on_evaluation"])
def test_a_hook_that_prints_to_a_closed_stream_costs_nothing(make_case, tmp_path, event):
    def show(run, *_):
        if run.step > 12:
            raise BrokenPipeError

    case, run = make_case(mlp), tmp_path / "run"
    options = dict(steps=60, batch_size=8, eval_every=5, checkpoint_every=0, threads=1)
    with pytest.raises(BrokenPipeError):
        train(case.model, case.data, out=run, hooks=[SimpleNamespace(priority=-1000, **{event: show})], **options)
    assert newest_checkpoint(run) > 12
    assert_same_run(case.train(resume=True, threads=1), case.train("undisturbed", **options), 60)


def test_hogwild_goes_on_past_a_corrupt_image(tmp_path):
    write_photos(tmp_path / "set", 60)
    (tmp_path / "set/wasp/17.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    export(*cnn(2), tmp_path / "model.onnx")
    job, run = ("train", tmp_path / "model.onnx", tmp_path / "set"), tmp_path / "run"
    options = dict(out=run, epochs=2, batch_size=2, workers=2, parallel="hogwild", checkpoint_every=0, val="none")
    assert "wasp/17.png" in refused(*job, **options)
    assert newest_checkpoint(run) >= logged(run, "train")[-1]["step"] > 0
    onnxfit(*job, resume=True, on_bad_sample="skip", **options)
    assert newest_checkpoint(run) == 120


def version(folder, form, value):
    """Data in which each input is `value`. The sizes of its files do not depend on that."""
    folder.mkdir()
    rows, path = 20_000, folder / f"a.{form}"
    x, labels = np.full((rows, 2), value, np.float32), np.arange(rows) % 2
    match form:
        case "csv":
            path.write_text("a,b,label\n" + "".join(f"{value},{value},{label}\n" for label in labels))
        case "jsonl":
            path.write_text("".join(f'{{"a": {value}, "label": {label}}}\n' for label in labels))
        case "npz":
            np.savez(path, x=x, target=labels)
        case "parquet":
            pyarrow.parquet.write_table(pa.table({"a": x[:, 0], "label": labels}), path, compression="none")
        case "tar":
            write_tar(path, [(f"{row}.npy", saved(lambda file: np.save(file, x[0]))) for row in range(200)])
        case "bmp":
            Image.new("L", (8, 8), value).save(path)
    return path


def overwrite_and_keep_the_time(new, old):
    before = old.stat()
    old.write_bytes(new.read_bytes())
    os.utime(old, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("form", ["csv", "jsonl", "npz", "parquet", "tar", "bmp"])
@pytest.mark.parametrize("replace", [os.replace, overwrite_and_keep_the_time])
def test_a_replaced_file_is_never_mixed_in(tmp_path, form, replace):
    path, same, other = (version(tmp_path / name, form, value) for name, value in [("a", 1), ("b", 1), ("c", 2)])
    assert path.stat().st_size == other.stat().st_size
    how = dict(cache_size=0, loader_threads=0, on_bad_sample="skip", image_size=8)
    loaders = [Loader(path, 4096, **how) for _ in range(3)]

    def inputs(loader):
        return np.concatenate([next(iter(batch.values())) for batch in loader])

    expected = inputs(loaders[0])
    replace(same, path)
    assert np.array_equal(inputs(loaders[1]), expected)
    # Times in a file system move in ticks.
    until(lambda: other.touch() or other.stat().st_ctime_ns > path.stat().st_ctime_ns)
    replace(other, path)
    if form == "parquet":
        # It was unpacked when it was opened.
        assert np.array_equal(inputs(loaders[2]), expected)
    else:
        with pytest.raises(Error, match=f"a.{form}: it has changed"):
            inputs(loaders[2])


def test_a_file_too_large_to_checksum_is_known_by_its_times(tmp_path):
    path = tmp_path / "a.tar"
    Image.new("RGB", (8, 8)).save(tmp_path / "0.png")
    with tarfile.open(path, "w") as archive:
        archive.add(tmp_path / "0.png", "0.png")
    os.truncate(path, 300 << 20)
    path.chmod(0o644)
    kept, rewritten, removed = (
        Loader(path, 1, cache_size=0, loader_threads=0, on_bad_sample="skip", image_size=8) for _ in range(3)
    )
    path.chmod(0o600)
    assert len(list(kept)) == 1
    path.chmod(0o644)

    # As `cp -p` does, this keeps the inode, the size and the time of the last change.
    before = path.stat()
    until(
        lambda: (
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns)) or path.stat().st_ctime_ns > before.st_ctime_ns
        )
    )
    with pytest.raises(Error, match="it has changed"):
        list(rewritten)
    path.unlink()
    with pytest.raises(Error, match="it has changed"):
        list(removed)


def test_a_run_whose_file_was_replaced_goes_on_once_it_is_back(make_case, tmp_path):
    case, run = make_case(mlp, samples=200_000), tmp_path / "run"
    np.savez(tmp_path / "other.npz", x=-case.inputs, target=case.targets)
    words = command("train", case.model, case.data, out=run, cache_size=0, batch_size=4096, resume=True, **ENDLESS)
    with running(words, run, stderr=subprocess.PIPE, text=True) as process:
        os.link(case.data, tmp_path / "first.npz")
        os.replace(tmp_path / "other.npz", case.data)
        assert "data.npz: it has changed" in process.communicate(timeout=60)[1] and process.returncode == 1
    assert "the data or its order has changed" in refused(*words[1:])
    os.replace(tmp_path / "first.npz", case.data)
    stopped_at = newest_checkpoint(run)
    onnxfit(*words[1:], time_limit=0.1)
    assert newest_checkpoint(run) > stopped_at > 0


def test_predict_does_not_read_what_it_wrote(make_case, tmp_path):
    photos, tables = tmp_path / "photos", tmp_path / "tables"
    photos.mkdir()
    truth = detection_support.write_shapes(photos, "shapes", 3)
    backbone = detection_support.export(detection_support.classifier(), tmp_path / "backbone.onnx")
    onnxfit("train", backbone, truth, out=tmp_path / "detector", steps=1, val="none")
    truth.unlink()

    def rows(model, *inputs, out):
        return [json.loads(line)["input"] for line in onnxfit("predict", model, *inputs, out=out).splitlines()]

    detector, images = tmp_path / "detector/last.onnx", sorted(map(str, photos.iterdir()))
    for out in (photos, photos, photos / "drawn", photos):
        assert rows(detector, photos, out=out) == images
    assert rows(detector, photos / "*.png", out=photos) == images
    assert rows(detector, *sorted(photos.glob("*.*")), out=photos) == images
    assert len(rows(detector, photos / "*.drawn.png", out=tmp_path / "again")) == 3

    tables.mkdir()
    (tables / "a.jsonl").write_text(json.dumps({"x": [0.5] * 23}))
    model = make_case(mlp).model
    assert rows(model, tables, out=tables) == rows(model, tables, out=tables)
    (tables / "a.jsonl").replace(tables / "predictions.jsonl")
    assert "would overwrite an input" in refused("predict", model, tables / "predictions.jsonl", out=tables)
    (tables / "b.jsonl").write_text((tables / "predictions.jsonl").read_text())
    for inputs in (tables, tables / "*.jsonl"):
        assert "would overwrite an input" in refused("predict", model, inputs, out=tables)


NO_LOCKS = """
#include <errno.h>
#include <sys/stat.h>
int flock(int file, int operation) { errno = %s; return -1; }
int fsync(int file) { struct stat found; fstat(file, &found); errno = EINVAL; return -S_ISDIR(found.st_mode); }
"""


@pytest.mark.parametrize("error", ["ENOSYS", "ENOLCK"])
def test_a_file_system_with_no_locks_that_cannot_sync_folders(make_case, tmp_path, error):
    case, mock = make_case(mlp), tmp_path / "mock.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", mock, "-"], input=NO_LOCKS % error, text=True, check=True)
    for steps in (5, 10):
        words = command("train", case.model, case.data, out=tmp_path / "run", steps=steps, resume=True)
        done = subprocess.run(words, env=os.environ | {"LD_PRELOAD": str(mock)}, capture_output=True, text=True)
        assert done.returncode == 0 and "warning: cannot lock" in done.stderr, done.stderr
        assert newest_checkpoint(tmp_path / "run") == steps


def test_an_output_replaces_only_a_file_of_its_own_kind(make_case, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    truth = detection_support.write_shapes(photos, "shapes", 3)
    backbone = detection_support.export(detection_support.classifier(), tmp_path / "backbone.onnx")
    onnxfit("train", backbone, truth, out=tmp_path / "detector", steps=1, val="none")
    detector, model, inputs = tmp_path / "detector/last.onnx", make_case(mlp).model, tmp_path / "in.npz"
    np.savez(inputs, **{onnx.load(model).graph.input[0].name: np.zeros((2, 23), np.float32)})
    (rows := tmp_path / "predictions.jsonl").write_text('{"answer": 1}\n')
    before = [file.read_bytes() for file in (truth, backbone, rows)]

    assert "not a COCO results file" in refused("eval", detector, photos, results=truth)
    assert "not an .npz file" in refused("run", model, inputs=inputs, outputs=backbone)
    assert "not what `predict` writes" in refused("predict", model, inputs, out=tmp_path)
    assert [file.read_bytes() for file in (truth, backbone, rows)] == before
    for _ in range(2):
        onnxfit("eval", detector, photos, results=tmp_path / "results.json")
        onnxfit("run", model, inputs=inputs, outputs=tmp_path / "out.npz")


def test_a_loader_does_not_resume_on_other_listed_images(tmp_path):
    write_photos(tmp_path, 2)
    (table := tmp_path / "labels.csv").write_text("file,label\nmoth/0.png,a\nmoth/1.png,a\nwasp/0.png,b\n")
    state = Loader(table, batch_size=1).state_dict()
    Loader(table, batch_size=1).load_state_dict(state)
    (tmp_path / "wasp/1.png").replace(tmp_path / "moth/0.png")
    with pytest.raises(Error, match="listed images"):
        Loader(table, batch_size=1).load_state_dict(state)
