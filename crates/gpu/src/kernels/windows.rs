//! Where the taps of a sliding window meet an image, for convolutions and pools of any rank.
//!
//! Pixels are numbered row-major across the batch. Unsigned positions wrap, so one comparison covers both edges.

use onnxfit_graph::Window;
use onnxfit_schedule::ConvShape;
use onnxfit_tensor::shape::strides;

use crate::wgsl::{Task, dot, signed, unravel};

fn is_pointwise(Window { kernel, strides, pads_begin, pads_end, .. }: &Window) -> bool {
    kernel.iter().chain(strides).all(|&size| size == 1) && pads_begin.iter().chain(pads_end).all(|&pad| pad == 0)
}

/// The sizes of an image without its channels.
fn pixels(image: &[usize]) -> Vec<usize> {
    [&image[..1], &image[2..]].concat()
}

pub(super) fn pixel_count(image: &[usize]) -> usize {
    pixels(image).iter().product()
}

/// The number of the place with coordinates `name0`, `name1` and so on.
fn ravel(name: &str, shape: &[usize]) -> String {
    dot(name, signed(&strides(shape)))
}

/// Defines `meet(pixel, tap)`: the input pixel under that tap of an output pixel's window, and 1 if there is one.
pub(super) fn define_forward(task: &mut Task, ConvShape { window, input, output, .. }: &ConvShape) {
    let Window { kernel, strides, dilations, pads_begin, .. } = window;
    let mut body = unravel("pixel", &pixels(output), "o") + &unravel("tap", kernel, "j") + "let p0 = o0;\n";
    let mut inside = "true".to_owned();
    for axis in 0..window.rank() {
        let (own, [stride, dilation, pad]) = (axis + 1, [strides, dilations, pads_begin].map(|sizes| sizes[axis]));
        body += &format!("let p{own} = o{own} * {stride}u + j{axis} * {dilation}u - {pad}u;\n");
        inside += &format!(" & (p{own} < {}u)", input[axis + 2]);
    }
    body += &format!("return vec2u({}, u32({inside}));", ravel("p", &pixels(input)));
    let body = if is_pointwise(window) { "return vec2u(pixel, 1u);" } else { &body };
    task.function(format!("fn meet(pixel: u32, tap: u32) -> vec2u {{\n{body}\n}}"));
}

/// The walk from the input's side. With a stride, a pixel lies under only some of the taps. So pixels are sorted into
/// phases by their remainders, and each phase turns through its own taps alone.
pub(super) struct Backward<'a> {
    shape: &'a ConvShape,
    /// Along each axis: the number of phases, and the most pixels and taps that one has.
    periods: Vec<usize>,
    spans: Vec<usize>,
    turns: Vec<usize>,
}

impl<'a> Backward<'a> {
    pub fn new(shape: &'a ConvShape) -> Self {
        let (window, sizes) = (&shape.window, &shape.input[2..]);
        let period = |axis: usize| if window.dilations[axis] == 1 { window.strides[axis].min(sizes[axis]) } else { 1 };
        let periods = Vec::from_iter((0..window.rank()).map(period));
        let spans = sizes.iter().zip(&periods).map(|(size, &period)| size.div_ceil(period));
        let turns = (0..window.rank()).map(|axis| window.kernel[axis].div_ceil(tap_step(window, axis))).collect();
        Self { shape, spans: shape.input[..1].iter().copied().chain(spans).collect(), turns, periods }
    }

    /// The number of phases, and of the rows and the turns in each.
    pub fn sizes(&self) -> [usize; 3] {
        [&self.periods, &self.spans, &self.turns].map(|sizes| sizes.iter().product())
    }

    /// Defines three functions that each give a number, and 1 if it exists: `pixel_of(phase, row)` in the input,
    /// `tap_of(phase, turn)`, and `meet(phase, row, turn)`, the output pixel that has this tap over that pixel.
    pub fn define(&self, task: &mut Task) {
        let ConvShape { window, input, output, .. } = self.shape;
        let phase = unravel("phase", &self.periods, "r");
        let mut pixel = unravel("row", &self.spans, "u") + "let p0 = u0;\n";
        let (mut tap, mut meet) = (unravel("turn", &self.turns, "n"), "let o0 = u0;\n".to_owned());
        let [mut has_pixel, mut has_tap, mut has_meeting] = ["true", "true", ""].map(String::from);
        for axis in 0..window.rank() {
            let (own, period, step) = (axis + 1, self.periods[axis], tap_step(window, axis));
            let [stride, dilation, pad] = [&window.strides, &window.dilations, &window.pads_begin].map(|all| all[axis]);
            pixel += &format!("let p{own} = u{own} * {period}u + r{axis};\n");
            tap += &format!("let j{axis} = (r{axis} + {pad}u) % {step}u + n{axis} * {step}u;\n");
            meet +=
                &format!("let s{own} = p{own} + {pad}u - j{axis} * {dilation}u; let o{own} = s{own} / {stride}u;\n");
            has_pixel += &format!(" & (p{own} < {}u)", input[axis + 2]);
            has_tap += &format!(" & (j{axis} < {}u)", window.kernel[axis]);
            has_meeting += &format!(" & (s{own} % {stride}u == 0u) & (o{own} < {}u)", output[axis + 2]);
        }
        let give = |number: String, exists: &str| format!("return vec2u({number}, u32({exists}));");
        let bodies = match is_pointwise(window) {
            true => ["row", "0u", "row"].map(|number| give(number.into(), "true")),
            false => [
                format!("{phase}{pixel}{}", give(ravel("p", &pixels(input)), &has_pixel)),
                format!("{phase}{tap}{}", give(ravel("j", &window.kernel), &has_tap)),
                format!("{phase}{pixel}{tap}{meet}{}", give(ravel("o", &pixels(output)), &(has_tap + &has_meeting))),
            ],
        };
        let heads = [
            "pixel_of(phase: u32, row: u32)",
            "tap_of(phase: u32, turn: u32)",
            "meet(phase: u32, row: u32, turn: u32)",
        ];
        for (head, body) in heads.into_iter().zip(bodies) {
            task.function(format!("fn {head} -> vec2u {{\n{body}\n}}"));
        }
    }
}

/// The distance between the taps of a phase. With a dilation there is one phase, which tries them all.
fn tap_step(window: &Window, axis: usize) -> usize {
    if window.dilations[axis] == 1 { window.strides[axis] } else { 1 }
}
