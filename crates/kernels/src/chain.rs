//! Chains of elementwise functions, run a block at a time so that the values between them never leave the cache.

use std::ops::Range;

use crate::buffer::Shared;
use crate::function::{Function, PIECE, Pieces, apply};
use crate::scratch::SCRATCH_FLOATS;
use crate::simd::{LINE, STREAM_AHEAD, multiversion, prefetch};
use crate::{Cpu, GRAIN};

/// The usual length of a block, and the most.
const BLOCK: usize = 8 * PIECE;
const SLOT: usize = 24 * PIECE + LINE;
const MAX_AXES: usize = 32;

/// One function of a chain. Values are numbered: first the operands, then the results of the instructions.
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    /// What it computes.
    pub function: Function,
    /// The numbers of earlier values. Those that the function does not take are ignored.
    pub arguments: [usize; 3],
}

/// How an operand lies in memory.
#[derive(Clone, Debug)]
pub struct Operand {
    /// Lengths and strides, outermost first, with the axes that step evenly merged.
    axes: Vec<[usize; 2]>,
}

impl Operand {
    /// An operand with these strides along the chain's axes. A stride of 0 repeats it.
    pub fn new(shape: &[usize], strides: &[usize]) -> Self {
        let mut axes = vec![[1, 0]];
        for (&len, &stride) in shape.iter().zip(strides).filter(|(len, _)| **len > 1) {
            match axes.last_mut() {
                Some(outer) if outer[0] == 1 || outer[1] == len * stride => *outer = [outer[0] * len, stride],
                _ => axes.push([len, stride]),
            }
        }
        assert!(axes.len() <= MAX_AXES);
        Self { axes }
    }

    /// Fills `out` with its elements, from the `start`th on.
    #[inline(always)]
    pub(crate) fn gather<T: Copy, U: Copy>(
        &self,
        source: &[T],
        start: usize,
        mut out: &mut [U],
        convert: impl Fn(T) -> U,
    ) {
        let axes = &self.axes[..];
        let mut place = [0; MAX_AXES];
        let (mut rest, mut offset) = (start, 0);
        for (index, &[len, stride]) in place.iter_mut().zip(axes).rev() {
            (*index, rest) = (rest % len, rest / len);
            offset += *index * stride;
        }
        let last = axes.len() - 1;
        let [len, stride] = axes[last];
        while !out.is_empty() {
            let run;
            (run, out) = out.split_at_mut(out.len().min(len - place[last]));
            match stride {
                0 => run.fill(convert(source[offset])),
                1 => run.iter_mut().zip(&source[offset..]).for_each(|(out, &value)| *out = convert(value)),
                _ => {
                    run.iter_mut().enumerate().for_each(|(index, out)| *out = convert(source[offset + index * stride]))
                }
            }
            offset -= std::mem::take(&mut place[last]) * stride;
            for (index, &[len, stride]) in place.iter_mut().zip(&axes[..last]).rev() {
                if *index + 1 < len {
                    (*index, offset) = (*index + 1, offset + stride);
                    break;
                }
                offset -= std::mem::take(index) * stride;
            }
        }
    }

    /// After how many elements it starts again, if that is plain to see, and after how many it stops doing so.
    fn cycle(&self) -> Option<[usize; 2]> {
        match self.axes[..] {
            [.., [times, 0]] => Some([1, times]),
            [.., [times, 0], [len, _]] => Some([len, times * len]),
            _ => None,
        }
    }
}

