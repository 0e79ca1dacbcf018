"""COCO evaluation: a drop-in for pycocotools, and an evaluator that takes one image at a time."""

import importlib.machinery
import sys
import types

from . import _dataset, _evaluation, _mask, mask
from ._dataset import COCO
from ._evaluation import COCOeval
from ._params import Params
from ._streaming import Evaluator

__all__ = ["COCO", "COCOeval", "Evaluator", "Params", "install_as_pycocotools", "mask"]


def install_as_pycocotools() -> None:
    """Makes `import pycocotools` give this package. Call it before importing code that uses pycocotools."""
    package = types.ModuleType("pycocotools", __doc__)
    package.__spec__, package.__path__ = importlib.machinery.ModuleSpec("pycocotools", None, is_package=True), []
    sys.modules["pycocotools"] = package
    for name, module in {"coco": _dataset, "cocoeval": _evaluation, "mask": mask, "_mask": _mask}.items():
        sys.modules[f"pycocotools.{name}"] = module
        setattr(package, name, module)
