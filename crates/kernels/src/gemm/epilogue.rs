//! What is done to a product's results while they are still in cache.

use std::ops::Range;

use crate::Activation;
use crate::simd::{each_vector, multiversion};

/// Steps applied to each result, in the order of the fields.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    /// Multiplies each row.
    pub scale: Option<&'a [f32]>,
    /// Added to each row.
    pub bias: Option<&'a [f32]>,
    /// Added element by element.
    pub addend: Option<&'a [f32]>,
    /// Applied to the sum.
    pub activation: Option<Activation>,
    /// Results become zero where this is not positive: the gradient of a ReLU with this output.
    pub gate: Option<&'a [f32]>,
}

impl Epilogue<'_> {
    pub(crate) fn is_empty(&self) -> bool {
        [self.scale, self.bias, self.addend, self.gate].iter().all(Option::is_none) && self.activation.is_none()
    }

    pub(crate) fn check(&self, columns: usize, len: usize) {
        assert!([self.scale, self.bias].iter().flatten().all(|row| row.len() == columns));
        assert!([self.addend, self.gate].iter().flatten().all(|operand| operand.len() == len));
    }

    /// The result for `lanes` elements from `at`, which lie in columns from `column`.
    ///
    /// # Safety
    /// Those elements and columns must be within what [`Self::check`] was given.
    #[inline(always)]
    pub(crate) unsafe fn apply<V: crate::simd::Vector>(
        &self,
        mut value: V,
        at: usize,
        column: usize,
        lanes: usize,
    ) -> V {
        // SAFETY: the caller vouches for the offsets.
        unsafe {
            let zero = V::splat(0.0);
            if let Some(scale) = self.scale {
                value = value * V::load(scale.as_ptr().add(column), lanes);
            }
            if let Some(bias) = self.bias {
                value = value + V::load(bias.as_ptr().add(column), lanes);
            }
            if let Some(addend) = self.addend {
                value = value + V::load(addend.as_ptr().add(at), lanes);
            }
            match self.activation {
                None => {}
                Some(Activation::Relu) => value = value.select_not_at_most(zero, value, zero),
                Some(other) => value = other.values(value),
            }
            if let Some(gate) = self.gate {
                value = V::load(gate.as_ptr().add(at), lanes).select_greater(zero, value, zero);
            }
            value
        }
    }
}

multiversion! {
    /// Applies an epilogue to `columns` of the results from `out[start + row[1]]`, for each row.
    ///
    /// # Safety
    /// As for [`Epilogue::apply`], and nothing else may touch those results.
    pub(super) unsafe fn finish_rows<V>(
        epilogue: &Epilogue, out: *mut f32, start: usize, rows: &[[usize; 2]], columns: Range<usize>,
    ) {
        let epilogue = *epilogue;
        each_vector!(V, columns.len(), |column, lanes| {
            for row in rows {
                let at = start + row[1] + column;
                epilogue.apply(V::load(out.add(at), lanes), at, columns.start + column, lanes).store(out.add(at), lanes);
            }
        });
    }
}
