//! Carrying one fixed plan across nodes that need to see the data, such as If, Loop and NonZero.
//!
//! Such a node starts a *dynamic region*, which takes in the nodes after it until one of them meets something learned. The
//! region becomes a single operation that traces and interprets its nodes anew in each run. The values that leave it
//! must keep their shapes from run to run, and no gradient can cross it.

use std::collections::{HashMap, HashSet};

use onnxfit_graph::{Builder, Graph, Op, RandomStream, Value};
use onnxfit_tensor::{Tensor, TensorType};

use super::{Item, Trace, TraceOptions};
use crate::proto::NodeProto;
use crate::weights::differentiable_reads;
use crate::{Error, Model, Result};

/// The ranges of the made-up numbers with which the shapes of a region's results are found.
const TRIALS: [[f64; 2]; 2] = [[0.25, 1.0], [-3.0, 3.0]];
/// The most numbers that are made up for a trial: 2 GiB of float32, beyond which a builder evaluates nothing.
const MAX_TRIAL_ELEMENTS: usize = 1 << 29;

impl<'a> Trace<'a> {
    /// Traces these nodes, which are in order, until `wanted` has a value.
    pub(super) fn run_bridging(&self, nodes: impl Iterator<Item = &'a NodeProto>, wanted: &str) -> Result<()> {
        // For each value of a region, the node that started the region.
        let mut regions: HashMap<&str, &NodeProto> = HashMap::new();
        for node in nodes {
            let inside = Vec::from_iter(node.reads().into_iter().filter(|name| self.is_inside(name, &regions)));
            if let Some(first) = inside.first() {
                if !differentiable_reads(node).into_iter().any(|name| self.is_learned(name)) {
                    let start = regions[first];
                    regions.extend(node.writes().map(|name| (name, start)));
                    continue;
                }
                self.bridge(&inside, &regions)?;
            }
            match self.run(node) {
                Err(Error::DataDependent { .. }) => regions.extend(node.writes().map(|name| (name, node))),
                other => other?,
            }
        }
        if self.is_inside(wanted, &regions) { self.bridge(&[wanted], &regions) } else { Ok(()) }
    }

    fn is_inside(&self, name: &str, regions: &HashMap<&str, &NodeProto>) -> bool {
        regions.contains_key(name) && !self.scope.defines(name)
    }

    /// Whether a value is traced or stored, and varies smoothly with a parameter.
    fn is_learned(&self, name: &str) -> bool {
        let values = match self.scope.get(name) {
            Ok(Item::Tensor(value)) => vec![value],
            Ok(Item::Sequence(values)) => values.to_vec(),
            _ => Vec::new(),
        };
        self.scope.b.with_graph(|graph| follows_a_parameter(graph, values))
    }

    /// Gives values to `exits`, which lie in regions.
    fn bridge(&self, exits: &[&str], regions: &HashMap<&'a str, &'a NodeProto>) -> Result<()> {
        let (model, b, start) = (self.scope.model, self.scope.b, regions[exits[0]]);
        let operands = self.tensors_behind(self.inputs_of(exits, regions, NodeProto::reads))?;
        let smooth = self.tensors_behind(self.inputs_of(exits, regions, differentiable_reads))?;
        let (mut names, mut values) = (Vec::new(), Vec::new());
        for (name, value) in operands {
            let is_smooth = smooth.iter().any(|(other, _)| *other == name);
            values.push(if is_smooth { value } else { b.stop_gradient(value).map_err(|cause| self.placed(cause))? });
            names.push(name);
        }
        let options = self.scope.options();
        values.extend(options.random.into_iter().flat_map(|(key, first_sample)| [key, first_sample]));
        let region = DynamicRegion {
            model: model.clone(),
            options: TraceOptions { bridges: false, ..options.clone() }.without_updates(),
            operands: names,
            exits: exits.iter().map(|&name| name.to_owned()).collect(),
        };

        if values.iter().map(|&value| b.count(value)).sum::<usize>() > MAX_TRIAL_ELEMENTS {
            return self.run(start);
        }
        let examples = |range| Vec::from_iter(values.iter().map(|&value| example(b, value, range)));
        let mut trials = TRIALS.into_iter().filter_map(|range| region.run(&examples(range)).ok());
        let types = |tensors: Vec<Tensor>| Vec::from_iter(tensors.iter().map(Tensor::ty));
        let first = trials.next().map(types).filter(|first| trials.all(|other| types(other) == *first));
        // Running the node again tells, in the usual words, that it depends on the data.
        let Some(expected) = first else { return self.run(start) };
        let promised = expected.clone();
        let results = b.opaque(start.label(), &values, expected, move |operands| region.run_as(operands, &promised));
        for (name, value) in exits.iter().zip(results.map_err(|cause| self.placed(cause))?) {
            self.scope.define(name, value.into());
        }
        Ok(())
    }

