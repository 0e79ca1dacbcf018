//! The convention of the first YOLOv5, which has anchors: one output of `[N, predictions, 5 + classes]`.
//!
//! A prediction is a centre and sides in pixels, the probability of an object, and that of each class if there is one.

use onnxfit_graph::{Builder, Value};
use onnxfit_objects::Grid;
use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Dim, Editor, Model};
use onnxfit_tensor::Tensor;

use super::boxes::around;
use super::surgery::{Nodes, origin, set_sizes, set_split};
use super::{RawPredictions, sides, yolo};
use crate::Result;
use crate::shared::head::Layer;

/// A box and its objectness.
pub(super) const LEADING: usize = 5;

/// A head with one convolution for each level.
#[derive(Clone, Debug)]
pub(super) struct Anchored {
    pub maps: Vec<String>,
    pub layers: Vec<Layer>,
    /// For each level, the same number of widths and heights, in pixels.
    pub anchors: Vec<Vec<[f32; 2]>>,
}

/// An anchored head's predictions, with what its loss needs besides.
pub(super) struct Anchors {
    pub predictions: RawPredictions,
    pub grid: Grid,
    /// The logits, as `[N, A, 1]` and `[N, A, classes]`.
    pub objectness: Value,
    pub classes: Value,
}

/// The anchors by which the squared sides in a value are multiplied.
fn anchors(model: &Model, sides: &str) -> Option<Vec<[f32; 2]>> {
    let [squares, table] = &origin(model, sides).filter(|node| node.is("Mul"))?.input[..] else { return None };
    let is_square = |node: &&NodeProto| node.is("Pow") || (node.is("Mul") && node.input[0] == node.input[1]);
    // YOLOv7 has the doubling in its table.
    let is_doubled = origin(model, origin(model, squares).filter(is_square)?.input.first()?)?.is("Mul");
    let copies = model.upstream(table).take_while(|node| node.is_any(&["Expand", "Identity", "Cast"]));
    let table =
        [table].into_iter().chain(copies.map(|node| &node.input[0])).find_map(|name| model.tensor(name).ok())?;
    let [1, (1..), rows @ (1..), columns @ (1..), 2] = *table.shape() else { return None };
    let (values, factor) = (table.to_vec::<f32>(), if is_doubled { 1.0 } else { 0.25 });
    let anchors = Vec::from_iter(values.chunks(rows * columns * 2).map(|same| [same[0] * factor, same[1] * factor]));
    anchors.as_flattened().iter().all(|side| side.is_normal() && *side > 0.0).then_some(anchors)
}

impl Anchored {
    pub fn find(model: &Model) -> Option<Self> {
        let joining = origin(model, &model.graph().output.first()?.name).filter(|node| node.is("Concat"))?;
        // Older exports also give each level's raw map.
        let is_raw = |name: &str| origin(model, name).is_some_and(|node| node.is("Transpose"));
        if joining.int("axis") != Some(1) || !model.graph().output[1..].iter().all(|output| is_raw(&output.name)) {
            return None;
        }
        let mut head = Self { maps: Vec::new(), layers: Vec::new(), anchors: Vec::new() };
        for level in &joining.input {
            let parts = origin(model, origin(model, level).filter(|node| node.is("Reshape"))?.input.first()?)?;
            let (true, [_, sides, scores]) = (parts.is("Concat"), &parts.input[..]) else { return None };
            let [conv] = yolo::decoding(model, level).ends[..] else { return None };
            let steps = Vec::from_iter(model.upstream(scores).take_while(|node| !node.is("Conv")));
            let is_by_anchor = steps.iter().any(|node| node.ints("perm") == Some(&[0, 1, 3, 4, 2]));
            if !is_by_anchor || !steps.iter().any(|node| node.is("Sigmoid")) {
                return None;
            }
            head.maps.push(conv.output[0].clone());
            head.layers.push(Layer::of(model, conv)?);
            head.anchors.push(anchors(model, sides)?);
        }
        let (count, outputs) = (head.anchors.first()?.len(), head.layers[0].outputs());
        let is_alike = |(anchors, layer): (&Vec<_>, &Layer)| anchors.len() == count && layer.outputs() == outputs;
        let is_sound = outputs.is_multiple_of(count) && outputs / count > LEADING;
        (is_sound && head.anchors.iter().zip(&head.layers).all(is_alike)).then_some(head)
    }

    pub fn per_cell(&self) -> usize {
        self.anchors[0].len()
    }

    pub fn classes(&self) -> usize {
        self.layers[0].outputs() / self.per_cell() - LEADING
    }

