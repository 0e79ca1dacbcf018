//! The optimizers' update rules.

use onnxfit_graph::UpdateRule;
use onnxfit_graph::hyper::*;

use super::Generator;
use crate::wgsl::Task;

/// A weight and its state.
const PARTS: [&str; 3] = ["weight", "first_state", "second_state"];

/// Defines `advance(parts, gradient, at)` and `skips(at)`, for the hyperparameters from position `at` of `hyper`.
fn define_rule(task: &mut Task, rule: UpdateRule) {
    let [lr, decay, beta1, beta2, eps] = [LR, WEIGHT_DECAY, BETA1, BETA2, EPS].map(slot);
    let [rest1, rest2] = [ONE_MINUS_BETA1, ONE_MINUS_BETA2].map(slot);
    let [correction1, correction2] = [BIAS_CORRECTION1, BIAS_CORRECTION2].map(slot);
    let decays = match rule {
        UpdateRule::Adam { decoupled: true } => format!("p.x *= 1.0 - {lr} * {decay};"),
        _ => format!("if {decay} != 0.0 {{ g += {decay} * p.x; }}"),
    };
    let scaled = format!("g / (sqrt(p.y) + {eps})");
    let (advances, direction) = match rule {
        UpdateRule::Sgd => (String::new(), "g".into()),
        UpdateRule::Momentum { nesterov } => {
            (format!("p.y = {beta1} * p.y + g;"), if nesterov { format!("g + {beta1} * p.y") } else { "p.y".into() })
        }
        UpdateRule::Adam { .. } => (
            format!("p.y = {beta1} * p.y + {rest1} * g; p.z = {beta2} * p.z + {rest2} * (g * g);"),
            format!("p.y / {correction1} / (sqrt(p.z / {correction2}) + {eps})"),
        ),
        UpdateRule::Adagrad => ("p.y += g * g;".into(), scaled),
        UpdateRule::RmsProp => (format!("p.y = {beta2} * p.y + {rest2} * (g * g);"), scaled),
    };
    task.function(format!("fn skips(at: u32) -> bool {{ return magnitude_bits({}) != 0u; }}", slot(SKIP)));
    task.function(format!(
        "fn advance(before: vec3f, slope: f32, at: u32) -> vec3f {{
            var p = before;
            var g = slope;
            {decays}
            {advances}
            p.x -= {lr} * ({direction});
            return p;
        }}"
    ));
}

fn slot(position: usize) -> String {
    format!("hyper(at + {position}u)")
}

/// Element `i` of the first `count` parts, whose arrays have this prefix.
fn load(prefix: &str, count: usize) -> String {
    let part = |at: usize| if at < count { format!("{prefix}{}(i)", PARTS[at]) } else { "0.0".into() };
    format!("vec3f({})", [0, 1, 2].map(part).join(", "))
}

fn store(count: usize) -> String {
    (0..count).map(|at| format!("set_{}(i, parts[{at}]);\n", PARTS[at])).collect()
}

impl Generator<'_> {
    /// Defines `update(i, gradient)`, on the step's writes. The read at `hyper` has the hyperparameters.
    pub(super) fn define_update(&self, task: &mut Task, rule: UpdateRule, hyper: usize) {
        self.bind(task.read("hyper", &self.operand(hyper)), &[], &PARTS);
        define_rule(task, rule);
        let count = self.step.writes.len();
        task.function(format!(
            "fn update(i: u32, slope: f32) {{ if !skips(0u) {{ let parts = advance({}, slope, 0u); {} }} }}",
            load("", count),
            store(count)
        ));
    }

    pub(super) fn update(&mut self, rule: UpdateRule) {
        let mut task = self.task(&["gradient"], &[]);
        self.define_update(&mut task, rule, 1);
        self.tasks.push(task.stream(self.step.writes[0].ty.count(), "update(i, gradient(i));"));
    }

    pub(super) fn catch_up(&mut self, rule: UpdateRule) {
        let mut task = self.task(&["old_weight", "since", "hyper", "old_first_state", "old_second_state"], &PARTS);
        let [elements, rows, history] = [0, 1, 2].map(|at| self.step.reads[at].ty.count());
        define_rule(task.argument("row_length", elements / rows).argument("history", history / COUNT), rule);
        let count = self.step.writes.len();
        let body = format!(
            "var parts = {};
            for (var n = 0u; n < history && !skips(n * {COUNT}u); n++) {{
                if !long_less(vec2u(n, 0u), since(i / row_length), true) {{ parts = advance(parts, 0.0, n * {COUNT}u); }}
            }}
            {}",
            load("old_", count),
            store(count)
        );
        self.tasks.push(task.spread(elements, &body));
    }
}
