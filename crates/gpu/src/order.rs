//! Bringing small steps together, so that they can share a dispatch.
//!
//! A model has several for each layer: running statistics, and the updates of biases and scales. Alone, each would cost
//! more to launch than to run. Their buffers are small too, so it costs no memory to let them wait.

use std::collections::HashSet;

use onnxfit_schedule::{Buffer, Kernel, Schedule, Step};

/// The most bytes in any buffer of a small step.
const SMALL_BYTES: usize = 16 << 10;

/// Moves each small step down to just before the first larger one that must follow any of those that wait. What the
/// outputs need stays, since the host waits for that.
pub(crate) fn gather_small_steps(schedule: &mut Schedule) {
    let Schedule { buffers, steps, outputs, .. } = schedule;
    let mut needed = HashSet::<_>::from_iter(outputs.iter().map(|view| view.buffer));
    let bytes = |buffer: &Buffer| match buffer {
        Buffer::Arena { bytes } => *bytes,
        Buffer::Input(_) | Buffer::Constant { .. } | Buffer::Parameter { .. } => 0,
    };
    let may_wait = |step: &Step| {
        if step.writes.iter().any(|view| needed.contains(&view.buffer)) {
            needed.extend(step.reads.iter().map(|view| view.buffer));
            return false;
        }
        matches!(step.kernel, Kernel::Copy(_) | Kernel::Elementwise(_) | Kernel::Update(_) | Kernel::Reduce { .. })
            && step.views().all(|view| view.bytes().len().max(bytes(&buffers[view.buffer.0])) <= SMALL_BYTES)
    };
    let may_wait = Vec::from_iter(steps.iter().rev().map(may_wait));

    let (mut waiting, mut read, mut written) = (Vec::new(), HashSet::new(), HashSet::new());
    for (step, &may_wait) in std::mem::take(steps).into_iter().zip(may_wait.iter().rev()) {
        if may_wait {
            read.extend(step.reads.iter().map(|view| view.buffer));
            written.extend(step.written().map(|view| view.buffer));
            waiting.push(step);
            continue;
        }
        if step.views().any(|view| written.contains(&view.buffer))
            || step.written().any(|view| read.contains(&view.buffer))
        {
            steps.append(&mut waiting);
            (read, written) = Default::default();
        }
        steps.push(step);
    }
    steps.append(&mut waiting);
}
