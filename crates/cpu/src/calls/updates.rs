//! The optimizers' steps.

use onnxfit_graph::{UpdateRule, hyper};
use onnxfit_kernels::{CatchUp, Hyper, Rule, Update};

use super::{Planned, infallible};
use crate::frame::Frame;

pub(super) fn update(rule: UpdateRule, is_scaled: bool) -> Planned {
    infallible(0, move |cpu, frame| {
        let mut update = update_of(rule, frame.read(1), frame);
        update.hyper.gradient_scale = is_scaled.then(|| frame.read(2)[0]);
        update.run(cpu, frame.read(0));
    })
}

pub(super) fn catch_up(rule: UpdateRule) -> Planned {
    let rule = rule_of(rule);
    infallible(0, move |cpu, frame| {
        let history = Vec::from_iter(frame.read(2).chunks(hyper::COUNT).map(hyper_of).take_while(|hyper| !hyper.skips));
        let [first, second] = [1, 2].map(|state| if state <= rule.states() { frame.read(2 + state) } else { &[][..] });
        CatchUp { rule, history: &history, since: frame.read(1) }.run(
            cpu,
            [frame.read(0), first, second],
            written(rule, frame),
        );
    })
}

/// The update whose weight and state are the frame's first writes.
pub(super) fn update_of<'a>(rule: UpdateRule, hyper: &[f32], frame: &Frame<'a>) -> Update<'a> {
    let rule = rule_of(rule);
    let [weight, state @ ..] = written(rule, frame);
    Update { rule, hyper: hyper_of(hyper), weight, state }
}

fn written<'a>(rule: Rule, frame: &Frame<'a>) -> [&'a mut [f32]; 3] {
    [0, 1, 2].map(|at| if at <= rule.states() { frame.write(at) } else { &mut [] })
}

fn rule_of(rule: UpdateRule) -> Rule {
    match rule {
        UpdateRule::Sgd => Rule::Sgd,
        UpdateRule::Momentum { nesterov } => Rule::Momentum { nesterov },
        UpdateRule::Adam { decoupled } => Rule::Adam { decoupled },
        UpdateRule::Adagrad => Rule::Adagrad,
        UpdateRule::RmsProp => Rule::RmsProp,
    }
}

fn hyper_of(slots: &[f32]) -> Hyper {
    Hyper {
        skips: slots[hyper::SKIP] != 0.0,
        lr: slots[hyper::LR],
        weight_decay: slots[hyper::WEIGHT_DECAY],
        betas: [slots[hyper::BETA1], slots[hyper::BETA2]],
        complements: [slots[hyper::ONE_MINUS_BETA1], slots[hyper::ONE_MINUS_BETA2]],
        corrections: [slots[hyper::BIAS_CORRECTION1], slots[hyper::BIAS_CORRECTION2]],
        eps: slots[hyper::EPS],
        gradient_scale: None,
    }
}
