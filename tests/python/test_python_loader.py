"""The loader and the background evaluator from Python."""

import itertools
import json
import operator
import os
import pickle
import subprocess
import sys
import traceback

import numpy as np
import onnxfit
import pytest
import torch
from onnxfit import AsyncEvaluator, ChunkReader, Loader
from PIL import Image


class Numbers(ChunkReader):
    """The numbers below 95, each with some noise."""

    def __init__(self, bad=None, error=ValueError, version=1):
        self.bad, self.error, self.version = bad, error, version

    def chunk_count(self):
        return 10

    def chunk_len(self, index):
        return len(self.read_chunk(index))

    def read_chunk(self, index):
        return range(10 * index, min(10 * index + 10, 95))

    def decode(self, record, random):
        if record == self.bad:
            raise self.error(f"cannot decode {record}")
        return {"number": record, "noise": random.random(2)}

    def fingerprint(self):
        return {"version": self.version}


def column(batches, name="number"):
    return np.concatenate([batch[name] for batch in batches]).tolist()


@pytest.mark.parametrize(
    "source", [Numbers(), {"number": np.arange(95), "noise": np.arange(95.0)}], ids=["reader", "dict"]
)
def test_a_saved_state_goes_on_with_the_same_stream(source):
    loader = Loader(source, 8, seed=3)
    epochs = [list(loader), list(loader)]
    assert len(loader) == len(epochs[0]) == 12
    assert sorted(column(epochs[0])) == sorted(column(epochs[1])) == list(range(95))
    assert column(epochs[0]) != column(epochs[1])

    stopped = Loader(source, 8, seed=3, loader_threads=3)
    first = list(itertools.islice(stopped, 5))
    resumed = Loader(source, 8, seed=3, loader_threads=0)
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    for rest in (resumed, pickle.loads(pickle.dumps(stopped))):
        assert column([*first, *rest, *rest], "noise") == column(epochs[0] + epochs[1], "noise")


def test_changed_data_is_refused():
    with pytest.raises(onnxfit.InputError, match="version"):
        Loader(Numbers(version=2)).load_state_dict(Loader(Numbers()).state_dict())


def test_a_readers_exception_arrives_in_order_with_its_traceback():
    seen = []
    with pytest.raises(KeyError, match="cannot decode 42") as caught:
        for batch in Loader(Numbers(42, KeyError), 5, shuffle=False, loader_threads=2):
            seen.append(batch)
    assert column(seen) == list(range(40))
    assert traceback.extract_tb(caught.tb)[-1].name == "decode"
    skipping = Loader(Numbers(42), 5, shuffle=False, on_bad_sample="skip")
    assert (column(skipping), skipping.skipped) == ([n for n in range(95) if n != 42], 1)


def test_images_reach_pytorch_without_a_copy(tmp_path):
    for name, colour in [("blue", (0, 0, 255)), ("red", (255, 0, 0))]:
        (tmp_path / name).mkdir()
        for index in range(3):
            Image.new("RGB", (20, 14), colour).save(tmp_path / name / f"{index}.png")
    with Loader(tmp_path, 2, image_size=8, normalize="unit", augment={"flip": True}) as loader:
        batches = list(loader)
        assert loader.labels == ["blue", "red"]
    for batch in batches:
        images = torch.from_numpy(batch["image"])
        assert (images.data_ptr(), images.shape) == (batch["image"].ctypes.data, (2, 3, 8, 8))
        assert images[:, 0].mean((1, 2)).tolist() == batch["target"].tolist()


def test_tasks_run_in_other_processes_on_a_copy_of_their_arguments():
    with AsyncEvaluator() as evaluator:
        weights = np.ones(3)
        evaluator.submit("process", os.getpid)
        evaluator.submit("sum", np.sum, weights)
        weights += 1
        evaluator.submit("failing", operator.truediv, 1, 0)
        with pytest.raises(onnxfit.InputError, match="already"):
            evaluator.submit("sum", np.sum, weights)
        with pytest.raises(ZeroDivisionError) as caught:
            evaluator.wait_all()
        assert "Traceback" in str(caught.value.__cause__)
        assert evaluator.wait("process") != os.getpid()
        assert evaluator.wait_all() == {"sum": 3}

        evaluator.submit("dying", os._exit, 1)
        with pytest.raises(RuntimeError, match="terminated"):
            evaluator.wait("dying")
        evaluator.submit("after", abs, -2)
        assert evaluator.wait("after") == 2


SLOW_READER = """
import threading, time, onnxfit

entered = threading.Event()

class Slow(onnxfit.ChunkReader):
    def chunk_count(self):
        return 1

    def read_chunk(self, index):
        return range(9)

    def decode(self, record, random):
        if record == 1:
            entered.set()
            time.sleep(0.5)
            print("returned", flush=True)
        return {"x": record}

loader = onnxfit.Loader(Slow(), batch_size=1, shuffle=False)
next(iter(loader))
entered.wait()
"""


def test_the_interpreters_exit_waits_for_a_reader_that_is_at_work():
    done = subprocess.run([sys.executable, "-c", SLOW_READER], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "returned\n"), done.stderr
