//! The order in which weights are kept for products, and how it relates to their row-major order.

use std::ops::Range;

use crate::{ConvShape, Span, StridedCopy};

/// Weights ordered by group, panel of outputs, tap, input channel, and output within the panel.
///
/// The last panel is narrower rather than padded, so this is a permutation: elementwise work can ignore it, and
/// reshaping the tensor does not change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    groups: usize,
    /// The output and the input channels in each group.
    outputs: usize,
    inputs: usize,
    taps: usize,
    /// The output channels in a panel.
    width: usize,
    /// The row-major strides of the output channel, the input channel and the tap.
    strides: [usize; 3],
}

impl Packing {
    /// For a matrix whose `output_axis` runs over a layer's outputs.
    pub fn matrix(width: usize, [rows, columns]: [usize; 2], output_axis: usize) -> Self {
        let (outputs, inputs, strides) =
            if output_axis == 0 { (rows, columns, [columns, 1, 1]) } else { (columns, rows, [1, columns, 1]) };
        Self { groups: 1, outputs, inputs, taps: 1, width, strides }
    }

    /// For weights in ONNX's order: output channel, input channel, taps. Depthwise ones make a single panel.
    pub fn convolution(width: usize, shape: &ConvShape) -> Self {
        let (taps, inputs, all_outputs) =
            (shape.window.kernel.iter().product(), shape.input[1] / shape.groups, shape.output[1]);
        let (groups, width) = if shape.is_depthwise() { (1, all_outputs) } else { (shape.groups, width) };
        Self { groups, outputs: all_outputs / groups, inputs, taps, width, strides: [inputs * taps, taps, 1] }
    }

    /// The `output_axis` with which [`Self::matrix`] gives this packing, if it does.
    pub(crate) fn output_axis(&self, width: usize, shape: &[usize]) -> Option<usize> {
        let shape = shape.try_into().ok()?;
        (0..2).find(|&axis| Self::matrix(width, shape, axis) == *self)
    }

    /// The copies from row-major order to this one.
    pub fn pack(&self) -> Vec<StridedCopy> {
        self.copies(0..self.groups, 0..self.outputs, 0..self.inputs)
    }

    /// The copies from this order to row-major.
    pub fn unpack(&self) -> Vec<StridedCopy> {
        self.pack().into_iter().map(StridedCopy::reversed).collect()
    }

    /// The row-major elements in consecutive ranges of about `len`, each with the copies that pack it. Their sources
    /// count from the start of the range. So a large weight can change its order without being in memory twice.
    pub fn slabs(&self, len: usize) -> Vec<(Range<usize>, Vec<StridedCopy>)> {
        let [output_stride, input_stride, _] = self.strides;
        let slab = |range: Range<usize>, mut copies: Vec<StridedCopy>| {
            copies.iter_mut().for_each(|copy| copy.from.offset -= range.start);
            (range, copies)
        };
        let cut = |count: usize, each: usize| (0..count).step_by(each).map(move |start| start..count.min(start + each));
        // In a transposed matrix, it is the inputs that run slowest.
        if output_stride < self.inputs * self.taps {
            let of_inputs = |inputs: Range<usize>| {
                slab(inputs.start * input_stride..inputs.end * input_stride, self.copies(0..1, 0..self.outputs, inputs))
            };
            return cut(self.inputs, len.div_ceil(input_stride)).map(of_inputs).collect();
        }
        let of_outputs = |group: usize, outputs: Range<usize>| {
            let [start, end] =
                [outputs.start, outputs.end].map(|output| (group * self.outputs + output) * output_stride);
            slab(start..end, self.copies(group..group + 1, outputs, 0..self.inputs))
        };
        let each = len.div_ceil(output_stride).next_multiple_of(self.width);
        (0..self.groups)
            .flat_map(|group| cut(self.outputs, each).map(move |outputs| of_outputs(group, outputs)))
            .collect()
    }

    /// Packs some of the weights. The outputs start at a panel.
    fn copies(&self, groups: Range<usize>, outputs: Range<usize>, inputs: Range<usize>) -> Vec<StridedCopy> {
        let ([output, input, tap], depth) = (self.strides, self.taps * self.inputs);
        let whole = outputs.len() / self.width;
        let copy = |(first, panels, width): (usize, usize, usize)| {
            let first = groups.start * self.outputs + first;
            let span =
                |offset, strides: [usize; 5]| Span { offset, strides: strides.map(|stride| stride as isize).into() };
            StridedCopy {
                shape: vec![groups.len(), panels, self.taps, inputs.len(), width],
                from: span(
                    first * output + inputs.start * input,
                    [self.outputs * output, width * output, tap, input, output],
                ),
                to: span(
                    first * depth + inputs.start * width,
                    [self.outputs * depth, width * depth, self.inputs * width, width, 1],
                ),
            }
        };
        let parts =
            [(outputs.start, whole, self.width), (outputs.start + whole * self.width, 1, outputs.len() % self.width)];
        parts.into_iter().filter(|&(_, panels, width)| panels * width > 0).map(copy).collect()
    }
}

#[cfg(test)]
mod tests {
    use onnxfit_graph::Window;

    use super::*;

    /// Each source's place and its target's.
    fn pairs(copies: &[StridedCopy], start: usize) -> impl Iterator<Item = [usize; 2]> {
        copies.iter().flat_map(move |StridedCopy { shape, from, to }| {
            (0..shape.len()).fold(vec![[start + from.offset, to.offset]], |places, axis| {
                let step = |[a, b]: [usize; 2], at: usize| {
                    [a + at * from.strides[axis] as usize, b + at * to.strides[axis] as usize]
                };
                places.into_iter().flat_map(|place| (0..shape[axis]).map(move |at| step(place, at))).collect()
            })
        })
    }

    #[test]
    fn slabs_together_pack_as_the_whole_does() {
        let conv = |groups, inputs, outputs| {
            let (input, output) = (vec![1, inputs, 5, 5], vec![1, outputs, 3, 3]);
            Packing::convolution(4, &ConvShape { window: Window::new([3, 3]), groups, input, output })
        };
        let matrices =
            [[7, 10], [1, 9], [9, 1]].into_iter().flat_map(|shape| [0, 1].map(|axis| Packing::matrix(4, shape, axis)));
        for packing in matrices.chain([conv(1, 3, 10), conv(2, 4, 18), conv(6, 6, 6)]) {
            let mut whole = Vec::from_iter(pairs(&packing.pack(), 0));
            whole.sort_unstable();
            for len in [1, 25, 1000] {
                let (mut pieced, mut end) = (Vec::new(), 0);
                for (range, copies) in packing.slabs(len) {
                    assert_eq!(std::mem::replace(&mut end, range.end), range.start);
                    pieced.extend(pairs(&copies, range.start).inspect(|[from, _]| assert!(range.contains(from))));
                }
                pieced.sort_unstable();
                assert_eq!((&pieced, end), (&whole, whole.len()), "{packing:?}");
            }
        }
    }
}
