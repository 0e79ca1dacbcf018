//! The optimizers' update rules.

use onnxfit_tensor::Tensor;

use super::number::Number;
use crate::UpdateRule;
use crate::hyper::*;

pub(super) fn update(rule: UpdateRule, inputs: &[&Tensor]) -> Vec<Tensor> {
    let (mut weights, gradients, hyper) = (f64::load(inputs[0]), f64::load(inputs[1]), f64::load(inputs[2]));
    if hyper[SKIP] != 0.0 {
        return inputs[..1].iter().chain(&inputs[3..]).map(|&unchanged| unchanged.clone()).collect();
    }
    let mut states: Vec<Vec<f64>> = inputs[3..].iter().map(|state| f64::load(state)).collect();
    for (index, (weight, mut gradient)) in weights.iter_mut().zip(gradients).enumerate() {
        if rule == (UpdateRule::Adam { decoupled: true }) {
            *weight *= 1.0 - hyper[LR] * hyper[WEIGHT_DECAY];
        } else if hyper[WEIGHT_DECAY] != 0.0 {
            gradient += hyper[WEIGHT_DECAY] * *weight;
        }
        let mut advance = |state: usize, kept: f64, added: f64| {
            states[state][index] = kept * states[state][index] + added;
            states[state][index]
        };
        let square = gradient * gradient;
        let direction = match rule {
            UpdateRule::Sgd => gradient,
            UpdateRule::Momentum { nesterov: false } => advance(0, hyper[BETA1], gradient),
            UpdateRule::Momentum { nesterov: true } => gradient + hyper[BETA1] * advance(0, hyper[BETA1], gradient),
            UpdateRule::Adam { .. } => {
                let mean = advance(0, hyper[BETA1], hyper[ONE_MINUS_BETA1] * gradient) / hyper[BIAS_CORRECTION1];
                let power = advance(1, hyper[BETA2], hyper[ONE_MINUS_BETA2] * square) / hyper[BIAS_CORRECTION2];
                mean / (power.sqrt() + hyper[EPS])
            }
            UpdateRule::Adagrad => gradient / (advance(0, 1.0, square).sqrt() + hyper[EPS]),
            UpdateRule::RmsProp => {
                gradient / (advance(0, hyper[BETA2], hyper[ONE_MINUS_BETA2] * square).sqrt() + hyper[EPS])
            }
        };
        *weight -= hyper[LR] * direction;
    }
    std::iter::once(&weights).chain(&states).map(|values| f64::store(values, &inputs[0].ty())).collect()
}

pub(super) fn catch_up(rule: UpdateRule, inputs: &[&Tensor]) -> Vec<Tensor> {
    let (since, history) = (inputs[1].to_vec::<i64>(), f64::load(inputs[2]));
    let (ty, zeros) = (inputs[0].ty(), Tensor::zeros(inputs[0].dtype(), inputs[0].shape()));
    let mut parts = Vec::from_iter(inputs[..1].iter().chain(&inputs[3..]).map(|&part| part.clone()));
    for (hyper, step) in history.chunks(COUNT).take_while(|hyper| hyper[SKIP] == 0.0).zip(0..) {
        let hyper = Tensor::vector(hyper.to_vec());
        let stepped = update(rule, &Vec::from_iter([&parts[0], &zeros, &hyper].into_iter().chain(&parts[1..])));
        for (part, stepped) in parts.iter_mut().zip(stepped) {
            let (old, new) = (f64::load(part), f64::load(&stepped));
            let value = |at: usize| if since[at * since.len() / old.len()] <= step { new[at] } else { old[at] };
            *part = f64::store(&Vec::from_iter((0..old.len()).map(value)), &ty);
        }
    }
    parts
}
