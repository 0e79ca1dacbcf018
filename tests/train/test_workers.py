"""Many workers on one machine, against one worker and against PyTorch."""

import copy
import json
import re
import subprocess

import numpy as np
import onnx
import pytest
import torch
from conftest import CLASSES, Case, cnn, command, logged, mlp, onnxfit, weights
from torch import nn

PLAIN = dict(optimizer="sgd", lr=0.05, momentum=0.9, schedule="constant", batchnorm="keep", head="keep", threads=1)
WORDS = 600


def convolutions(outputs):
    layers = [nn.Conv2d(3, 20, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(20, 20, 3, groups=20), nn.Tanh()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(20 * 15, outputs)), (3, 14, 11)


def assert_close(run, expected, tolerance=1e-5):
    got, wanted = weights(run / "last.onnx"), weights(expected / "last.onnx")
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], rtol=0, atol=tolerance, err_msg=name)


def attempt(case, run, **options):
    words = command("train", case.model, case.data, out=run, **options)
    return subprocess.run(words, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("network", "options"),
    [(convolutions, PLAIN), (mlp, PLAIN | dict(optimizer="adamw", lr=1e-3, clip_norm=0.5, ema=0.8, accumulate=2))],
)
def test_one_two_and_three_workers_give_the_same_weights(make_case, network, options):
    # Each epoch's last batch has one sample, so all shares of it but one are empty.
    case = make_case(network, samples=97)
    alone, *others = (
        case.train(f"run{n}", workers=n, steps=20, batch_size=16, val="none", **options) for n in (1, 2, 3)
    )
    for run in others:
        assert_close(run, alone)
        losses = [[row["loss"] for row in logged(folder, "train")] for folder in (run, alone)]
        np.testing.assert_allclose(*losses, rtol=1e-4)


def test_shares_are_weighted_by_the_targets_that_count(make_case):
    case = make_case(lambda outputs: (nn.Linear(7, outputs), (4, 7)), samples=50)
    random = np.random.default_rng(0)
    targets = np.where(random.random((50, 4)) < 0.5, -100, random.integers(CLASSES, size=(50, 4)))
    np.savez(case.data, x=case.inputs, target=targets)
    assert_close(*(case.train(f"run{n}", workers=n, steps=20, batch_size=8, val="none", **PLAIN) for n in (3, 1)))


def test_batchnorm_uses_each_share_and_averages_its_statistics(make_case):
    case = make_case(cnn, samples=63)
    run = case.train(workers=2, epochs=1, batch_size=21, no_shuffle=True, val="none", **PLAIN)

    model = case.module.train()
    optimizer = torch.optim.SGD(model.parameters(), lr=PLAIN["lr"], momentum=PLAIN["momentum"])
    for inputs, targets in zip(
        *(torch.from_numpy(array).split(21) for array in (case.inputs, case.targets)), strict=True
    ):
        before = copy.deepcopy(dict(model.named_buffers()))
        averaged = dict.fromkeys(before, 0)
        optimizer.zero_grad()
        for share in (slice(0, 11), slice(11, 21)):
            weight = len(targets[share]) / 21
            model.load_state_dict(before, strict=False)
            (weight * nn.functional.cross_entropy(model(inputs[share]), targets[share])).backward()
            averaged = {name: averaged[name] + weight * buffer for name, buffer in model.named_buffers()}
        model.load_state_dict(averaged, strict=False)
        optimizer.step()
    for name, values in weights(run / "last.onnx").items():
        np.testing.assert_allclose(values, model.state_dict()[name], rtol=0, atol=2e-5, err_msg=name)


@pytest.mark.parametrize(("many", "few", "options"), [(16, 2, {}), (3, 2, dict(batch_size=36, accumulate=2))])
def test_workers_beyond_what_batchnorm_can_use_change_nothing(make_case, many, few, options):
    # Each epoch's last batch is too short to be shared at all.
    case = make_case(cnn, samples=79)
    options = dict(steps=12, val="none", threads=1) | options
    assert_close(*(case.train(f"run{n}", workers=n, **options) for n in (many, few)), tolerance=0)


