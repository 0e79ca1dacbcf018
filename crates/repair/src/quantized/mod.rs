//! Quantised models, which run and train as a float twin, and get their own nodes back when they are saved.

mod codes;
mod twin;

use std::collections::{HashMap, HashSet};

use onnxfit_onnx::proto::{GraphProto, NodeProto, TensorProto};
use onnxfit_onnx::{Model, visit_nodes};
use onnxfit_tensor::DType;

use crate::Result;
use crate::graphs::drop_unused;

/// Parts of the names of the operators that quantizers write.
const MARKS: [&str; 7] = ["Dequantize", "Quantize", "QLinear", "Integer", "NBits", "QGemm", "QAttention"];
/// Ends the name of each dequantised weight.
pub(crate) const FLOAT_SUFFIX: &str = "/float";

fn first_quantized(model: &Model) -> Option<&NodeProto> {
    let mut found = None;
    visit_nodes(&model.graph().node, &mut |node| {
        if MARKS.iter().any(|mark| node.op_type.contains(mark)) && model.function(node).is_none() {
            found.get_or_insert(node);
        }
    });
    found
}

pub(crate) fn refuse(model: &Model) -> Result<()> {
    let Some(node) = first_quantized(model) else { return Ok(()) };
    let reason = format!(
        "it is quantized (node `{}` is a {}), and integer weights cannot be trained; \
         use the float model that it was made from, and quantize the result",
        node.label(),
        node.op_type
    );
    Err(model.refusal(reason))
}

/// What was taken out of a quantised model.
#[derive(Clone, Default)]
pub struct Quantized {
    /// For a node of the twin, by its name, the nodes that it stands for. The last gives its output.
    originals: HashMap<String, Vec<NodeProto>>,
    initializers: Vec<TensorProto>,
    /// The dequantised weights, each with the type that the model computes in.
    pub(crate) weights: HashMap<String, DType>,
}

impl std::fmt::Debug for Quantized {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Quantized").field("weights", &self.weights).finish_non_exhaustive()
    }
}

impl Quantized {
    /// The float twin, if the model is quantised. Any quantised node of a form that is not known stays in it.
    pub fn take_out(model: &Model) -> Result<Option<(Model, Self)>> {
        if first_quantized(model).is_none() {
            return Ok(None);
        }
        let (twin, mut quantized) = twin::of(model)?;
        let is_gone = |stored: &&TensorProto| twin.stored(&stored.name).is_none();
        quantized.initializers = model.graph().initializer.iter().filter(is_gone).cloned().collect();
        Ok(Some((twin, quantized)))
    }

    /// Keeps these weights as floats, since they are no longer the model's own.
    pub(crate) fn leave_as_floats(&mut self, twin: &Model, weights: &[String]) {
        let mut changed = HashSet::<&str>::from_iter(weights.iter().map(String::as_str));
        visit_nodes(&twin.graph().node, &mut |node| {
            if node.input.iter().any(|name| changed.contains(name.as_str())) {
                self.originals.remove(&node.name);
                changed.extend(node.writes().filter(|_| node.is_any(&["Identity", "Transpose"])));
            }
        });
    }

    pub(crate) fn put_back(&self, twin: &Model) -> Result<Model> {
        let mut editor = twin.edit();
        self.put_back_in(editor.graph_mut());
        self.initializers.iter().for_each(|stored| editor.push_initializer(stored.clone()));
        editor.prune();
        Ok(editor.finish()?)
    }

    fn put_back_in(&self, graph: &mut GraphProto) {
        let mut written = HashSet::new();
        for mut node in std::mem::take(&mut graph.node) {
            node.subgraphs_mut().for_each(|inner| self.put_back_in(inner));
            let Some([earlier @ .., last]) = self.originals.get(&node.name).map(Vec::as_slice) else {
                graph.node.push(node);
                continue;
            };
            graph.node.extend(earlier.iter().filter(|own| written.insert(&own.output)).cloned());
            // An adapter renames the output of the product that it is added to.
            graph.node.push(NodeProto { output: node.output, ..last.clone() });
        }
        drop_unused(graph);
    }
}
