//! How a value lies in a buffer. Transposes, broadcasts, slices and most reshapes only change this description.

use std::cmp::Reverse;
use std::ops::Range;

use onnxfit_tensor::TensorType;

use crate::{BufferId, Packing};

/// An arrangement that has each element once, with no gaps.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Layout {
    /// The axes, outermost first.
    Order(Vec<usize>),
    Packed(Packing),
}

impl Layout {
    pub(crate) fn row_major(rank: usize) -> Self {
        Self::Order((0..rank).collect())
    }

    /// For `[N, C, ...]` images.
    pub(crate) fn channels_last(rank: usize) -> Self {
        Self::Order([0].into_iter().chain(2..rank).chain([1]).collect())
    }

    pub(crate) fn packing(&self) -> Option<Packing> {
        if let Self::Packed(packing) = self { Some(*packing) } else { None }
    }
}

/// A tensor in a buffer.
#[derive(Clone, Debug, PartialEq)]
pub struct View {
    /// Where it lies.
    pub buffer: BufferId,
    /// Its element type and shape.
    pub ty: TensorType,
    /// In elements, like the strides.
    pub offset: usize,
    /// A packed view has row-major strides, which hold once it is unpacked.
    pub strides: Vec<usize>,
    /// Its order, if strides cannot say that.
    pub packing: Option<Packing>,
}

impl View {
    pub(crate) fn new(buffer: BufferId, ty: TensorType, layout: &Layout) -> Self {
        Self { buffer, strides: dense_strides(&ty.shape, layout), ty, offset: 0, packing: layout.packing() }
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.ty.shape
    }

    /// The bytes from the first element to the last.
    pub fn bytes(&self) -> Range<usize> {
        let (size, count) = (self.ty.dtype.size(), self.ty.count());
        let reach = || self.shape().iter().zip(&self.strides).map(|(len, stride)| (len - 1) * stride).sum::<usize>();
        if count == 0 { 0..0 } else { self.offset * size..(self.offset + reach() + 1) * size }
    }

