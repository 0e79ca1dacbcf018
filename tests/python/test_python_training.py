"""`onnxfit.train` and its relatives: the same results as the command's, with Python's hooks, learners and signals."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import onnx
import onnxfit
import pytest
from conftest import checked_output, mlp, weights


def train(case, name, model=None, data=None, **options):
    return onnxfit.train(
        model or case.model, data or case.data, out=case.model.parent / name, progress=False, **options
    )


def test_objects_in_memory_train_to_the_bytes_that_files_do_through_the_command(make_case):
    case = make_case(mlp)
    expected = case.train(epochs=3, batch_size=16, lr=0.01)
    arrays = {"x": np.asfortranarray(case.inputs), "target": case.targets}
    for name, model in [("proto", onnx.load(case.model)), ("bytes", case.model.read_bytes())]:
        result = train(case, name, model, arrays, epochs=3, batch_size=16, lr=np.float64(0.01))
        assert result.last_model.read_bytes() == (expected / "last.onnx").read_bytes()

    assert (result.steps, result.reason, result.best_model.name) == (18, "finished", "best.onnx")
    assert result.metrics == result.history[-1]["metrics"]
    assert "&lt;svg" in result._repr_html_()
    classes = checked_output(result.last_model, case.inputs).argmax(axis=1)
    assert [int(row["label"]) for row in onnxfit.predict(result.last_model, {"x": case.inputs})] == classes.tolist()
    assert onnxfit.predict(result.last_model, case.inputs)[1]["input"] == "inputs.npz, row 1"
    assert onnxfit.evaluate(result.last_model, arrays)["accuracy"] == pytest.approx(np.mean(classes == case.targets))
    assert onnxfit.inspect(result.last_model.read_bytes())["metadata"]["task"] == "classify"


def test_a_result_has_its_baselines_and_a_prediction_its_likeliest_classes(make_case):
    case = make_case(mlp)
    result = train(case, "run", val=case.data, steps=5)
    assert result.baselines["start"] == pytest.approx(onnxfit.evaluate(case.model, case.data), rel=1e-5)
    assert result.baselines["constant"]["accuracy"] == pytest.approx(np.bincount(case.targets).max() / 100)
    order = np.argsort(-checked_output(result.last_model, case.inputs))[:, :2]
    rows = onnxfit.predict(result.last_model, case.inputs, top_k=2)
    assert [[int(entry["label"]) for entry in row["top"]] for row in rows] == order.tolist()


def test_mistakes_are_input_errors(make_case):
    case = make_case(mlp)
    for options, message in [
        ({"epoch": 1}, "did you mean `epochs`"),
        ({"batchsize": 1}, "did you mean `batch_size`"),
        ({"val": 20.0}, "between 0 and 1"),
        ({"lr": "high"}, "--lr"),
        ({"hooks": [3]}, "a hook is"),
    ]:
        with pytest.raises(onnxfit.InputError, match=message):
            train(case, "run", **options)
    with pytest.raises(ValueError, match=r"missing\.onnx"):
        onnxfit.evaluate("missing.onnx", case.data)


class Steering(onnxfit.Hook):
    """Halves the rate after each step, and stops after a number of them."""

    priority = 1000

    def __init__(self, stop_at=None):
        self.stop_at, self.lr, self.evaluations = stop_at, 0.1, []

    def before_step(self, run):
        run.lr = self.lr

    def after_step(self, run, loss):
        self.lr /= 2
        if run.step == self.stop_at:
            run.request_stop("enough")

    def on_evaluation(self, run, evaluation):
        self.evaluations.append(evaluation)

    def state_dict(self):
        return {"lr": self.lr}

    def load_state_dict(self, state):
        self.lr = state["lr"]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_hook_steers_a_run_and_keeps_its_state_through_a_resume(make_case, workers):
    case, hook = make_case(mlp), Steering()
    options = {"steps": 8, "optimizer": "sgd", "val": {"x": case.inputs[:20], "target": case.targets[:20]}}
    whole = train(case, "whole", hooks=[hook], **options)
    assert hook.evaluations[-1] == onnxfit.Evaluation(8, {"val": whole.metrics}, whole.best_step == 8)
    assert [row["lr"] for row in whole.history if row["kind"] == "train"][-1] == 0.1 / 2**7

    stopped = train(case, "parts", hooks=[Steering(stop_at=3)], workers=workers, **options)
    assert (stopped.steps, stopped.reason) == (3, "stopped: enough")
    resumed = train(case, "parts", hooks=[Steering()], workers=workers, resume=True, **options)
    for name, expected in weights(whole.last_model).items():
        np.testing.assert_allclose(weights(resumed.last_model)[name], expected, atol=1e-6)


def test_a_hooks_exception_arrives_with_its_traceback(make_case):
    class Failing:
        def after_epoch(self, run):
            return {}["missing"]

    with pytest.raises(KeyError, match="missing") as caught:
        train(make_case(mlp), "run", hooks=[Failing()])
    assert traceback.extract_tb(caught.tb)[-1].name == "after_epoch"


def test_other_threads_run_during_training_and_ctrl_c_leaves_a_run_that_resumes(make_case):
    case = make_case(mlp)

    def interrupt():
        while not (case.model.parent / "run/last.onnx").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        train(case, "run", epochs=10**6)
    assert train(case, "run", resume=True, hooks=[StopAtOnce()]).steps > 1


class StopAtOnce:
    def after_step(self, run, loss):
        run.request_stop()


LEARNER = """
import json, sys
import numpy as np
import onnxfit

