//! The end of a saved pyramid: from its maps to boxes, scores, labels, masks and keypoints, in standard operators.
//!
//! Each image gets the same number of rows, best first, and those that hold no detection have a score of 0.

use onnxfit_data::ImagePipeline;
use onnxfit_objects::{Grid, Selection};
use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Dim, Model, ValueSpec};
use onnxfit_tensor::{DType, Tensor};

use super::backbone::{probe, side_axes};
use super::dense::{Dense, MOST_GROWTH, MaskMaps, PRIOR_SIDE, sides, tables};
use super::pyramid;
use super::surgery::{Nodes, keep_only};
use super::voting::{Voters, vote};
use crate::{Network, Result};

/// The name of the first output.
pub(super) const BOXES: &str = "boxes";

/// A model without the decoding that onnxfit appended to it, if it did.
pub fn without_decoding(model: &Model) -> Result<Model> {
    pyramid::find(model).map_or(Ok(model.clone()), |head| keep_only(model.edit(), head.maps(true)))
}

/// The sizes of a dense head's maps.
pub(super) struct Maps {
    grid: Grid,
    prototype: Option<[usize; 2]>,
}

impl Maps {
    pub fn cells(&self) -> usize {
        self.grid.cells().count()
    }

    pub fn measure(network: &Network, head: &Dense, pipeline: &ImagePipeline) -> Result<Self> {
        probe(network, pipeline, |b, trace| {
            let prototypes = head.masks.as_ref().map(|masks| trace.value(&masks.prototypes)).transpose()?;
            let grid = head.grid(b, &|name| Ok(trace.value(name)?), [pipeline.height, pipeline.width])?;
            Ok(Self { grid, prototype: prototypes.map(|prototypes| sides(b, prototypes)) })
        })
    }
}

pub(super) fn append(
    model: &Model,
    head: &Dense,
    maps: &Maps,
    pipeline: &ImagePipeline,
    selection: Selection,
) -> Result<Model> {
    let (mut n, size) = (Nodes::new(model.edit(), "decoding"), [pipeline.height, pipeline.width]);
    let cells = maps.cells();
    let rows = selection.limit.min(cells * head.class_layers[0].outputs());
    let corners = corners(&mut n, head, &maps.grid);
    let logits = joined(&mut n, &head.classes);
    let [mut scores, mut places] = best(&mut n, &corners, &logits, selection, rows);
    let split = |n: &mut Nodes, places: &str| {
        let [labels, cell] = ["Div", "Mod"].map(|op_type| n.with(op_type, places, Tensor::scalar(cells as i64)));
        [labels, n.reshape(&cell, &[0, 0, 1])]
    };
    let keypoints = head.keypoints.as_ref().map(|names| {
        let ([labels, cell], shifts, points) = (split(&mut n, &places), by_cell(&mut n, &names.maps), names.count());
        let voters = Voters { grid: &maps.grid, corners: &corners, logits: &logits, shifts: &shifts, points };
        let labels = n.reshape(&labels, &[0, 0, 1]);
        let [voted, agreement] = vote(&mut n, &voters, &cell, &labels);
        let (lowered, count) = (n.op("Mul", &[&scores, &agreement]), n.constant(&Tensor::vector(vec![rows as i64])));
        let [sorted, order] = n.top_k(&lowered, &count);
        (scores, places) = (sorted, n.along("GatherElements", &[&places, &order], 1));
        let order = n.reshape(&order, &[0, 0, 1]);
        (n.pick(&voted, &order, 3 * points), points)
    });
    let [labels, cell] = split(&mut n, &places);

    let picked = n.pick(&corners, &cell, 4);
    let inside = n.op("Relu", &[&picked]);
    let inside = n.with("Min", &inside, Tensor::from_fn([4], |side| size[1 - side % 2] as f32));
    let is_found = n.op("Sign", &[&scores]);
    let is_found = n.reshape(&is_found, &[0, 0, 1]);
    let boxes = n.op("Mul", &[&inside, &is_found]);
    let mut outputs = vec![
        (BOXES, boxes.clone(), DType::F32, vec![rows, 4]),
        ("scores", scores, DType::F32, vec![rows]),
        ("labels", labels, DType::I64, vec![rows]),
    ];
    if let Some((names, prototype)) = head.masks.as_ref().zip(maps.prototype) {
        let whole = masks(&mut n, names, &cell, prototype, size);
        outputs.push(("masks", cropped(&mut n, whole, &boxes, size), DType::F32, vec![rows, size[0], size[1]]));
    }
    if let Some((voted, points)) = keypoints {
        let voted = n.op("Mul", &[&voted, &is_found]);
        outputs.push(("keypoints", n.reshape(&voted, &[0, 0, -1, 3]), DType::F32, vec![rows, points, 3]));
    }

    let (mut editor, mut input) = (n.editor, model.inputs().swap_remove(0));
    let dims = input.shape.get_or_insert_with(|| vec![Dim::Unknown; 4]);
    side_axes(pipeline.layout).into_iter().zip(size).for_each(|(axis, side)| dims[axis] = Dim::Fixed(side));
    let batch = dims[0].clone();
    editor.set_input(&input);
    editor.graph_mut().output.clear();
    for (name, value, dtype, shape) in outputs {
        editor.add_node(NodeProto::new("Identity", &[&value], &[name]));
        let dims = Vec::from_iter([batch.clone()].into_iter().chain(shape.into_iter().map(Dim::Fixed)));
        editor.set_output(&ValueSpec::new(name, dtype, dims));
    }
    Ok(editor.finish()?)
}

