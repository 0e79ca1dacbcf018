//! Branches and loops. Their conditions are known while tracing, so branches are chosen and loops unrolled.

use onnxfit_graph::{Result, Value};
use onnxfit_tensor::{DType, Tensor};

use super::Role::{Data, Static};
use super::sequence::stack;
use super::{Operator, items};
use crate::ValueSpec;
use crate::proto::ValueInfoProto;
use crate::trace::{Call, Item};

/// Stops an endless loop in seconds, long before the limit on all operations would.
const MAX_ITERATIONS: usize = 1 << 14;

pub(super) const OPERATORS: &[Operator] = &[
    items("If", &[Static], branch).with("else_branch then_branch"),
    items("Loop", &[Static, Static, Data], repeat).variadic().with("body"),
    items("Scan", &[Data], scan).variadic().with(
        "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
    ),
];

fn branch(n: &Call) -> Result<Vec<Item>> {
    let condition = n.required("the condition", n.known_scalar(0)?)?;
    n.scope.run_graph(n.node.label(), n.graph(if condition { "then_branch" } else { "else_branch" })?, Vec::new())
}

fn check_iterations(n: &Call, iterations: usize) -> Result<()> {
    if iterations > MAX_ITERATIONS {
        return Err(n.invalid(format!("the loop is past the limit of {MAX_ITERATIONS} iterations")));
    }
    Ok(())
}

/// How fast a loop of known length grows the graph, so that one which cannot fit is refused before it is unrolled.
struct Pace {
    iterations: usize,
    unrolled: usize,
    /// The fewest operations of any iteration. The first may also make what the others share.
    least: usize,
}

impl Pace {
    fn new(n: &Call) -> Self {
        Self { iterations: 0, unrolled: n.scope.unrolled(), least: usize::MAX }
    }

    /// Follows each of a loop's `length` iterations.
    fn check(&mut self, n: &Call, length: usize) -> Result<()> {
        check_iterations(n, length)?;
        let before = std::mem::replace(&mut self.unrolled, n.scope.unrolled());
        (self.iterations, self.least) = (self.iterations + 1, self.least.min(self.unrolled - before));
        n.scope.expect(if self.iterations > 1 { self.least * (length - self.iterations) } else { 0 })
    }
}

pub(super) fn run_body(n: &Call, iteration: usize, inputs: Vec<Item>) -> Result<Vec<Item>> {
    check_iterations(n, iteration + 1)?;
    n.scope.run_graph(&format!("{}[{iteration}]", n.node.label()), n.graph("body")?, inputs)
}

/// The values that each scan output has had so far.
struct Histories<'a> {
    declared: &'a [ValueInfoProto],
    values: Vec<Vec<Value>>,
}

impl<'a> Histories<'a> {
    /// For the body's outputs after the first `carried`.
    fn new(n: &Call<'a>, carried: usize) -> Result<Self> {
        let declared =
            n.graph("body")?.output.get(carried..).ok_or_else(|| n.invalid("the body has too few outputs"))?;
        Ok(Self { declared, values: vec![Vec::new(); declared.len()] })
    }

    /// Takes the scan outputs off the end of the body's outputs.
    fn record(&mut self, n: &Call, outputs: &mut Vec<Item>) -> Result<()> {
        for (history, item) in self.values.iter_mut().zip(outputs.drain(outputs.len() - self.declared.len()..)) {
            history.push(n.tensor_of(&item)?);
        }
        Ok(())
    }

    fn stacked(&self, n: &Call, output: usize, axis: i64) -> Result<Item> {
        if !self.values[output].is_empty() {
            return stack(n, &self.values[output], axis).map(Item::Tensor);
        }
        // With no iteration, only the declaration says what the output would have been.
        let spec = ValueSpec::from(&self.declared[output]);
        let mut shape: Vec<usize> = spec.shape.iter().flatten().map(|dim| dim.fixed().unwrap_or(0)).collect();
        shape.insert(n.axis(axis, shape.len() + 1)?, 0);
        n.b.full(n.scope.options().computed(spec.dtype.unwrap_or(DType::F32)), shape, 0.0).map(Item::Tensor)
    }
}

