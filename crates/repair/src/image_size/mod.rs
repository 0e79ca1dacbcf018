//! Letting a convolutional model take images of another size than it was exported for.

mod grids;

use std::collections::HashMap;

use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Dim, Editor, Model, ValueSpec};
use onnxfit_tensor::Tensor;

use crate::Result;
use crate::patch::Patch;
use crate::shapes::{Shapes, example_inputs, forget_computed_shapes};
use grids::Level;

const MAX_STEPS_FROM_MAP: usize = 4;

/// A copy of a model in which each sample of the first input has this shape, if it does not take that already.
///
/// Sizes that the exporter wrote into Reshape, Resize and pooling nodes follow the feature maps that they came from.
/// So do grids of anchors. A model whose weights depend on the size, as position embeddings do, is refused.
pub fn with_input_shape(model: &Model, sample: &[usize]) -> Result<Model> {
    let Some(ValueSpec { name, shape: Some(dims), .. }) = model.inputs().into_iter().next() else {
        return Ok(model.clone());
    };
    let fits = |(dim, &size): (&Dim, &usize)| dim.fixed().is_none_or(|fixed| fixed == size);
    if dims.len() != sample.len() + 1 || dims[1..].iter().zip(sample).all(fits) {
        return Ok(model.clone());
    }
    resize(model, sample).map_err(|error| {
        let (old, cause) = (Vec::from_iter(dims.iter().map(Dim::to_string)).join(", "), error.reason());
        let new = Vec::from_iter(sample.iter().map(usize::to_string)).join(", ");
        model.refusal(format!("its input `{name}` is [{old}], and cannot be made [N, {new}]: {cause}"))
    })
}

fn resize(model: &Model, sample: &[usize]) -> Result<Model> {
    let mut inputs =
        example_inputs(model, 1).ok_or_else(|| model.refusal("an input does not declare its type and shape"))?;
    let old = Shapes::of(model, &inputs)?;
    inputs[0].1.shape[1..].copy_from_slice(sample);
    let mut walk = Walk { model, old, new: Shapes::new(model, &inputs)?, maps: HashMap::new(), pyramids: Vec::new() };
    walk.record(&inputs[0].0);
    let mut editor = model.edit();
    let mut nodes = Vec::new();
    for node in &model.graph().node {
        nodes.extend(walk.visit(node, &mut editor)?);
        walk.record_pyramid(node);
        node.writes().for_each(|output| walk.record(output));
    }
    editor.graph_mut().node = nodes;
    model.inputs().into_iter().for_each(|input| editor.set_input(&walk.declare(input)));
    model.outputs().into_iter().for_each(|output| editor.set_output(&walk.declare(output)));
    forget_computed_shapes(model, &mut editor);
    editor.prune();
    let resized = editor.finish()?;
    Shapes::of(&resized, &inputs)?;
    Ok(resized)
}

struct Walk<'a> {
    model: &'a Model,
    old: Shapes<'a>,
    new: Shapes<'a>,
    /// What has become of each height and width of a feature map.
    maps: HashMap<[usize; 2], [usize; 2]>,
    /// The maps whose positions a Concat has put along one axis.
    pyramids: Vec<Vec<Level>>,
}

