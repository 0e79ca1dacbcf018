//! Random numbers that are a pure function of a key and a position.

use onnxfit_tensor::{DType, TensorType};

use super::check::{self, Checked, Operands};

/// A SplitMix64 sequence that can be read at any position.
#[derive(Clone, Copy, Debug)]
pub struct RandomStream {
    seed: u64,
}

impl RandomStream {
    /// The stream for a key, which changes with the step, and a salt, which tells nodes apart.
    pub fn new(key: i64, salt: u64) -> Self {
        Self { seed: split_mix(split_mix(key as u64, 0), salt) }
    }

    /// The state of SplitMix64 before the first position, for kernels that draw many numbers at once.
    pub fn seed(self) -> u64 {
        self.seed
    }

    /// The number at `position`: a multiple of 2^-24 in `[0, 1)`, and so the same in `f32` and `f64`.
    #[inline]
    pub fn uniform(self, position: u64) -> f32 {
        (split_mix(self.seed, position) >> 40) as f32 / (1 << 24) as f32
    }
}

#[inline]
fn split_mix(seed: u64, position: u64) -> u64 {
    let mut bits = seed.wrapping_add(position.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

pub(super) fn random_type(ty: &TensorType, operands: Operands<2>) -> Checked {
    // Narrower floats would round some numbers up to 1.
    check::elements(ty, matches!(ty.dtype, DType::F32 | DType::F64), "float32 or float64")?;
    for operand in operands {
        check::dtype(operand, DType::I64)?;
        check::require(operand.count() == 1, || "the key and the first position must each be one number".into())?;
    }
    Ok(ty.clone())
}
