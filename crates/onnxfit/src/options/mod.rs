//! The options. Each is declared once, with its range, its default and its rule for a resume. It is then a flag, a key
//! of a configuration file and a builder method.

mod check;
mod config;
mod declare;
mod memory;
mod own;
#[cfg(test)]
mod python;
mod request;
mod resolved;
mod rules;
mod typed;
mod values;

use std::path::PathBuf;

use onnxfit_data::{Channels, Layout, Location, Normalize, OnBadSample, Resize};
use onnxfit_repair::RepairKind;
use onnxfit_runtime::Precision;
use onnxfit_tasks::augmentation::Augmentation;
use onnxfit_tasks::defaults::OptimizerKind;
use onnxfit_tasks::{ClassWeights, HeadChoice, ImageSize, Task};
use onnxfit_train::OnResume::{ChangesBits, Free, MayRise};
use onnxfit_train::{Parallel, Schedule};

pub(crate) use config::Checksums;
use declare::options;
pub(crate) use resolved::Resolved;
pub(crate) use rules::Rule;
use rules::{count, duration, fraction, memory_size, non_negative, positive_count, up_to};
pub use values::BatchNorm;
pub(crate) use values::byte_count;
use values::{Switch, list, seconds, task_help, word};

use crate::Device;

pub(crate) const MAX_THREADS: usize = 1024;
/// The name of a value that holds several words, which a configuration may give as an array.
const LIST: &str = "LIST";
const MAX_WORKERS: usize = 1024;
const MAX_BATCH_SIZE: usize = 1 << 24;