impl Walk<'_> {
    /// Runs a node, and gives the nodes that stand in its place.
    fn visit(&mut self, node: &NodeProto, editor: &mut Editor) -> Result<Vec<NodeProto>> {
        let mut patch = Patch::new(editor, node);
        let mut failure = None;
        if self.mend(&mut patch).is_none() {
            let Err(error) = self.new.run(node) else { return Ok(vec![node.clone()]) };
            // What follows from constants alone may yet be replaced where it is read.
            if node.writes().all(|name| self.old.is_constant(name)) {
                return Ok(vec![node.clone()]);
            }
            self.mend_tables(&mut patch);
            failure = Some(error);
        }
        let replacement = patch.finish();
        self.new.run_foreign(&replacement).map_err(|error| failure.unwrap_or(error))?;
        Ok(replacement)
    }

    /// Replaces the operands that were made for the old size, where it is plain how they go on.
    fn mend_tables(&self, patch: &mut Patch) {
        for (input, name) in patch.node.input.clone().iter().enumerate() {
            let table = match self.model.tensor(name) {
                Ok(stored) => self.extended(&stored),
                // An attention mask that hides nothing can be broadcast.
                Err(_) => self.old.contents(name).and_then(|computed| collapsed(&computed)),
            };
            if let Some(table) = table {
                patch.node.input[input] = patch.constant(&table);
            }
        }
    }

    fn extended(&self, table: &Tensor) -> Option<Tensor> {
        let shape = table.shape();
        let over = |axis: usize, axes: usize, levels: &[Level], sizes: &[usize]| {
            let after = &shape[axis + axes..];
            grids::extended(table, levels, after.iter().product(), [&shape[..axis], sizes, after].concat())
        };
        (0..shape.len()).rev().find_map(|axis| {
            let joined = self.pyramids.iter().find_map(|levels| {
                let total = |sides: fn(&Level) -> [usize; 2]| levels.iter().map(sides).map(area).sum::<usize>();
                (total(|level| level.old) == shape[axis]).then(|| over(axis, 1, levels, &[total(|level| level.new)]))?
            });
            joined.or_else(|| {
                let old = [shape[axis], *shape.get(axis + 1)?];
                let new = *self.maps.get(&old)?;
                over(axis, 2, &[Level { old, new }], &new)
            })
        })
    }

    fn record_pyramid(&mut self, node: &NodeProto) -> Option<()> {
        let rank = self.old.shape(node.input.first().filter(|_| node.is("Concat"))?)?.len();
        let axis = node.int("axis")?.rem_euclid(rank.max(1) as i64) as usize;
        let level = |part: &String| {
            // The part is a flattened map, perhaps a few steps on.
            let steps = std::iter::successors(Some(part), |name| self.model.producer(name)?.input.first());
            let sizes = [*self.old.shape(part)?.get(axis)?, *self.new.shape(part)?.get(axis)?];
            let mut maps = steps.take(MAX_STEPS_FROM_MAP).filter_map(|name| {
                let sides = |shapes: &Shapes| shapes.shape(name)?.get(2..)?.try_into().ok();
                Some(Level { old: sides(&self.old)?, new: sides(&self.new)? })
            });
            maps.find(|level| [area(level.old), area(level.new)] == sizes)
        };
        let levels = node.input.iter().map(level).collect::<Option<_>>()?;
        self.pyramids.push(levels);
        Some(())
    }

    fn record(&mut self, value: &str) {
        if let (Some([_, old_depth, height, width]), Some([_, depth, new_height, new_width])) =
            (self.old.shape(value).as_deref(), self.new.shape(value).as_deref())
            && old_depth == depth
            && [height, width] != [new_height, new_width]
            && height * width > 1
        {
            // A later matrix of attention may happen to have a map's size.
            self.maps.entry([*height, *width]).or_insert([*new_height, *new_width]);
        }
    }

    /// Gives something if it changed the node.
    fn mend(&self, patch: &mut Patch) -> Option<()> {
        let node = &patch.node;
        let (data, output) = (node.input.first()?, self.old.shape(node.output.first()?)?);
        let (old, new) = (self.old.shape(data)?, self.new.shape(data)?);
        if node.is("Resize") {
            let scaled = |axis: usize| Some((*output.get(axis)? * *new.get(axis)?).checked_div(old[axis])?.max(1));
            let sizes = self.with_known_map(&output, None).or_else(|| (0..output.len()).map(scaled).collect())?;
            self.set_sizes(patch, 3, &output, &sizes)
        } else if old == new {
            None
        } else if node.is("Reshape") {
            self.set_sizes(patch, 1, &output, &self.reshaped(&output, &old, &new)?)
        } else if is_global_pool(node, &old) {
            patch.node.set("kernel_shape", Vec::from_iter(new[2..].iter().map(|&size| size as i64)));
            Some(())
        } else {
            None
        }
    }

    /// A shape that holds the height and width of an earlier feature map, with what they have become. Of several such
    /// places, one with `outer` elements before it is likeliest, and then the last.
    fn with_known_map(&self, shape: &[usize], outer: Option<usize>) -> Option<Vec<usize>> {
        let known = |axis: usize| Some((axis, self.maps.get(&[shape[axis], shape[axis + 1]])?));
        let places = (1..shape.len().saturating_sub(1)).filter_map(known);
        let (axis, sides) = places.max_by_key(|&(axis, _)| Some(shape[..axis].iter().product()) == outer)?;
        Some([&shape[..axis], sides, &shape[axis + 2..]].concat())
    }

    /// What a Reshape to `output` should give, now that its input is `new` and no longer `old`.
    fn reshaped(&self, output: &[usize], old: &[usize], new: &[usize]) -> Option<Vec<usize>> {
        let count = |shape: &[usize]| shape.iter().product::<usize>();
        let changed = || old.iter().zip(new).filter(|(old, new)| old != new);
        let (was, is): (usize, usize) = changed().fold((1, 1), |(was, is), (old, new)| (was * old, is * new));
        let outer: usize = old.iter().zip(new).take_while(|(old, new)| old == new).map(|(old, _)| old).product();
        // The map's positions may all lie along one axis, alone or with the channels.
        let flattened = || {
            let whole = (1..output.len()).filter(|&axis| output[axis] == was);
            let axis = whole
                .max_by_key(|&axis| count(&output[..axis]) == outer)
                .or((1..output.len()).rfind(|&axis| output[axis].is_multiple_of(was)))?;
            Some([&output[..axis], &[output[axis].checked_div(was)? * is], &output[axis + 1..]].concat())
        };
        // YOLO12's attention cuts the positions into a fixed number of areas, and joins them again.
        let by_area = || {
            let inner =
                old.iter().zip(new).rev().take_while(|(old, new)| old == new).map(|(old, _)| old).product::<usize>();
            let &[areas, positions, ref channels @ ..] = output else { return None };
            (inner > 1 && count(channels) == inner && areas != old[0] && (positions * is).is_multiple_of(was))
                .then(|| [&[areas, positions * is / was], channels].concat())
        };
        let known = || self.with_known_map(output, Some(outer)).filter(|shape| count(shape) == count(new));
        by_area().or_else(known).or_else(flattened)
    }

    /// Changes the input that lists the output's sizes, where it names them and does not follow the image.
    fn set_sizes(&self, patch: &mut Patch, input: usize, old: &[usize], new: &[usize]) -> Option<()> {
        let name = patch.node.input.get(input)?.clone();
        let listed = self.new.ints(&name).filter(|listed| listed.len() == old.len())?;
        let is_stale = |axis: usize| listed[axis] == old[axis] as i64 && old[axis] != new[axis];
        (0..old.len()).find(|&axis| is_stale(axis))?;
        let stale_or = |sizes: &[usize], rest: &[i64]| {
            Vec::from_iter((0..old.len()).map(|axis| if is_stale(axis) { sizes[axis] as i64 } else { rest[axis] }))
        };
        patch.node.input[input] = if self.model.stored(&name).is_some() {
            patch.ints(stale_or(new, &listed))
        } else {
            let zeros = vec![0; old.len()];
            let changes = stale_or(new, &zeros).into_iter().zip(stale_or(old, &zeros)).map(|(new, old)| new - old);
            patch.with_ints("Add", &name, changes)
        };
        Some(())
    }

    fn declare(&self, mut spec: ValueSpec) -> ValueSpec {
        for (dim, size) in spec.shape.iter_mut().flatten().zip(self.new.shape(&spec.name).unwrap_or_default()) {
            if dim.fixed().is_some() {
                *dim = Dim::Fixed(size);
            }
        }
        spec
    }
}

fn area([height, width]: [usize; 2]) -> usize {
    height * width
}

/// A tensor of equal elements as one element, with as many axes.
fn collapsed(tensor: &Tensor) -> Option<Tensor> {
    let first = tensor.bytes().get(..tensor.dtype().size())?;
    let is_uniform = tensor.count() > 1 && tensor.bytes().chunks(first.len()).all(|element| element == first);
    Tensor::from_bytes(tensor.dtype(), vec![1; tensor.shape().len()], first).ok().filter(|_| is_uniform)
}

/// Whether a node pools all of an input of this shape into one position.
fn is_global_pool(node: &NodeProto, input: &[usize]) -> bool {
    let covers = |kernel: &[i64]| kernel.iter().map(|&size| size as usize).eq(input.iter().skip(2).copied());
    (node.is("AveragePool") || node.is("MaxPool"))
        && node.ints("kernel_shape").is_some_and(covers)
        && node.ints("pads").unwrap_or_default().iter().all(|&pad| pad == 0)
}
