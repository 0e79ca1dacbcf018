//! An operand with four axes, of which only the last need be dense.

/// Dense rows, which lie at any distances along three more axes.
#[derive(Clone, Copy)]
pub struct StridedRows<'a, T> {
    /// From the first row's first element.
    pub values: &'a [T],
    /// In elements. A stride of 0 repeats a row.
    pub strides: [usize; 3],
}

impl<T> StridedRows<'_, T> {
    pub(crate) fn check(&self, shape: [usize; 4]) {
        assert!(self.offset([0, 1, 2].map(|axis| shape[axis] - 1)) + shape[3] <= self.values.len());
    }

    #[inline(always)]
    pub(crate) fn offset(&self, place: [usize; 3]) -> usize {
        place[0] * self.strides[0] + place[1] * self.strides[1] + place[2] * self.strides[2]
    }

    #[inline(always)]
    pub(crate) fn row(&self, place: [usize; 3]) -> *const T {
        self.values.as_ptr().wrapping_add(self.offset(place))
    }
}
