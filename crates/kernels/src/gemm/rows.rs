//! The left operand of a product: where each row starts, and where its terms lie from there.

use std::ops::Range;

use crate::window::{Direction, Tap, Walk, WindowAxis};

/// A convolution over channels-last images.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Convolution {
    /// The number of images.
    pub batch: usize,
    /// Input channels, in all groups.
    pub inputs: usize,
    /// Output channels, in all groups.
    pub outputs: usize,
    /// The number of groups.
    pub groups: usize,
    /// The spatial axes, outermost first.
    pub axes: Vec<WindowAxis>,
}

impl Convolution {
    /// Whether each channel is a group of its own, which [`Depthwise`](crate::Depthwise) handles instead.
    pub fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.inputs == self.groups && self.outputs == self.groups
    }
}

/// A matrix's size, and the distances between its rows and its columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    /// Rows, then columns.
    pub shape: [usize; 2],
    /// In elements.
    pub strides: [usize; 2],
}

impl Matrix {
    pub(super) fn transposed(self) -> Self {
        Self { shape: [self.shape[1], self.shape[0]], strides: [self.strides[1], self.strides[0]] }
    }

    /// One past the offset of the last element.
    pub(super) fn extent(&self) -> usize {
        (self.shape[0] - 1) * self.strides[0] + (self.shape[1] - 1) * self.strides[1] + 1
    }
}

/// Rows that have the same taps.
pub(super) struct Class {
    /// With offsets in elements.
    pub(super) taps: Vec<Tap>,
    /// For one image, each row's offsets in the source and in the target.
    positions: Vec<[usize; 2]>,
    first_row: usize,
}

/// The rows of all images, numbered class by class.
pub(super) struct Rows {
    classes: Vec<Class>,
    images: usize,
    image_strides: [usize; 2],
    /// Terms for each tap, and the distance between them.
    pub(super) channels: usize,
    pub(super) channel_stride: usize,
    pub(super) taps: usize,
    pub(super) count: usize,
}

impl Rows {
    /// The rows of a matrix, whose results lie `target_stride` apart.
    pub(super) fn matrix(matrix: Matrix, target_stride: usize) -> Self {
        let Matrix { shape: [count, channels], strides: [row_stride, channel_stride] } = matrix;
        let class = Class { taps: vec![Tap { index: 0, offset: 0 }], positions: vec![[0, 0]], first_row: 0 };
        let image_strides = [row_stride, target_stride];
        Self { classes: vec![class], images: count, image_strides, channels, channel_stride, taps: 1, count }
    }

    pub(super) fn convolution(convolution: &Convolution, direction: Direction) -> Self {
        let [source_width, target_width] = match direction {
            Direction::Forward => [convolution.inputs, convolution.outputs],
            Direction::Backward => [convolution.outputs, convolution.inputs],
        };
        // Each pixel of a pointwise convolution is an image of its own, which needs no list of positions.
        let is_pointwise =
            |axis: &WindowAxis| (axis.kernel, axis.stride, axis.pad, axis.input) == (1, 1, 0, axis.output);
        if !convolution.axes.is_empty() && convolution.axes.iter().all(is_pointwise) {
            let batch = convolution.batch * convolution.axes.iter().map(|axis| axis.input).product::<usize>();
            return Self::convolution(&Convolution { batch, axes: Vec::new(), ..*convolution }, direction);
        }
        let walk = Walk::new(&convolution.axes, direction);
        let scale = |tap: &Tap| Tap { offset: tap.offset * source_width, ..*tap };
        let mut classes: Vec<_> = (walk.classes.iter())
            .map(|taps| Class { taps: taps.iter().map(scale).collect(), positions: Vec::new(), first_row: 0 })
            .collect();
        for (target, position) in walk.positions.iter().enumerate() {
            classes[position.class].positions.push([position.source * source_width, target * target_width]);
        }
        let mut count = 0;
        for class in &mut classes {
            class.first_row = count;
            count += class.positions.len() * convolution.batch;
        }
        Self {
            classes,
            images: convolution.batch,
            image_strides: [walk.sources * source_width, walk.positions.len() * target_width],
            channels: source_width / convolution.groups,
            channel_stride: 1,
            taps: walk.taps,
            count,
        }
    }

