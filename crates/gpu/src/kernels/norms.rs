//! Batch normalisation. Each channel is a line of a fold, whose parts then go over their own rows again.

use onnxfit_graph::Unary;
use onnxfit_schedule::{Epilogue, NormShape};
use onnxfit_tensor::DType;

use super::Generator;
use super::fold::{Accumulator, Finish, Fold};
use crate::wgsl::{Task, number};

impl Generator<'_> {
    pub(super) fn batch_norm(&mut self, NormShape { rows, channels, eps }: NormShape, epilogue: Epilogue) {
        let apply = |g: &Generator, task: &mut Task, fold: &Fold| {
            g.bind(task, &["x", "scale"], &["result", "means", "variances"]);
            g.define_finish(task.float("eps", eps), epilogue);
            "let variance = total.z / f32(terms);
            if is_first_lane & (part == 0u) { set_means(line, total.y); set_variances(line, variance); }
            let factor = scale(line) / float_sqrt(variance + eps());\n"
                .to_owned()
                + &fold.each("let i = k * lines + line; finish(i, line, (x(i) - total.y) * factor);")
        };
        let (fold, task) = (Fold::new(channels, rows, false), self.task(&["x"], &[]));
        self.fold(
            fold,
            &Accumulator::moments(),
            task,
            "vec3f(1.0, x(k * lines + line), 0.0)",
            Finish::Everywhere(&apply),
        );
    }

    pub(super) fn batch_norm_gradient(
        &mut self,
        NormShape { rows, channels, eps }: NormShape,
        activation: Option<Unary>,
    ) {
        // The activation's slope comes from the norm's result, which is worked out again.
        let before = "(x(i) - means(channel)) * factor(channel) + bias(channel)";
        let rule = activation.and_then(Unary::gradient_rule);
        let slope = rule.map_or("dy(i)".into(), |rule| number::binary(rule, DType::F32, "dy(i)", before));
        let define = |g: &Generator, task: &mut Task| {
            g.bind(task, &["dy", "x", "scale", "means", "variances", "bias"], &[]);
            task.float("eps", eps)
                .function("fn deviation(channel: u32) -> f32 { return float_sqrt(variances(channel) + eps()); }")
                .function("fn factor(channel: u32) -> f32 { return scale(channel) / deviation(channel); }")
                .function(format!("fn slope(i: u32, channel: u32) -> f32 {{ return {slope}; }}"));
        };
        let apply = |g: &Generator, task: &mut Task, fold: &Fold| {
            define(g, task);
            g.bind(task, &[], &["dx", "dscale", "dbias"]);
            "let along_x = total.y / deviation(line);
            if is_first_lane & (part == 0u) { set_dscale(line, along_x); set_dbias(line, total.x); }
            let level = total.x / f32(terms);
            let tilt = along_x / deviation(line) / f32(terms);
            let gain = factor(line);
            let mean = means(line);\n"
                .to_owned()
                + &fold.each(
                    "let i = k * lines + line; set_dx(i, gain * (slope(i, line) - level - (x(i) - mean) * tilt));",
                )
        };
        let mut task = Task::default();
        define(self, &mut task);
        let term = "slope(k * lines + line, line) * vec2f(1.0, x(k * lines + line) - means(line))";
        self.fold(Fold::new(channels, rows, false), &Accumulator::pair(), task, term, Finish::Everywhere(&apply));
    }
}
