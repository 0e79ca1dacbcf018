"""The files of a run, read by the tools that they are meant for. The run is the `softmax` example's."""

import json
import subprocess

import pytest
import torch
from conftest import BINARY
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim import lr_scheduler

EXAMPLE = BINARY.parent / "examples" / "softmax"


def train(tmp_path, config):
    (tmp_path / "config.toml").write_text(config)
    subprocess.run([EXAMPLE, tmp_path / "run", tmp_path / "config.toml"], check=True, capture_output=True)
    return tmp_path / "run"


def scalars(run):
    events = EventAccumulator(str(run / "tensorboard"), size_guidance={"scalars": 0}).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_tensorboard_reads_each_row_once_after_a_resume(tmp_path):
    run = train(tmp_path, "epochs = 2\nschedule = 'constant'")
    train(tmp_path, "epochs = 3\nschedule = 'constant'")
    # With its newest checkpoint damaged, the run repeats an epoch that is already in the logs.
    (max((run / "checkpoints").iterdir()) / "state.json").write_text("")
    train(tmp_path, "epochs = 4\nschedule = 'constant'")

    expected = {}
    for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        values = row["metrics"] if row["kind"] == "eval" else {"loss": row["loss"], "lr": row["lr"]}
        for name, value in values.items():
            tag = f"{row.get('dataset', 'train')}/{name}"
            expected.setdefault(tag, []).append((row["step"], pytest.approx(value, rel=1e-6)))
    assert [step for step, _ in expected["val/accuracy"]] == [125, 250, 375, 500]
    assert scalars(run) == expected


@pytest.mark.parametrize("warmup", [0, 10])
@pytest.mark.parametrize("schedule", ["constant", "step", "cosine", "one-cycle"])
def test_logged_rates_are_pytorchs(tmp_path, schedule, warmup):
    run = train(tmp_path, f"epochs = 1\nbatch_size = 100\nlr = 0.5\nschedule = '{schedule}'\nwarmup = {warmup}")
    span = 40 - warmup
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = {
        "constant": lambda: lr_scheduler.ConstantLR(optimizer, factor=1.0),
        "step": lambda: lr_scheduler.StepLR(optimizer, step_size=-(-span // 3)),
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimizer, T_max=span),
        "one-cycle": lambda: lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=span, cycle_momentum=False),
    }[schedule]()
    expected = [scheduler.get_last_lr()[0] * (step + 1) / warmup for step in range(warmup)]
    for _ in range(span):
        expected.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    assert [value for _, value in scalars(run)["train/lr"]] == pytest.approx(expected, rel=1e-6)


def test_safetensors_reads_a_checkpoint(tmp_path):
    run = train(tmp_path, "epochs = 1")
    weights = load_file(run / "checkpoints/step-00000125/weights.safetensors")["weights"]
    assert weights.shape == (5, 145)
    assert weights.flatten().tolist() == pytest.approx(json.loads((run / "last.json").read_text()), rel=1e-6)
