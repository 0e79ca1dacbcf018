//! Recurrent layers, unrolled over time.

use onnxfit_graph::{Builder, Result, Value};
use onnxfit_tensor::DType;

use super::Role::{Data, Discrete, Setting, Weight};
use super::activation::{clamp, elu, hard_sigmoid, leaky_relu, softsign, thresholded};
use super::sequence::stack;
use super::{Operator, many};
use crate::trace::Call;

pub(super) const OPERATORS: &[Operator] = &[
    many("RNN", &[Data, Weight, Weight, Weight, Discrete, Setting], |n| layer(n, &RNN))
        .with("activation_alpha activation_beta activations clip direction hidden_size layout"),
    many("GRU", &[Data, Weight, Weight, Weight, Discrete, Setting], |n| layer(n, &GRU))
        .with("activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset"),
    many("LSTM", &[Data, Weight, Weight, Weight, Discrete, Setting, Setting, Weight], |n| layer(n, &LSTM))
        .with("activation_alpha activation_beta activations clip direction hidden_size input_forget layout"),
];

const BIAS: usize = 3;
const LENGTHS: usize = 4;
const FIRST_STATE: usize = 5;
const PEEPHOLES: usize = 7;

/// What tells the three layers apart.
struct Kind {
    gates: usize,
    states: usize,
    activations: &'static [&'static str],
    /// From the input's share of the gates and the states, to the next states.
    step: fn(&Cell, Value, &[Value]) -> Result<Vec<Value>>,
}

const RNN: Kind = Kind { gates: 1, states: 1, activations: &["Tanh"], step: rnn_step };
const GRU: Kind = Kind { gates: 3, states: 1, activations: &["Sigmoid", "Tanh"], step: gru_step };
const LSTM: Kind = Kind { gates: 4, states: 2, activations: &["Sigmoid", "Tanh", "Tanh"], step: lstm_step };

type Activation<'a> = Box<dyn Fn(Value) -> Result<Value> + 'a>;

/// A function with a name in the attribute `activations`. It takes as many alphas and betas as it needs.
fn activation<'a>(
    n: &Call<'a>,
    name: &str,
    alphas: &mut dyn Iterator<Item = f64>,
    betas: &mut dyn Iterator<Item = f64>,
) -> Result<Activation<'a>> {
    type Apply = fn(&Builder, Value, f64, f64) -> Result<Value>;
    let (apply, alpha, beta): (Apply, Option<f64>, Option<f64>) = match name.to_ascii_lowercase().as_str() {
        "relu" => (|b, x, _, _| b.relu(x), None, None),
        "tanh" => (|b, x, _, _| b.tanh(x), None, None),
        "sigmoid" => (|b, x, _, _| b.sigmoid(x), None, None),
        "softsign" => (|b, x, _, _| softsign(b, x), None, None),
        "softplus" => (|b, x, _, _| b.softplus(x), None, None),
        "leakyrelu" => (|b, x, alpha, _| leaky_relu(b, x, alpha), Some(0.01), None),
        "thresholdedrelu" => (|b, x, alpha, _| thresholded(b, x, alpha), Some(1.0), None),
        "elu" => (|b, x, alpha, _| elu(b, x, alpha), Some(1.0), None),
        "hardsigmoid" => (hard_sigmoid, Some(0.2), Some(0.5)),
        "affine" => (|b, x, alpha, beta| b.add_scalar(b.mul_scalar(x, alpha)?, beta), Some(1.0), Some(0.0)),
        "scaledtanh" => {
            (|b, x, alpha, beta| b.mul_scalar(b.tanh(b.mul_scalar(x, beta)?)?, alpha), Some(1.0), Some(1.0))
        }
        _ => return Err(n.invalid(format!("the activation '{name}' is not supported"))),
    };
    let alpha = alpha.map_or(0.0, |default| alphas.next().unwrap_or(default));
    let beta = beta.map_or(0.0, |default| betas.next().unwrap_or(default));
    let b = n.b;
    Ok(Box::new(move |x| apply(b, x, alpha, beta)))
}

/// One direction of a layer.
struct Cell<'a> {
    n: &'a Call<'a>,
    hidden: usize,
    /// `[hidden, gates * hidden]`.
    recurrence: Value,
    /// `[1, gates * hidden]`, unless it has been added to the input's share.
    recurrent_bias: Option<Value>,
    peepholes: Option<Value>,
    activations: Vec<Activation<'a>>,
}

