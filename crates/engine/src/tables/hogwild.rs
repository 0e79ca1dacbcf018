//! Embedding tables in shared memory, which other workers change at any time.

use std::sync::Arc;

use onnxfit_error::Result;
use onnxfit_graph::Optimizer;
use onnxfit_runtime::{Outputs, Parameters, Session};
use onnxfit_tensor::Tensor;
use onnxfit_workers::SharedFloats;

use super::clock::Clock;
use super::graphs::find_tables;
use super::{Lookups, Table, joined};
use crate::computation::Given;
use crate::trainer::step_graphs::StepSpec;

/// A smaller table costs less to update whole.
const MIN_ROWS: usize = 256;

pub(crate) struct HogwildTables {
    lookups: Lookups,
    shared: Vec<SharedTable>,
    now: Clock,
}

struct SharedTable {
    floats: SharedFloats,
    /// By row: how far this worker's updates have reached it.
    clocks: Vec<Clock>,
    /// The number of slots. It has some to spare, since each new size needs a new plan.
    room: usize,
    /// The used rows, or else the whole table, as it was read from shared memory.
    fetched: Vec<f32>,
}

impl HogwildTables {
    /// `shared` has a copy of each trained parameter.
    pub fn find(
        spec: &Arc<StepSpec>,
        session: &Session,
        example: &Given,
        shared: &[SharedFloats],
    ) -> Result<Option<Self>> {
        let positions = find_tables(spec, example, |_, ty, _| ty.shape[0] >= MIN_ROWS)?;
        let table = |&at: &usize| {
            let clocks = vec![Clock::default(); spec.trained[at].1.shape[0]];
            SharedTable { floats: shared[at].clone(), clocks, room: 0, fetched: Vec::new() }
        };
        let shared = Vec::from_iter(positions.iter().map(table));
        let lookups = Lookups::new(spec, positions, session);
        Ok((!shared.is_empty()).then_some(Self { lookups, shared, now: Clock::default() }))
    }

    /// Where the tables stand among the trained parameters.
    pub fn positions(&self) -> &[usize] {
        &self.lookups.graphs.positions
    }

    pub fn step(&mut self, session: &mut Session, rule: &Optimizer, hyper: &Tensor, inputs: &Given) -> Result<Outputs> {
        let mut more = self.lookups.assign(inputs)?;
        for (table, shared) in self.lookups.tables.iter().zip(&mut self.shared) {
            if shared.room < table.used.len().max(1) {
                shared.room = (table.used.len() * 5 / 4 + 1).next_multiple_of(64).min(table.shape[0]);
            }
            more.push(table.make_room(session.parameters_mut(), shared.room)?);
            shared.fetch_rows(table, session.parameters_mut(), rule, self.now)?;
        }
        let outputs = session.run(&self.lookups.step, &joined(inputs, &more))?.clone();
        self.now = self.now.next(rule, hyper.values()?);
        for (table, shared) in self.lookups.tables.iter().zip(&mut self.shared) {
            shared.return_rows(table, session.parameters_mut(), self.now)?;
        }
        Ok(outputs)
    }

    pub fn catch_up(&mut self, store: &mut Parameters, rule: &Optimizer) -> Result<()> {
        for (table, SharedTable { floats, clocks, .. }) in self.lookups.tables.iter().zip(&mut self.shared) {
            let (width, mut state) = (table.width, store.flats_mut(&table.names[1..table.names.len() / 2])?);
            let (mut old, mut new) = (vec![0.0; width], vec![0.0; width]);
            for (row, clock) in clocks.iter_mut().enumerate().filter(|(_, clock)| clock.is_before(self.now)) {
                floats.read(row * width, &mut old);
                new.copy_from_slice(&old);
                let mut state = Vec::from_iter(state.iter_mut().map(|all| &mut all[row * width..][..width]));
                *clock = clock.catch_up(self.now, rule, &mut new, &mut state);
                floats.add_change(row * width, &old, &new);
            }
        }
        Ok(())
    }

    /// Brings the tables into the store, for a step in several parts, whose rows are not known at its start.
    pub fn fetch_whole(&mut self, store: &mut Parameters, rule: &Optimizer) -> Result<()> {
        self.catch_up(store, rule)?;
        for (table, shared) in self.lookups.tables.iter().zip(&mut self.shared) {
            let whole = store.flat_mut(&table.names[0])?;
            shared.floats.read(0, whole);
            whole.clone_into(&mut shared.fetched);
        }
        Ok(())
    }

    /// Ends such a step.
    pub fn return_whole(&mut self, store: &mut Parameters) -> Result<()> {
        for (table, shared) in self.lookups.tables.iter().zip(&mut self.shared) {
            let whole = store.flat_mut(&table.names[0])?;
            if shared.fetched.len() == whole.len() {
                shared.floats.add_change(0, &shared.fetched, whole);
            }
            shared.fetched.clear();
        }
        Ok(())
    }
}

impl SharedTable {
    /// Fills the slots: the weights from shared memory, and the state from this worker's own.
    fn fetch_rows(&mut self, table: &Table, store: &mut Parameters, rule: &Optimizer, now: Clock) -> Result<()> {
        let width = table.width;
        self.fetched.resize(table.used.len() * width, 0.0);
        for (fetched, row) in self.fetched.chunks_mut(width).zip(&table.used) {
            self.floats.read(row * width, fetched);
        }
        table.gather(store, 1)?;
        let mut parts = store.flats_mut(&table.names[table.names.len() / 2..])?.into_iter();
        let weights = parts.next().expect("the weights come first");
        weights[..self.fetched.len()].copy_from_slice(&self.fetched);
        let (mut state_rows, mut state) = (Vec::from_iter(parts.map(|part| part.chunks_mut(width))), Vec::new());
        for (weights, &row) in weights.chunks_mut(width).zip(&table.used) {
            state.clear();
            state.extend(state_rows.iter_mut().filter_map(Iterator::next));
            self.clocks[row].catch_up(now, rule, weights, &mut state);
        }
        Ok(())
    }

    fn return_rows(&mut self, table: &Table, store: &mut Parameters, now: Clock) -> Result<()> {
        let (width, updated) = (table.width, store.flat_mut(&table.names[table.names.len() / 2])?);
        for ((new, old), &row) in updated.chunks(width).zip(self.fetched.chunks(width)).zip(&table.used) {
            self.floats.add_change(row * width, old, new);
            self.clocks[row] = now;
        }
        self.fetched.clear();
        table.scatter(store, 1)
    }
}
