"""Each language task resumes to the same bytes, and learns on a GPU what it does on the CPU."""

import pytest
from conftest import logged, onnxfit
from gpu_support import needs_gpu
from language_support import decoder, encoder, our_losses, written
from test_embeddings import texts
from test_generation import completions
from test_tagging import sentences
from test_text_pairs import pairs

ROWS = {
    "classify": pairs,
    "tag": sentences,
    "embed": lambda count: [row | {"split": at % 2} for at, row in enumerate(texts(count, ["query", "passage"]))],
    "generate": completions,
}


@pytest.fixture(scope="module", params=ROWS)
def job(request, tmp_path_factory):
    folder, task = tmp_path_factory.mktemp(request.param), request.param
    *_, path = decoder(folder, "Llama") if task == "generate" else encoder(folder)
    return task, path, written(folder / "a.jsonl", ROWS[task](48))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_resumed_run_saves_the_same_bytes(tmp_path, job, workers):
    task, *paths = job
    options = dict(batch_size=8, schedule="constant", workers=workers, threads=1)
    onnxfit("train", *paths, steps=8, out=tmp_path / "whole", **options)
    onnxfit("train", *paths, steps=3, out=tmp_path / "cut", **options)
    onnxfit("train", *paths, steps=8, out=tmp_path / "cut", resume=True, workers=workers, threads=1)
    assert (tmp_path / "cut/last.onnx").read_bytes() == (tmp_path / "whole/last.onnx").read_bytes()
    assert f'task = "{task}"' in (tmp_path / "cut/config.toml").read_text()


@needs_gpu
def test_a_gpu_takes_the_steps_of_the_cpu(tmp_path, job):
    task, model, data = job
    options = dict(val=data, lora=4 * (task == "generate"), linear_probe=0)
    losses = [our_losses(model, data, tmp_path / own, 48, 3, 0.05, device=own, **options) for own in ("cpu", "gpu")]
    assert losses[1] == pytest.approx(losses[0], rel=2e-3)
    on_cpu, on_gpu = (logged(tmp_path / own, "eval")[-1]["metrics"]["loss"] for own in ("cpu", "gpu"))
    assert on_gpu == pytest.approx(on_cpu, rel=2e-3)