fn repeat(n: &Call) -> Result<Vec<Item>> {
    let limit = n.known_scalar::<i64>(0)?.unwrap_or(i64::MAX);
    let mut goes_on = n.known_scalar(1)?.unwrap_or(true);
    let mut state = n.items.get(2..).unwrap_or_default().to_vec();
    let mut histories = Histories::new(n, 1 + state.len())?;
    let mut iteration = 0;
    let (yes, mut pace) = (n.b.constant(Tensor::scalar(true)), Pace::new(n));
    while goes_on && iteration < limit {
        let counters = [n.b.constant(Tensor::scalar(iteration)).into(), yes.into()];
        state = run_body(n, iteration as usize, counters.into_iter().chain(state).collect())?;
        histories.record(n, &mut state)?;
        let condition = state.remove(0);
        if n.optional(1)?.is_none() || matches!(condition, Item::Tensor(value) if value == yes) {
            pace.check(n, limit as usize)?;
        }
        if n.optional(1)?.is_some() {
            goes_on = n.known(n.tensor_of(&condition)?)?.to_vec::<bool>() == [true];
        }
        iteration += 1;
    }
    state.into_iter().map(Ok).chain((0..histories.values.len()).map(|output| histories.stacked(n, output, 0))).collect()
}

fn scan(n: &Call) -> Result<Vec<Item>> {
    if n.opset >= 9 {
        return scan_over(n, &n.all_inputs()?, "scan_input_directions");
    }
    // The first Scan has a batch axis in front of everything.
    n.require(n.optional(0)?.is_none(), "sequence_lens is not supported")?;
    let (b, batch) = (n.b, n.shape_from(n.input(1)?, 1)?[0]);
    n.require(batch > 0, "the batch is empty")?;
    let sample = |sample| {
        let inputs = (1..n.items.len()).map(|index| b.squeeze(b.narrow(n.input(index)?, 0, sample, 1)?, &[0]));
        scan_over(n, &inputs.collect::<Result<Vec<_>>>()?, "directions")
    };
    let samples = (0..batch).map(sample).collect::<Result<Vec<_>>>()?;
    let output = |output: usize| {
        let values = samples.iter().map(|outputs| n.tensor_of(&outputs[output])).collect::<Result<Vec<_>>>()?;
        stack(n, &values, 0).map(Item::Tensor)
    };
    (0..samples[0].len()).map(output).collect()
}

fn scan_over(n: &Call, inputs: &[Value], directions: &'static str) -> Result<Vec<Item>> {
    let b = n.b;
    let carried = inputs.len().checked_sub(n.positive("num_scan_inputs", None)?);
    let carried = carried.ok_or_else(|| n.invalid("num_scan_inputs is more than the number of inputs"))?;
    let entry =
        |name, index: usize| n.ints(name).map(|list| list.and_then(|list| list.get(index).copied()).unwrap_or(0));
    let mut scanned = Vec::new();
    for (index, &x) in inputs[carried..].iter().enumerate() {
        let axis = n.axis(entry("scan_input_axes", index)?, b.rank(x))?;
        scanned.push((b.move_axis(x, axis, 0)?, entry(directions, index)? != 0));
    }
    let steps = b.shape(scanned[0].0)[0];
    n.require(scanned.iter().all(|&(x, _)| b.shape(x)[0] == steps), "the scanned inputs differ in length")?;

    let mut state: Vec<Item> = inputs[..carried].iter().map(|&x| x.into()).collect();
    let (mut histories, mut pace) = (Histories::new(n, carried)?, Pace::new(n));
    for step in 0..steps {
        for &(x, backwards) in &scanned {
            state.push(b.squeeze(b.narrow(x, 0, if backwards { steps - 1 - step } else { step }, 1)?, &[0])?.into());
        }
        state = run_body(n, step, state)?;
        pace.check(n, steps)?;
        histories.record(n, &mut state)?;
    }
    for output in 0..histories.values.len() {
        if entry("scan_output_directions", output)? != 0 {
            histories.values[output].reverse();
        }
        state.push(histories.stacked(n, output, entry("scan_output_axes", output)?)?);
    }
    Ok(state)
}
