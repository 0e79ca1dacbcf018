//! One vector for each text. The pooling is no part of the model, whose outputs stay as they are.

use onnxfit_engine::Scope;
use onnxfit_graph::{Builder, Reduce, Value};
use onnxfit_onnx::TraceOptions;
use onnxfit_tensor::DType;

use crate::shared::pooling::Pooling;
use crate::shared::text::Role;
use crate::shared::text::tokenizer::Tokenizer;
use crate::{Error, Network, Result};

pub(super) struct Vectors {
    /// The input that tells tokens from padding, and what it holds for padding.
    padding: (String, f64),
    /// It is empty if the model pools by itself.
    pooling: Vec<Pooling>,
    normalizes: bool,
}

/// Scales each row to length 1.
pub(super) fn normalized(b: &Builder, rows: Value) -> onnxfit_graph::Result<Value> {
    b.div(rows, b.sqrt(b.add_scalar(b.sum(b.square(rows)?, &[1])?, 1e-24)?)?)
}

/// `tokens` is `[N, T, C]`, and `mask` `[N, T, 1]` with a 1 for each true token.
fn pooled(b: &Builder, pooling: Pooling, tokens: Value, mask: Value) -> onnxfit_graph::Result<Value> {
    let places = || b.mul(b.cumsum(mask, 1, false, pooling == Pooling::Last)?, mask);
    let weights = match pooling {
        Pooling::Max => {
            return b.reduce(Reduce::Max, b.add(tokens, b.mul_scalar(b.add_scalar(mask, -1.0)?, 1e9)?)?, &[1]);
        }
        Pooling::Mean | Pooling::RootMean => mask,
        Pooling::WeightedMean => places()?,
        Pooling::First | Pooling::Last => b.cast(b.equal(places()?, b.scalar_like(mask, 1.0))?, DType::F32)?,
    };
    let total = b.max(b.sum(weights, &[1])?, b.scalar_like(mask, 1.0))?;
    b.div(b.sum(b.mul(tokens, weights)?, &[1])?, if pooling == Pooling::RootMean { b.sqrt(total)? } else { total })
}

impl Vectors {
    pub fn new(tokenizer: &Tokenizer, pooling: Vec<Pooling>, normalizes: bool) -> Self {
        let by_id = (tokenizer.input(Role::Ids).unwrap_or_default(), tokenizer.pad_id().into());
        let (input, value) = tokenizer.input(Role::Mask).map_or(by_id, |mask| (mask, 0.0));
        Self { padding: (input.into(), value), pooling, normalizes }
    }

    /// A row for each text of these inputs.
    pub fn trace(
        &self,
        network: &Network,
        scope: &Scope,
        inputs: Vec<(&str, Value)>,
        options: TraceOptions,
    ) -> Result<Value> {
        let (b, name) = (scope.b, network.output().to_owned());
        let marks = inputs.iter().find(|(own, _)| *own == self.padding.0).map(|&(_, marks)| marks);
        let marks = marks.ok_or_else(|| Error::internal("a text has no ids"))?;
        let output = network.trace_on(scope, inputs, options, std::slice::from_ref(&name))?.value(&name)?;
        if self.pooling.is_empty() {
            return Ok(output);
        }
        let marks = b.cast(marks, DType::F32)?;
        let mask = b.unsqueeze(b.cast(b.not_equal(marks, b.scalar_like(marks, self.padding.1))?, DType::F32)?, 2)?;
        let ways = self.pooling.iter().map(|&way| b.squeeze(pooled(b, way, output, mask)?, &[1]));
        let rows = b.concat(&ways.collect::<Result<Vec<_>, _>>()?, 1)?;
        Ok(if self.normalizes { normalized(b, rows)? } else { rows })
    }
}
