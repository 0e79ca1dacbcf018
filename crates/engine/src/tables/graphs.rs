//! The graphs of a step that sees only the rows of its embedding tables that it looks up.
//!
//! One graph gives the indices of every lookup. The other reads and updates the rows that those name, and their
//! optimizer state, as small parameters of their own, with each index replaced by its row's slot among them.

use std::sync::Arc;

use onnxfit_error::{Error, Result};
use onnxfit_graph::{Builder, Graph, Node, Op, Pass, Value, clip_factor, copy_node, skip_unless_finite};
use onnxfit_runtime::{Inputs, Program};
use onnxfit_tensor::{DType, TensorType};

use crate::Scope;
use crate::computation::{Given, needs_stages};
use crate::trainer::step_graphs::{HYPER, StepSpec, gradients_or_zeros};

const PREFIX: &str = "onnxfit::table/";
/// The input that holds the hyperparameters of the steps that rows may have missed.
pub const HISTORY: &str = "onnxfit::history";

/// The parameter that holds some rows of a table (`part` 0), or of its optimizer state.
pub fn rows_name(table: usize, part: usize) -> String {
    format!("{PREFIX}{table}/part {part}")
}

/// The input that says which row is in each slot.
pub fn row_numbers_name(table: usize) -> String {
    format!("{PREFIX}{table}/rows")
}

/// The input that holds the first step of the history that each slot's row has missed.
pub fn since_name(table: usize) -> String {
    format!("{PREFIX}{table}/since")
}

/// The indices of one lookup, as an output. As an input, the slots that stand for them.
fn lookup_name(table: usize, lookup: usize) -> String {
    format!("{PREFIX}{table}/lookup {lookup}")
}

pub fn table_of_lookup(name: &str) -> Option<usize> {
    name.strip_prefix(PREFIX)?.split_once('/')?.0.parse().ok()
}

/// The loss, as a graph by itself.
fn traced(spec: &StepSpec, b: Builder, inputs: &Inputs) -> Result<Graph> {
    spec.forward(&Scope::new(&b, inputs))?;
    Ok(Pass::DeadCode.run(&b.finish())?)
}

fn looks_up<'a>(graph: &'a Graph, node: &Node) -> Option<&'a str> {
    let Op::Gather { axis: 0 } = node.op else { return None };
    if let Op::Parameter(name) = &graph.producer(node.inputs[0]).op { Some(name) } else { None }
}

/// The parameters of which the graph only looks up rows, by indices that follow from its inputs.
fn only_looked_up(graph: &Graph) -> Vec<&str> {
    let (mut uses, mut is_learnt) = (graph.use_counts(), vec![false; graph.value_count()]);
    for node in graph.nodes() {
        let learnt = matches!(node.op, Op::Parameter(_)) || node.inputs.iter().any(|input| is_learnt[input.index()]);
        node.outputs.iter().for_each(|output| is_learnt[output.index()] = learnt);
        if looks_up(graph, node).is_some() && !is_learnt[node.inputs[1].index()] {
            uses[node.inputs[0].index()] -= 1;
        }
    }
    graph.parameters().filter(|(_, value)| uses[value.index()] == 0).map(|(name, _)| name).collect()
}

/// The positions of the embedding tables among the trained parameters. `is_worthwhile` gets each one's name and type,
/// and the number of indices with which the example looks it up.
pub fn find_tables(
    spec: &StepSpec,
    example: &Given,
    is_worthwhile: impl Fn(&str, &TensorType, usize) -> bool,
) -> Result<Vec<usize>> {
    let could_be =
        |(name, ty): &(String, TensorType)| !ty.shape.is_empty() && ty.count() > 0 && is_worthwhile(name, ty, 0);
    if !spec.trained.iter().any(could_be) {
        return Ok(Vec::new());
    }
    let b = Builder::new();
    let inputs = Inputs::declare(&b, example)?;
    let graph = match traced(spec, b, &inputs) {
        Err(error) if needs_stages(&error) => return Ok(Vec::new()),
        graph => graph?,
    };
    let names = only_looked_up(&graph);
    let is_table = |&at: &usize| {
        let (name, ty) = &spec.trained[at];
        let lookups = || graph.nodes().iter().filter(|node| looks_up(&graph, node) == Some(name));
        let indices = || lookups().map(|node| graph.ty(node.inputs[1]).count()).sum();
        names.contains(&name.as_str()) && could_be(&spec.trained[at]) && is_worthwhile(name, ty, indices())
    };
    Ok((0..spec.trained.len()).filter(is_table).collect())
}

/// Builds the graphs for the tables at these positions among the trained parameters.
#[derive(Clone)]
pub struct TableGraphs {
    pub spec: Arc<StepSpec>,
    pub positions: Vec<usize>,
}

impl TableGraphs {
    pub fn program(&self, build: impl Fn(&Self, &Builder, &Inputs) -> Result<()> + Send + Sync + 'static) -> Program {
        let graphs = self.clone();
        Program::new(move |b, inputs| build(&graphs, b, inputs))
    }

    fn table_named(&self, name: &str) -> Option<usize> {
        self.positions.iter().position(|&at| self.spec.trained[at].0 == name)
    }

