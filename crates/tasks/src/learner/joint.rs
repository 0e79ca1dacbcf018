//! A loss that compares samples, on a batch that is cut into parts.
//!
//! Each part takes the loss of the whole batch, with the other parts' rows as constants. The parts' gradients then add
//! up to the whole one. This is the method of Gao and others, "Scaling Deep Contrastive Learning Batch Size" (2021).

use std::sync::Arc;

use onnxfit_data::{Batch, NamedTensors};
use onnxfit_engine::{Computation, Scope, Trainer};
use onnxfit_graph::Value;
use onnxfit_onnx::TraceOptions;
use onnxfit_tensor::{Tensor, borrowed};
use onnxfit_train::Preview;

use crate::{JointLoss, Network, Result, TaskModel};

/// The input that holds the rows of the other parts.
const OTHERS: &str = "onnxfit::other-rows";
const ROWS: &str = "rows";

pub(super) struct Previews {
    forward: Computation,
    /// Those of the batch that is being gathered.
    pub all: Vec<Preview>,
}

impl Previews {
    pub fn new(network: Arc<Network>, task: Arc<dyn TaskModel>, options: TraceOptions) -> Self {
        let forward = Computation::forward(move |scope| {
            let rows = task.joint_loss().map(|joint| joint.rows(&network, scope, options.clone().without_updates()));
            Ok(rows.transpose()?.into_iter().try_for_each(|rows| scope.b.output(ROWS, rows))?)
        });
        Self { forward, all: Vec::new() }
    }

    pub fn rows(&mut self, trainer: &mut Trainer, inputs: &NamedTensors) -> Result<Vec<f32>> {
        Ok(trainer.run(&mut self.forward, &borrowed(inputs))?[ROWS].to_vec())
    }

    /// The input that shows a part the rest of its batch, if there is a rest.
    pub fn besides(&self, part: &Batch) -> Option<(String, Tensor)> {
        let others = self.all.iter().filter(|(offset, _)| *offset != part.offset());
        let values = Vec::from_iter(others.flat_map(|(_, rows)| rows).copied());
        (!values.is_empty()).then(|| (OTHERS.into(), Tensor::vector(values)))
    }
}

/// A part's share of the batch's loss, with the gradient of the whole loss for its own rows.
pub(super) fn share_of_loss(
    joint: &dyn JointLoss,
    network: &Network,
    scope: &Scope,
    options: TraceOptions,
) -> Result<Value> {
    let (b, own) = (scope.b, joint.rows(network, scope, options)?);
    let Some(others) = scope.find(OTHERS) else { return joint.sum(b, own) };
    let (samples, width) = (b.shape(own)[0], b.shape(own)[1]);
    let rest = b.count(others) / width;
    let whole = joint.sum(b, b.concat(&[own, b.reshape(others, [rest, width])?], 0)?)?;
    Ok(b.sub(whole, b.mul_scalar(b.stop_gradient(whole)?, rest as f64 / (samples + rest) as f64)?)?)
}
