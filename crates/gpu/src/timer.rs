//! Timing dispatches by the GPU's own clock, for profiles.

use std::sync::Arc;
use std::time::Duration;

use onnxfit_error::Result;
use onnxfit_tensor::{DType, TensorType};

use crate::Shared;
use crate::dispatches::Dispatch;
use crate::memory::Allocation;

/// Runs the dispatches, each in a pass of its own, and gives their times. The GPU must have timestamps.
pub(crate) fn time(gpu: &Arc<Shared>, dispatches: &[Dispatch]) -> Result<Vec<Duration>> {
    let (context, mut times) = (&gpu.context, Vec::new());
    // Their timestamps fit the smallest page.
    for some in dispatches.chunks((gpu.page_words / 4).min(wgpu::QUERY_SET_MAX_QUERIES as usize / 2)) {
        let (count, mut encoder) = (2 * some.len(), context.encoder());
        let wanted = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: count as u32 };
        let query_set = &context.device.create_query_set(&wanted);
        for (dispatch, at) in some.iter().zip((0..).step_by(2)) {
            let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                query_set,
                beginning_of_pass_write_index: Some(at),
                end_of_pass_write_index: Some(at + 1),
            });
            dispatch.encode(
                &mut encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes }),
            );
        }
        let resolved = context.buffer(8 * count, wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC)?;
        let stamps = Allocation::new(gpu, 2 * count)?;
        encoder.resolve_query_set(query_set, 0..count as u32, &resolved, 0);
        encoder.copy_buffer_to_buffer(&resolved, 0, &stamps.pages[0], 0, 8 * count as u64);
        context.submit(encoder)?;
        let (ticks, tick) = (stamps.read(&TensorType::new(DType::U64, [count]))?, context.queue.get_timestamp_period());
        let time =
            |pair: &[u64]| Duration::from_nanos((pair[1].saturating_sub(pair[0]) as f64 * f64::from(tick)) as u64);
        times.extend(ticks.values::<u64>()?.chunks(2).map(time));
    }
    Ok(times)
}
