//! Nodes around a graph that bring the batch to the first axis, and taking them away again.

use onnxfit_onnx::proto::NodeProto;
use onnxfit_onnx::{Dim, Editor, Model, ValueSpec};
use onnxfit_tensor::Tensor;

use crate::{Repair, RepairKind, Result};

/// Where the user's graph holds the batch in an input or an output, if not in the first axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Axis {
        axis: usize,
        rank: usize,
    },
    /// The value is a single sample's.
    Absent,
}

impl Place {
    /// The node that leads to the user's form, or with `to_leading` the other way.
    fn node(self, editor: &mut Editor, from: &str, to: &str, to_leading: bool) -> NodeProto {
        match self {
            Self::Axis { rank, .. } => {
                let axes = self.moved(Vec::from_iter(0..rank as i64), to_leading, 0);
                NodeProto::new("Transpose", &[from], &[to]).with("perm", axes)
            }
            Self::Absent => {
                let op_type = if to_leading { "Unsqueeze" } else { "Squeeze" };
                if editor.opset() < 13 {
                    return NodeProto::new(op_type, &[from], &[to]).with("axes", vec![0i64]);
                }
                let axes = editor.add_initializer("batch_axis", &Tensor::vector(vec![0i64]));
                NodeProto::new(op_type, &[from, &axes], &[to])
            }
        }
    }

    fn moved<T>(self, mut axes: Vec<T>, to_leading: bool, added: T) -> Vec<T> {
        match (self, to_leading) {
            (Self::Axis { axis, .. }, true) if axis < axes.len() => axes[..=axis].rotate_right(1),
            (Self::Axis { axis, .. }, false) if axis < axes.len() => axes[..=axis].rotate_left(1),
            (Self::Absent, true) => axes.insert(0, added),
            (Self::Absent, false) if !axes.is_empty() => drop(axes.remove(0)),
            _ => {}
        }
        axes
    }

    fn declared(self, spec: ValueSpec, to_leading: bool) -> ValueSpec {
        ValueSpec { shape: spec.shape.map(|dims| self.moved(dims, to_leading, Dim::Fixed(1))), ..spec }
    }
}

/// The inputs and the outputs that are wrapped. They keep their names.
#[derive(Clone, Debug, Default)]
pub(super) struct Wrapper {
    inputs: Vec<(String, Place)>,
    outputs: Vec<(String, Place)>,
    /// The names of all the user's outputs.
    own_outputs: Vec<String>,
    /// The names of the nodes that were added.
    nodes: Vec<String>,
}

impl Wrapper {
    pub fn new(inputs: Vec<(String, Place)>, outputs: Vec<(String, Place)>) -> Self {
        Self { inputs, outputs, ..Self::default() }
    }

    fn ports(&self) -> impl Iterator<Item = &(String, Place)> {
        self.inputs.iter().chain(&self.outputs)
    }

    pub fn adds_axis(&self) -> bool {
        self.ports().any(|(_, place)| *place == Place::Absent)
    }

    pub fn repair(&self) -> Option<Repair> {
        let shown = self.ports().filter_map(|(name, place)| match place {
            Place::Axis { axis, .. } => Some(format!("axis {axis} of `{name}`")),
            Place::Absent => None,
        });
        let summary = match self.ports().next() {
            None => return None,
            _ if self.adds_axis() => {
                "the model takes one sample, with no batch axis, so it runs on each in turn".into()
            }
            _ => format!("the batch is {}; the data has it first", Vec::from_iter(shown).join(" and ")),
        };
        Some(Repair::applied(RepairKind::Axes, summary, Vec::new()))
    }

