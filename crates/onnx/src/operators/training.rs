//! Losses, optimizers and gradients that a model spells out itself.

use onnxfit_graph::{Op, Result, Value, unfused_gradients};
use onnxfit_tensor::{DType, Tensor};

use super::Role::{Data, Discrete, Setting};
use super::{Operator, items, many, one};
use crate::trace::{Call, Item};

const PREVIEW: &str = "ai.onnx.preview.training";

pub(super) const OPERATORS: &[Operator] = &[
    one("NegativeLogLikelihoodLoss", &[Data, Discrete, Setting], |n| likelihood_loss(n, n.input(0)?))
        .with("ignore_index reduction"),
    many("SoftmaxCrossEntropyLoss", &[Data, Discrete, Setting], cross_entropy).with("ignore_index reduction"),
    many("Adagrad", &[Setting], adagrad).variadic().of(PREVIEW).with("decay_factor epsilon norm_coefficient"),
    many("Adam", &[Setting], adam)
        .variadic()
        .of(PREVIEW)
        .with("alpha beta epsilon norm_coefficient norm_coefficient_post"),
    many("Momentum", &[Setting], momentum).variadic().of(PREVIEW).with("alpha beta mode norm_coefficient"),
    items("Gradient", &[Data], gradient).variadic().of(PREVIEW).with("xs y zs"),
];

fn likelihood_loss(n: &Call, log_probabilities: Value) -> Result<Value> {
    let (b, target) = (n.b, n.b.cast(n.input(1)?, DType::I64)?);
    let mut positions = n.shape_from(log_probabilities, 2)?;
    let classes = positions.remove(1);
    n.require(b.shape(target) == positions, &format!("the targets must have shape {positions:?}"))?;
    let counts = match n.optional_int("ignore_index")? {
        Some(ignored) => b.not_equal(target, b.constant(Tensor::scalar(ignored)))?,
        None => b.full(DType::Bool, positions, 1.0)?,
    };
    let target = b.mask(counts, target)?;
    // A gather would count a negative label from the end. Moved further down, it is out of range.
    let target =
        b.select(b.less(target, b.scalar_like(target, 0.0))?, b.add_scalar(target, -(classes as f64))?, target)?;
    let picked = b.squeeze(b.gather_elements(log_probabilities, b.unsqueeze(target, 1)?, 1)?, &[1])?;
    let weights = n.optional(2)?.map_or(Ok(b.scalar_like(picked, 1.0)), |weights| b.gather(weights, target, 0))?;
    let losses = b.mask(counts, b.neg(b.mul(picked, weights)?)?)?;
    match n.choice("reduction", &[("mean", Some(true)), ("sum", Some(false)), ("none", None)])? {
        Some(true) => b.div(b.sum_all(losses)?, b.sum_all(b.mask(counts, weights)?)?),
        Some(false) => b.sum_all(losses),
        None => Ok(losses),
    }
}

fn cross_entropy(n: &Call) -> Result<Vec<Value>> {
    let log_probabilities = n.b.log_softmax(n.input(0)?, 1)?;
    Ok(vec![likelihood_loss(n, log_probabilities)?, log_probabilities])
}

/// What an optimizer knows when it updates one tensor.
struct Step {
    rate: Value,
    count: Value,
    weight: Value,
    /// With the weight decay added.
    gradient: Value,
}

/// The inputs are the rate, the step count, then all weights, all gradients, and all of each of `STATES` states.
fn optimize<const STATES: usize>(
    n: &Call,
    update: impl Fn(Step, [Value; STATES]) -> Result<(Value, [Value; STATES])>,
) -> Result<Vec<Value>> {
    let (b, [rate, count], inputs) = (n.b, n.inputs()?, n.all_inputs()?);
    let tensors = (inputs.len() - 2) / (STATES + 2);
    n.require(inputs.len() == 2 + tensors * (STATES + 2), "each weight needs its gradient and its states")?;
    let mut outputs = vec![Vec::new(); STATES + 1];
    for tensor in 0..tensors {
        let input = |group: usize| inputs[2 + group * tensors + tensor];
        let (weight, dtype) = (input(0), b.dtype(input(0)));
        let gradient = b.add(input(1), b.mul_scalar(weight, n.float("norm_coefficient", 0.0)?)?)?;
        let step = Step { rate: b.cast(rate, dtype)?, count: b.cast(count, dtype)?, weight, gradient };
        let (weight, states) = update(step, std::array::from_fn(|state| input(2 + state)))?;
        outputs.iter_mut().zip([weight].into_iter().chain(states)).for_each(|(group, value)| group.push(value));
    }
    Ok(outputs.concat())
}

