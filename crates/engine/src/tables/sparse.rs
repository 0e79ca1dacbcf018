//! Sparse updates that give the very bits of dense ones.
//!
//! An optimizer also moves the rows that have no gradient: momentum runs on, and weights decay. So the hyperparameters
//! of recent steps are kept, and a row replays those that it has missed when it is next read. Replaying them all at once
//! is far cheaper than passing over the whole table in every step.

use std::sync::Arc;

use onnxfit_error::Result;
use onnxfit_graph::hyper;
use onnxfit_runtime::{Outputs, Program, Session};
use onnxfit_tensor::{Tensor, TensorType};

use super::graphs::{HISTORY, find_tables, since_name};
use super::{Lookups, NamedTensors, Table, joined};
use crate::Trainer;
use crate::computation::Given;
use crate::trainer::step_graphs::StepSpec;

/// After so many steps, every row catches up and the history starts anew.
const MAX_HISTORY: usize = 512;
/// A smaller table costs less to update whole.
const MIN_ELEMENTS: usize = 1 << 18;
/// And so does one with fewer rows for each index of a step.
const MIN_ROWS_PER_INDEX: usize = 4;
/// A whole table catches up in blocks of about so many elements.
const BLOCK_ELEMENTS: usize = 1 << 18;

pub(crate) struct SparseTables {
    lookups: Lookups,
    /// For each table.
    catch_ups: Vec<Program>,
    /// The hyperparameters of each step since all rows last caught up.
    history: Vec<f32>,
    /// For each table and row, the first of those steps that it has missed.
    since: Vec<Vec<i32>>,
}

impl SparseTables {
    pub fn find(spec: &Arc<StepSpec>, session: &Session, example: &Given) -> Result<Option<Self>> {
        let is_worthwhile = |name: &str, ty: &TensorType, indices: usize| {
            let has_own_rate = spec.lr_factors.contains_key(name);
            ty.count() >= MIN_ELEMENTS && ty.shape[0] >= MIN_ROWS_PER_INDEX * indices && !has_own_rate
        };
        let lookups = Lookups::new(spec, find_tables(spec, example, is_worthwhile)?, session);
        let catch_up = |table| lookups.graphs.program(move |graphs, b, inputs| graphs.catch_up(b, inputs, table));
        let catch_ups = Vec::from_iter((0..lookups.tables.len()).map(catch_up));
        let since = lookups.tables.iter().map(|table| vec![0; table.shape[0]]).collect();
        Ok((!catch_ups.is_empty()).then_some(Self { lookups, catch_ups, history: Vec::new(), since }))
    }

    pub fn names(&self) -> Vec<String> {
        self.lookups.tables.iter().map(|table| table.names[0].clone()).collect()
    }

    fn steps(&self) -> i32 {
        (self.history.len() / hyper::COUNT) as i32
    }

    /// The history at its full length, which keeps the plans' shapes. A skipped step marks its end.
    fn history_input(&self) -> (String, Tensor) {
        let slot = |at: usize| self.history.get(at).copied().unwrap_or(f32::from(at % hyper::COUNT == hyper::SKIP));
        (HISTORY.into(), Tensor::from_fn([MAX_HISTORY, hyper::COUNT], slot))
    }

    /// Copies a table's used rows into so many slots, and gives the inputs that describe those.
    fn fetch(&self, session: &mut Session, table: &Table, room: usize) -> Result<NamedTensors> {
        let rows = table.make_room(session.parameters_mut(), room)?;
        table.gather(session.parameters_mut(), 0)?;
        let since = |slot: usize| table.used.get(slot).map_or(self.steps(), |&row| self.since[table.number][row]);
        Ok(vec![rows, (since_name(table.number), Tensor::from_fn([room], since))])
    }

    /// Takes a step, unless its lookups cannot be followed. A dense step then either can, or says what is wrong.
    pub fn step(&mut self, session: &mut Session, hyper: &Tensor, inputs: &Given) -> Result<Option<Outputs>> {
        if self.steps() as usize == MAX_HISTORY {
            self.catch_up(session)?;
        }
        let Ok(mut more) = self.lookups.assign(inputs) else { return Ok(None) };
        more.push(self.history_input());
        for table in &self.lookups.tables {
            // The room follows from the inputs' shapes alone, so it needs no further plans.
            more.extend(self.fetch(session, table, table.lookups.clamp(1, table.shape[0]))?);
        }
        let outputs = match session.run(&self.lookups.step, &joined(inputs, &more)) {
            Err(error) if crate::needs_stages(&error) => return Ok(None),
            outputs => outputs?.clone(),
        };
        if outputs[Trainer::LOSS].to_vec::<f32>()[0].is_finite() {
            self.history.extend(hyper.values::<f32>()?);
        }
        let now = self.steps();
        for (table, since) in self.lookups.tables.iter().zip(&mut self.since) {
            table.scatter(session.parameters_mut(), 0)?;
            table.used.iter().for_each(|&row| since[row] = now);
        }
        Ok(Some(outputs))
    }

    /// Gives every row the steps that it has missed.
    pub fn catch_up(&mut self, session: &mut Session) -> Result<()> {
        if self.history.is_empty() {
            return Ok(());
        }
        let (history, now) = (self.history_input(), self.steps());
        for number in 0..self.catch_ups.len() {
            let table = &mut self.lookups.tables[number];
            table.forget_slots();
            let (rows, room) = (table.shape[0], BLOCK_ELEMENTS.div_ceil(table.width));
            for start in (0..rows).step_by(room) {
                self.lookups.tables[number].used = (start..rows.min(start + room)).collect();
                let table = &self.lookups.tables[number];
                let more = self.fetch(session, table, room)?;
                session.run(&self.catch_ups[number], &joined(&[(&history.0, &history.1)], &more))?;
                table.scatter(session.parameters_mut(), 0)?;
                table.used.iter().for_each(|&row| self.since[number][row] = now);
            }
        }
        self.history.clear();
        self.since.iter_mut().for_each(|since| since.fill(0));
        Ok(())
    }
}
