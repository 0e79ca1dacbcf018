//! Looking back through a model's graph, and changing it.

use std::collections::HashSet;

use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Editor, Model, ValueSpec};
use onnxfit_tensor::{DType, Tensor};

use crate::Result;

/// Operators that take data on more than their first input.
const JOINING: [&str; 5] = ["Concat", "Add", "Sub", "Mul", "Div"];

/// What lies behind a value.
#[derive(Default)]
pub(super) struct Sources<'a> {
    /// The nodes at which the search stopped, in the order in which they are joined.
    pub ends: Vec<&'a NodeProto>,
    /// The nodes that it passed through.
    pub passed: Vec<&'a NodeProto>,
}

/// Follows data back from a value, through the nodes for which `passes` holds.
pub(super) fn sources<'a>(model: &'a Model, value: &str, passes: impl Fn(&NodeProto) -> bool) -> Sources<'a> {
    let (mut found, mut seen) = (Sources::default(), HashSet::new());
    let mut pending = Vec::from_iter(model.producer(value));
    while let Some(node) = pending.pop() {
        if !seen.insert(&node.output) {
            continue;
        }
        if passes(node) {
            let data = if node.is_any(&JOINING) { node.input.len() } else { 1 };
            pending.extend(node.input.iter().take(data).rev().filter_map(|name| model.producer(name)));
            found.passed.push(node);
        } else {
            found.ends.push(node);
        }
    }
    found
}

/// The node that computes a value, unless it only copies or casts another's.
pub(super) fn origin<'a>(model: &'a Model, value: &str) -> Option<&'a NodeProto> {
    sources(model, value, |node| node.is_any(&["Identity", "Cast"])).ends.pop()
}

/// Makes these values the only outputs, and drops what they do not need.
pub(crate) fn keep_only(mut editor: Editor, values: impl IntoIterator<Item = impl Into<String>>) -> Result<Model> {
    editor.graph_mut().output.clear();
    for name in values {
        editor.set_output(&ValueSpec { name: name.into(), dtype: Some(DType::F32), shape: None });
    }
    editor.prune();
    Ok(editor.finish()?)
}

/// Gives a Reshape node these sizes, among which 0 keeps a size of its input.
pub(super) fn set_sizes(editor: &mut Editor, reshape: &NodeProto, sizes: Vec<i64>) {
    let name = editor.add_initializer(&format!("{}/sizes", reshape.label()), &Tensor::vector(sizes));
    if let Some(node) = reshape.writes().next().and_then(|value| editor.producer_mut(value)) {
        node.input.truncate(1);
        node.input.push(name);
        node.attribute.clear();
    }
}

/// Gives a Split node parts of these sizes.
pub(super) fn set_split(editor: &mut Editor, split: &NodeProto, sizes: Vec<i64>) {
    let stored = (editor.opset() >= 13).then(|| editor.add_initializer("split", &Tensor::vector(sizes.clone())));
    if let Some(split) = editor.producer_mut(&split.output[0]) {
        split.attribute.retain(|attribute| attribute.name == "axis");
        split.input.truncate(1);
        match stored {
            Some(stored) => split.input.push(stored),
            None => split.set("split", sizes),
        }
    }
}

/// Adds nodes that mean the same in every operator set from 11 on, under names that start alike.
pub(crate) struct Nodes {
    pub editor: Editor,
    prefix: &'static str,
}

impl Nodes {
    pub fn new(editor: Editor, prefix: &'static str) -> Self {
        Self { editor, prefix }
    }

    /// Adds a node that has no output yet. Gives the name of the one that it gets: this one, if it is free.
    pub fn named(&mut self, name: &str, mut node: NodeProto) -> String {
        let name = self.editor.fresh_name(name);
        (node.name, node.output) = (name.clone(), vec![name.clone()]);
        self.editor.add_node(node);
        name
    }

    pub fn add(&mut self, node: NodeProto) -> String {
        self.named(&format!("{}/{}", self.prefix, node.op_type), node)
    }

