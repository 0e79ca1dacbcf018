//! A [`ModelLearner`] among many workers.

use onnxfit_tensor::borrowed;
use onnxfit_train::{Replica, Result, SharedFloats};

use super::ModelLearner;

impl Replica for ModelLearner {
    fn gradients(&mut self) -> Result<Vec<&mut [f32]>> {
        self.check_fault()?;
        Ok(self.trainer.gradients()?)
    }

    fn prepare(&mut self) -> Result<()> {
        Ok(self.trainer.pin_gradients(&borrowed(&self.example))?)
    }

    fn terms(&self) -> u64 {
        self.gathered as u64
    }

    fn set_terms(&mut self, terms: u64) {
        self.gathered = terms as usize;
    }

    fn running_averages(&mut self) -> Vec<&mut [f32]> {
        self.trainer.running_statistics().map_err(|error| self.fault = Some(error)).unwrap_or_default()
    }

    fn begin_hogwild(&mut self, shared: &[SharedFloats], workers: usize) -> Result<Vec<usize>> {
        Ok(self.trainer.begin_hogwild(&borrowed(&self.example), shared, workers)?)
    }

    fn catch_up(&mut self) -> Result<()> {
        Ok(self.trainer.catch_up_shared()?)
    }

    fn end_hogwild(&mut self) {
        self.trainer.end_hogwild();
    }
}
