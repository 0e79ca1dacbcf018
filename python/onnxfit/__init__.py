"""Trains ONNX models: a model and a data set go in, a better model comes out.

    result = onnxfit.train("model.onnx", "photos", epochs=5)
    print(onnxfit.evaluate(result.best_model, "more-photos"))

`Session` builds and runs graphs one step at a time, `Loader` and `AsyncEvaluator` serve any training loop, and
`onnxfit.coco` stands in for pycocotools. `onnxfit.backend` is the `onnx.backend` interface.
"""

from . import coco
from ._builder import Builder
from ._errors import Error, InputError
from ._evaluator import AsyncEvaluator
from ._harness import Harness
from ._hooks import Evaluation, Hook, Run
from ._learner import Learner, Step
from ._loader import Loader
from ._native import __version__
from ._optimizers import SGD, Adagrad, Adam, AdamW, Optimizer, RMSprop
from ._options import EvalOptions, TrainOptions
from ._own import Metric
from ._pool import Pool
from ._predictor import Predictor, predict
from ._reader import ChunkReader
from ._result import Result
from ._samplers import Sampler, WeightedSampler
from ._session import Session, gradient_of
from ._tasks import devices, evaluate, inspect, train

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "AsyncEvaluator",
    "Builder",
    "ChunkReader",
    "Error",
    "EvalOptions",
    "Evaluation",
    "Harness",
    "Hook",
    "InputError",
    "Learner",
    "Loader",
    "Metric",
    "Optimizer",
    "Pool",
    "Predictor",
    "RMSprop",
    "Result",
    "Run",
    "Sampler",
    "Session",
    "Step",
    "TrainOptions",
    "WeightedSampler",
    "__version__",
    "coco",
    "devices",
    "evaluate",
    "gradient_of",
    "inspect",
    "predict",
    "train",
]
