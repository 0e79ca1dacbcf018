"""The package as a whole: its stubs, its docstrings, and the examples in its documents."""

import inspect
import os
import re
import shutil
import subprocess
import sys

import onnxfit
import onnxfit.backend
import pytest
from conftest import ROOT

# `conftest.py` and `test_manual.py` run the pages that are left out.
EXAMPLES = {
    f"{page}-{number}": code
    for page in ["README.md", *(f"docs/{file.name}" for file in sorted(ROOT.glob("docs/*.md")))]
    if page not in ("docs/deploying.md", "docs/images.md", "docs/torchvision-detectors.md")
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL), 1)
}


def run(*arguments, cwd):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_stub_matches_the_native_module(tmp_path):
    # Following NumPy's own types would take far longer, and tell nothing about the signatures.
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nmypy_path = {ROOT / 'python'}\nfollow_imports = skip\n")
    assert "Success" in run("-m", "mypy.stubtest", "onnxfit._native", "--mypy-config-file", "mypy.ini", cwd=tmp_path)


def test_everything_public_has_a_docstring():
    modules = [onnxfit, onnxfit.coco, onnxfit.coco.mask]
    items = [getattr(module, name) for module in modules for name in module.__all__ if name != "__version__"]
    items += [onnxfit.backend.Backend, onnxfit.backend.BackendRep]
    members = [getattr(c, name) for c in items if inspect.isclass(c) for name in vars(c) if not name.startswith("_")]
    documented = [item for item in items + members if callable(item) or isinstance(item, property)]
    assert len(documented) > 100
    assert [item for item in documented if not item.__doc__] == []


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_in_the_documents_run(tmp_path, name):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "example.py").write_text(EXAMPLES[name])
    assert run("example.py", cwd=tmp_path)


def test_a_pytorch_detector_learns_with_our_loader_and_background_evaluation(tmp_path):
    lines = run(os.fspath(ROOT / "examples/pytorch/detector.py"), cwd=tmp_path).splitlines()
    assert float(lines[-1].split()[-1]) > 0.5, lines
