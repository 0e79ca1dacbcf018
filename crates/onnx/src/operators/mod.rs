//! The table of operators. Each family's file holds its rows, and their lowering to primitives.

mod activation;
mod arithmetic;
mod attention;
mod control;
mod convolution;
mod creation;
mod decoders;
mod einsum;
mod first_opsets;
mod fused;
mod indexing;
mod linear;
mod ml;
mod movement;
mod normalization;
mod random;
mod recurrent;
mod reduction;
mod resize;
mod retired;
mod sampling;
mod selection;
mod sequence;
mod shape;
mod signal;
mod training;

pub use first_opsets::first_opset;

use std::collections::HashMap;
use std::sync::LazyLock;

use onnxfit_graph::{Result, Value};

use crate::node::canonical_domain;
use crate::proto::NodeProto;
use crate::trace::{Call, Item};

pub(crate) const FAMILIES: &[(&str, &[Operator])] = &[
    ("Arithmetic and logic", arithmetic::OPERATORS),
    ("Activations", activation::OPERATORS),
    ("Matrices", linear::OPERATORS),
    ("Convolution and pooling", convolution::OPERATORS),
    ("Normalisation", normalization::OPERATORS),
    ("Recurrent layers", recurrent::OPERATORS),
    ("Attention", attention::OPERATORS),
    ("Reductions", reduction::OPERATORS),
    ("Shapes", shape::OPERATORS),
    ("Slicing and joining", movement::OPERATORS),
    ("Indexing", indexing::OPERATORS),
    ("Selection", selection::OPERATORS),
    ("Resizing", resize::OPERATORS),
    ("Sampling", sampling::OPERATORS),
    ("Signals", signal::OPERATORS),
    ("Constants", creation::OPERATORS),
    ("Random numbers", random::OPERATORS),
    ("Control flow", control::OPERATORS),
    ("Sequences and optionals", sequence::OPERATORS),
    ("Losses and optimizers", training::OPERATORS),
    ("Fused by onnxruntime", fused::OPERATORS),
    ("Decoders by onnxruntime", decoders::OPERATORS),
    ("scikit-learn's pipelines", ml::OPERATORS),
    ("Retired", retired::OPERATORS),
];

/// What an operator does with one of its inputs, which decides whether a tensor stored there trains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// An operand that gradients flow to.
    Data,
    /// An operand where a layer takes its weight or bias.
    Weight,
    /// A running mean or variance.
    Statistic,
    /// A bound, an exponent, a fill value or the like, which must not train.
    Setting,
    /// A setting whose value is needed while tracing.
    Static,
    /// An operand that no gradient flows to, such as an index or a side of a comparison.
    Discrete,
    /// Only its shape or element type is read.
    Like,
}

#[derive(Clone, Copy)]
pub(crate) enum Lowering {
    One(fn(&Call) -> Result<Value>),
    Many(fn(&Call) -> Result<Vec<Value>>),
    /// For operators that deal in more than tensors, or run subgraphs.
    Items(fn(&Call) -> Result<Vec<Item>>),
}

/// One row of the table. It covers every version of the operator.
pub(crate) struct Operator {
    pub domain: &'static str,
    pub name: &'static str,
    pub inputs: &'static [Role],
    /// Whether the last input repeats.
    pub variadic: bool,
    /// The names of the attributes, between spaces.
    pub attributes: &'static str,
    pub lowering: Lowering,
}

const fn one(name: &'static str, inputs: &'static [Role], lower: fn(&Call) -> Result<Value>) -> Operator {
    Operator::new(name, inputs, Lowering::One(lower))
}

const fn many(name: &'static str, inputs: &'static [Role], lower: fn(&Call) -> Result<Vec<Value>>) -> Operator {
    Operator::new(name, inputs, Lowering::Many(lower))
}

const fn items(name: &'static str, inputs: &'static [Role], lower: fn(&Call) -> Result<Vec<Item>>) -> Operator {
    Operator::new(name, inputs, Lowering::Items(lower))
}

impl Operator {
    const fn new(name: &'static str, inputs: &'static [Role], lowering: Lowering) -> Self {
        Self { domain: "", name, inputs, variadic: false, attributes: "", lowering }
    }

    const fn with(self, attributes: &'static str) -> Self {
        Self { attributes, ..self }
    }

    const fn of(self, domain: &'static str) -> Self {
        Self { domain, ..self }
    }

    const fn variadic(self) -> Self {
        Self { variadic: true, ..self }
    }

    pub fn role(&self, input: usize) -> Role {
        self.inputs.get(input).or(self.inputs.last()).copied().unwrap_or(Role::Data)
    }
}

pub(crate) fn find(node: &NodeProto) -> Option<&'static Operator> {
    static BY_NAME: LazyLock<HashMap<&str, Vec<&Operator>>> = LazyLock::new(|| {
        let mut by_name: HashMap<_, Vec<_>> = HashMap::new();
        for operator in FAMILIES.iter().flat_map(|family| family.1) {
            by_name.entry(operator.name).or_default().push(operator);
        }
        by_name
    });
    BY_NAME
        .get(node.op_type.as_str())?
        .iter()
        .find(|operator| operator.domain == canonical_domain(&node.domain))
        .copied()
}
