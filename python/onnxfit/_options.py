"""The options as typed keywords. This file is generated from `crates/onnxfit/src/options/mod.rs`."""

# ruff: noqa: E501
from collections.abc import Sequence
from typing import TypedDict

from ._data import Data
from ._loader import Loader
from ._models import Path
from ._optimizers import Optimizer
from ._own import Loss


class EvalOptions(TypedDict, total=False):
    """The keywords of `evaluate`, `predict`, `Predictor` and `inspect`. `None` leaves the choice to the default."""

    task: str | None
    """What the model learns to do (default: inferred)."""
    output: str | None
    """The output that is scored (default: the first that holds scores)."""
    loss_output: str | None
    """An output that is a loss which the model computes itself."""
    loss: Path | Loss | None
    """An ONNX graph from `output` and `target` to a loss, in the place of a classifier's or a regressor's own."""
    images: Path | None
    """The folder of the images that annotations or a table name (default: found beside those)."""
    labels: Path | Sequence[str] | None
    """The names of the classes in order, one on each line, or a config.json (default: the model's own)."""
    target: str | None
    """The target's column, or several joined by commas (default: inferred)."""
    columns: Sequence[str] | None
    """The input's columns, in order (default: all that the model can take)."""
    encoding: str | None
    """The encoding of text files, such as windows-1252 (default: UTF-8, or what a byte-order mark says)."""
    delimiter: str | None
    """What parts the cells of a CSV file: one character, or tab (default: inferred)."""
    decimal: str | None
    """The decimal mark, a point or a comma; the other then sets off thousands (default: inferred)."""
    no_header: bool | None
    """A table's first row is a sample, and its columns are named 1, 2 and so on (default: inferred)."""
    on_bad_sample: str | None
    """fail or skip (default: fail)."""
    batch_size: int | None
    """Samples in each batch, and so in each update (default: follows from the data)."""
    text: str | None
    """The column of texts, or those of a pair or a triplet (default: inferred)."""
    tokenizer: Path | None
    """A tokenizer.json (default: the one stored in the model, beside it or one folder up)."""
    max_length: int | None
    """Cut longer texts to this many tokens (default: the model's or the tokenizer's limit, or else 256)."""
    max_new_tokens: int | None
    """The most tokens that a decoder generates for a prompt (default: 256)."""
    image_size: int | str | tuple[int, int] | None
    """The size that images are given; for boxes and masks, N is the longer side (default: the model's)."""
    resize: str | None
    """crop, stretch or letterbox (default: as the model says, or stretch to train; for boxes mostly letterbox)."""
    normalize: str | None
    """auto, imagenet, unit (0 to 1), symmetric (-1 to 1) or none (0 to 255); auto prints its guess."""
    mean: float | Sequence[float] | None
    """Subtracted from values on a scale of 0 to 1: one number, or one for each channel."""
    std: float | Sequence[float] | None
    """Divides the values after that: one number, or one for each channel."""
    channels: str | None
    """rgb, bgr or gray (default: follows the model's input)."""
    layout: str | None
    """nchw or nhwc (default: follows the model's input)."""
    no_repair: Sequence[str] | None
    """Leave out a repair, by the name that `onnxfit inspect` gives it, such as batch or batchnorm; repeats."""
    device: str | None
    """cpu, gpu or gpu:N, as `onnxfit devices` lists them; workers each take a GPU, from that one on (default: cpu)."""
    threads: int | None
    """Threads that compute, in each worker (default: a share of the cores)."""
    precision: str | None
    """f32 or bf16: what products and convolutions multiply; sums and weights stay f32 (default: f32)."""
    loader_threads: int | None
    """Threads that read and decode data ahead (default: one for every 4 cores)."""
    cache_size: int | str | None
    """Memory for data that is read ahead or kept decoded, such as 2GiB (default: 512MiB, or an eighth of the limit)."""
    memory_limit: int | str | None
    """The most memory for this process and its local workers, such as 8GiB (default: what is free)."""


