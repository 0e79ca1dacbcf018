//! Pooling, with a thread for each result. A gradient gathers from the windows that a pixel lies in.

use onnxfit_graph::{Binary, Compare};
use onnxfit_schedule::{ConvShape, Direction, PoolKind};

use super::Generator;
use super::windows::{Backward, define_forward};
use crate::wgsl::number;

impl Generator<'_> {
    pub(super) fn pool(&mut self, kind: PoolKind, shape: &ConvShape, direction: Direction) {
        match direction {
            Direction::Forward => self.pool_forward(kind, shape),
            Direction::Backward => self.pool_backward(kind, shape),
        }
    }

    fn pool_forward(&mut self, kind: PoolKind, shape: &ConvShape) {
        let (mut task, dtype) = (self.task(&["x"], &["y", "winners"]), self.step.reads[0].ty.dtype);
        define_forward(&mut task, shape);
        let (taps, channels) = (shape.window.kernel.iter().product::<usize>(), shape.input[1]);
        let is_nan = if dtype.is_float() { " | is_nan(value)" } else { "" };
        let beats = number::compare(Compare::Greater, dtype, "value", "pooled") + is_nan;
        let (start, take) = match kind {
            PoolKind::Sum => (
                number::whole(dtype, 0),
                format!("pooled = {};", number::binary(Binary::Add, dtype, "pooled", "value")),
            ),
            PoolKind::Max => (
                number::limits(dtype)[0].clone(),
                format!("if (winner == {taps}u) | {beats} {{ pooled = value; winner = tap; }}"),
            ),
        };
        let record = if self.step.writes.len() > 1 {
            format!("set_winners(i, vec2u(winner % {taps}u, 0u));")
        } else {
            String::new()
        };
        let body = format!(
            "var pooled = {start};
            var winner = {taps}u;
            for (var tap = 0u; tap < {taps}u; tap++) {{
                let met = meet(i / {channels}u, tap);
                if met.y != 0u {{ let value = x(met.x * {channels}u + i % {channels}u); {take} }}
            }}
            set_y(i, pooled);
            {record}"
        );
        self.tasks.push(task.spread(self.step.writes[0].ty.count(), &body));
    }

    fn pool_backward(&mut self, kind: PoolKind, shape: &ConvShape) {
        let (mut task, walk) = (self.task(&["dy", "winners"], &["dx"]), Backward::new(shape));
        walk.define(&mut task);
        let ([phases, rows, turns], channels) = (walk.sizes(), shape.input[1]);
        let won = if kind == PoolKind::Max { "winners(at).x == tap_of(phase, turn).x" } else { "true" };
        let body = format!(
            "{}let row = c0; let phase = c1;
            let pixel = pixel_of(phase, row);
            if pixel.y == 0u {{ return; }}
            var sum = 0.0;
            for (var turn = 0u; turn < {turns}u; turn++) {{
                let met = meet(phase, row, turn);
                let at = met.x * {channels}u + c2;
                if met.y != 0u {{ sum += select(0.0, dy(at), {won}); }}
            }}
            set_dx(pixel.x * {channels}u + c2, sum);",
            crate::wgsl::unravel("i", &[rows, phases, channels], "c"),
        );
        self.tasks.push(task.spread(rows * phases * channels, &body));
    }
}