options! {
    both {
        /// What the model learns to do (default: inferred)
        #[arg(help_heading = "Task", help = task_help(), value_parser = word::<Task>)]
        task(Task): Task,
        /// The output that is scored (default: the first that holds scores)
        #[arg(help_heading = "Task", value_name = "NAME")]
        output(impl Into<String>): String,
        /// An output that is a loss which the model computes itself
        #[arg(help_heading = "Task", value_name = "NAME")]
        loss_output(impl Into<String>): String,
        /// An ONNX graph from `output` and `target` to a loss, in the place of a classifier's or a regressor's own
        #[arg(help_heading = "Task", value_name = "FILE")]
        #[rule(on_resume(Free))]
        loss(impl Into<PathBuf>): PathBuf,

        /// The folder of the images that annotations or a table name (default: found beside those)
        #[arg(help_heading = "Data", value_name = "DIR")]
        images(impl Into<Location>): Location,
        /// The names of the classes in order, one on each line, or a config.json (default: the model's own)
        #[arg(help_heading = "Data", value_name = "FILE")]
        #[rule(on_resume(Free))]
        labels(impl Into<PathBuf>): PathBuf,
        /// The target's column, or several joined by commas (default: inferred)
        #[arg(help_heading = "Data", value_name = "COLUMN")]
        target(impl Into<String>): String,
        /// The input's columns, in order (default: all that the model can take)
        #[arg(help_heading = "Data", value_name = "A,B", value_delimiter = ',')]
        columns(impl IntoIterator<Item = impl Into<String>>) by list: Vec<String>,
        /// The encoding of text files, such as windows-1252 (default: UTF-8, or what a byte-order mark says)
        #[arg(help_heading = "Data", value_name = "LABEL")]
        encoding(impl Into<String>): String,
        /// What parts the cells of a CSV file: one character, or tab (default: inferred)
        #[arg(help_heading = "Data", value_name = "C")]
        delimiter(impl Into<String>): String,
        /// The decimal mark, a point or a comma; the other then sets off thousands (default: inferred)
        #[arg(help_heading = "Data", value_name = "C")]
        decimal(impl Into<String>): String,
        /// A table's first row is a sample, and its columns are named 1, 2 and so on (default: inferred)
        #[arg(help_heading = "Data", switch())]
        no_header(bool): bool,
        /// fail or skip (default: fail)
        #[arg(help_heading = "Data", value_name = "ACTION", value_parser = word::<OnBadSample>)]
        #[rule(on_resume(Free))]
        on_bad_sample(OnBadSample): OnBadSample,
        /// Samples in each batch, and so in each update (default: follows from the data)
        #[arg(help_heading = "Data", value_name = "N")]
        #[range(up_to(MAX_BATCH_SIZE))]
        batch_size(usize): usize,

        /// The column of texts, or those of a pair or a triplet (default: inferred)
        #[arg(help_heading = "Text", value_name = "COLUMN|A,B")]
        text(impl Into<String>): String,
        /// A tokenizer.json (default: the one stored in the model, beside it or one folder up)
        #[arg(help_heading = "Text", value_name = "FILE")]
        tokenizer(impl Into<PathBuf>): PathBuf,
        /// Cut longer texts to this many tokens (default: the model's or the tokenizer's limit, or else 256)
        #[arg(help_heading = "Text", value_name = "N")]
        max_length(usize): usize,
        /// The most tokens that a decoder generates for a prompt (default: 256)
        #[arg(help_heading = "Text", value_name = "N")]
        #[range(positive_count)]
        #[rule(on_resume(Free))]
        max_new_tokens(usize): usize,

        /// The size that images are given; for boxes and masks, N is the longer side (default: the model's)
        #[arg(help_heading = "Images", value_name = "N|HxW")]
        image_size(ImageSize): ImageSize,
        /// crop, stretch or letterbox (default: as the model says, or stretch to train; for boxes mostly letterbox)
        #[arg(help_heading = "Images", value_name = "HOW", value_parser = word::<Resize>)]
        resize(Resize): Resize,
        /// auto, imagenet, unit (0 to 1), symmetric (-1 to 1) or none (0 to 255); auto prints its guess
        #[arg(help_heading = "Images", value_name = "HOW", value_parser = word::<Normalize>)]
        normalize(Normalize): Normalize,
        /// Subtracted from values on a scale of 0 to 1: one number, or one for each channel
        #[arg(help_heading = "Images", value_name = "X,...", value_delimiter = ',', allow_hyphen_values = true)]
        mean(impl IntoIterator<Item = f64>) by list: Vec<f64>,
        /// Divides the values after that: one number, or one for each channel
        #[arg(help_heading = "Images", value_name = "X,...", value_delimiter = ',')]
        std(impl IntoIterator<Item = f64>) by list: Vec<f64>,
        /// rgb, bgr or gray (default: follows the model's input)
        #[arg(help_heading = "Images", value_parser = word::<Channels>)]
        channels(Channels): Channels,
        /// nchw or nhwc (default: follows the model's input)
        #[arg(help_heading = "Images", value_parser = word::<Layout>)]
        layout(Layout): Layout,

        /// Leave out a repair, by the name that `onnxfit inspect` gives it, such as batch or batchnorm; repeats
        #[arg(help_heading = "Model", value_name = "KIND", value_delimiter = ',', value_parser = word::<RepairKind>)]
        no_repair(impl IntoIterator<Item = RepairKind>) by list: Vec<RepairKind>,

        /// cpu, gpu or gpu:N, as `onnxfit devices` lists them; workers each take a GPU, from that one on (default: cpu)
        #[arg(help_heading = "Machine", value_name = "NAME")]
        #[rule(on_resume(Free))]
        device(Device): Device,
        /// Threads that compute, in each worker (default: a share of the cores)
        #[arg(help_heading = "Machine", value_name = "N")]
        #[range(up_to(MAX_THREADS))]
        #[rule(of_one_process())]
        threads(usize): usize,
        /// f32 or bf16: what products and convolutions multiply; sums and weights stay f32 (default: f32)
        #[arg(help_heading = "Machine", value_name = "TYPE", value_parser = word::<Precision>)]
        #[rule(on_resume(ChangesBits))]
        precision(Precision): Precision,
        /// Threads that read and decode data ahead (default: one for every 4 cores)
        #[arg(help_heading = "Machine", value_name = "N")]
        #[rule(of_one_process())]
        loader_threads(usize): usize,
        /// Memory for data that is read ahead or kept decoded, such as 2GiB (default: 512MiB, or an eighth of the limit)
        #[arg(help_heading = "Machine", value_name = "BYTES", value_parser = byte_count)]
        #[rule(of_one_process())]
        cache_size(usize): usize,
        /// The most memory for this process and its local workers, such as 8GiB (default: what is free)
        #[arg(help_heading = "Machine", value_name = "SIZE", value_parser = byte_count)]
        #[range(memory_size)]
        #[rule(of_one_process())]
        memory_limit(usize): usize,
    }
    train {
        /// Passes over the data (default: follows from its size)
        #[arg(help_heading = "Length", value_name = "N")]
        #[range(positive_count)]
        #[rule(of_runner().on_resume(MayRise))]
        epochs(u64): u64,
        /// Updates; with --epochs too, the run ends at whichever comes first
        #[arg(help_heading = "Length", value_name = "N")]
        #[range(positive_count)]
        #[rule(of_runner().on_resume(MayRise))]
        steps(u64): u64,
        /// Cut each batch into this many parts, to save memory
        #[arg(help_heading = "Length", value_name = "N")]
        #[range(positive_count)]
        #[default(1)]
        #[rule(of_runner())]
        accumulate(usize): usize,
        /// Stop after this many evaluations in a row with no new best
        #[arg(help_heading = "Length", value_name = "N")]
        #[range(count)]
        #[default(0)]
        #[rule(of_hook("patience"))]
        patience(u64): u64,
        /// Stop after so many seconds, or a time such as 20m or 1h30m. With no other length, the run is planned to fit it
        #[arg(help_heading = "Length", value_name = "TIME", value_parser = seconds)]
        #[range(duration)]
        #[rule(of_hook("time-limit").of_one_process())]
        time_limit(f64): f64,

        /// adamw, adam, sgd, nesterov, adagrad or rmsprop, plain as in PyTorch (default: adamw, tuned to the task)
        #[arg(help_heading = "Update", value_name = "NAME", value_parser = word::<OptimizerKind>)]
        optimizer(OptimizerKind): OptimizerKind,
        /// The highest learning rate (default: follows from the model)
        #[arg(help_heading = "Update", value_name = "X")]
        #[range(non_negative)]
        #[rule(of_hook("schedule"))]
        lr(f64): f64,
        /// Scale each trained matrix's rate by the size of its weights (default: on to fine-tune on images, without --lr)
        #[arg(help_heading = "Update", switch())]
        relative_lr(bool): bool,
        /// What the first layer's rate is multiplied by; the factor rises to 1 at the last (default: 0.1 after a probe)
        #[arg(help_heading = "Update", value_name = "X")]
        #[range(non_negative)]
        first_lr_factor(f64): f64,
        /// What a new head's learning rate is multiplied by (default: follows from the model)
        #[arg(help_heading = "Update", value_name = "X")]
        #[range(non_negative)]
        head_lr_factor(f64): f64,
        /// SGD's momentum, or Adam's first beta
        #[arg(help_heading = "Update", value_name = "X")]
        #[range(fraction)]
        momentum(f64): f64,
        /// Weight decay, on every trained weight
        #[arg(help_heading = "Update", value_name = "X")]
        #[range(non_negative)]
        weight_decay(f64): f64,
        /// constant, step, cosine, one-cycle or plateau (default: one-cycle, or cosine for boxes and masks)
        #[arg(help_heading = "Update", value_name = "NAME", value_parser = word::<Schedule>)]
        #[rule(of_hook("schedule"))]
        schedule(Schedule): Schedule,
        /// Steps over which the rate rises from 0
        #[arg(help_heading = "Update", value_name = "STEPS")]
        #[range(count)]
        #[rule(of_hook("schedule"))]
        warmup(u64): u64,
        /// The most that the gradients' joint norm may be
        #[arg(help_heading = "Update", value_name = "X")]
        #[range(non_negative)]
        clip_norm(f64): f64,
        /// Score and save a moving average of the weights, such as 0.999
        #[arg(help_heading = "Update", value_name = "DECAY")]
        #[range(fraction)]
        #[default(0.0)]
        #[rule(of_runner())]
        ema(f64): f64,
        /// The share of each label's probability that is spread over all classes
        #[arg(help_heading = "Update", value_name = "X")]
        #[range(fraction)]
        label_smoothing(f64): f64,
        /// auto, balanced or none: how much each class counts in the loss (default: auto, or none with --optimizer)
        #[arg(help_heading = "Update", value_name = "HOW", value_parser = word::<ClassWeights>)]
        class_weights(ClassWeights): ClassWeights,
        /// The seed of the order, the held-out part, augmentation, dropout and a new head (default: 0)
        #[arg(help_heading = "Update", value_name = "N")]
        #[range(count)]
        #[default(0)]
        seed(u64): u64,

        /// The run folder (default: runs/<the data's name>)
        #[arg(help_heading = "Run", value_name = "DIR")]
        #[rule(of_runner())]
        out(impl Into<PathBuf>): PathBuf,
        /// Go on with the run in --out, or start one if there is none
        #[arg(help_heading = "Run", switch())]
        #[rule(of_runner())]
        resume(bool): bool,
        /// Steps between evaluations; 0 is only at the end (default: each epoch)
        #[arg(help_heading = "Run", value_name = "STEPS")]
        #[range(count)]
        #[rule(of_hook("evaluate"))]
        eval_every(u64): u64,
        /// The metric that picks best.onnx (default: the task's own, such as accuracy, an AP or miou, or else loss)
        #[arg(help_heading = "Run", value_name = "METRIC")]
        #[rule(of_runner())]
        best_by(impl Into<String>): String,
        /// best.onnx is the starting model until training beats it (default: on, without --optimizer)
        #[arg(help_heading = "Run", switch())]
        keep_start(bool): bool,
        /// Steps between checkpoints; 0 is only at the end (default: each epoch, or every 10 minutes)
        #[arg(help_heading = "Run", value_name = "STEPS")]
        #[range(count)]
        #[rule(of_hook("checkpoints").on_resume(Free))]
        checkpoint_every(u64): u64,
        /// Checkpoints to keep; 0 keeps all (default: 2)
        #[arg(help_heading = "Run", value_name = "N")]
        #[range(count)]
        #[default(2)]
        #[rule(of_runner().on_resume(Free))]
        keep_checkpoints(usize): usize,

        /// Processes on this machine that train together (default: 1)
        #[arg(help_heading = "Machine", value_name = "N")]
        #[range(up_to(MAX_WORKERS))]
        #[rule(of_runner().of_one_process())]
        workers(usize): usize,
        /// sync, where workers share each batch, or hogwild, where they update shared weights without locks (default: sync)
        #[arg(help_heading = "Machine", value_name = "HOW", value_parser = word::<Parallel>)]
        #[rule(of_runner().on_resume(Free))]
        parallel(Parallel): Parallel,
        /// How long to wait for a silent worker or rank, such as 90s; 0 is for ever (default: 5m)
        #[arg(help_heading = "Machine", value_name = "TIME", value_parser = seconds)]
        #[range(duration)]
        #[rule(of_runner().of_one_process())]
        worker_timeout(f64): f64,
        /// Print the time and GFLOP/s of the steps at the end, by kind of kernel and by node
        #[arg(help_heading = "Machine", switch())]
        #[rule(of_one_process())]
        profile(bool): bool,

        /// auto, new or keep: whether the last layer is replaced (default: auto)
        #[arg(help_heading = "Model", value_name = "HOW", value_parser = word::<HeadChoice>)]
        #[default(HeadChoice::Auto)]
        head(HeadChoice): HeadChoice,
        /// First fit a new head to the frozen features of N samples (default: follows from the classes; 0 with --optimizer)
        #[arg(help_heading = "Model", value_name = "N")]
        #[range(count)]
        linear_probe(usize): usize,
        /// Train adapters of this rank instead of the weights; 0 is off (default: 16 if quantised or too large, else 0)
        #[arg(help_heading = "Model", value_name = "RANK")]
        #[range(count)]
        lora(usize): usize,
        /// Do not train the weights that match, by their own name or their node's; repeats
        #[arg(help_heading = "Model", value_name = "GLOB")]
        freeze(impl IntoIterator<Item = impl Into<String>>) by list: Vec<String>,
        /// Train the weights that match, in spite of --freeze or of looking like a table; repeats
        #[arg(help_heading = "Model", value_name = "GLOB")]
        unfreeze(impl IntoIterator<Item = impl Into<String>>) by list: Vec<String>,
        /// auto, restore (put folded layers back), keep (train as the graph stands) or freeze (use the stored statistics)
        #[arg(help_heading = "Model", value_name = "HOW", value_parser = word::<BatchNorm>)]
        #[default(BatchNorm::Auto)]
        batchnorm(BatchNorm): BatchNorm,

        /// Validation data, a share to hold out such as 0.2, or none; repeats (default: the data's own split, or 0.1)
        #[arg(help_heading = "Data", value_name = "DATA|SHARE|none")]
        #[rule(on_resume(Free))]
        val(impl IntoIterator<Item = impl Into<Location>>) by list: Vec<Location>,
        /// Rows with the same value in this column, such as one patient's, stay on one side of the split
        #[arg(help_heading = "Data", value_name = "COLUMN")]
        group(impl Into<String>): String,
        /// Hold out the rows that are latest by this column
        #[arg(help_heading = "Data", value_name = "COLUMN")]
        time(impl Into<String>): String,
        /// Take the samples in the order of the files
        #[arg(help_heading = "Data", switch())]
        #[default(false)]
        no_shuffle(bool): bool,
        /// Leave out each epoch's last batch if it is short
        #[arg(help_heading = "Data", switch())]
        drop_last(bool): bool,
        /// Train on standardised columns and targets; the saved model takes raw ones (default: on, without --optimizer)
        #[arg(help_heading = "Data", switch())]
        standardize(bool): bool,
        /// none, standard, or some of crop, scale, shift, mirror, upside-down, rotate, colour and mosaic (default: standard)
        #[arg(help_heading = "Images", value_name = LIST)]
        augment(Augmentation): Augmentation,
    }
}
