//! Kernels along the last axis: softmax, cross-entropy and layer normalisation. A row stays in one workgroup.

use onnxfit_graph::{Binary, IGNORED_TARGET};
use onnxfit_tensor::DType;

use super::Generator;
use super::fold::{Accumulator, Fold};
use crate::wgsl::{Failure, Task, number};

/// The element `k` of the row of `x`.
const X: &str = "x(line * terms + k)";

fn floats(kind: Binary) -> Accumulator {
    Accumulator::of(kind, DType::F32)
}

/// Statements that give the row's `peak`, and the `sum` of its exponentials once that is taken off.
fn partition(fold: &Fold, task: &mut Task) -> String {
    fold.total(task, "peak", &floats(Binary::Max), X)
        + &fold.total(task, "sum", &floats(Binary::Add), &format!("float_exp({X} - peak)"))
}

impl Generator<'_> {
    fn rows(&self, position: usize) -> Fold {
        let view = &self.step.reads[position];
        let len = view.shape().last().copied().unwrap_or(1);
        Fold::new(view.ty.count() / len, len, true)
    }

    /// `result` is an expression of an element, `shifted` by the peak, and of the `sum`.
    pub(super) fn softmax(&mut self, result: &str) {
        let (mut task, fold) = (self.task(&["x"], &["y"]), self.rows(0));
        let body = partition(&fold, &mut task)
            + &fold.each(&format!("let shifted = {X} - peak; set_y(line * terms + k, {result});"));
        self.tasks.push(fold.task(task, &body));
    }

    /// Statements that give the row's `label`, and whether it `counts`. The labels are read after the logits.
    fn label(&mut self, task: &mut Task, logits: usize) -> String {
        task.failure = self.first_check(logits + 1, Failure::Label { classes: self.step.reads[logits].shape()[1] });
        let ignored = number::long(IGNORED_TARGET as u64);
        let check =
            task.failure.map(|_| format!("if is_first_lane & !counts & any(label != {ignored}) {{ fail(label); }}"));
        format!(
            "let label = labels(line); let counts = is_below(label, vec2u(terms, 0u));\n{}",
            check.unwrap_or_default()
        )
    }

    pub(super) fn cross_entropy(&mut self, smoothing: f64) {
        let (mut task, fold) = (self.task(&["x", "labels"], &["loss"]), self.rows(0));
        let mut body = self.label(&mut task, 0) + &partition(&fold, &mut task);
        body += "var expected = x(line * terms + select(0u, label.x, counts)) - peak;\n";
        // Without smoothing, a class that is masked with minus infinity must not give NaN.
        if smoothing > 0.0 {
            task.float("smoothing", smoothing);
            body += &fold.total(&mut task, "spread", &floats(Binary::Add), &format!("{X} - peak"));
            body += "expected = (1.0 - smoothing()) * expected + smoothing() * spread / f32(terms);\n";
        }
        body += "if is_first_lane { set_loss(line, select(0.0, float_log(sum) - expected, counts)); }";
        self.tasks.push(fold.task(task, &body));
    }

    pub(super) fn cross_entropy_gradient(&mut self, smoothing: f64) {
        let (mut task, fold) = (self.task(&["dloss", "x", "labels"], &["dx"]), self.rows(1));
        task.float("smoothing", smoothing);
        let each = format!(
            "let wanted = smoothing() / f32(terms) + select(0.0, 1.0 - smoothing(), k == label.x);
            set_dx(line * terms + k, select(0.0, dloss(line) * (float_exp({X} - peak) / sum - wanted), counts));"
        );
        let body = self.label(&mut task, 1) + &partition(&fold, &mut task) + &fold.each(&each);
        self.tasks.push(fold.task(task, &body));
    }

    pub(super) fn normalize(&mut self, eps: f64) {
        let (mut task, fold) = (self.task(&["x"], &["y", "inverses"]), self.rows(0));
        task.float("eps", eps);
        let body = fold.total(&mut task, "moments", &Accumulator::moments(), &format!("vec3f(1.0, {X}, 0.0)"))
            + "let inverse = 1.0 / float_sqrt(moments.z / f32(terms) + eps());
            if is_first_lane { set_inverses(line, inverse); }\n"
            + &fold.each(&format!("set_y(line * terms + k, ({X} - moments.y) * inverse);"));
        self.tasks.push(fold.task(task, &body));
    }

    pub(super) fn normalize_gradient(&mut self) {
        let (mut task, fold) = (self.task(&["dy", "y", "inverses"], &["dx"]), self.rows(0));
        let term = "dy(line * terms + k) * vec2f(1.0, y(line * terms + k))";
        let body = fold.total(&mut task, "sums", &Accumulator::pair(), term)
            + "let means = sums / f32(terms);\n"
            + &fold.each("let i = line * terms + k; set_dx(i, inverses(line) * (dy(i) - means.x - y(i) * means.y));");
        self.tasks.push(fold.task(task, &body));
    }
}
