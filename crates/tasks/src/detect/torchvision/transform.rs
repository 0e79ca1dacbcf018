//! GeneralizedRCNNTransform: how a detector normalises, resizes and pads its one image.

use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Editor, Model};
use onnxfit_tensor::Tensor;

use super::geometry::Geometry;
use super::parts::{Found, lacks};
use super::trainable::add_own;
use super::walk::{ancestors, input, number, output, readers};
use crate::Result;

const ARITHMETIC: [&str; 4] = ["Add", "Sub", "Mul", "Div"];

#[derive(Clone, Debug)]
pub struct Transform {
    /// The nodes that change the image, in order, each with the position of that among its inputs.
    steps: Vec<(NodeProto, usize)>,
    /// The image after resizing, and the padded batch of one that the first layer reads.
    pub resized: String,
    pub batch: String,
    /// Where `min_size` and `max_size` are read, as a node's output and an input of it. SSD has neither.
    bounds: Option<[(String, usize); 2]>,
}

impl Transform {
    pub fn find(model: &Model) -> Found<Self> {
        let several = || "it was exported for several images at once. Export it for one".to_owned();
        let [image] = &model.inputs()[..] else { return Err(several()) };
        let first = model.graph().node.iter().find(|node| node.is("Conv")).ok_or_else(|| lacks("its first layer"))?;
        let (batch, mut steps) = (input(first, 0), Vec::new());
        let mut value = batch;
        while value != image.name {
            let node = model.producer(value).ok_or_else(|| lacks("the way from its input to its first layer"))?;
            let data = usize::from(node.is_any(&ARITHMETIC) && model.stored(input(node, 0)).is_some());
            let takes_first = number(model, input(node, 1)) == Some(0.0) && node.int("axis").unwrap_or(0) == 0;
            match node.op_type.as_str() {
                "Concat" if node.input.len() > 1 && node.int("axis") == Some(0) => return Err(several()),
                "Concat" | "Split"
                    if node.input.len().min(node.output.len()) == 1 && node.int("axis").unwrap_or(0) == 0 => {}
                "Identity" | "Squeeze" | "Unsqueeze" | "SplitToSequence" => {}
                "Gather" | "SequenceAt" if takes_first => {}
                "Cast" | "Transpose" | "Resize" | "Pad" => steps.push((node.clone(), 0)),
                _ if node.is_any(&ARITHMETIC) && model.stored(input(node, 1 - data)).is_some() => {
                    steps.push((node.clone(), data))
                }
                other => {
                    return Err(format!(
                        "its {other} node `{}` changes the image in a way that torchvision does not",
                        node.label()
                    ));
                }
            }
            value = input(node, data);
        }
        steps.reverse();
        let of_kind = |op_type| Vec::from_iter(steps.iter().map(|(node, _)| node).filter(|node| node.is(op_type)));
        let ([resize], ..=1) = (&of_kind("Resize")[..], of_kind("Pad").len()) else {
            return Err("it does not resize and pad its image once, as torchvision does".into());
        };
        let sizing = ancestors(model, [input(resize, 3)]);
        let bound = |op_type: &str| {
            let side = sizing.iter().find(|node| node.is(op_type))?;
            let reciprocals = readers(model, output(side), &["Cast", "Reciprocal"]).into_iter();
            let mut scales = reciprocals.filter(|node| node.is("Mul"));
            scales.find_map(|node| {
                Some((output(node).to_owned(), (0..2).find(|&at| number(model, input(node, at)).is_some())?))
            })
        };
        let (resized, bounds) = (output(resize).to_owned(), bound("ReduceMin").zip(bound("ReduceMax")).map(Into::into));
        Ok(Self { steps, resized, batch: batch.to_owned(), bounds })
    }

    /// Whether every image is stretched to one size.
    pub fn stretches(&self) -> bool {
        self.bounds.is_none()
    }

    /// The model with a `min_size` and a `max_size` that leave an image of `size` as it is.
    pub fn keeping(&self, model: &Model, [height, width]: [usize; 2]) -> Result<Model> {
        let mut editor = model.edit();
        for ((reader, at), side) in self.bounds.iter().flatten().zip([height.min(width), height.max(width)]) {
            // The graph rounds down, and a reciprocal may fall short.
            let side = editor.add_value(
                "size",
                NodeProto::new("Constant", &[], &[]).with("value", &Tensor::scalar(side as f32 + 0.01)),
            );
            editor.producer_mut(reader).into_iter().for_each(|node| node.input[*at].clone_from(&side));
        }
        editor.prune();
        Ok(editor.finish()?)
    }

    /// Does the same to a whole batch in the input `images`, and has the first layer read that.
    pub fn batched(&self, editor: &mut Editor, images: &str, geometry: &Geometry) {
        let constant = |editor: &mut Editor, tensor: Tensor| {
            add_own(editor, NodeProto::new("Constant", &[], &[]).with("value", &tensor))
        };
        let (size, padded) = (geometry.anchors.size.map(|side| side as i64), geometry.padded.map(|side| side as i64));
        let mut value = images.to_owned();
        for (node, data) in &self.steps {
            let mut node = node.clone();
            node.input[*data].clone_from(&value);
            match node.op_type.as_str() {
                "Resize" if geometry.anchors.size == geometry.input => continue,
                "Pad" if size == padded => continue,
                "Resize" => {
                    let shape = add_own(editor, NodeProto::new("Shape", &[&value], &[]));
                    let [axes, sides] = [[0, 1], size].map(|pair| constant(editor, Tensor::vector(pair.into())));
                    let leading = add_own(editor, NodeProto::new("Gather", &[&shape, &axes], &[]));
                    node.input.resize(4, String::new());
                    node.input[3] = add_own(editor, NodeProto::new("Concat", &[&leading, &sides], &[]).with("axis", 0));
                }
                "Pad" => {
                    let pads = vec![0, 0, 0, 0, 0, 0, padded[0] - size[0], padded[1] - size[1]];
                    node.input = vec![value, constant(editor, Tensor::vector(pads))];
                }
                "Transpose" => {
                    if let Some(&[a, b, c]) = node.ints("perm") {
                        node.set("perm", vec![0, a + 1, b + 1, c + 1]);
                    }
                }
                _ => {}
            }
            value = add_own(editor, node);
        }
        super::trainable::stand_in(editor, &self.batch, &value);
    }
}
