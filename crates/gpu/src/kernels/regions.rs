//! RoiAlign. Its gradient gathers: each pixel goes over the regions, and over the bins that come near it.

use onnxfit_graph::RoiGrid;
use onnxfit_schedule::Direction;

use super::Generator;
use crate::wgsl::unravel;

/// The channels that one thread of the gradient takes, since finding a pixel's bins is most of its work.
const CHANNELS: usize = 8;

/// The position of a sample along an axis of `size`, inside the image, and its share of the bin.
const SAMPLE: &str = "fn sample_at(span: vec3f, bin: u32, n: u32, size: u32) -> vec2f {
    let place = span.x + span.y * (f32(bin) + (f32(n) + 0.5) / span.z);
    let is_inside = float_less(abs(place), infinity()) & (place >= -1.0) & (place <= f32(size));
    return select(vec2f(), vec2f(clamp(place, 0.0, f32(size) - 1.0), 1.0 / span.z), is_inside);
}";

/// How much of a bin comes from a pixel, along one axis.
const SHARE: &str = "fn share_of(span: vec3f, bin: u32, pixel: u32, size: u32) -> f32 {
    var sum = 0.0;
    for (var n = 0u; n < u32(span.z); n++) {
        let own = sample_at(span, bin, n, size);
        sum += own.y * max(0.0, 1.0 - abs(own.x - f32(pixel)));
    }
    return sum;
}";

/// The first and the end of the bins that may sample near a pixel.
const NEAR: &str = "fn bins_near(span: vec3f, bins: u32, pixel: u32) -> vec2u {
    if !float_less(1e-3, span.y) { return vec2u(0u, bins); }
    let reach = (f32(pixel) - span.x + vec2f(-1.01, 1.01)) / span.y;
    return min(vec2u(max(floor(reach) + vec2f(0.0, 1.0), vec2f())), vec2u(bins));
}";

impl Generator<'_> {
    pub(super) fn roi_align(&mut self, grid: RoiGrid, direction: Direction) {
        let image = if direction == Direction::Forward { &self.step.reads[0] } else { &self.step.writes[0] };
        let (&[batch, channels, height, width], [rows, columns]) = (image.shape(), grid.bins) else {
            unreachable!("RoiAlign takes images")
        };
        let (mut task, regions) =
            (self.task(&["source", "boxes", "images"], &["result"]), self.step.reads[2].ty.count());
        let (shift, least) = if grid.is_aligned { ("0.5", "end - start") } else { ("0.0", "max(end - start, 1.0)") };
        let samples = if grid.samples > 0 { format!("{}f", grid.samples) } else { "ceil(side)".into() };
        task.float("scale", grid.scale).argument("batch", batch).argument("regions", regions);
        // Along one axis: a region's start, a bin's side, and the samples in a bin.
        task.function(SAMPLE).function(SHARE).function(NEAR).function(format!(
            "fn span_of(edge: u32, bins: u32) -> vec3f {{
                let start = boxes(edge) * scale() - {shift};
                let end = boxes(edge + 2u) * scale() - {shift};
                let side = ({least}) / f32(bins);
                return vec3f(start, side, f32(min(u32(max({samples}, 0.0)), {}u)));
            }}",
            RoiGrid::MAX_SAMPLES
        ));
        let spans =
            format!("let down = span_of(4u * region + 1u, {rows}u); let across = span_of(4u * region, {columns}u);");
        if direction == Direction::Forward {
            let body = format!(
                "{}let region = c0;
                {spans}
                let image = images(region);
                var sum = 0.0;
                for (var m = 0u; m < select(0u, u32(down.z), is_below(image, vec2u(batch, 0u))); m++) {{
                    for (var n = 0u; n < u32(across.z); n++) {{
                        let y = sample_at(down, c1, m, {height}u);
                        let x = sample_at(across, c2, n, {width}u);
                        if y.y * x.y == 0.0 {{ continue; }}
                        let low = vec2u(vec2f(y.x, x.x));
                        let high = min(low + 1u, vec2u({height}u, {width}u) - 1u);
                        let lines = (image.x * {height}u + vec2u(low.x, high.x)) * {width}u;
                        let at = (lines.xxyy + vec2u(low.y, high.y).xyxy) * {channels}u + c3;
                        let pair = mix(vec2f(source(at.x), source(at.z)), vec2f(source(at.y), source(at.w)), fract(x.x));
                        sum += y.y * x.y * mix(pair.x, pair.y, fract(y.x));
                    }}
                }}
                set_result(i, sum);",
                unravel("i", &[regions, rows, columns, channels], "c")
            );
            return self.tasks.push(task.spread(regions * rows * columns * channels, &body));
        }
        let lanes = channels.div_ceil(CHANNELS);
        let each = |statement: &str| {
            format!(
                "for (var j = 0u; j < {CHANNELS}u; j++) {{
                    let channel = c3 + j * {lanes}u;
                    if channel < {channels}u {{ {statement} }}
                }}"
            )
        };
        let body = format!(
            "{}var sums = array<f32, {CHANNELS}>();
            for (var region = 0u; region < regions; region++) {{
                if any(images(region) != vec2u(c0, 0u)) {{ continue; }}
                {spans}
                let near_rows = bins_near(down, {rows}u, c1);
                let near_columns = bins_near(across, {columns}u, c2);
                for (var m = near_rows.x; m < near_rows.y; m++) {{
                    for (var n = near_columns.x; n < near_columns.y; n++) {{
                        let weight = share_of(down, m, c1, {height}u) * share_of(across, n, c2, {width}u);
                        let bin = (region * {rows}u + m) * {columns}u + n;
                        if weight != 0.0 {{ {} }}
                    }}
                }}
            }}
            {}",
            unravel("i", &[batch, height, width, lanes], "c"),
            each(&format!("sums[j] += weight * source(bin * {channels}u + channel);")),
            each(&format!("set_result(i / {lanes}u * {channels}u + channel, sums[j]);")),
        );
        self.tasks.push(task.spread(batch * height * width * lanes, &body));
    }
}
