//! Dropping the inputs of dense layers that one elementwise step makes from values which are kept anyway.
//!
//! SwiGLU's product and a norm's scaled result are such inputs. Only the weights' gradients read them again, and they
//! are a third of what a transformer stores. Repeating the step gives the same bits.

use crate::{Buffer, BufferId, Kernel, Layer, Step, View};

/// A smaller saving is not worth the time.
const LEAST_SAVED_BYTES: usize = 192 << 20;
/// Keeping an operand for longer costs nothing to speak of if it is so many times smaller than the result.
const NEGLIGIBLE: usize = 16;
/// Nor does keeping it for so many steps more, as when the layer's other gradient has just read it for a slope.
const FEW_STEPS: usize = 2;

pub(crate) fn drop_cheap_inputs(buffers: &mut Vec<Buffer>, steps: &mut Vec<Step>, outputs: &[View]) {
    let (mut readers, mut writers) = (vec![Vec::new(); buffers.len()], vec![Vec::new(); buffers.len()]);
    for (at, step) in steps.iter().enumerate() {
        step.reads.iter().for_each(|view| readers[view.buffer.0].push(at));
        step.writes.iter().for_each(|view| writers[view.buffer.0].push(at));
    }
    let bytes_of = |buffer: usize| if let Buffer::Arena { bytes } = buffers[buffer] { Some(bytes) } else { None };
    // Each is the step before which another is repeated, that one, and the bytes that it writes.
    let (mut repeats, mut is_dropped) = (Vec::new(), vec![false; buffers.len()]);
    for (at, step) in steps.iter().enumerate() {
        let (Kernel::Elementwise(_), [result]) = (&step.kernel, &step.writes[..]) else { continue };
        let is_gradient =
            |&&at: &&usize| matches!(steps[at].kernel, Kernel::WeightGradient { layer: Layer::Dense, .. });
        let (own, is_output) = (result.buffer.0, outputs.iter().any(|output| output.buffer == result.buffer));
        let (Some(bytes), Some(&again)) = (bytes_of(own), readers[own].iter().find(is_gradient)) else { continue };
        let is_kept = |view: &View| {
            let buffer = view.buffer.0;
            let lasts = |size: usize| {
                NEGLIGIBLE * size <= bytes || readers[buffer].last().is_some_and(|last| last + FEW_STEPS >= again)
            };
            let is_changed = writers[buffer].iter().any(|writer| (at..again).contains(writer));
            !is_dropped[buffer] && !is_changed && bytes_of(buffer).is_none_or(lasts)
        };
        let is_operand = steps[again].reads[0].buffer == result.buffer && readers[own][0] < again;
        if is_operand && !is_output && writers[own] == [at] && step.reads.iter().all(is_kept) {
            is_dropped[own] = true;
            repeats.push((again, at, bytes));
        }
    }
    if repeats.iter().map(|&(.., bytes)| bytes).sum::<usize>() < LEAST_SAVED_BYTES {
        return;
    }
    let mut keyed = Vec::new();
    for (again, at, bytes) in repeats {
        let (mut repeat, new) = (steps[at].clone(), BufferId(buffers.len()));
        let old = std::mem::replace(&mut repeat.writes[0].buffer, new);
        buffers.push(Buffer::Arena { bytes });
        for &reader in readers[old.0].iter().filter(|&&reader| reader >= again) {
            steps[reader].reads.iter_mut().filter(|view| view.buffer == old).for_each(|view| view.buffer = new);
        }
        keyed.push((again, repeat));
    }
    keyed.extend(steps.drain(..).enumerate());
    keyed.sort_by_key(|&(before, _)| before);
    steps.extend(keyed.into_iter().map(|(_, step)| step));
}