impl Cell<'_> {
    /// The columns of `count` gates, from gate `first`.
    fn gates(&self, x: Value, first: usize, count: usize) -> Result<Value> {
        self.n.b.narrow(x, 1, first * self.hidden, count * self.hidden)
    }

    fn activate(&self, function: usize, x: Value) -> Result<Value> {
        let clipped = self.n.optional_float("clip")?.map_or(Ok(x), |bound| clamp(self.n.b, x, -bound, bound))?;
        self.activations[function](clipped)
    }
}

fn rnn_step(cell: &Cell, input: Value, state: &[Value]) -> Result<Vec<Value>> {
    let b = cell.n.b;
    Ok(vec![cell.activate(0, b.add(b.matmul(state[0], cell.recurrence)?, input)?)?])
}

/// The gates are update, reset, candidate.
fn gru_step(cell: &Cell, input: Value, state: &[Value]) -> Result<Vec<Value>> {
    let (b, h) = (cell.n.b, state[0]);
    let gate =
        |recurrent, index| cell.activate(0, b.add(cell.gates(input, index, 1)?, cell.gates(recurrent, index, 1)?)?);
    let (recurrent, remembered);
    if cell.n.flag("linear_before_reset", false)? {
        let product = b.matmul(h, cell.recurrence)?;
        recurrent = cell.recurrent_bias.map_or(Ok(product), |bias| b.add(product, bias))?;
        remembered = b.mul(gate(recurrent, 1)?, cell.gates(recurrent, 2, 1)?)?;
    } else {
        recurrent = b.matmul(h, cell.gates(cell.recurrence, 0, 2)?)?;
        remembered = b.matmul(b.mul(gate(recurrent, 1)?, h)?, cell.gates(cell.recurrence, 2, 1)?)?;
    }
    let candidate = cell.activate(1, b.add(cell.gates(input, 2, 1)?, remembered)?)?;
    Ok(vec![b.add(candidate, b.mul(gate(recurrent, 0)?, b.sub(h, candidate)?)?)?])
}

/// The gates are input, output, forget, candidate.
fn lstm_step(cell: &Cell, input: Value, state: &[Value]) -> Result<Vec<Value>> {
    let b = cell.n.b;
    let sums = b.add(b.matmul(state[0], cell.recurrence)?, input)?;
    let gate = |index, memory| {
        let sum = cell.gates(sums, index, 1)?;
        cell.activate(
            0,
            cell.peepholes.map_or(Ok(sum), |peepholes| b.add(sum, b.mul(cell.gates(peepholes, index, 1)?, memory)?))?,
        )
    };
    let admit = gate(0, state[1])?;
    let keep =
        if cell.n.flag("input_forget", false)? { b.sub(b.scalar_like(admit, 1.0), admit)? } else { gate(2, state[1])? };
    let memory = b.add(b.mul(keep, state[1])?, b.mul(admit, cell.activate(1, cell.gates(sums, 3, 1)?)?)?)?;
    Ok(vec![b.mul(gate(1, memory)?, cell.activations[2](memory)?)?, memory])
}

/// Runs one direction over `[time, batch, gates * hidden]`. Gives the output at each time, then the last states.
fn unroll(cell: &Cell, kind: &Kind, inputs: Value, mut state: Vec<Value>, backwards: bool) -> Result<Vec<Value>> {
    let (n, b) = (cell.n, cell.n.b);
    let [steps, batch, _] = n.dims(inputs)?;
    let lengths =
        n.optional(LENGTHS)?.map(|lengths| b.reshape(b.cast(lengths, DType::I64)?, [batch, 1])).transpose()?;
    let mut outputs = Vec::new();
    for step in 0..steps {
        n.scope.step()?;
        let time = if backwards { steps - 1 - step } else { step };
        let next = (kind.step)(cell, b.squeeze(b.narrow(inputs, 0, time, 1)?, &[0])?, &state)?;
        let Some(lengths) = lengths else {
            outputs.push(next[0]);
            state = next;
            continue;
        };
        // Past its end, a sample gives zeros and keeps its state.
        let is_running = b.greater(lengths, b.scalar_like(lengths, time as f64))?;
        outputs.push(b.mask(is_running, next[0])?);
        state = next.iter().zip(state).map(|(&new, old)| b.select(is_running, new, old)).collect::<Result<_>>()?;
    }
    if let Some(lengths) = lengths {
        // As in onnxruntime, an empty sample ends with zeros and not with its initial state.
        let has_steps = b.greater(lengths, b.scalar_like(lengths, 0.0))?;
        state = state.into_iter().map(|last| b.mask(has_steps, last)).collect::<Result<_>>()?;
    }
    if backwards {
        outputs.reverse();
    }
    state.insert(0, stack(n, &outputs, 0)?);
    Ok(state)
}

