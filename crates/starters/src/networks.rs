//! The networks for tables and arrays.

use onnxfit_error::{Error, Result};
use onnxfit_onnx::Dim;
use onnxfit_onnx::proto::NodeProto;

use crate::arrays::{Array, Form};
use crate::layers::{Layers, Window, batch_of};
use crate::outputs::Outputs;
use crate::{Built, Recipe};

/// More features or outputs would make a dense layer of over a gigabyte.
const MAX_WIDTH: usize = 1 << 20;
/// Past this many samples, the general default for the epochs holds.
const LONG_EPOCH: u64 = 200_000;
/// An MLP is wider from this many samples on.
const MANY_SAMPLES: u64 = 20_000;
/// Convolutions go on until no side is longer than this, for a sequence and for an image.
const LAST_SIDES: [usize; 2] = [8, 4];
/// A first layer with a stride brings longer sides down, by the grid's rank.
const FIRST_SIDES: [usize; 2] = [512, 64];
const HIDDEN: usize = 128;
const BRANCH: usize = 64;
const DILATED_WIDTH: usize = 48;

/// A value with so many features for each sample.
struct Features(String, usize);

pub(crate) fn build(arrays: &[Array], outputs: &Outputs, samples: u64, seed: u64) -> Result<Built> {
    let inputs = Vec::from_iter(arrays.iter().map(|a| batch_of(&a.name, a.given.iter().copied().map(Dim::Fixed))));
    let (mut layers, shape) = (Layers::new(seed, &inputs), outputs.output_shape());
    let output = if outputs.are_logits { "logits" } else { "values" };
    if let [array] = arrays
        && let Some((channels, positions)) = array.grid()
        && let Some(each) = outputs.at_each_of(positions)
    {
        let x = prepared(&mut layers, "input", array);
        let mut x = dilated(&mut layers, &x, channels, positions, each);
        if shape.len() == positions.len() {
            x = layers.reshape("head", &x, &shape);
        }
        let model = layers.finish(&x, output, &shape)?;
        return Ok(Built { name: "a dilated CNN, with an answer at each position", model, recipe: Recipe::default() });
    }

    let mut parts = Vec::new();
    for (index, array) in arrays.iter().enumerate() {
        let number = if arrays.len() == 1 { String::new() } else { index.to_string() };
        let x = prepared(&mut layers, &format!("input{number}"), array);
        parts.push(match array.grid() {
            Some((channels, positions)) => convolved(&mut layers, &format!("features{number}"), x, channels, positions),
            None => Features(x, array.shape[0]),
        });
    }
    let count = shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
    let width = parts.iter().map(|part| part.1).sum::<usize>();
    if width.max(count) > MAX_WIDTH {
        return Err(Error::input(format!("no starter has {width} features and {count} outputs; give a model")));
    }
    let Features(mut x, width) = if parts.len() == 1 { parts.remove(0) } else { joined(&mut layers, &parts) };
    let rank = arrays.iter().filter_map(|array| Some(array.grid()?.1.len())).max();
    let hidden = if rank.is_none() && samples >= MANY_SAMPLES { 2 * HIDDEN } else { HIDDEN };
    let (name, depth, recipe) = match rank {
        None => ("an MLP", 3, mlp_recipe(samples, outputs)),
        Some(1) => ("a CNN for sequences", 1, Recipe { lr: Some(3e-3), ..Recipe::default() }),
        Some(_) => ("a CNN for images", 1, cnn_recipe(samples, outputs)),
    };
    for layer in 0..depth {
        let name = format!("hidden{layer}");
        x = layers.dense(&name, &x, [if layer == 0 { width } else { hidden }, hidden]);
        x = layers.apply(&name, "Relu", &[&x]);
        // Dropout would bias a number that is to be exact.
        if outputs.are_logits {
            x = layers.dropout(&name, &x, if rank.is_none() { 0.1 } else { 0.3 });
        }
    }
    x = layers.dense("head", &x, [hidden, count]);
    if shape.len() > 1 {
        x = layers.reshape("head", &x, &shape);
    }
    Ok(Built { name, model: layers.finish(&x, output, &shape)?, recipe })
}

/// Each input gets as many features, or else a few numbers would be lost beside an image's thousands.
fn joined(layers: &mut Layers, parts: &[Features]) -> Features {
    let mut names = Vec::new();
    for (index, Features(x, width)) in parts.iter().enumerate() {
        let name = format!("branch{index}");
        let x = layers.dense(&name, x, [*width, BRANCH]);
        names.push(layers.apply(&name, "Relu", &[&x]));
    }
    let names = Vec::from_iter(names.iter().map(String::as_str));
    Features(layers.add("branches", NodeProto::new("Concat", &names, &[]).with("axis", 1)), BRANCH * parts.len())
}

