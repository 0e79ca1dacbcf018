//! Elementwise work on integers, which models do on positions, labels and masks.

use crate::buffer::Shared;
use crate::{Cpu, GRAIN, Operand};

const BLOCK: usize = 256;

/// A function of up to three 64-bit integers, which wrap. Truth is 1 and falsehood 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum IntegerFunction {
    Identity,
    Neg,
    Abs,
    Relu,
    Add,
    Sub,
    Mul,
    /// Rounds towards zero.
    Div,
    /// The remainder with the sign of the divisor.
    Mod,
    Max,
    Min,
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    /// The second argument where the first is true, and the third elsewhere.
    Select,
}

/// What an array holds. Floats are converted as Rust's `as` does it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Elements {
    Bool,
    I32,
    I64,
    F32,
}

/// A divisor was zero.
#[derive(Clone, Copy, Debug)]
pub struct DivisionByZero;

/// One function, planned for operands of any strides and a contiguous result.
#[allow(missing_docs)]
pub struct IntegerMap {
    pub function: IntegerFunction,
    pub operands: Vec<(Operand, Elements)>,
    pub result: Elements,
}

impl IntegerMap {
    /// Computes the result. Each slice must be aligned for its elements, and any after the operands' are ignored.
    pub fn run(&self, cpu: &mut Cpu, sources: [&[u8]; 3], out: &mut [u8]) -> Result<(), DivisionByZero> {
        use IntegerFunction::{Div, Mod};
        if let (Div | Mod, [_, (_, elements)]) = (self.function, &self.operands[..]) {
            let size = if *elements == Elements::I64 { 8 } else { 4 };
            // A broadcast divisor is dense, so these are its elements.
            if sources[1].chunks_exact(size).any(|divisor| divisor.iter().all(|&byte| byte == 0)) {
                return Err(DivisionByZero);
            }
        }
        match self.result {
            Elements::Bool => self.run_into(cpu, sources, out, |x| u8::from(x != 0)),
            Elements::I32 => self.run_into(cpu, sources, out, |x| x as i32),
            Elements::I64 => self.run_into(cpu, sources, out, |x| x),
            Elements::F32 => self.run_into(cpu, sources, out, |x| x as f64 as f32),
        }
        Ok(())
    }

    fn run_into<T: bytemuck::Pod + Send>(
        &self,
        cpu: &mut Cpu,
        sources: [&[u8]; 3],
        out: &mut [u8],
        store: impl Fn(i64) -> T + Sync,
    ) {
        use bytemuck::cast_slice;
        let out = Shared::new(bytemuck::cast_slice_mut::<u8, T>(out));
        cpu.run_ranges(out.len(), GRAIN, |range, _| {
            let mut blocks = [[0; BLOCK]; 3];
            for start in range.clone().step_by(BLOCK) {
                let len = BLOCK.min(range.end - start);
                for (((operand, elements), source), block) in self.operands.iter().zip(sources).zip(&mut blocks) {
                    let block = &mut block[..len];
                    match elements {
                        Elements::Bool => operand.gather(source, start, block, i64::from),
                        Elements::I32 => operand.gather(cast_slice::<u8, i32>(source), start, block, i64::from),
                        Elements::I64 => operand.gather(cast_slice(source), start, block, |x: i64| x),
                        Elements::F32 => operand.gather(cast_slice(source), start, block, |x: f32| x as i64),
                    }
                }
                let [first, second, third] = &mut blocks;
                apply(self.function, &mut first[..len], second, third);
                // SAFETY: the ranges are disjoint.
                unsafe { out.part(start..start + len) }.iter_mut().zip(&*first).for_each(|(out, &x)| *out = store(x));
            }
        });
    }
}

/// Replaces the first arguments with the results. No divisor is zero.
fn apply(function: IntegerFunction, first: &mut [i64], second: &[i64], third: &[i64]) {
    use IntegerFunction::*;
    fn map(first: &mut [i64], second: &[i64], function: impl Fn(i64, i64) -> i64) {
        first.iter_mut().zip(second).for_each(|(x, &y)| *x = function(*x, y));
    }
    let remainder = |x: i64, y: i64| match x.wrapping_rem(y) {
        rest if rest != 0 && (rest < 0) != (y < 0) => rest + y,
        rest => rest,
    };
    match function {
        Identity => {}
        Neg => map(first, second, |x, _| x.wrapping_neg()),
        Abs => map(first, second, |x, _| x.wrapping_abs()),
        Relu => map(first, second, |x, _| x.max(0)),
        Add => map(first, second, i64::wrapping_add),
        Sub => map(first, second, i64::wrapping_sub),
        Mul => map(first, second, i64::wrapping_mul),
        Div => map(first, second, i64::wrapping_div),
        Mod => map(first, second, remainder),
        Max => map(first, second, i64::max),
        Min => map(first, second, i64::min),
        Equal => map(first, second, |x, y| i64::from(x == y)),
        NotEqual => map(first, second, |x, y| i64::from(x != y)),
        Less => map(first, second, |x, y| i64::from(x < y)),
        LessOrEqual => map(first, second, |x, y| i64::from(x <= y)),
        Greater => map(first, second, |x, y| i64::from(x > y)),
        GreaterOrEqual => map(first, second, |x, y| i64::from(x >= y)),
        Select => first.iter_mut().zip(second).zip(third).for_each(|((x, &y), &z)| *x = if *x != 0 { y } else { z }),
    }
}