/// An operand's elements.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Source<'a> {
    Floats(&'a [f32]),
    Bools(&'a [u8]),
}

/// Where a result goes.
#[allow(missing_docs)]
pub enum Target<'a> {
    Floats(&'a mut [f32]),
    Bools(&'a mut [u8]),
}

enum SharedTarget<'a> {
    Floats(Shared<'a, f32>),
    Bools(Shared<'a, u8>),
}

/// A planned chain, whose results are contiguous.
pub struct Chain {
    len: usize,
    /// The elements that are computed at a time.
    block: usize,
    operands: Vec<Operand>,
    instructions: Vec<Instruction>,
    /// For each instruction, which target takes its result, if any does.
    targets: Vec<Option<usize>>,
    /// For each instruction, the block of scratch for its result. Those of dead values are used again, to stay in the
    /// first-level cache.
    slots: Vec<usize>,
}

impl Chain {
    /// The most operands and instructions that a chain may have together.
    pub const MAX_VALUES: usize = 48;

    /// A chain over `len` elements that keeps the results of the instructions numbered `kept`, counted from 0.
    pub fn new(len: usize, operands: Vec<Operand>, instructions: Vec<Instruction>, kept: &[usize]) -> Self {
        const { assert!(Self::MAX_VALUES * SLOT <= SCRATCH_FLOATS) };
        assert!(operands.len() + instructions.len() <= Self::MAX_VALUES);
        assert!(operands.iter().all(|operand| operand.axes.iter().map(|axis| axis[0]).product::<usize>() == len));
        assert!(
            (operands.len()..).zip(&instructions).all(|(own, step)| step.arguments.iter().all(|&value| value < own))
        );
        let targets = (0..instructions.len()).map(|index| kept.iter().position(|&kept| kept == index)).collect();
        let last_read = |value: usize| instructions.iter().rposition(|step| step.arguments.contains(&value));
        let mut slots: Vec<usize> = Vec::new();
        for index in 0..instructions.len() {
            let holds_live_value = |slot: usize| {
                (0..index).any(|made| slots[made] == slot && last_read(operands.len() + made) >= Some(index))
            };
            slots.push((operands.len()..).find(|&slot| !holds_live_value(slot)).expect("slots do not run out"));
        }
        // If a block holds whole periods of a broadcast operand, the next block can use the same copy.
        let period = operands.iter().filter_map(Operand::cycle).map(|[period, _]| period).max().unwrap_or(1);
        let block = (BLOCK * 3 / 4..=SLOT)
            .step_by(PIECE)
            .filter(|block| block % period == 0)
            .min_by_key(|block| block.abs_diff(BLOCK));
        Self { len, block: block.unwrap_or(BLOCK), operands, instructions, targets, slots }
    }

    /// Runs the chain on one source for each operand, into one target for each kept result.
    pub fn run<'a>(
        &self,
        cpu: &mut Cpu,
        source: impl Fn(usize) -> Source<'a>,
        mut target: impl FnMut(usize) -> Target<'a>,
    ) {
        let sources: [_; Self::MAX_VALUES] = std::array::from_fn(|at| (at < self.operands.len()).then(|| source(at)));
        let targets: [_; Self::MAX_VALUES] = std::array::from_fn(|at| {
            self.targets.get(at).copied().flatten().map(|index| match target(index) {
                Target::Floats(values) => SharedTarget::Floats(Shared::new(values)),
                Target::Bools(values) => SharedTarget::Bools(Shared::new(values)),
            })
        });
        let isa = cpu.isa();
        // SAFETY: the scratch is the task's own and holds every slot, and the tasks' ranges are disjoint.
        cpu.run_ranges(self.len, GRAIN.next_multiple_of(self.block), |range, scratch| unsafe {
            run_range(isa, self, range, &sources, &targets, scratch.floats());
        });
    }
}

multiversion! {
    /// # Safety
    /// `slots` holds a block for each value, and nothing else touches it, or `range` of any target.
    unsafe fn run_range<V>(
        chain: &Chain, range: Range<usize>, sources: &[Option<Source>], targets: &[Option<SharedTarget>], slots: *mut f32,
    ) {
        let whole = |start: *const f32| Pieces { start: start.cast(), mask: usize::MAX };
        let slot = |number: usize, len: usize| std::slice::from_raw_parts_mut(slots.add(number * SLOT), len);
        let mut values = [whole(slots); Chain::MAX_VALUES];
        for start in range.clone().step_by(chain.block) {
            let block = start..range.end.min(start + chain.block);
            // A ragged last block goes through the scratch, where what lies beyond its end does no harm.
            let padded = block.len().next_multiple_of(PIECE);
            for (index, (operand, source)) in chain.operands.iter().zip(sources.iter().flatten()).enumerate() {
                let cycle = operand.cycle().filter(|&[period, _]| chain.block.is_multiple_of(period));
                let lasts_from = |first: usize| cycle.is_some_and(|[_, end]| first / end == (block.end - 1) / end);
                if start > range.start && lasts_from(start - chain.block) {
                    continue;
                }
                let repeats = cycle.is_some_and(|[period, _]| PIECE.is_multiple_of(period)) && lasts_from(start);
                let own = slot(index, if repeats { block.len().min(PIECE) } else { block.len() });
                match source {
                    Source::Floats(source) if matches!(operand.axes[..], [[_, 1]]) && padded == block.len() => {
                        fetch_ahead(source.as_ptr(), block.clone());
                        values[index] = whole(source[block.clone()].as_ptr());
                        continue;
                    }
                    Source::Floats(source) => operand.gather(source, start, own, |value| value),
                    Source::Bools(source) => operand.gather(source, start, own, f32::from),
                }
                values[index] = Pieces { mask: if repeats { 0 } else { usize::MAX }, ..whole(slots.add(index * SLOT)) };
            }
            for (index, (instruction, target)) in chain.instructions.iter().zip(targets).enumerate() {
                let out = match target {
                    Some(SharedTarget::Floats(target)) if padded == block.len() => {
                        fetch_ahead(target.at(0), block.clone());
                        target.part(block.clone())
                    }
                    _ => slot(chain.slots[index], padded),
                };
                let [a, b, c] = instruction.arguments;
                apply::<V>(instruction.function, [values[a], values[b], values[c]], out.as_chunks_mut().0);
                match target {
                    Some(SharedTarget::Floats(target)) if padded > block.len() => {
                        target.part(block.clone()).copy_from_slice(&out[..block.len()]);
                    }
                    Some(SharedTarget::Bools(target)) => {
                        for (to, &value) in target.part(block.clone()).iter_mut().zip(&*out) {
                            *to = u8::from(value != 0.0);
                        }
                    }
                    _ => {}
                }
                values[chain.operands.len() + index] = whole(out.as_ptr());
            }
        }
    }
}

/// Asks for a later block of an array, which then arrives while this one is computed.
#[inline(always)]
fn fetch_ahead(array: *const f32, block: Range<usize>) {
    block.step_by(LINE).for_each(|at| prefetch(array.wrapping_add(at + STREAM_AHEAD)));
}