    /// The axes by falling stride.
    pub(crate) fn order(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.strides.len()).collect();
        order.sort_by_key(|&axis| Reverse(self.strides[axis]));
        order
    }

    /// The layout that is nearest to how the view lies.
    pub(crate) fn nearest_layout(&self) -> Layout {
        match self.packing {
            Some(packing) => Layout::Packed(packing),
            None if self.is_repeated() => Layout::row_major(self.strides.len()),
            None => Layout::Order(self.order()),
        }
    }

    pub(crate) fn is_repeated(&self) -> bool {
        self.shape().iter().zip(&self.strides).any(|(&len, &stride)| len > 1 && stride == 0)
    }

    pub(crate) fn is_row_major(&self) -> bool {
        self.has_layout(&Layout::row_major(self.strides.len()))
    }

    pub(crate) fn has_layout(&self, layout: &Layout) -> bool {
        let wanted = dense_strides(self.shape(), layout);
        let agrees = |axis: usize| self.shape()[axis] == 1 || self.strides[axis] == wanted[axis];
        self.ty.count() == 0 || (self.packing == layout.packing() && (0..wanted.len()).all(agrees))
    }

    fn with(&self, shape: &[usize], strides: Vec<usize>) -> Self {
        Self { ty: TensorType::new(self.ty.dtype, shape), strides, ..*self }
    }

    /// The view must not be packed, here and in the next two.
    pub(crate) fn transpose(&self, perm: &[usize]) -> Self {
        self.with(&permute(self.shape(), perm), permute(&self.strides, perm))
    }

    pub(crate) fn broadcast(&self, shape: &[usize]) -> Self {
        let own = self.shape().iter().zip(&self.strides).map(|(&len, &stride)| if len == 1 { 0 } else { stride });
        self.with(shape, std::iter::repeat_n(0, shape.len() - self.strides.len()).chain(own).collect())
    }

    /// The offset and the signed strides of a slice.
    pub(crate) fn slice(&self, starts: &[usize], steps: &[isize]) -> Span {
        Span {
            offset: self.offset + starts.iter().zip(&self.strides).map(|(start, stride)| start * stride).sum::<usize>(),
            // A step is only as large as the axis if it is ever taken.
            strides: steps
                .iter()
                .zip(&self.strides)
                .map(|(&step, &stride)| step.wrapping_mul(stride as isize))
                .collect(),
        }
    }

    pub(crate) fn span(&self) -> Span {
        Span { offset: self.offset, strides: self.strides.iter().map(|&stride| stride as isize).collect() }
    }

    /// The view of `shape` that a span of this one gives, unless it runs backwards.
    pub(crate) fn narrow(&self, span: &Span, shape: &[usize]) -> Option<Self> {
        let stride = |(&stride, &len): (&isize, &usize)| if len == 1 { Some(1) } else { usize::try_from(stride).ok() };
        let strides = span.strides.iter().zip(shape).map(stride).collect::<Option<_>>()?;
        Some(Self { offset: span.offset, ..self.with(shape, strides) })
    }

    /// A layout in which it can take another shape: row-major, unless it is a channels-last image that stays one.
    pub(crate) fn layout_for(&self, shape: &[usize]) -> Layout {
        let (own, rank) = (self.shape(), self.strides.len());
        let mut spans = (1..rank).scan(1, |count, axis| {
            *count *= own[axis];
            Some((axis + 1, *count))
        });
        let is_image = self.packing.is_none() && shape.len() >= 4 && own.first() == shape.first();
        let channels = spans.find(|&(_, count)| is_image && count == shape[1]).map(|(end, _)| 1..end);
        match channels.filter(|channels| channels.clone().any(|axis| own[axis] > 1 && self.strides[axis] == 1)) {
            Some(channels) => Layout::Order([0].into_iter().chain(channels.end..rank).chain(channels).collect()),
            None => Layout::row_major(rank),
        }
    }

    /// The same elements under another shape, if strides can express that.
    pub(crate) fn reshape(&self, shape: &[usize]) -> Option<Self> {
        let mut old = self.shape().iter().zip(&self.strides).filter(|(len, _)| **len != 1).rev().peekable();
        let mut strides = vec![1; shape.len()];
        // A run of old axes that step evenly, of which `left` elements have not been given to a new axis yet.
        let (mut left, mut stride) = (1, 1);
        for (new_stride, &len) in strides.iter_mut().zip(shape).rev() {
            if left == 1 && len > 1 {
                (left, stride) = old.next().map(|(&len, &stride)| (len, stride))?;
            }
            while !left.is_multiple_of(len) {
                left *= old.next_if(|(_, outer)| **outer == left * stride)?.0;
            }
            (*new_stride, left, stride) = (stride, left / len, stride * len);
        }
        Some(self.with(shape, strides))
    }
}

/// Where the elements of a shape lie.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// That of the first, in elements.
    pub offset: usize,
    /// These may run backwards.
    pub strides: Vec<isize>,
}

impl Span {
    /// The copy of `shape` from this span of one view's buffer to a span of another's.
    pub(crate) fn copy_to(&self, target: &Self, shape: &[usize], [from, to]: [&View; 2]) -> StridedCopy {
        let within = |span: &Self, view: &View| Self { offset: span.offset - view.offset, ..span.clone() };
        StridedCopy { shape: shape.to_vec(), from: within(self, from), to: within(target, to) }
    }
}

/// A copy of the elements of a shape. Offsets count from the first elements of the step's two views.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct StridedCopy {
    pub shape: Vec<usize>,
    pub from: Span,
    pub to: Span,
}

impl StridedCopy {
    /// The copy that goes the other way.
    pub fn reversed(self) -> Self {
        Self { shape: self.shape, from: self.to, to: self.from }
    }
}

pub(crate) fn permute(values: &[usize], order: &[usize]) -> Vec<usize> {
    order.iter().map(|&axis| values[axis]).collect()
}

fn dense_strides(shape: &[usize], layout: &Layout) -> Vec<usize> {
    let Layout::Order(order) = layout else { return onnxfit_tensor::shape::strides(shape) };
    let (mut strides, mut stride) = (vec![0; shape.len()], 1);
    for &axis in order.iter().rev() {
        (strides[axis], stride) = (stride, stride * shape[axis]);
    }
    strides
}
