//! The floating-point mode that kernels run in.

/// While it lives, this thread treats subnormal floats as zero. The momentum of a dead unit decays into that
/// range, where x86 arithmetic is a hundred times slower.
pub(crate) struct FlushDenormals {
    #[cfg(target_arch = "x86_64")]
    saved: u32,
}

#[cfg(target_arch = "x86_64")]
impl FlushDenormals {
    pub fn new() -> Self {
        const FLUSH_TO_ZERO_AND_DENORMALS_ARE_ZERO: u32 = 1 << 15 | 1 << 6;
        let mut saved = 0u32;
        // SAFETY: stores the control register into a local.
        unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &mut saved, options(nostack)) };
        Self::set(saved | FLUSH_TO_ZERO_AND_DENORMALS_ARE_ZERO);
        Self { saved }
    }

    fn set(control: u32) {
        // SAFETY: strictly, Rust assumes the default mode, so it may fold a constant differently from how it would run.
        // That can change only a float's value, and in the kernels no float decides an address or a length.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &control, options(nostack)) };
    }
}

#[cfg(target_arch = "x86_64")]
impl Drop for FlushDenormals {
    fn drop(&mut self) {
        Self::set(self.saved);
    }
}

#[cfg(not(target_arch = "x86_64"))]
impl FlushDenormals {
    pub fn new() -> Self {
        Self {}
    }
}
