//! Optimizer steps, by PyTorch's formulas.

use crate::buffer::Shared;
use crate::simd::{each_vector, multiversion};
use crate::{Cpu, GRAIN, Isa};

/// An optimizer's formula.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Rule {
    Sgd,
    Momentum { nesterov: bool },
    Adam { decoupled: bool },
    Adagrad,
    RmsProp,
}

impl Rule {
    /// The number of tensors that it keeps for each weight.
    pub fn states(self) -> usize {
        match self {
            Self::Sgd => 0,
            Self::Momentum { .. } | Self::Adagrad | Self::RmsProp => 1,
            Self::Adam { .. } => 2,
        }
    }
}

/// The numbers of one step. Each rule reads only its own.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Hyper {
    /// Whether the step changes nothing.
    pub skips: bool,
    pub lr: f32,
    pub weight_decay: f32,
    /// The decay of the first and the second moment. The first is also SGD's momentum.
    pub betas: [f32; 2],
    /// `1 - beta`, rounded once.
    pub complements: [f32; 2],
    /// `1 - beta^step`.
    pub corrections: [f32; 2],
    pub eps: f32,
    /// What the gradient is first multiplied by.
    pub gradient_scale: Option<f32>,
}

/// One step on one tensor, in place.
#[allow(missing_docs)]
pub struct Update<'a> {
    pub rule: Rule,
    pub hyper: Hyper,
    pub weight: &'a mut [f32],
    /// As many as the rule keeps, and then empty ones.
    pub state: [&'a mut [f32]; 2],
}

impl<'a> Update<'a> {
    /// Takes the step with a gradient that lies in memory.
    pub fn run(self, cpu: &mut Cpu, gradient: &[f32]) {
        assert_eq!(gradient.len(), self.weight.len());
        let (isa, update) = (cpu.isa(), self.share());
        // SAFETY: the ranges are disjoint.
        cpu.run_ranges(gradient.len(), GRAIN, |range, _| unsafe { update.apply(isa, range.start, &gradient[range]) });
    }

    pub(crate) fn share(self) -> SharedUpdate<'a> {
        let states = self.rule.states();
        assert!(self.state[..states].iter().all(|state| state.len() == self.weight.len()));
        let Self { rule, hyper, weight, state } = self;
        SharedUpdate { rule, hyper, weight: Shared::new(weight), state: state.map(Shared::new) }
    }
}

pub(crate) struct SharedUpdate<'a> {
    rule: Rule,
    hyper: Hyper,
    weight: Shared<'a, f32>,
    state: [Shared<'a, f32>; 2],
}

impl SharedUpdate<'_> {
    /// Steps the weights from `at`.
    ///
    /// # Safety
    /// Nothing else may touch the weights that `gradient` covers, or their state.
    pub(crate) unsafe fn apply(&self, isa: Isa, at: usize, gradient: &[f32]) {
        assert!(at + gradient.len() <= self.weight.len());
        if self.hyper.skips {
            return;
        }
        let [first, second] = &self.state;
        // SAFETY: the range is in bounds of the weights and of the state that the rule uses.
        unsafe { step(isa, self.rule, &self.hyper, gradient, self.weight.at(at), first.at(at), second.at(at)) }
    }

    /// What to prefetch for a step from `at`.
    pub(crate) fn streams(&self, at: usize) -> [*const f32; 2] {
        let state = if self.rule == Rule::Sgd { &self.weight } else { &self.state[0] };
        [self.weight.at(at), state.at(at)]
    }
}

multiversion! {
    /// # Safety
    /// The weights, and the state that the rule uses, are valid for the gradient's length.
    pub(crate) unsafe fn step<V>(rule: Rule, hyper: &Hyper, gradient: &[f32], weight: *mut f32, first: *mut f32, second: *mut f32) {
        let (lr, eps, decay) = (V::splat(hyper.lr), V::splat(hyper.eps), V::splat(hyper.weight_decay));
        let (beta1, beta2) = (V::splat(hyper.betas[0]), V::splat(hyper.betas[1]));
        let (rest1, rest2) = (V::splat(hyper.complements[0]), V::splat(hyper.complements[1]));
        let scale = hyper.gradient_scale.map(|scale| V::splat(scale));
        let decoupled = rule == Rule::Adam { decoupled: true };
        let decays_gradient = !decoupled && hyper.weight_decay != 0.0;
        // One loop for each rule. `$body` gives the new weights, and `update!` changes a state.
        macro_rules! each {
            (|$w:ident, $g:ident, $at:ident, $lanes:ident| $body:expr) => {
                each_vector!(V, gradient.len(), |$at, $lanes| {
                    let ($w, $g) = (V::load(weight.add($at), $lanes), V::load(gradient.as_ptr().add($at), $lanes));
                    let $g = if let Some(scale) = scale { $g * scale } else { $g };
                    let $g = if decays_gradient { decay.mul_add($w, $g) } else { $g };
                    $body.store(weight.add($at), $lanes);
                })
            };
        }
        macro_rules! update {
            ($state:ident, $at:ident, $lanes:ident, $keep:expr, $add:expr) => {{
                let new = V::load($state.add($at), $lanes).mul_add($keep, $add);
                new.store($state.add($at), $lanes);
                new
            }};
        }
        match rule {
            Rule::Sgd => each!(|w, g, at, lanes| w - lr * g),
            Rule::Momentum { nesterov } => each!(|w, g, at, lanes| {
                let momentum = update!(first, at, lanes, beta1, g);
                w - lr * if nesterov { beta1.mul_add(momentum, g) } else { momentum }
            }),
            Rule::Adam { .. } => {
                let shrink = V::splat(if decoupled { 1.0 - hyper.lr * hyper.weight_decay } else { 1.0 });
                let size = V::splat(hyper.lr / hyper.corrections[0]);
                let unbias = V::splat(hyper.corrections[1].sqrt().recip());
                each!(|w, g, at, lanes| {
                    let mean = update!(first, at, lanes, beta1, rest1 * g);
                    let square = update!(second, at, lanes, beta2, rest2 * g * g);
                    w * shrink - size * mean / square.sqrt().mul_add(unbias, eps)
                })
            }
            Rule::Adagrad | Rule::RmsProp => {
                let (keep, rest) = if rule == Rule::Adagrad { (V::splat(1.0), V::splat(1.0)) } else { (beta2, rest2) };
                each!(|w, g, at, lanes| w - lr * g / (update!(first, at, lanes, keep, rest * g * g).sqrt() + eps))
            }
        }
    }
}