    /// `value` traces the model's values by name, for an input of `size`.
    pub fn trace(&self, b: &Builder, value: &dyn Fn(&str) -> Result<Value>, size: [usize; 2]) -> Result<Anchors> {
        let maps = self.maps.iter().map(|name| value(name)).collect::<Result<Vec<_>>>()?;
        let (grid, width) = (Grid::new(size, maps.iter().map(|&map| sides(b, map))), LEADING + self.classes());
        let rows = |&map: &Value| {
            let images = b.shape(map)[0];
            b.reshape(b.transpose(map, [0, 2, 3, 1])?, [images, b.count(map) / images / width, width])
        };
        let raw = b.concat(&maps.iter().map(rows).collect::<Result<Vec<_>, _>>()?, 1)?;

        let levels = grid.levels().iter().zip(&self.anchors);
        let anchors = levels.flat_map(|(level, anchors)| std::iter::repeat_n(anchors, level.rows * level.columns));
        let each = |([x, y, stride], anchors): ([f32; 3], &Vec<[f32; 2]>)| {
            Vec::from_iter(
                anchors.iter().map(|&[width, height]| [x - stride, y - stride, stride, stride, width, height]),
            )
        };
        let table = Vec::from_iter(grid.cells().zip(anchors).flat_map(each));
        let [origins, strides, anchors] =
            [0, 2, 4].map(|first| b.constant(Tensor::from_fn([table.len(), 2], |at| table[at / 2][first + at % 2])));
        let [shift, growth] = [0, 2].map(|start| b.mul_scalar(b.sigmoid(b.narrow(raw, 2, start, 2)?)?, 2.0));
        let boxes = around(b, b.add(b.mul(shift?, strides)?, origins)?, b.mul(b.square(growth?)?, anchors)?)?;

        let (objectness, classes) = (b.narrow(raw, 2, 4, 1)?, b.narrow(raw, 2, LEADING, width - LEADING)?);
        // The odds of the product of two probabilities are one over this sum.
        let (no_object, other_class) = (b.exp(b.neg(objectness)?)?, b.exp(b.neg(classes)?)?);
        let logits = b.neg(b.log(b.add(b.add(no_object, other_class)?, b.mul(no_object, other_class)?)?)?)?;
        let predictions = RawPredictions { logits, boxes, masks: None, keypoints: None };
        Ok(Anchors { predictions, grid, objectness, classes })
    }

    /// Makes the nodes between the layers and the output take this many classes.
    pub fn set_class_count(&self, model: &Model, editor: Editor, classes: usize) -> Editor {
        let (mut n, width) = (Nodes::new(editor, "anchors"), (LEADING + classes) as i64);
        for node in yolo::decoding(model, &model.graph().output[0].name).passed {
            let source = node.input.first().and_then(|name| origin(model, name));
            let is_start = |name: &String| model.tensor(name).is_ok_and(|start| start.to_vec::<i64>() == [4]);
            match (node.op_type.as_str(), source.map_or("", |source| source.op_type.as_str())) {
                ("Reshape", "Conv") => {
                    let shape = n.op("Shape", &[&node.input[0]]);
                    let [batch, sides] = [(0, 1), (2, 4)].map(|(start, end)| n.slice(&shape, 0, start, end));
                    let own = n.constant(&Tensor::vector(vec![self.per_cell() as i64, width]));
                    let sizes = n.along("Concat", &[&batch, &own, &sides], 0);
                    n.editor
                        .producer_mut(&node.output[0])
                        .into_iter()
                        .for_each(|node| node.input[1].clone_from(&sizes));
                }
                ("Reshape", "Concat")
                    if source.is_some_and(|parts| parts.input.len() == 3 && parts.int("axis") != Some(0)) =>
                {
                    set_sizes(&mut n.editor, node, vec![0, -1, width]);
                }
                ("Split", "Sigmoid") => set_split(&mut n.editor, node, vec![2, 2, width - 4]),
                ("Slice", "Sigmoid") if node.input.get(1).is_some_and(is_start) => {
                    let end = n.constant(&Tensor::vector(vec![width]));
                    n.editor.producer_mut(&node.output[0]).into_iter().for_each(|node| node.input[2].clone_from(&end));
                }
                _ => {}
            }
        }
        for mut output in model.outputs() {
            if let Some([.., last @ Dim::Fixed(_)]) = output.shape.as_deref_mut() {
                *last = Dim::Fixed(width as usize);
            }
            n.editor.set_output(&output);
        }
        n.editor
    }
}
