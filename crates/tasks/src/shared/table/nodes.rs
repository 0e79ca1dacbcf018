//! The nodes by which a saved model encodes its row.

use std::f32::consts::TAU;

use onnxfit_data::{Features, InGraph, Term};
use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Editor, Model, dtype_code};
use onnxfit_tensor::{DType, Tensor};

use super::{row_input, set_width};
use crate::{Metadata, Result};

/// The value that the model's own nodes read in place of the input.
const ENCODED: &str = "onnxfit/encoded";

fn encoding(metadata: &Metadata) -> Option<&Features> {
    metadata.features.as_ref().filter(|features| features.in_graph != InGraph::Nothing)
}

struct Nodes(Editor);

impl Nodes {
    fn add(&mut self, node: NodeProto) -> String {
        self.0.add_value(&format!("encoding/{}", node.op_type), node)
    }

    fn op(&mut self, op_type: &str, inputs: &[&str]) -> String {
        self.add(NodeProto::new(op_type, inputs, &[]))
    }

    fn constant(&mut self, tensor: Tensor) -> String {
        self.0.add_initializer("encoding/constant", &tensor)
    }

    fn with(&mut self, op_type: &str, x: &str, values: Vec<f32>) -> String {
        let constant = self.constant(Tensor::vector(values));
        self.op(op_type, &[x, &constant])
    }

    fn as_float(&mut self, x: &str) -> String {
        self.add(NodeProto::new("Cast", &[x], &[]).with("to", i64::from(dtype_code(DType::F32))))
    }

    fn columns(&mut self, x: &str, columns: impl Iterator<Item = usize>) -> String {
        let indices = self.constant(Tensor::vector(Vec::from_iter(columns.map(|column| column as i64))));
        self.add(NodeProto::new("Gather", &[x, &indices], &[]).with("axis", 1))
    }

    /// Terms that are all of one kind.
    fn terms(&mut self, terms: &[(usize, Term)], filled: &str, gaps: &str) -> String {
        let x =
            self.columns(if terms[0].1 == Term::IsMissing { gaps } else { filled }, terms.iter().map(|term| term.0));
        let (first, second): (Vec<f32>, Vec<f32>) = terms
            .iter()
            .map(|(_, term)| match *term {
                Term::Equals(position) => (position, 0.0),
                Term::Wave { period, shift } => (period, shift),
                Term::Value | Term::IsMissing => (0.0, 0.0),
            })
            .unzip();
        match terms[0].1 {
            Term::Value => x,
            Term::IsMissing => self.as_float(&x),
            // Equal takes floats only from operator set 11.
            Term::Equals(_) => {
                let difference = self.with("Sub", &x, first);
                let distance = self.op("Abs", &[&difference]);
                let is_equal = self.with("Less", &distance, vec![0.5]);
                self.as_float(&is_equal)
            }
            Term::Wave { .. } => {
                let turns = self.with("Div", &x, first);
                let whole = self.op("Floor", &[&turns]);
                let phase = self.op("Sub", &[&turns, &whole]);
                let angle = self.with("Mul", &phase, vec![TAU]);
                let shifted = self.with("Add", &angle, second);
                self.op("Sin", &[&shifted])
            }
        }
    }
}

/// The model, taking a table's row as it is.
pub(crate) fn added(model: Model, metadata: &Metadata) -> Result<Model> {
    let Some(features) = encoding(metadata) else { return Ok(model) };
    let input = row_input(&model).ok_or_else(|| model.refusal("its input is no longer one row"))?;
    let mut nodes = Nodes(model.edit());
    nodes.0.replace_uses(&input.name, ENCODED);
    let gaps = nodes.op("IsNaN", &[&input.name]);
    let fill = nodes.constant(Tensor::vector(Vec::from_iter(features.columns.iter().map(|column| column.fill))));
    let filled = nodes.op("Where", &[&gaps, &fill, &input.name]);

    // Each kind of term is computed at once, and a last Gather puts them in order.
    let terms = features.terms();
    let (mut groups, mut places, mut next) = (Vec::new(), vec![0; terms.len()], 0);
    for kind in [Term::Value, Term::IsMissing, Term::Equals(0.0), Term::Wave { period: 1.0, shift: 0.0 }] {
        let is_alike = |at: &usize| std::mem::discriminant(&terms[*at].1) == std::mem::discriminant(&kind);
        let alike = Vec::from_iter((0..terms.len()).filter(is_alike).map(|at| {
            (places[at], next) = (next, next + 1);
            terms[at]
        }));
        groups.extend((!alike.is_empty()).then(|| nodes.terms(&alike, &filled, &gaps)));
    }
    let joined =
        nodes.add(NodeProto::new("Concat", &Vec::from_iter(groups.iter().map(String::as_str)), &[]).with("axis", 1));
    let ordered = nodes.columns(&joined, places.into_iter());
    nodes.0.add_node(NodeProto::new("Identity", &[&ordered], &[ENCODED]));
    set_width(&mut nodes.0, input, features.columns.len());
    Ok(nodes.0.finish()?)
}

/// The model as it was trained, taking the encoded row.
pub(crate) fn removed(model: Model, metadata: Option<&Metadata>) -> Result<Model> {
    let Some(features) = metadata.and_then(encoding) else { return Ok(model) };
    let Some(input) = row_input(&model).filter(|_| model.producer(ENCODED).is_some()) else {
        return Err(
            model.refusal("the nodes that encode its table's row have been changed; give the file as it was saved")
        );
    };
    let mut editor = model.edit();
    editor.replace_uses(ENCODED, &input.name);
    set_width(&mut editor, input, features.terms().len());
    editor.prune();
    Ok(editor.finish()?)
}
