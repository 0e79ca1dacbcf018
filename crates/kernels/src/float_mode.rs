//! The floating-point mode that kernels run in.

/// While it lives, this thread treats subnormal floats as zero. The momentum of a dead unit decays into that
/// range, where arithmetic can be a hundred times slower.
///
/// Strictly, Rust assumes the default mode, so it may fold a constant differently from how it would run. That can change
/// only a float's value, and in the kernels no float decides an address or a length.
pub(crate) struct FlushDenormals {
    saved: control::Bits,
}

impl FlushDenormals {
    pub fn new() -> Self {
        let saved = control::get();
        control::set(saved | control::FLUSH);
        Self { saved }
    }
}

impl Drop for FlushDenormals {
    fn drop(&mut self) {
        control::set(self.saved);
    }
}

#[cfg(target_arch = "x86_64")]
mod control {
    pub type Bits = u32;
    /// MXCSR's flush to zero, and denormals are zero.
    pub const FLUSH: Bits = 1 << 15 | 1 << 6;

    pub fn get() -> Bits {
        let mut bits = 0;
        // SAFETY: stores the control register into a local.
        unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &mut bits, options(nostack)) };
        bits
    }

    pub fn set(bits: Bits) {
        // SAFETY: see `FlushDenormals`.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &bits, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod control {
    pub type Bits = u64;
    /// FPCR's flush to zero, which covers operands too.
    pub const FLUSH: Bits = 1 << 24;

    pub fn get() -> Bits {
        let bits;
        // SAFETY: only reads the control register.
        unsafe { std::arch::asm!("mrs {}, fpcr", out(reg) bits, options(nostack, preserves_flags)) };
        bits
    }

    pub fn set(bits: Bits) {
        // SAFETY: see `FlushDenormals`.
        unsafe { std::arch::asm!("msr fpcr, {}", in(reg) bits, options(nostack, preserves_flags)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    pub type Bits = u8;
    pub const FLUSH: Bits = 0;

    pub fn get() -> Bits {
        0
    }

    pub fn set(_: Bits) {}
}