    /// Copies the loss into `b`. `lookup` gets each lookup's table, name and operands, and gives what stands for its result.
    fn copy_loss(
        &self,
        b: &Builder,
        inputs: &Inputs,
        lookup: impl Fn(usize, &str, &[Value]) -> Result<Value>,
    ) -> Result<(Graph, Vec<Value>)> {
        let graph = traced(&self.spec, b.clone(), inputs)?;
        let sound = only_looked_up(&graph);
        let is_read_otherwise = |name: &str| self.table_named(name).is_some() && !sound.contains(&name);
        if let Some((name, _)) = graph.parameters().find(|(name, _)| is_read_otherwise(name)) {
            return Err(Error::input(format!(
                "Hogwild needs the model to use its table `{name}` in the same way for all batches"
            )));
        }
        let mut copies: Vec<Value> = Vec::with_capacity(graph.value_count());
        let mut lookups = 0;
        for node in graph.nodes() {
            let operands = Vec::from_iter(node.inputs.iter().map(|input| copies[input.index()]));
            match looks_up(&graph, node).and_then(|name| self.table_named(name)) {
                Some(table) => {
                    lookups += 1;
                    b.set_name(node.name.clone());
                    copies.push(lookup(table, &lookup_name(table, lookups), &operands)?);
                }
                None => copies.extend(copy_node(b, &graph, node, &operands)?),
            }
        }
        Ok((graph, copies))
    }

    /// Gives the indices of every lookup. It reads no parameter.
    pub fn indices(&self, b: &Builder, inputs: &Inputs) -> Result<()> {
        let lookup = |_, name: &str, operands: &[Value]| {
            b.output(name, operands[1])?;
            Ok(b.gather(operands[0], operands[1], 0)?)
        };
        self.copy_loss(b, inputs, lookup).map(drop)
    }

    /// A table's rows and then their state, after any steps that they have missed.
    fn rows(&self, b: &Builder, inputs: &Inputs, table: usize) -> Result<Vec<Value>> {
        let (rule, whole) = (self.spec.optimizer.rule, &self.spec.trained[self.positions[table]].1);
        let slots = b.shape(inputs.get(&row_numbers_name(table))?);
        let ty = TensorType::new(DType::F32, [&slots[..], &whole.shape[1..]].concat());
        let parts = (0..=rule.state_names().len()).map(|part| b.parameter(&rows_name(table, part), ty.clone()));
        let mut parts = parts.collect::<Result<Vec<_>, _>>()?;
        let Some(history) = inputs.find(HISTORY) else { return Ok(parts) };
        parts.splice(1..1, [inputs.get(&since_name(table))?, history]);
        Ok(b.apply(Op::CatchUp(rule), &parts)?)
    }

    /// Only gives a table's rows the steps that they have missed.
    pub fn catch_up(&self, b: &Builder, inputs: &Inputs, table: usize) -> Result<()> {
        store_rows(b, table, self.rows(b, inputs, table)?)
    }

    /// Takes a step.
    pub fn step(&self, b: &Builder, inputs: &Inputs) -> Result<()> {
        let spec = &self.spec;
        let rows = (0..self.positions.len()).map(|table| self.rows(b, inputs, table)).collect::<Result<Vec<_>>>()?;
        let (graph, copies) =
            self.copy_loss(b, inputs, |table, name, _| Ok(b.gather(rows[table][0], inputs.get(name)?, 0)?))?;
        graph.updates().iter().try_for_each(|(name, value)| b.update(name, copies[value.index()]))?;
        graph.outputs().iter().try_for_each(|(name, value)| b.output(name, copies[value.index()]))?;
        let loss = copies[graph.outputs().last().expect("the loss is the last output").1.index()];
        let hyper = skip_unless_finite(b, inputs.get(HYPER)?, loss)?;

        let table_at = |at: usize| self.positions.iter().position(|&own| own == at);
        let weight = |(at, (name, ty)): (usize, &(String, TensorType))| {
            table_at(at).map_or_else(|| b.parameter(name, ty.clone()), |table| Ok(rows[table][0]))
        };
        let weights = spec.trained.iter().enumerate().map(weight).collect::<Result<Vec<_>, _>>()?;
        let mut gradients = gradients_or_zeros(b, loss, &weights)?;
        if let Some(max_norm) = spec.clip_norm {
            let mut whole = gradients.clone();
            // How a sum rounds depends on where its terms lie, so an exact norm needs each row back in its place.
            for (table, &at) in self.positions.iter().enumerate().filter(|_| inputs.find(HISTORY).is_some()) {
                let scatter = Op::GatherGrad { axis: 0, size: spec.trained[at].1.shape[0] };
                whole[at] = b.apply(scatter, &[gradients[at], inputs.get(&row_numbers_name(table))?])?[0];
            }
            let (factor, _) = clip_factor(b, &whole, b.scalar(DType::F32, max_norm))?;
            gradients = gradients.into_iter().map(|gradient| b.mul(gradient, factor)).collect::<Result<_, _>>()?;
        }
        let dense = (0..weights.len()).filter(|&at| table_at(at).is_none()).map(|at| (weights[at], gradients[at]));
        spec.step(b, hyper, &Vec::from_iter(dense))?;
        for (table, (mut operands, &at)) in rows.into_iter().zip(&self.positions).enumerate() {
            operands.splice(1..1, [gradients[at], hyper]);
            store_rows(b, table, b.apply(Op::Update(spec.optimizer.rule), &operands)?)?;
        }
        Ok(())
    }
}

fn store_rows(b: &Builder, table: usize, parts: Vec<Value>) -> Result<()> {
    Ok(parts.into_iter().enumerate().try_for_each(|(part, value)| b.update(&rows_name(table, part), value))?)
}
