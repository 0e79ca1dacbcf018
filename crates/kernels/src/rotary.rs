//! Rotary position embeddings.

use crate::buffer::Shared;
use crate::simd::{each_vector, multiversion};
use crate::{Cpu, GRAIN, StridedRows};

/// Sets each row of `y`, which is dense, to `x * cos + concat(-high, low) * sin`, where `low` and `high` are the halves
/// of the row of `x`. No size may be zero, and the last is even.
pub fn rotary(cpu: &mut Cpu, shape: [usize; 4], operands: [StridedRows<f32>; 3], y: &mut [f32]) {
    let [outer, middle, inner, width] = shape;
    operands.iter().for_each(|operand| operand.check(shape));
    assert_eq!(y.len(), outer * middle * inner * width);
    let (isa, y) = (cpu.isa(), Shared::new(y));
    cpu.run_ranges(outer * middle, GRAIN / (inner * width), |planes, _| {
        for plane in planes {
            let starts = operands.map(|operand| operand.row([plane / middle, plane % middle, 0]));
            let strides = operands.map(|operand| operand.strides[2]);
            // SAFETY: the lengths were checked, and each task has its own planes.
            unsafe { rotate(isa, starts, strides, inner, width / 2, y.at(plane * inner * width)) }
        }
    });
}

multiversion! {
    /// # Safety
    /// The operands and `y` hold so many rows.
    unsafe fn rotate<V>(starts: [*const f32; 3], strides: [usize; 3], rows: usize, half: usize, y: *mut f32) {
        for row in 0..rows {
            let ([x, cos, sin], y) = ([0, 1, 2].map(|at| starts[at].add(row * strides[at])), y.add(2 * row * half));
            each_vector!(V, half, |at, lanes| {
                let (low, high, far) = (V::load(x.add(at), lanes), V::load(x.add(half + at), lanes), half + at);
                (low * V::load(cos.add(at), lanes) - high * V::load(sin.add(at), lanes)).store(y.add(at), lanes);
                (high * V::load(cos.add(far), lanes) + low * V::load(sin.add(far), lanes)).store(y.add(far), lanes);
            });
        }
    }
}