/// Strong decay keeps the network close to a linear model on a small, noisy table, and still lets it bend where the
/// data insists. A number says more than a class does, so regression needs less.
fn mlp_recipe(samples: u64, outputs: &Outputs) -> Recipe {
    let few = if outputs.are_logits { 5000.0 } else { 600.0 };
    Recipe {
        epochs: (samples <= LONG_EPOCH).then(|| (100_000 / samples.max(1)).clamp(20, 60)),
        weight_decay: Some(((100.0 * few / samples as f64).round() / 100.0).clamp(0.05, 1.0)),
        ..Recipe::default()
    }
}

fn cnn_recipe(samples: u64, outputs: &Outputs) -> Recipe {
    Recipe {
        // The general default stops at 6, where this network is still learning.
        epochs: (MANY_SAMPLES..=LONG_EPOCH).contains(&samples).then_some(10),
        lr: Some(3e-3),
        weight_decay: Some(0.1),
        label_smoothing: outputs.classes.map(|_| 0.1),
    }
}

/// The input, standardised, and flat or with its channels first.
fn prepared(layers: &mut Layers, name: &str, array: &Array) -> String {
    let mut x = array.name.clone();
    if let Some([mean, deviation]) = &array.moments {
        for (op_type, role, tensor) in [("Sub", "mean", mean), ("Div", "std", deviation)] {
            let stored = layers.store(&format!("{name}.{role}"), tensor);
            x = layers.apply(name, op_type, &[&x, &stored]);
        }
    }
    if array.shape != array.given {
        x = layers.reshape(name, &x, &array.shape);
    }
    if array.form == (Form::Grid { channels_last: true }) {
        x = layers.move_channels(name, &x, array.shape.len() - 1, true);
    }
    x
}

/// Stages that each halve the grid. Flattening the last keeps where things are, which a forecast needs.
fn convolved(layers: &mut Layers, name: &str, mut x: String, mut channels: usize, positions: &[usize]) -> Features {
    let (rank, mut sides) = (positions.len(), positions.to_vec());
    let longest = |sides: &[usize]| sides.iter().copied().max().unwrap_or(1);
    for stage in 0.. {
        let (width, size) = (32 << stage.min(2), if rank == 1 { 5 } else { 3 });
        let stride =
            if stage == 0 { longest(&sides).div_ceil(FIRST_SIDES[rank - 1]).min([16, 4][rank - 1]) } else { 1 };
        let window = Window::new(rank, size.max(2 * stride + 1), stride);
        x = layers.conv_block(&format!("{name}.{stage}.0"), &x, [channels, width], window);
        if stage == 1 {
            x = layers.conv_block(&format!("{name}.{stage}.1"), &x, [width, width], window);
        }
        channels = width;
        sides.iter_mut().for_each(|side| *side = side.div_ceil(stride));
        if longest(&sides) > LAST_SIDES[rank - 1] {
            // An odd side is padded, so that the latest step of a sequence is not dropped.
            let kernel = Vec::from_iter(sides.iter().map(|&side| side.min(2) as i64));
            let ends = sides.iter().map(|&side| i64::from(side > 1 && side % 2 == 1));
            let pads = Vec::from_iter(std::iter::repeat_n(0, rank).chain(ends));
            let pool = NodeProto::new("MaxPool", &[&x], &[]).with("kernel_shape", kernel.clone());
            x = layers.add(&format!("{name}.{stage}"), pool.with("strides", kernel).with("pads", pads));
            sides.iter_mut().for_each(|side| *side = side.div_ceil(2));
        }
        if stage >= 1 && longest(&sides) <= LAST_SIDES[rank - 1] {
            break;
        }
    }
    Features(layers.apply(name, "Flatten", &[&x]), channels * sides.iter().product::<usize>())
}

/// Residual layers at the grid's own size, whose dilations double until they span it.
fn dilated(
    layers: &mut Layers,
    x: &str,
    channels: usize,
    positions: &[usize],
    (outputs, last): (usize, bool),
) -> String {
    let (rank, longest) = (positions.len(), positions.iter().copied().max().unwrap_or(1));
    let reach = (longest / 2).clamp(2, [512, 32][rank - 1]);
    let mut x = layers.conv_block("features.0", x, [channels, DILATED_WIDTH], Window::new(rank, 3, 1));
    for (layer, dilation) in (1..).zip((0..=reach.ilog2()).map(|power| 1 << power).chain([1])) {
        let (name, window) = (format!("features.{layer}"), Window { dilation, ..Window::new(rank, 3, 1) });
        let change = layers.conv_block(&name, &x, [DILATED_WIDTH; 2], window);
        x = layers.apply(&name, "Add", &[&x, &change]);
    }
    let x = layers.conv("head", &x, [DILATED_WIDTH, outputs], Window::new(rank, 1, 1), true);
    if last { layers.move_channels("head", &x, rank, false) } else { x }
}