fn layer(n: &Call, kind: &Kind) -> Result<Vec<Value>> {
    let (b, [x, weight, recurrence], batch_first) = (n.b, n.inputs()?, n.flag("layout", false)?);
    let swap_layout = |value| if batch_first { b.transpose(value, [1, 0, 2]) } else { Ok(value) };
    let x = swap_layout(x)?;
    let ([steps, batch, features], [_, _, hidden]) = (n.dims(x)?, n.dims(recurrence)?);
    n.require(steps > 0, "the sequence is empty")?;
    n.require(n.int("hidden_size", hidden as i64)? == hidden as i64, "hidden_size does not match the weights")?;
    let directions: &[bool] =
        n.choice("direction", &[("forward", &[false][..]), ("reverse", &[true]), ("bidirectional", &[false, true])])?;
    let width = kind.gates * hidden;

    let named = n.texts("activations")?;
    let list = |name| n.floats(name).map(|values| values.unwrap_or_default().iter().map(|&value| f64::from(value)));
    let (mut alphas, mut betas) = (list("activation_alpha")?, list("activation_beta")?);
    let mut results = Vec::new();
    for (direction, &backwards) in directions.iter().enumerate() {
        let part = |value, shape: &[usize]| {
            let expected = [&[directions.len()], shape].concat();
            n.require(
                b.shape(value) == expected,
                &format!("expected an input of shape {expected:?}, got {:?}", b.shape(value)),
            )?;
            b.reshape(b.narrow(value, 0, direction, 1)?, shape)
        };
        let row = |index, length| n.optional(index)?.map(|value| b.unsqueeze(part(value, &[length])?, 0)).transpose();

        let mut inputs = b.matmul(x, b.matrix_transpose(part(weight, &[width, features])?)?)?;
        let mut recurrent_bias = None;
        if let Some(biases) = row(BIAS, 2 * width)? {
            let (first, second) = (b.narrow(biases, 1, 0, width)?, b.narrow(biases, 1, width, width)?);
            recurrent_bias = n.flag("linear_before_reset", false)?.then_some(second);
            inputs = b.add(inputs, if recurrent_bias.is_some() { first } else { b.add(first, second)? })?;
        }
        let function = |(index, &default): (usize, &&str)| {
            let name = named.get(direction * kind.activations.len() + index).or(named.get(index)).unwrap_or(&default);
            activation(n, name, &mut alphas, &mut betas)
        };
        let cell = Cell {
            n,
            hidden,
            recurrence: b.matrix_transpose(part(recurrence, &[width, hidden])?)?,
            recurrent_bias,
            peepholes: row(PEEPHOLES, 3 * hidden)?,
            activations: kind.activations.iter().enumerate().map(function).collect::<Result<_>>()?,
        };
        let first_state = |index| match n.optional(FIRST_STATE + index)? {
            Some(state) => part(swap_layout(state)?, &[batch, hidden]),
            None => b.full(b.dtype(x), [batch, hidden], 0.0),
        };
        results.push(unroll(
            &cell,
            kind,
            inputs,
            (0..kind.states).map(first_state).collect::<Result<_>>()?,
            backwards,
        )?);
    }

    let joined = |output: usize, axis| stack(n, &results.iter().map(|result| result[output]).collect::<Vec<_>>(), axis);
    let y = if batch_first { b.move_axis(joined(0, 1)?, 2, 0)? } else { joined(0, 1)? };
    std::iter::once(Ok(y)).chain((1..=kind.states).map(|output| swap_layout(joined(output, 0)?))).collect()
}
