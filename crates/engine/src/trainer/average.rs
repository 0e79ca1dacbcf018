//! The moving average of the trained weights, which is kept and updated on the device.

use onnxfit_error::Result;
use onnxfit_runtime::{Parameters, Program};
use onnxfit_tensor::Tensor;

use super::Trainer;
use super::step_graphs::StepSpec;

const RATE: &str = "onnxfit::average-rate";

fn average_of(name: &str) -> String {
    format!("average/{name}")
}

pub(super) fn average_update(spec: &StepSpec) -> Program {
    let trained = spec.trained.clone();
    Program::new(move |b, inputs| {
        for (name, ty) in &trained {
            let (weight, average) = (b.parameter(name, ty.clone())?, b.parameter(&average_of(name), ty.clone())?);
            b.update(&average_of(name), b.add(average, b.mul(inputs.get(RATE)?, b.sub(weight, average)?)?)?)?;
        }
        Ok(())
    })
}

impl Trainer {
    /// Makes the average equal to the weights.
    pub fn reset_average(&mut self) -> Result<()> {
        // The average reads every row after every step, so none can lag behind.
        self.stop_sparse_updates()?;
        let averages = Vec::from_iter(self.trained().map(average_of));
        let copies = self.session.parameters().snapshot(self.trained().zip(averages.iter().map(String::as_str)))?;
        self.session.parameters_mut().append(copies);
        Ok(())
    }

    /// `average += rate * (weight - average)`.
    pub fn update_average(&mut self, rate: f32) -> Result<()> {
        self.session.run(&self.average_update, &[(RATE, &Tensor::scalar(rate))]).map(drop)
    }

    /// The average, under the names of the weights.
    pub fn average(&self) -> Result<Parameters> {
        let averages = Vec::from_iter(self.trained().map(average_of));
        self.session.parameters().snapshot(averages.iter().map(String::as_str).zip(self.trained()))
    }
}