/// The maps of all levels as `[N, channels, A]`.
fn joined(n: &mut Nodes, maps: &[String]) -> String {
    let flat = Vec::from_iter(maps.iter().map(|map| n.reshape(map, &[0, 0, -1])));
    n.along("Concat", &Vec::from_iter(flat.iter().map(String::as_str)), 2)
}

/// The same as `[N, A, channels]`.
fn by_cell(n: &mut Nodes, maps: &[String]) -> String {
    let joined = joined(n, maps);
    n.transposed(&joined)
}

fn corners(n: &mut Nodes, head: &Dense, grid: &Grid) -> String {
    let ([centres, strides], raw) = (tables(grid), by_cell(n, &head.boxes));
    let strides = n.constant(&strides);
    let [shift, growth] = [0, 2].map(|start| n.slice(&raw, 2, start, start + 2));
    let shift = n.op("Mul", &[&shift, &strides]);
    let centres = n.with("Add", &shift, centres);
    let growth = n.with("Min", &growth, Tensor::scalar(MOST_GROWTH));
    let growth = n.op("Exp", &[&growth]);
    let prior = n.with("Mul", &strides, Tensor::scalar(PRIOR_SIDE / 2.0));
    let reach = n.op("Mul", &[&growth, &prior]);
    let [low, high] = ["Sub", "Add"].map(|op_type| n.op(op_type, &[&centres, &reach]));
    n.along("Concat", &[&low, &high], 2)
}

/// The highest scores that outlast suppression, and their places among the flattened classes and cells.
fn best(n: &mut Nodes, corners: &str, logits: &str, selection: Selection, rows: usize) -> [String; 2] {
    let scores = n.op("Sigmoid", &[logits]);
    let scores = n.suppressed(corners, &scores, rows, [selection.most_overlap, selection.least_score]);
    let scores = n.reshape(&scores, &[0, -1]);
    let count = n.constant(&Tensor::vector(vec![rows as i64]));
    n.top_k(&scores, &count)
}

/// The probabilities of the masks of some cells, over the whole input.
fn masks(n: &mut Nodes, names: &MaskMaps, cells: &str, prototype: [usize; 2], size: [usize; 2]) -> String {
    let coefficients = by_cell(n, &names.coefficients);
    let coefficients = n.pick(&coefficients, cells, pyramid::PROTOTYPES);
    let prototypes = n.reshape(&names.prototypes, &[0, 0, -1]);
    let logits = n.op("MatMul", &[&coefficients, &prototypes]);
    let logits = n.reshape(&logits, &[0, 0, prototype[0] as i64, prototype[1] as i64]);
    let shape = n.op("Shape", &[&logits]);
    let (leading, sides) = (n.slice(&shape, 0, 0, 2), n.constant(&Tensor::from_fn([2], |axis| size[axis] as i64)));
    let sizes = n.along("Concat", &[&leading, &sides], 0);
    let resize = n.resizing(&logits, &sizes).with("mode", "linear");
    let enlarged = n.add(resize);
    n.op("Sigmoid", &[&enlarged])
}

/// Masks with zeros at the pixels whose centres are outside their boxes.
fn cropped(n: &mut Nodes, mut masks: String, boxes: &str, [height, width]: [usize; 2]) -> String {
    for (side, shape) in [(0, [1, width]), (1, [height, 1])] {
        let centres = n.constant(&Tensor::from_fn(shape, |pixel| pixel as f32 + 0.5));
        let [after, before] = [("Greater", side), ("Less", side + 2)].map(|(op_type, side)| {
            let edge = n.slice(boxes, 2, side, side + 1);
            let edge = n.reshape(&edge, &[0, 0, 1, 1]);
            n.op(op_type, &[&centres, &edge])
        });
        let is_inside = n.op("And", &[&after, &before]);
        let is_inside = n.cast(&is_inside);
        masks = n.op("Mul", &[&masks, &is_inside]);
    }
    masks
}