@pytest.mark.parametrize("tracks", [True, False])
def test_sixteen_workers_learn_what_only_a_batchs_statistics_show(make_case, tracks):
    def mean_colour(outputs):
        layers = [nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        return nn.Sequential(*layers, nn.Linear(8, outputs)), (3, 6, 6)

    case, colours = make_case(mean_colour, samples=60, outputs=3), np.arange(60) % 3
    if not tracks:
        case.module[1] = nn.BatchNorm2d(8, track_running_stats=False)
        free = [{0: torch.export.Dim("batch")}]
        torch.onnx.export(
            case.module.eval(), (torch.rand(4, 3, 6, 6),), case.model, input_names=["x"], dynamic_shapes=free
        )
    np.savez(case.data, x=0.1 * case.inputs + np.eye(3, dtype=np.float32)[colours, :, None, None], target=colours)
    run = case.train(workers=16, steps=60, eval_every=0, checkpoint_every=0, val=case.data)
    assert json.loads(onnxfit("eval", run / "last.onnx", case.data, json=True))["accuracy"] == 1


def test_a_run_of_the_first_edition_keeps_its_thin_shares(make_case, tmp_path):
    case, options = make_case(cnn), dict(workers=4, batch_size=16, val="none", threads=1, resume=True)
    config = case.train(steps=2, **options) / "config.toml"
    config.write_text(re.sub(r"(?m)^(edition|facts-checksum) = .*\n", "", config.read_text()))
    done = attempt(case, tmp_path / "run", steps=4, **options)
    assert done.returncode == 0 and "BatchNorm sees only 4 samples" in done.stderr, done.stderr


@pytest.mark.parametrize("parallel", ["sync", "hogwild"])
def test_each_validation_sample_is_scored_once_and_one_worker_reports(make_case, tmp_path, parallel):
    case, run = make_case(mlp, samples=97), tmp_path / "run"
    options = dict(workers=3, parallel=parallel, val=case.data, batch_size=16, epochs=3, eval_every=5)
    done = attempt(case, run, **PLAIN, **options)
    assert done.returncode == 0, done.stderr
    for lines in (done.stdout.splitlines(), done.stderr.splitlines()):
        assert len(lines) == len(set(lines)) > 0
    assert [row["step"] for row in logged(run, "eval")] == [5, 10, 15, 20, 21]
    assert [row["step"] for row in logged(run, "train")] == list(range(1, 22))
    whole = json.loads(onnxfit("eval", run / "last.onnx", case.data, json=True))
    assert logged(run, "eval")[-1]["metrics"] == pytest.approx(whole, rel=1e-5)


def test_a_checkpoint_resumes_on_another_number_of_workers(make_case):
    case, options = make_case(convolutions, samples=97), PLAIN | dict(batch_size=16, ema=0.5, resume=True)
    for workers, steps in [(2, 5), (3, 9), (1, 15), (2, 20)]:
        run = case.train("moved", workers=workers, steps=steps, **options)
    assert_close(run, case.train("alone", steps=20, **options))


def test_an_error_in_another_workers_share_is_reported_once(make_case, tmp_path):
    case = make_case(lambda outputs: (nn.Linear(7, outputs), (7,)), samples=64, regress=True)
    case.inputs[47] = 1e30
    np.savez(case.data, x=case.inputs, target=case.targets)
    done = attempt(case, tmp_path / "run", workers=2, batch_size=16, no_shuffle=True, val="none", epochs=1, **PLAIN)
    assert done.returncode == 1 and done.stderr.count("error:") == 1, done.stderr
    assert "diverged at step 3" in done.stderr and "node `" in done.stderr


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, CLASSES)

    def forward(self, ids):
        # Two lookups in one table.
        return self.head(self.words(ids).mean(dim=1) + 0.1 * self.words(ids[:, 0]))


@pytest.fixture
def bag(tmp_path):
    """Each word speaks for one class."""
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    targets = random.integers(CLASSES, size=800)
    ids = random.integers(WORDS // CLASSES, size=(800, 4)) * CLASSES + targets[:, None]
    case = Case(Bag(), ids, targets, tmp_path / "bag.onnx", tmp_path / "words.npz")
    names = dict(input_names=["ids"], dynamic_axes={"ids": {0: "batch"}}, dynamo=False)
    torch.onnx.export(case.module, (torch.from_numpy(ids[:2]),), case.model, **names)
    np.savez(case.data, ids=ids, target=targets)
    return case


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
class TestHogwild:
    @pytest.mark.parametrize(
        ("options", "share"),
        [
            (dict(optimizer="sgd", momentum=0, weight_decay=0.1, clip_norm=0.1), 1e-3),
            (dict(optimizer="nesterov"), 1e-3),
            (dict(optimizer="rmsprop", momentum=0, lr=1e-3), 1e-3),
            (dict(optimizer="adamw", lr=1e-3), 0.1),
            (dict(accumulate=2), 1e-3),
        ],
    )
    def test_updating_only_used_rows_matches_updating_all(self, bag, options, share):
        options = PLAIN | dict(epochs=3, batch_size=16, eval_every=0, val="none") | options
        sparse, dense = (weights(bag.train(how, parallel=how, **options) / "last.onnx") for how in ("hogwild", "sync"))
        for name, start in weights(bag.model).items():
            assert np.linalg.norm(sparse[name] - dense[name]) <= share * np.linalg.norm(dense[name] - start), name

    def test_two_workers_learn_as_one_does_and_resume_on_three(self, bag):
        options = PLAIN | dict(optimizer="adamw", lr=0.02, batch_size=16, resume=True)
        bag.train("hogwild", workers=2, parallel="hogwild", steps=100, **options)
        run = bag.train("hogwild", workers=3, steps=180, **options)
        scores = [logged(folder, "eval")[-1] for folder in (run, bag.train("sync", steps=180, **options))]
        assert scores[0]["step"] == 180 and logged(run, "train")[-1]["epoch"] == 4
        assert scores[0]["metrics"]["accuracy"] > scores[1]["metrics"]["accuracy"] - 0.1 > 0.7
        onnx.checker.check_model(run / "best.onnx")

    def test_an_index_out_of_range_is_bad_input(self, bag, tmp_path):
        bag.inputs[500, 2] = WORDS
        np.savez(bag.data, ids=bag.inputs, target=bag.targets)
        done = attempt(bag, tmp_path / "run", workers=2, parallel="hogwild", epochs=1, val="none", **PLAIN)
        assert done.returncode == 2 and f"index {WORDS} is out of range" in done.stderr, done.stderr