    /// The values outside the regions that `exits` are computed from, going back along the `reads` of each node.
    fn inputs_of(
        &self,
        exits: &[&str],
        regions: &HashMap<&'a str, &'a NodeProto>,
        reads: fn(&NodeProto) -> Vec<&str>,
    ) -> Vec<&'a str> {
        let model = self.scope.model;
        let behind = |name: &str| model.producer(name).map_or(Vec::new(), reads);
        let (mut found, mut seen) = (Vec::new(), HashSet::new());
        let mut pending = Vec::from_iter(exits.iter().flat_map(|name| behind(name)));
        while let Some(name) = pending.pop() {
            match seen.insert(name) {
                true if self.is_inside(name, regions) => pending.extend(behind(name)),
                true => found.push(name),
                false => {}
            }
        }
        found
    }
}

fn follows_a_parameter(graph: &Graph, mut pending: Vec<Value>) -> bool {
    let mut seen = HashSet::new();
    while let Some(value) = pending.pop() {
        if graph.dtype(value).is_float() && seen.insert(value) {
            match &graph.producer(value).op {
                Op::Parameter(_) => return true,
                Op::StopGradient => {}
                _ => pending.extend(&graph.producer(value).inputs),
            }
        }
    }
    false
}

/// What a value is if it is constant, and else something that it could be. 0 and 1 suit indices, counts and masks.
fn example(b: &Builder, value: Value, [low, high]: [f64; 2]) -> Tensor {
    b.constant_value(value).unwrap_or_else(|| {
        let (TensorType { dtype, shape }, noise) = (b.ty(value), RandomStream::new(0, 0));
        let element = |place: usize| {
            let number = low + (high - low) * f64::from(noise.uniform(place as u64));
            if dtype.is_float() { number } else { f64::from(number > 0.0) }
        };
        Tensor::from_fn(shape, element).cast(dtype)
    })
}

struct DynamicRegion {
    model: Model,
    options: TraceOptions,
    /// The two sources of random numbers follow these, if the trace has them.
    operands: Vec<String>,
    exits: Vec<String>,
}

impl DynamicRegion {
    fn run(&self, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        let b = Builder::new();
        let values = Vec::from_iter(operands.iter().map(|tensor| b.constant(tensor.clone())));
        let random = <[Value; 2]>::try_from(&values[self.operands.len()..]).ok().map(<(Value, Value)>::from);
        let options = TraceOptions { random, ..self.options.clone() };
        let trace = self.model.trace(&b, self.operands.iter().zip(values), &options)?;
        let result = |name: &String| {
            let known = b.known_value(trace.value(name)?).map_err(|cause| trace.placed(cause))?;
            known.ok_or_else(|| self.model.invalid(format!("'{name}' cannot be computed ahead")))
        };
        self.exits.iter().map(result).collect()
    }

    fn run_as(&self, operands: &[Tensor], types: &[TensorType]) -> Result<Vec<Tensor>, String> {
        let results = self.run(operands).map_err(|error| error.to_string())?;
        match self.exits.iter().zip(&results).zip(types).find(|((_, result), ty)| result.ty() != **ty) {
            Some(((name, result), ty)) => {
                Err(format!("the shape of '{name}' depends on the data: it was {ty}, and is now {}", result.ty()))
            }
            None => Ok(results),
        }
    }
}