class Line(onnxfit.Learner):
    goals = {"close": "higher", "loss": "lower"}

    def __init__(self):
        self.w, self.gradient, self.momentum = np.zeros((3, 2), np.float32)

    def parameters(self):
        return {"w": self.w}

    def gradients(self):
        return {"w": self.gradient}

    def accumulate(self, batch, step):
        errors = batch["x"] @ self.w - batch["y"]
        self.gradient += 2 * errors @ batch["x"] / step.samples
        return np.mean(errors**2)

    def apply(self, step):
        self.momentum[:] = 0.5 * self.momentum + self.gradient
        self.w -= step.lr * self.momentum
        self.gradient[:] = 0

    def score(self, weights, batch):
        errors = batch["x"] @ weights["w"] - batch["y"]
        return {"loss": np.mean(errors**2), "close": np.mean(abs(errors) < 0.1)}

    def state_dict(self):
        return {"momentum": self.momentum}

    def load_state_dict(self, state):
        self.momentum[:] = state["momentum"]

if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((50, 2), np.float32)
    data, learnt = {"x": x, "y": x @ np.float32([2, -1])}, []
    for out, options in json.loads(sys.argv[1]):
        result = onnxfit.train(Line(), data, val=data, batch_size=8, lr=0.02, schedule="constant", out=out, **options)
        learnt.append([np.load(result.last_model)["w"].tolist(), result.metrics["close"]])
    print(json.dumps(learnt))
"""


def test_a_learner_from_a_script_trains_resumes_and_runs_on_workers(tmp_path):
    (tmp_path / "line.py").write_text(LEARNER)
    runs = [
        ["whole", {"epochs": 2}],
        ["parts", {"epochs": 1}],
        ["parts", {"epochs": 2, "resume": True}],
        ["sync", {"epochs": 2, "workers": 2}],
        ["hogwild", {"epochs": 20, "workers": 2, "parallel": "hogwild"}],
    ]
    done = subprocess.run([sys.executable, "line.py", json.dumps(runs)], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    whole, half, resumed, sync, hogwild = json.loads(done.stdout)
    assert whole == resumed != half
    np.testing.assert_allclose(sync[0], whole[0], rtol=1e-5)
    np.testing.assert_allclose(hogwild[0], [2, -1], atol=0.02)
    assert hogwild[1] == 1


def test_the_package_has_the_command(make_case):
    case = make_case(mlp)
    command = [sys.executable, "-m", "onnxfit", "train", case.model, case.data, "--out", case.model.parent / "run"]
    done = subprocess.run([*command, "--epochs", "2", "--workers", "2"], capture_output=True, text=True)
    assert (done.returncode, "best.onnx" in done.stdout) == (0, True), done.stderr
    assert subprocess.run([*command, "--epochs", "none"], capture_output=True).returncode == 2
