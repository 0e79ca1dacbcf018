//! What is done to a product's results while they are still in cache.

use std::ops::Range;

use crate::Activation;
use crate::simd::{Arithmetic, Group, Vector, each_group, each_vector, multiversion};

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
    /// Makes `gate` the operand of this activation, by whose slope the results are multiplied. Only a
    /// [`Gemm`](crate::Gemm) takes it.
    pub slope: Option<Activation>,
}

impl Epilogue<'_> {
    pub(crate) fn is_empty(&self) -> bool {
        [self.scale, self.bias, self.addend, self.gate].iter().all(Option::is_none) && self.activation.is_none()
    }

    pub(crate) fn check(&self, columns: usize, len: usize) {
        assert!(self.slope.is_none());
        assert!([self.scale, self.bias].iter().flatten().all(|row| row.len() == columns));
        assert!([self.addend, self.gate].iter().flatten().all(|operand| operand.len() == len));
    }

    /// The result for `lanes` elements from `at`, which lie in columns from `column`.
    ///
    /// # Safety
    /// Those elements and columns must be within what [`Self::check`] was given.
    #[inline(always)]
    pub(crate) unsafe fn apply<V: Vector>(&self, value: V, at: usize, column: usize, lanes: usize) -> V {
        // SAFETY: the caller vouches for the offsets.
        unsafe { self.apply_to_rows(Group([value]), [at], column, lanes).0[0] }
    }

    /// As [`Self::apply`], for the same columns of several rows.
    ///
    /// # Safety
    /// As for that.
    #[inline(always)]
    pub(crate) unsafe fn apply_to_rows<V: Vector, const N: usize>(
        &self,
        mut values: Group<V, N>,
        offsets: [usize; N],
        column: usize,
        lanes: usize,
    ) -> Group<V, N> {
        // SAFETY: the caller vouches for the offsets.
        unsafe {
            let zero = values.like(0.0);
            if let Some(scale) = self.scale {
                values = values * Group::repeat(scale.as_ptr().add(column), lanes);
            }
            if let Some(bias) = self.bias {
                values = values + Group::repeat(bias.as_ptr().add(column), lanes);
            }
            if let Some(addend) = self.addend {
                values = values + Group::load(addend.as_ptr(), offsets, lanes);
            }
            match self.activation {
                None => {}
                Some(Activation::Relu) => values = Activation::Relu.values(values),
                Some(other) => values = other.values(values),
            }
            if let Some(gate) = self.gate {
                values = Group::load(gate.as_ptr(), offsets, lanes).select_greater(zero, values, zero);
            }
            values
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
        let slope = epilogue.slope.zip(epilogue.gate);
        let epilogue = Epilogue { gate: epilogue.gate.filter(|_| slope.is_none()), ..*epilogue };
        each_group!(0..rows.len(), |group| {
            each_vector!(V, columns.len(), |column, lanes| {
                let offsets = group.map(|row| start + rows[row][1] + column);
                let values = Group::<V, _>::load(out, offsets, lanes);
                let mut values = epilogue.apply_to_rows(values, offsets, columns.start + column, lanes);
                if let Some((activation, operand)) = slope {
                    values = activation.gradients(values, Group::load(operand.as_ptr(), offsets, lanes));
                }
                values.store(out, offsets, lanes);
            });
        });
    }
}
