//! One seeded random training step, and its comparison with the reference interpreter. The GPU's tests use it too.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::ops::RangeInclusive;

use onnxfit_graph::{
    Builder, Graph, Op, Optimizer, RandomStream, Result, UpdateRule, Value, clip_grad_norm, copy_node, gradients,
    skip_unless_finite,
};
use onnxfit_runtime::memory::{MemoryBudget, MemoryLimit};
use onnxfit_runtime::{Program, Session};
use onnxfit_tensor::{DType, Tensor, borrowed};

type Named = Vec<(String, Tensor)>;

/// A graph under construction, with random values for its leaves.
pub struct Case {
    pub b: Builder,
    stream: RandomStream,
    drawn: Cell<u64>,
    inputs: RefCell<Vec<(String, Tensor)>>,
    parameters: RefCell<Vec<(String, Tensor)>>,
}

impl Case {
    fn uniform(&self) -> f32 {
        self.stream.uniform(self.drawn.replace(self.drawn.get() + 1))
    }

    pub fn int(&self, range: RangeInclusive<usize>) -> usize {
        range.start() + (self.uniform() * (range.end() + 1 - range.start()) as f32) as usize
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.int(0..=choices.len() - 1)]
    }

    pub fn coin(&self) -> bool {
        self.uniform() < 0.5
    }

    pub fn permutation(&self, len: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..len).collect();
        (1..len).for_each(|last| order.swap(last, self.int(0..=last)));
        order
    }

    /// Multiples of 1/16, whose sums and products are exact, so that no ReLU or maximum turns on a rounding error.
    pub fn tensor(&self, shape: &[usize]) -> Tensor {
        Tensor::from_fn(shape, |_| (self.uniform() * 33.0).floor() / 16.0 - 1.0)
    }

    pub fn feed(&self, tensor: Tensor) -> Result<Value> {
        let name = format!("input{}", self.inputs.borrow().len());
        let value = self.b.input(&name, tensor.ty());
        self.inputs.borrow_mut().push((name, tensor));
        value
    }

    /// An input, whose gradient is checked.
    pub fn input(&self, shape: &[usize]) -> Result<Value> {
        self.feed(self.tensor(shape))
    }

    /// A parameter, which is trained.
    pub fn weight(&self, shape: &[usize]) -> Result<Value> {
        let (name, tensor) = (format!("weight{}", self.parameters.borrow().len()), self.tensor(shape));
        let value = self.b.parameter(&name, tensor.ty());
        self.parameters.borrow_mut().push((name, tensor));
        value
    }

    /// Mostly a parameter, but sometimes an input, a constant or something computed, which cannot stay packed.
    pub fn any_weight(&self, shape: &[usize]) -> Result<Value> {
        match self.int(0..=7) {
            0 => self.input(shape),
            1 => Ok(self.b.constant(self.tensor(shape))),
            2 => self.b.neg(self.weight(shape)?),
            _ => self.weight(shape),
        }
    }

    /// Adds the backward pass from `y`, and one of the ways in which gradients are used.
    fn train(&self, y: Value) -> Result<()> {
        let b = &self.b;
        let floats =
            |list: Vec<Value>| list.into_iter().filter(|&value| b.dtype(value) == DType::F32).collect::<Vec<_>>();
        let inputs = floats(b.with_graph(|graph| graph.inputs().map(|(_, value)| value).collect()));
        let weights = floats(b.with_graph(|graph| graph.parameters().map(|(_, value)| value).collect()));
        b.output("y", y)?;
        let loss = b.sum_all(b.mul(y, self.input(&b.shape(y))?)?)?;
        let found = gradients(b, loss, &[&inputs[..], &weights].concat())?;
        for (index, gradient) in found[..inputs.len()].iter().flatten().enumerate() {
            b.output(&format!("input gradient {index}"), *gradient)?;
        }
        let pairs: Vec<_> = weights.iter().zip(&found[inputs.len()..]).filter_map(|(&w, g)| Some((w, (*g)?))).collect();
        let state = |name: String, like: Value| {
            self.parameters.borrow_mut().push((name.clone(), Tensor::from_fn(b.shape(like), |_| 0.5 + self.uniform())));
            b.parameter(&name, b.ty(like))
        };
        match self.int(0..=4) {
            0 => pairs.iter().try_for_each(|(weight, gradient)| b.output(&format!("gradient of {weight}"), *gradient)),
            1 => pairs.iter().try_for_each(|&(weight, gradient)| {
                let name = format!("sum for {weight}");
                b.update(&name, b.add(state(name.clone(), weight)?, gradient)?)
            }),
            _ => {
                use UpdateRule::*;
                let (nesterov, decoupled) = (self.coin(), self.coin());
                let rule = self.pick(&[Sgd, Momentum { nesterov }, Adam { decoupled }, Adagrad, RmsProp]);
                let (mut optimizer, has_diverged) = (Optimizer::new(rule, 0.25), self.int(0..=19) == 0);
                optimizer.weight_decay = self.pick(&[0.0, 0.1]);
                for &(weight, _) in &pairs {
                    let Op::Parameter(name) = b.producer(weight).op else { unreachable!() };
                    optimizer.state_names(&name).into_iter().try_for_each(|name| state(name, weight).map(drop))?;
                }
                let hyper = self.feed(optimizer.hyper(2, DType::F32))?;
                let hyper = if has_diverged {
                    skip_unless_finite(b, hyper, self.feed(Tensor::scalar(f32::NAN))?)?
                } else {
                    hyper
                };
                let (weights, mut found): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
                if self.int(0..=3) == 0 {
                    found = clip_grad_norm(b, &found, b.scalar(DType::F32, 2.0))?.0;
                }
                optimizer.apply(b, hyper, &Vec::from_iter(weights.into_iter().zip(found))).map(drop)
            }
        }
    }
}