fn adagrad(n: &Call) -> Result<Vec<Value>> {
    let b = n.b;
    optimize(n, |step, [squares]| {
        let rate = b.div(step.rate, b.add_scalar(b.mul_scalar(step.count, n.float("decay_factor", 0.0)?)?, 1.0)?)?;
        let squares = b.add(squares, b.square(step.gradient)?)?;
        let change = b.div(b.mul(rate, step.gradient)?, b.add_scalar(b.sqrt(squares)?, n.float("epsilon", 1e-6)?)?)?;
        Ok((b.sub(step.weight, change)?, [squares]))
    })
}

fn adam(n: &Call) -> Result<Vec<Value>> {
    let (b, alpha, beta) = (n.b, n.float("alpha", 0.9)?, n.float("beta", 0.999)?);
    let blend = |old, new, kept: f64| b.add(b.mul_scalar(old, kept)?, b.mul_scalar(new, 1.0 - kept)?);
    optimize(n, |step, [mean, squares]| {
        let (mean, squares) = (blend(mean, step.gradient, alpha)?, blend(squares, b.square(step.gradient)?, beta)?);
        let number = |value| b.scalar_like(step.rate, value);
        let filled = |kept| b.sub(number(1.0), b.pow(number(kept), step.count)?);
        let corrected = b.div(b.mul(step.rate, b.sqrt(filled(beta)?)?)?, filled(alpha)?)?;
        let rate = b.select(b.greater(step.count, number(0.0))?, corrected, step.rate)?;
        let change = b.div(b.mul(rate, mean)?, b.add_scalar(b.sqrt(squares)?, n.float("epsilon", 1e-6)?)?)?;
        Ok((b.mul_scalar(b.sub(step.weight, change)?, 1.0 - n.float("norm_coefficient_post", 0.0)?)?, [mean, squares]))
    })
}

fn momentum(n: &Call) -> Result<Vec<Value>> {
    let b = n.b;
    let (alpha, beta) =
        (n.required("alpha", n.optional_float("alpha")?)?, n.required("beta", n.optional_float("beta")?)?);
    let looks_ahead = n.choice("mode", &[("standard", false), ("nesterov", true)])?;
    optimize(n, |step, [velocity]| {
        let number = |value| b.scalar_like(step.rate, value);
        let share = b.select(b.greater(step.count, number(0.0))?, number(beta), number(1.0))?;
        let velocity = b.add(b.mul_scalar(velocity, alpha)?, b.mul(share, step.gradient)?)?;
        let direction = if looks_ahead { b.add(step.gradient, b.mul_scalar(velocity, alpha)?)? } else { velocity };
        Ok((b.sub(step.weight, b.mul(step.rate, direction)?)?, [velocity]))
    })
}

/// Replays the main graph from the values named in `xs` and `zs`, which take this node's inputs, up to `y`.
fn gradient(n: &Call) -> Result<Vec<Item>> {
    let (b, varied) = (n.b, n.texts("xs")?);
    let names = [varied.clone(), n.texts("zs")?].concat();
    n.require(names.len() == n.items.len(), "each name in xs and zs needs one input")?;
    // A copy of its own keeps a value that is given twice from collecting both gradients.
    let copy = |x| b.op(Op::Reshape { shape: b.shape(x) }, &[x]);
    let inputs = n.all_inputs()?.into_iter().map(copy).collect::<Result<Vec<_>>>()?;
    let y = n.scope.replay(n.node.label(), names.into_iter().zip(inputs.iter().copied()), n.text("y", "")?)?;
    let found = unfused_gradients(b, n.tensor_of(&y)?, &inputs[..varied.len()])?;
    found
        .into_iter()
        .zip(inputs)
        .map(|(gradient, x)| gradient.map_or_else(|| b.full_like(x, 0.0), Ok).map(Item::Tensor))
        .collect()
}
