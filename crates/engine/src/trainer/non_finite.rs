//! Finding infinities and NaNs, in the weights and on the way to the loss.

use onnxfit_error::Result;
use onnxfit_graph::{Builder, Op, Value, copy_node};
use onnxfit_runtime::Program;
use onnxfit_tensor::DType;

use super::Trainer;
use super::step_graphs::StepSpec;
use crate::computation::Given;
use crate::{Computation, Scope};

/// How many of a value's elements are not finite.
fn count_non_finite(b: &Builder, value: Value) -> Result<Value> {
    let [zero, one] = [0.0, 1.0].map(|number| b.scalar(DType::F32, number));
    Ok(b.sum_all(b.select(b.is_finite(value)?, zero, one)?)?)
}

/// Copies the nodes that lead to the loss, with such a count as an output for each float.
fn add_probes(spec: &StepSpec, scope: &Scope) -> Result<()> {
    // The loss is built aside, since its own outputs and updates are not wanted.
    let (b, copy) = (scope.b, scope.b.clone());
    let aside = scope.aside(&copy);
    let loss = match (spec.loss)(&aside) {
        // A stage that ends early has to end in the real builder.
        Err(_) if aside.stop.get().is_some() => return (spec.loss)(scope).map(drop),
        loss => loss?,
    };
    let graph = copy.finish();
    let mut copies: Vec<Value> = Vec::with_capacity(graph.value_count());
    for node in &graph.nodes()[..=graph.producer_index(loss)] {
        let outputs =
            copy_node(b, &graph, node, &Vec::from_iter(node.inputs.iter().map(|input| copies[input.index()])))?;
        let place = match &node.op {
            Op::Input(name) => format!("the input `{name}`"),
            Op::Parameter(name) => format!("the weight `{name}`"),
            op => format!("node `{}` ({})", node.name, op.name()),
        };
        // Constants may be infinite by design, as attention masks are.
        if b.dtype(outputs[0]).is_float() && !b.is_constant(outputs[0]) {
            b.output(&format!("{} {place}", copies.len()), count_non_finite(b, outputs[0])?)?;
        }
        copies.extend(outputs);
    }
    Ok(())
}

/// A program whose one output counts the trained values that are not finite.
pub(super) fn weight_check(spec: &StepSpec) -> Program {
    let trained = spec.trained.clone();
    Program::new(move |b, _| {
        let mut total = b.scalar(DType::F32, 0.0);
        for (name, ty) in &trained {
            total = b.add(total, count_non_finite(b, b.parameter(name, ty.clone())?)?)?;
        }
        Ok(b.output("count", total)?)
    })
}

impl Trainer {
    /// Whether all the trained weights are finite.
    pub fn has_finite_weights(&mut self) -> Result<bool> {
        self.settle()?;
        Ok(self.session.run(&self.weight_check, &[])?["count"].to_vec::<f32>() == [0.0])
    }

    /// Names the first input, weight or node that gives an infinity or a NaN on the way to the loss. Updates nothing.
    pub fn find_non_finite(&mut self, inputs: &Given) -> Result<Option<String>> {
        self.settle()?;
        let spec = self.graphs.spec.clone();
        let outputs = Computation::new(move |scope| add_probes(&spec, scope)).run(&mut self.session, inputs)?;
        let first = outputs.iter().find(|(_, count)| count.to_vec::<f32>() != [0.0]);
        Ok(first.and_then(|(name, _)| Some(name.split_once(' ')?.1.to_owned())))
    }
}
