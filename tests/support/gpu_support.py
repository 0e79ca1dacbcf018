"""What the tests of the GPU share: finding one, and a Vulkan driver that fails on request."""

import json
import os
import subprocess

import pytest
from conftest import BINARY, ROOT

GPUS = json.loads(subprocess.run([BINARY, "devices", "--json"], capture_output=True, check=True).stdout)[1:]
needs_gpu = pytest.mark.skipif(not GPUS, reason="there is no GPU, and no software driver")


def faulty_driver(folder):
    """The environment in which the driver that VK_DRIVER_FILES names is reached through faulty_driver.c."""
    manifest = os.environ.get("VK_DRIVER_FILES", "")
    if not os.path.isfile(manifest):
        pytest.skip("VK_DRIVER_FILES names no driver to wrap")
    with open(manifest) as file:
        described = json.load(file)
    real, library = described["ICD"]["library_path"], folder / "faulty_driver.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/support/faulty_driver.c", "-ldl"], check=True
    )
    described["ICD"]["library_path"] = str(library)
    (folder / "faulty_driver.json").write_text(json.dumps(described))
    return os.environ | {"VK_DRIVER_FILES": str(folder / "faulty_driver.json"), "REAL_DRIVER": real}
