//! What a trainer lends to the other workers: gradients and running statistics, or under Hogwild its tables.

use onnxfit_error::Result;
use onnxfit_workers::SharedFloats;

use super::{TableUpdates, Trainer};
use crate::computation::Given;
use crate::tables::HogwildTables;

impl Trainer {
    /// The gathered gradients, which may be changed before they are applied.
    pub fn gradients(&mut self) -> Result<Vec<&mut [f32]>> {
        self.make_sums()?;
        let mut sums = self.session.parameters_mut().flats_mut(&self.sums)?;
        if !std::mem::replace(&mut self.has_gathered, true) {
            sums.iter_mut().for_each(|sum| sum.fill(0.0));
        }
        Ok(sums)
    }

    /// Keeps [`gradients`](Self::gradients) in the layout that the `example` gives them, whatever inputs come later.
    pub fn pin_gradients(&mut self, example: &Given) -> Result<()> {
        self.discard();
        self.prepare_accumulation(example)?;
        self.sums.iter().try_for_each(|sum| self.session.parameters_mut().pin(sum))
    }

    /// The `float32` parameters that the loss updates by itself, such as BatchNorm's statistics.
    pub fn running_statistics(&mut self) -> Result<Vec<&mut [f32]>> {
        self.session.parameters_mut().flats_mut(&self.running)
    }

    /// Becomes one of so many Hogwild `workers`, with a `shared` copy of each [trained](Self::trained) parameter. Gives
    /// the positions of the embedding tables, whose shared copies steps now read and update a row at a time.
    pub fn begin_hogwild(&mut self, example: &Given, shared: &[SharedFloats], workers: usize) -> Result<Vec<usize>> {
        self.stop_sparse_updates()?;
        self.prepare(example)?;
        let spec = &self.graphs.spec;
        spec.trained.iter().try_for_each(|(name, _)| self.session.parameters_mut().pin(name))?;
        self.workers = workers as u64;
        let Some(tables) = HogwildTables::find(spec, &self.session, example, shared)? else { return Ok(Vec::new()) };
        let positions = tables.positions().to_vec();
        self.tables = TableUpdates::Hogwild(tables.into());
        Ok(positions)
    }

    /// Gives each row of the shared tables the updates that it has missed.
    pub fn catch_up_shared(&mut self) -> Result<()> {
        let TableUpdates::Hogwild(tables) = &mut self.tables else { return Ok(()) };
        tables.catch_up(self.session.parameters_mut(), &self.optimizer)
    }

    /// Lets go of the shared copies.
    pub fn end_hogwild(&mut self) {
        (self.workers, self.tables) = (1, TableUpdates::Dense);
    }
}
