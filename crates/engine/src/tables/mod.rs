//! Embedding tables, of which a step reads and updates only the rows that it looks up.

mod clock;
mod graphs;
mod hogwild;
mod sparse;

use std::sync::Arc;

use onnxfit_error::{Error, Result};
use onnxfit_runtime::{Parameters, Program, Session};
use onnxfit_tensor::{DType, Tensor, TensorType};

use crate::computation::Given;
use crate::trainer::step_graphs::StepSpec;
use graphs::{TableGraphs, row_numbers_name, rows_name, table_of_lookup};
pub(crate) use hogwild::HogwildTables;
pub(crate) use sparse::SparseTables;

const NO_SLOT: usize = usize::MAX;

type NamedTensors = Vec<(String, Tensor)>;

/// Finds the rows that a step looks up, and gives each a slot.
struct Lookups {
    graphs: TableGraphs,
    tables: Vec<Table>,
    /// A session of its own, so that these small plans push none of the steps' out.
    session: Session,
    indices: Program,
    step: Program,
}

impl Lookups {
    fn new(spec: &Arc<StepSpec>, positions: Vec<usize>, session: &Session) -> Self {
        let tables = positions.iter().enumerate().map(|(number, &at)| Table::new(spec, at, number)).collect();
        let graphs = TableGraphs { spec: spec.clone(), positions };
        let options = session.options().clone().passes(onnxfit_graph::Pass::PIPELINE);
        let (indices, step) = (graphs.program(TableGraphs::indices), graphs.program(TableGraphs::step));
        Self { graphs, tables, session: Session::new(options), indices, step }
    }

    /// Assigns the slots for a step on these inputs. Gives the further inputs that stand for its lookups' indices.
    fn assign(&mut self, inputs: &Given) -> Result<NamedTensors> {
        self.tables.iter_mut().for_each(Table::forget_slots);
        let mut slots = Vec::new();
        for (name, indices) in self.session.run(&self.indices, inputs)?.iter() {
            let table = table_of_lookup(name).expect("each output is a lookup");
            slots.push((name.to_owned(), self.tables[table].slots_of(indices)?));
        }
        Ok(slots)
    }
}

fn joined<'a>(inputs: &Given<'a>, more: &'a NamedTensors) -> Vec<(&'a str, &'a Tensor)> {
    inputs.iter().copied().chain(more.iter().map(|(name, tensor)| (name.as_str(), tensor))).collect()
}

struct Table {
    number: usize,
    shape: Vec<usize>,
    width: usize,
    /// The names of the whole table and of its optimizer state, then those of the parameters that hold their slots.
    names: Vec<String>,
    /// The row in each slot.
    used: Vec<usize>,
    /// The slot of each row.
    slots: Vec<usize>,
    /// How many indices this step has, repeats included.
    lookups: usize,
}

impl Table {
    fn new(spec: &StepSpec, at: usize, number: usize) -> Self {
        let (name, ty) = &spec.trained[at];
        let mut names = [vec![name.clone()], spec.optimizer.state_names(name)].concat();
        names.extend((0..names.len()).map(|part| rows_name(number, part)));
        let (rows, shape) = (ty.shape[0], ty.shape.clone());
        Self {
            number,
            shape,
            width: ty.count() / rows,
            names,
            used: Vec::new(),
            slots: vec![NO_SLOT; rows],
            lookups: 0,
        }
    }

    fn forget_slots(&mut self) {
        self.used.drain(..).for_each(|row| self.slots[row] = NO_SLOT);
        self.lookups = 0;
    }

    /// Gives each row that `indices` name a slot, and the indices with those slots in their place.
    fn slots_of(&mut self, indices: &Tensor) -> Result<Tensor> {
        let (mut values, size) = (indices.to_vec::<i64>(), self.slots.len() as i64);
        self.lookups += values.len();
        for index in &mut values {
            if !(-size..size).contains(index) {
                let name = &self.names[0];
                return Err(Error::input(format!("the index {index} is out of range for the {size} rows of `{name}`")));
            }
            let row = index.rem_euclid(size) as usize;
            if self.slots[row] == NO_SLOT {
                self.slots[row] = self.used.len();
                self.used.push(row);
            }
            *index = self.slots[row] as i64;
        }
        // In the same type, they reach the same kernel as in a dense step, and so give the same bits.
        Ok(Tensor::new(indices.shape(), values)?.cast(indices.dtype()))
    }

    /// Gives the parameters that hold the slots room for so many, and the input that says which row is in each.
    fn make_room(&self, store: &mut Parameters, room: usize) -> Result<(String, Tensor)> {
        let ty = TensorType::new(DType::F32, [&[room], &self.shape[1..]].concat());
        for name in &self.names[self.names.len() / 2..] {
            if store.ty(name) != Some(&ty) {
                store.insert_zeros(name, ty.clone())?;
            }
        }
        // A spare slot gets a gradient of zero, so it may stand for any row.
        let row = |slot: usize| self.used.get(slot).map_or(0, |&row| row as i64);
        Ok((row_numbers_name(self.number), Tensor::from_fn([room], row)))
    }

    /// Calls `copy` with each used row of the whole table and with its slot, for each part from `first_part` on.
    fn each_row(&self, store: &mut Parameters, first_part: usize, copy: fn(&mut [f32], &mut [f32])) -> Result<()> {
        let (mut flats, width) = (store.flats_mut(&self.names)?, self.width);
        let (wholes, parts) = flats.split_at_mut(self.names.len() / 2);
        for (whole, slots) in wholes.iter_mut().zip(parts).skip(first_part) {
            for (slot, &row) in slots.chunks_mut(width).zip(&self.used) {
                copy(&mut whole[row * width..][..width], slot);
            }
        }
        Ok(())
    }

    fn gather(&self, store: &mut Parameters, first_part: usize) -> Result<()> {
        self.each_row(store, first_part, |row, slot| slot.copy_from_slice(row))
    }

    fn scatter(&self, store: &mut Parameters, first_part: usize) -> Result<()> {
        self.each_row(store, first_part, |row, slot| row.copy_from_slice(slot))
    }
}