    pub fn op(&mut self, op_type: &str, inputs: &[&str]) -> String {
        self.add(NodeProto::new(op_type, inputs, &[]))
    }

    pub fn along(&mut self, op_type: &str, inputs: &[&str], axis: i64) -> String {
        self.add(NodeProto::new(op_type, inputs, &[]).with("axis", axis))
    }

    pub fn constant(&mut self, tensor: &Tensor) -> String {
        self.add(NodeProto::new("Constant", &[], &[]).with("value", tensor))
    }

    /// `op_type` of a value and a constant.
    pub fn with(&mut self, op_type: &str, x: &str, constant: Tensor) -> String {
        let constant = self.constant(&constant);
        self.op(op_type, &[x, &constant])
    }

    pub fn reshape(&mut self, x: &str, sizes: &[i64]) -> String {
        self.with("Reshape", x, Tensor::vector(sizes.to_vec()))
    }

    pub fn slice(&mut self, x: &str, axis: i64, start: i64, end: i64) -> String {
        let [start, end, axis] = [start, end, axis].map(|number| self.constant(&Tensor::vector(vec![number])));
        self.op("Slice", &[x, &start, &end, &axis])
    }

    pub fn cast(&mut self, x: &str) -> String {
        self.add(NodeProto::new("Cast", &[x], &[]).with("to", i64::from(onnxfit_onnx::dtype_code(DType::F32))))
    }

    /// Swaps the last two of three axes.
    pub fn transposed(&mut self, x: &str) -> String {
        self.add(NodeProto::new("Transpose", &[x], &[]).with("perm", vec![0i64, 2, 1]))
    }

    /// The rows of `[N, A, width]` for the cells in `[N, K, 1]`.
    pub fn pick(&mut self, table: &str, cells: &str, width: usize) -> String {
        let places = self.with("Expand", cells, Tensor::vector(vec![1, 1, width as i64]));
        self.along("GatherElements", &[table, &places], 1)
    }

    /// The maximum along an axis, which goes.
    pub fn largest(&mut self, x: &str, axis: i64) -> String {
        let node = match self.editor.opset() {
            ..18 => NodeProto::new("ReduceMax", &[x], &[]).with("axes", vec![axis]),
            _ => NodeProto::new("ReduceMax", &[x, &self.constant(&Tensor::vector(vec![axis]))], &[]),
        };
        self.add(node.with("keepdims", 0))
    }

    /// The highest values along the last axis, and their places.
    pub fn top_k(&mut self, x: &str, count: &str) -> [String; 2] {
        let names = ["scores", "places"].map(|role| self.editor.fresh_name(&format!("{}/{role}", self.prefix)));
        self.editor.add_node(NodeProto::new("TopK", &[x, count], &[&names[0], &names[1]]));
        names
    }

    /// `scores` of `[N, classes, A]`, with zeros for all but the best `limit` of each class that outlast suppression.
    pub fn suppressed(&mut self, corners: &str, scores: &str, limit: usize, overlap_and_score: [f32; 2]) -> String {
        let count = self.constant(&Tensor::vector(vec![limit as i64]));
        let [overlap, least] = overlap_and_score.map(|x| self.constant(&Tensor::vector(vec![x])));
        let kept = self.op("NonMaxSuppression", &[corners, scores, &count, &overlap, &least]);
        let kept_scores = self.op("GatherND", &[scores, &kept]);
        let zeros = self.with("Mul", scores, Tensor::scalar(0f32));
        self.op("ScatterND", &[&zeros, &kept, &kept_scores])
    }

    /// A Resize node, yet to be added, whose output has the shape `sizes`.
    pub fn resizing(&mut self, x: &str, sizes: &str) -> NodeProto {
        let unused = match self.editor.opset() {
            ..13 => self.constant(&Tensor::zeros(DType::F32, [0])),
            _ => String::new(),
        };
        NodeProto::new("Resize", &[x, &unused, &unused, sizes], &[])
    }
}
