//! The graph: static-shape SSA, in topological order.

use std::fmt;
use std::sync::Arc;

use onnxfit_tensor::{DType, TensorType};

use crate::{Error, Op, Problem};

/// One output of one node. It means something only in the graph or builder that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(usize);

impl Value {
    /// A dense index below [`Graph::value_count`], for tables with an entry per value.
    pub fn index(self) -> usize {
        self.0
    }
}

/// One operation.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// Its operands, all made by earlier nodes.
    pub inputs: Vec<Value>,
    /// Its results.
    pub outputs: Vec<Value>,
    /// The ONNX node or the scope that it came from. Many nodes can share a name.
    pub name: Arc<str>,
}

/// A pure function from inputs and parameters to outputs and new values of parameters.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    nodes: Vec<Node>,
    types: Vec<TensorType>,
    producers: Vec<usize>,
    pub(crate) outputs: Vec<(String, Value)>,
    pub(crate) updates: Vec<(String, Value)>,
}

impl Graph {
    /// The nodes, each after those that it reads.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The number of values.
    pub fn value_count(&self) -> usize {
        self.types.len()
    }

    /// The type of a value.
    pub fn ty(&self, value: Value) -> &TensorType {
        &self.types[value.0]
    }

    /// The shape of a value.
    pub fn shape(&self, value: Value) -> &[usize] {
        &self.ty(value).shape
    }

    /// The element type of a value.
    pub fn dtype(&self, value: Value) -> DType {
        self.ty(value).dtype
    }

    /// The types of several values.
    pub fn types(&self, values: &[Value]) -> Vec<TensorType> {
        values.iter().map(|&value| self.ty(value).clone()).collect()
    }

    /// The position in [`nodes`](Self::nodes) of the node that makes a value.
    pub fn producer_index(&self, value: Value) -> usize {
        self.producers[value.0]
    }

    /// The node that makes a value.
    pub fn producer(&self, value: Value) -> &Node {
        &self.nodes[self.producer_index(value)]
    }

    /// The inputs, by name.
    pub fn inputs(&self) -> impl Iterator<Item = (&str, Value)> {
        self.nodes.iter().filter_map(|node| match &node.op {
            Op::Input(name) => Some((name.as_str(), node.outputs[0])),
            _ => None,
        })
    }

    /// The parameters that are read or updated, by name.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, Value)> {
        self.nodes.iter().filter_map(|node| match &node.op {
            Op::Parameter(name) => Some((name.as_str(), node.outputs[0])),
            _ => None,
        })
    }

    /// The outputs, by name.
    pub fn outputs(&self) -> &[(String, Value)] {
        &self.outputs
    }

    /// The values that parameters hold after a run. Every node reads the values from before it.
    pub fn updates(&self) -> &[(String, Value)] {
        &self.updates
    }

    /// The values that outlive a run: outputs, then updates.
    pub fn results(&self) -> impl Iterator<Item = Value> {
        self.outputs.iter().chain(&self.updates).map(|&(_, value)| value)
    }

    /// The multiplications and additions of a product or a convolution, as it is defined. Other nodes count none.
    pub fn flops(&self, node: &Node) -> f64 {
        let (result, inputs) = (node.outputs[0], &node.inputs);
        let filter = |weights: Value| self.shape(weights)[1..].iter().product();
        let (results, terms): (Value, usize) = match node.op {
            Op::MatMul => (result, self.shape(inputs[0]).last().copied().unwrap_or(0)),
            Op::Attention(_) | Op::AttentionGrad(_) => {
                let backward = usize::from(matches!(node.op, Op::AttentionGrad(_)));
                let (key, value) = (self.shape(inputs[backward + 1]), self.shape(inputs[backward + 2]));
                let rows: usize = self.shape(result)[..3].iter().product();
                return 2.0 * (1 + backward) as f64 * rows as f64 * key[2] as f64 * (key[3] + value[3]) as f64;
            }
            Op::LinearCrossEntropy { .. } => (result, self.ty(inputs[1]).count()),
            Op::LinearCrossEntropyGrad { wanted: [hidden, weights, _], .. } => {
                (result, (1 + usize::from(hidden) + usize::from(weights)) * self.ty(inputs[2]).count())
            }
            Op::Conv(_) => (result, filter(inputs[1])),
            Op::ConvGradInput { .. } => (inputs[0], filter(inputs[1])),
            Op::ConvGradWeight(_) => (inputs[1], filter(result)),
            _ => return 0.0,
        };
        2.0 * self.ty(results).count() as f64 * terms as f64
    }

    /// How often each value is read, by [`Value::index`]. Being an output or an update counts as a read.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.value_count()];
        for value in self.nodes.iter().flat_map(|node| node.inputs.iter().copied()).chain(self.results()) {
            counts[value.0] += 1;
        }
        counts
    }

    /// By node: whether any of `values` depends on it.
    pub(crate) fn needed_by(&self, values: impl IntoIterator<Item = Value>) -> Vec<bool> {
        let mut needed = vec![false; self.nodes.len()];
        values.into_iter().for_each(|value| needed[self.producer_index(value)] = true);
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if needed[index] {
                node.inputs.iter().for_each(|&input| needed[self.producer_index(input)] = true);
            }
        }
        needed
    }

    /// As [`use_counts`](Self::use_counts), less the reads of dead nodes. `also` counts as one more result.
    pub(crate) fn live_use_counts(&self, also: Option<Value>) -> Vec<usize> {
        let (mut counts, needed) = (vec![0; self.value_count()], self.needed_by(self.results().chain(also)));
        let live = self.nodes.iter().zip(needed).filter(|(_, needed)| *needed);
        for value in live.flat_map(|(node, _)| node.inputs.iter().copied()).chain(self.results()).chain(also) {
            counts[value.0] += 1;
        }
        counts
    }

    /// An error that names `node` and the types of its inputs.
    pub fn error_at(&self, node: &Node, problem: Problem) -> Error {
        Error::node(&node.name, node.op.name(), self.types(&node.inputs), problem)
    }

    pub(crate) fn push(&mut self, op: Op, inputs: &[Value], types: Vec<TensorType>, name: Arc<str>) -> Vec<Value> {
        let outputs: Vec<Value> = (self.types.len()..).take(types.len()).map(Value).collect();
        self.types.extend(types);
        self.producers.resize(self.types.len(), self.nodes.len());
        self.nodes.push(Node { op, inputs: inputs.to_vec(), outputs: outputs.clone(), name });
        outputs
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for node in &self.nodes {
            let outputs: Vec<_> = node.outputs.iter().map(|&value| format!("{value}: {}", self.ty(value))).collect();
            let inputs: Vec<_> = node.inputs.iter().map(Value::to_string).collect();
            writeln!(f, "{} = {:?} ({})  # {}", outputs.join(", "), node.op, inputs.join(", "), node.name)?;
        }
        self.outputs.iter().try_for_each(|(name, value)| writeln!(f, "output {name} = {value}"))?;
        self.updates.iter().try_for_each(|(name, value)| writeln!(f, "update {name} = {value}"))
    }
}