/// A program that always builds `graph`.
fn program_of(graph: Graph) -> Program {
    Program::new(move |b, _| {
        let mut renamed = std::collections::HashMap::new();
        for node in graph.nodes() {
            let inputs = Vec::from_iter(node.inputs.iter().map(|input| renamed[input]));
            renamed.extend(node.outputs.iter().copied().zip(copy_node(b, &graph, node, &inputs)?));
        }
        graph.outputs().iter().try_for_each(|(name, value)| b.output(name, renamed[value]))?;
        Ok(graph.updates().iter().try_for_each(|(name, value)| b.update(name, renamed[value]))?)
    })
}

/// A finished case.
pub struct Trial {
    seed: i64,
    graph: Graph,
    program: Program,
    inputs: Named,
    parameters: Named,
}

impl Trial {
    /// `build` gives the forward result.
    pub fn new(seed: i64, build: impl Fn(&Case) -> Result<Value>) -> Self {
        let (inputs, parameters) = Default::default();
        let case =
            Case { b: Builder::new(), stream: RandomStream::new(seed, 0), drawn: Cell::new(0), inputs, parameters };
        case.train(build(&case).unwrap()).unwrap();
        let (graph, inputs, parameters) = (case.b.finish(), case.inputs.take(), case.parameters.take());
        Self { seed, program: program_of(graph.clone()), graph, inputs, parameters }
    }

    /// The outputs and the new parameters. A `tight` budget is set to the least that the session can do with.
    pub fn run(&self, session: &mut Session, tight: Option<&MemoryBudget>) -> Named {
        self.parameters.iter().for_each(|(name, tensor)| session.parameters_mut().insert(name, tensor).unwrap());
        let inputs = borrowed(&self.inputs);
        if let Some(budget) = tight {
            let least = session.footprint(&self.program, &inputs, 0).unwrap().bytes;
            budget.settle(MemoryLimit { bytes: Some(least), processes: 1, advice: "" }, 0);
        }
        let outputs = session.run(&self.program, &inputs).unwrap_or_else(|error| panic!("seed {}: {error}", self.seed));
        let mut results: Named = outputs.iter().map(|(name, tensor)| (name.to_owned(), tensor.clone())).collect();
        results.extend(self.parameters.iter().map(|(name, _)| (name.clone(), session.parameters().get(name).unwrap())));
        results
    }

    /// Panics unless what a device `got` is near what was `expected`, and its `repeats` have the same bits.
    pub fn compare(&self, device: impl Display, expected: &Named, got: &Named, repeats: &[Named]) {
        for (index, (name, tensor)) in expected.iter().enumerate() {
            let fault = difference(&got[index].1, tensor).or_else(|| {
                let same_bits = repeats.iter().all(|other| other[index].1.bytes() == got[index].1.bytes());
                (!same_bits).then(|| "threads or recomputation changed it".to_owned())
            });
            let Self { seed, graph, .. } = self;
            assert!(fault.is_none(), "seed {seed} on {device}, `{name}`: {}\n{graph}", fault.unwrap_or_default());
        }
    }
}

fn difference(got: &Tensor, expected: &Tensor) -> Option<String> {
    if got.ty() != expected.ty() {
        return Some(format!("got {}, expected {}", got.ty(), expected.ty()));
    }
    if !got.dtype().is_float() {
        let (got, expected) = (got.to_vec::<i64>(), expected.to_vec::<i64>());
        let at = (0..got.len()).find(|&at| got[at] != expected[at])?;
        return Some(format!("element {at} is {}, expected {}", got[at], expected[at]));
    }
    let (got, expected) = (got.to_vec::<f64>(), expected.to_vec::<f64>());
    let scale = expected.iter().filter(|value| value.is_finite()).fold(1.0, |scale, value| value.abs().max(scale));
    let agree = |a: f64, b: f64| a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= 2e-5 * scale;
    let at = (0..got.len()).find(|&at| !agree(got[at], expected[at]))?;
    Some(format!("element {at} is {}, expected {}", got[at], expected[at]))
}