class TrainOptions(EvalOptions, total=False):
    """The keywords of `train`. `None` leaves the choice to the default."""

    epochs: int | None
    """Passes over the data (default: follows from its size)."""
    steps: int | None
    """Updates; with --epochs too, the run ends at whichever comes first."""
    accumulate: int | None
    """Cut each batch into this many parts, to save memory."""
    patience: int | None
    """Stop after this many evaluations in a row with no new best."""
    time_limit: float | str | None
    """Stop after so many seconds, or a time such as 20m or 1h30m. With no other length, the run is planned to fit it."""
    optimizer: str | Optimizer | None
    """adamw, adam, sgd, nesterov, adagrad or rmsprop, plain as in PyTorch (default: adamw, tuned to the task)."""
    lr: float | None
    """The highest learning rate (default: follows from the model)."""
    relative_lr: bool | None
    """Scale each trained matrix's rate by the size of its weights (default: on to fine-tune on images, without --lr)."""
    first_lr_factor: float | None
    """What the first layer's rate is multiplied by; the factor rises to 1 at the last (default: 0.1 after a probe)."""
    head_lr_factor: float | None
    """What a new head's learning rate is multiplied by (default: follows from the model)."""
    momentum: float | None
    """SGD's momentum, or Adam's first beta."""
    weight_decay: float | None
    """Weight decay, on every trained weight."""
    schedule: str | None
    """constant, step, cosine, one-cycle or plateau (default: one-cycle, or cosine for boxes and masks)."""
    warmup: int | None
    """Steps over which the rate rises from 0."""
    clip_norm: float | None
    """The most that the gradients' joint norm may be."""
    ema: float | None
    """Score and save a moving average of the weights, such as 0.999."""
    label_smoothing: float | None
    """The share of each label's probability that is spread over all classes."""
    class_weights: str | None
    """auto, balanced or none: how much each class counts in the loss (default: auto, or none with --optimizer)."""
    seed: int | None
    """The seed of the order, the held-out part, augmentation, dropout and a new head (default: 0)."""
    out: Path | None
    """The run folder (default: runs/<the data's name>)."""
    resume: bool | None
    """Go on with the run in --out, or start one if there is none."""
    eval_every: int | None
    """Steps between evaluations; 0 is only at the end (default: each epoch)."""
    best_by: str | None
    """The metric that picks best.onnx (default: the task's own, such as accuracy, an AP or miou, or else loss)."""
    keep_start: bool | None
    """best.onnx is the starting model until training beats it (default: on, without --optimizer)."""
    checkpoint_every: int | None
    """Steps between checkpoints; 0 is only at the end (default: each epoch, or every 10 minutes)."""
    keep_checkpoints: int | None
    """Checkpoints to keep; 0 keeps all (default: 2)."""
    workers: int | None
    """Processes on this machine that train together (default: 1)."""
    parallel: str | None
    """sync, where workers share each batch, or hogwild, where they update shared weights without locks (default: sync)."""
    worker_timeout: float | str | None
    """How long to wait for a silent worker or rank, such as 90s; 0 is for ever (default: 5m)."""
    profile: bool | None
    """Print the time and GFLOP/s of the steps at the end, by kind of kernel and by node."""
    head: str | None
    """auto, new or keep: whether the last layer is replaced (default: auto)."""
    linear_probe: int | None
    """First fit a new head to the frozen features of N samples (default: follows from the classes; 0 with --optimizer)."""
    lora: int | None
    """Train adapters of this rank instead of the weights; 0 is off (default: 16 if quantised or too large, else 0)."""
    freeze: Sequence[str] | None
    """Do not train the weights that match, by their own name or their node's; repeats."""
    unfreeze: Sequence[str] | None
    """Train the weights that match, in spite of --freeze or of looking like a table; repeats."""
    batchnorm: str | None
    """auto, restore (put folded layers back), keep (train as the graph stands) or freeze (use the stored statistics)."""
    val: Data | Loader | float | Sequence[Data | Loader] | None
    """Validation data, a share to hold out such as 0.2, or none; repeats (default: the data's own split, or 0.1)."""
    group: str | None
    """Rows with the same value in this column, such as one patient's, stay on one side of the split."""
    time: str | None
    """Hold out the rows that are latest by this column."""
    no_shuffle: bool | None
    """Take the samples in the order of the files."""
    drop_last: bool | None
    """Leave out each epoch's last batch if it is short."""
    standardize: bool | None
    """Train on standardised columns and targets; the saved model takes raw ones (default: on, without --optimizer)."""
    augment: Sequence[str] | None
    """none, standard, or some of crop, scale, shift, mirror, upside-down, rotate, colour and mosaic (default: standard)."""