    /// The distance between the rows, if they are those of a matrix whose columns lie side by side.
    pub(super) fn matrix_stride(&self) -> Option<usize> {
        let is_matrix = self.taps == 1 && self.count == self.images && self.classes[0].taps.len() == 1;
        (is_matrix && self.channel_stride == 1 && self.classes[0].taps[0].offset == 0).then_some(self.image_strides[0])
    }

    /// Sets the distance between the results of a matrix's rows.
    pub(super) fn set_target_stride(&mut self, stride: usize) {
        self.image_strides[1] = stride;
    }

    /// Makes each term stand for two neighbouring channels, if they can be paired so. Says whether they could.
    pub(super) fn pair_channels(&mut self) -> bool {
        let offsets = self.classes.iter_mut().flat_map(|class| {
            let taps = class.taps.iter_mut().map(|tap| &mut tap.offset);
            taps.chain(class.positions.iter_mut().map(|[source, _]| source))
        });
        // A convolution's offsets are all multiples of its channels, and a matrix has none.
        let can_pair = self.channel_stride == 1 && (self.channels | self.image_strides[0]).is_multiple_of(2);
        if can_pair {
            offsets.chain([&mut self.channels, &mut self.image_strides[0]]).for_each(|number| *number /= 2);
        }
        can_pair
    }

    /// Makes each row of the first half of the images stand also for the same row of the second half, if they can be
    /// paired so. Gives the distances between the halves, in the source and in the target.
    pub(super) fn pair_images(&mut self) -> Option<[usize; 2]> {
        if self.images == 1 || self.channel_stride != 1 || self.image_strides[0] < self.channels {
            return None;
        }
        let (before, after) = (self.images, self.images.div_ceil(2));
        self.classes.iter_mut().for_each(|class| class.first_row = class.first_row / before * after);
        (self.images, self.count) = (after, self.count / before * after);
        Some(self.image_lens())
    }

    /// The elements in all source images, and in all target images.
    pub(super) fn image_lens(&self) -> [usize; 2] {
        self.image_strides.map(|stride| stride * self.images)
    }

    /// Replaces `offsets` with the source and target offsets of `rows`.
    pub(super) fn list(&self, rows: Range<usize>, offsets: &mut Vec<[usize; 2]>) {
        offsets.clear();
        for (class, part) in self.classes_of(rows.clone()) {
            let first = rows.start + part.start - class.first_row;
            if let [[source, target]] = class.positions[..] {
                let [source_stride, target_stride] = self.image_strides;
                let images = first..first + part.len();
                offsets.extend(images.map(|image| [source + image * source_stride, target + image * target_stride]));
                continue;
            }
            let (mut image, mut skip) = (first / class.positions.len(), first % class.positions.len());
            while offsets.len() < part.end {
                let [source, target] = self.image_strides.map(|stride| stride * image);
                let positions = class.positions[skip..].iter().take(part.end - offsets.len());
                offsets.extend(positions.map(|position| [source + position[0], target + position[1]]));
                (image, skip) = (image + 1, 0);
            }
        }
    }

    /// The classes that `rows` touch, each with its part of them, counted from the first.
    pub(super) fn classes_of(&self, rows: Range<usize>) -> impl Iterator<Item = (&Class, Range<usize>)> {
        let first = self.classes.partition_point(|class| class.first_row <= rows.start) - 1;
        self.classes[first..].iter().take_while(move |class| class.first_row < rows.end).map(move |class| {
            let end = class.first_row + class.positions.len() * self.images;
            (class, class.first_row.max(rows.start) - rows.start..end.min(rows.end) - rows.start)
        })
    }

    /// Replaces `terms` with those of `class` that lie in `depth`, a range of tap-major term numbers. Each is its
    /// offset in the source, and `stride` times its place in the range. Only the first of each `run` is listed.
    pub(super) fn terms(
        &self,
        class: &Class,
        depth: Range<usize>,
        [stride, run]: [usize; 2],
        terms: &mut Vec<[usize; 2]>,
    ) {
        terms.clear();
        for tap in &class.taps {
            let first = tap.index * self.channels;
            let inside = first.max(depth.start)..depth.end.min(first + self.channels);
            let term = |k: usize| [tap.offset + (k - first) * self.channel_stride, (k - depth.start) * stride];
            terms.extend((0..inside.len() / run).map(|index| term(inside.start + index * run)));
        }
    }
}
