//! The mean and the variance of each channel of some of a model's values, over a few batches.

use onnxfit_graph::{Builder, Value};
use onnxfit_onnx::Model;
use onnxfit_runtime::SessionOptions;
use onnxfit_tensor::{DType, Tensor};

use crate::Result;
use crate::evaluator::Evaluator;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Moments {
    pub count: f64,
    pub mean: f64,
    pub variance: f64,
}

impl Moments {
    /// One value says nothing of a spread.
    pub fn has_spread(&self) -> bool {
        self.variance.is_finite() && self.count != 1.0
    }

    fn merge(&mut self, other: Self) {
        self.count += other.count;
        let (share, step) = (other.count / self.count, other.mean - self.mean);
        self.mean += share * step;
        self.variance += share * (other.variance - self.variance) + share * (1.0 - share) * step * step;
    }
}

/// A row of count, mean and variance for each channel.
fn channel_moments(b: &Builder, x: Value) -> onnxfit_graph::Result<Value> {
    let (channels, others) = (b.shape(x)[1], Vec::from_iter((0..b.rank(x)).filter(|&axis| axis != 1)));
    let mean = b.mean(x, &others)?;
    let variance = b.mean(b.square(b.sub(x, mean)?)?, &others)?;
    let count = b.full(DType::F32, [channels, 1], (b.count(x) / channels) as f64)?;
    b.concat(&[count, b.reshape(mean, [channels, 1])?, b.reshape(variance, [channels, 1])?], 1)
}

/// By value and channel.
pub(crate) fn measure(
    model: &Model,
    values: Vec<String>,
    batches: &[Vec<(String, Tensor)>],
    session: &SessionOptions,
) -> Result<Vec<Vec<Moments>>> {
    let mut totals = vec![Vec::<Moments>::new(); values.len()];
    let mut evaluator = Evaluator::new(model, values, channel_moments, session)?;
    for batch in batches {
        for (channels, measured) in totals.iter_mut().zip(evaluator.run(batch)?) {
            channels.resize(measured.count() / 3, Moments::default());
            for (total, row) in channels.iter_mut().zip(measured.to_vec::<f64>().chunks(3)) {
                total.merge(Moments { count: row[0], mean: row[1], variance: row[2] });
            }
        }
    }
    Ok(totals)
}