    pub fn apply(&mut self, model: &Model) -> Result<Model> {
        if self.ports().next().is_none() {
            return Ok(model.clone());
        }
        self.own_outputs = model.outputs().into_iter().map(|output| output.name).collect();
        let mut editor = model.edit();
        for input in model.inputs() {
            if let Some(place) = place_of(&self.inputs, &input.name) {
                self.nodes.push(convert_input(&mut editor, input, place, true));
            }
        }
        for output in model.outputs() {
            if let Some(place) = place_of(&self.outputs, &output.name) {
                self.nodes.extend(convert_output(&mut editor, output, place, true));
            }
        }
        Ok(editor.finish()?)
    }

    /// The model with the user's own axes. Where no repair has come to lean on the wrapper's nodes, they go.
    pub fn remove(&self, model: &Model) -> Result<Model> {
        if self.nodes.is_empty() {
            return Ok(model.clone());
        }
        let mut editor = model.edit();
        let is_added = |node: &&NodeProto| self.nodes.contains(&node.name);
        for input in model.inputs() {
            let Some(place) = place_of(&self.inputs, &input.name) else { continue };
            match &Vec::from_iter(model.consumers(&input.name))[..] {
                [only] if is_added(only) => {
                    editor.remove_producer(&only.output[0]);
                    editor.replace_uses(&only.output[0], &input.name);
                    editor.set_input(&place.declared(input, false));
                }
                _ => drop(convert_input(&mut editor, input, place, false)),
            }
        }
        for output in model.outputs() {
            let Some(place) = self.output_place(&output) else { continue };
            let added = model.producer(&output.name).filter(is_added);
            match added.filter(|_| model.consumers(&output.name).next().is_none()) {
                Some(added) if editor.producer_mut(&added.input[0]).is_some() => {
                    editor.remove_producer(&output.name);
                    rename(&mut editor, &added.input[0], &output.name);
                    editor.set_output(&place.declared(output, false));
                }
                _ => drop(convert_output(&mut editor, output, place, false)),
            }
        }
        editor.prune();
        Ok(editor.finish()?)
    }

    /// A new head's output has its batch where the first of the old ones had it, if their axes correspond.
    fn output_place(&self, output: &ValueSpec) -> Option<Place> {
        let name = if self.own_outputs.contains(&output.name) { &output.name } else { self.own_outputs.first()? };
        place_of(&self.outputs, name).filter(|place| match (place, &output.shape) {
            (Place::Axis { rank, .. }, Some(dims)) => dims.len() == *rank,
            _ => true,
        })
    }
}

fn place_of(ports: &[(String, Place)], name: &str) -> Option<Place> {
    ports.iter().find(|(own, _)| own == name).map(|(_, place)| *place)
}

fn add(editor: &mut Editor, mut node: NodeProto) -> String {
    let name = editor.fresh_name(&format!("batch/{}", node.op_type));
    node.name.clone_from(&name);
    editor.add_node(node);
    name
}

/// Gives an input the other form, and the name of the node that turns it back.
fn convert_input(editor: &mut Editor, input: ValueSpec, place: Place, to_leading: bool) -> String {
    let inner = editor.fresh_name(&format!("{}/inner", input.name));
    editor.replace_uses(&input.name, &inner);
    let node = place.node(editor, &input.name, &inner, !to_leading);
    editor.set_input(&place.declared(input, to_leading));
    add(editor, node)
}

/// The same for an output that a node computes.
fn convert_output(editor: &mut Editor, output: ValueSpec, place: Place, to_leading: bool) -> Option<String> {
    editor.producer_mut(&output.name)?;
    let inner = editor.fresh_name(&format!("{}/inner", output.name));
    rename(editor, &output.name, &inner);
    let node = place.node(editor, &inner, &output.name, to_leading);
    editor.set_output(&place.declared(output, to_leading));
    Some(add(editor, node))
}

fn rename(editor: &mut Editor, old: &str, new: &str) {
    let written = editor.producer_mut(old).into_iter().flat_map(|node| &mut node.output);
    written.filter(|name| *name == old).for_each(|name| *name = new.to_owned());
    editor.replace_uses(old, new);
}
