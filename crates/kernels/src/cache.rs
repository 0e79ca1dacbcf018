//! The size of a core's second-level cache, which decides how work is cut into tasks but changes no bit of a result.

use std::sync::LazyLock;

/// What the kernels were measured with. Sizes far from it are no better known than an unknown one.
const USUAL_BYTES: usize = 1 << 20;

pub(crate) static CACHE_BYTES: LazyLock<usize> =
    LazyLock::new(|| reported().map_or(USUAL_BYTES, |bytes| bytes.clamp(USUAL_BYTES / 2, 2 * USUAL_BYTES)));

#[cfg(target_arch = "x86_64")]
#[allow(unused_unsafe)]
fn reported() -> Option<usize> {
    // SAFETY: every x86-64 CPU has the instruction and this leaf, which gives KiB on AMD's and on Intel's.
    let kibibytes = unsafe { std::arch::x86_64::__cpuid(0x8000_0006) }.ecx >> 16;
    (kibibytes > 0).then_some((kibibytes as usize) << 10)
}

#[cfg(not(target_arch = "x86_64"))]
fn reported() -> Option<usize> {
    let size = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index2/size").ok()?;
    Some(size.trim().strip_suffix('K')?.parse::<usize>().ok()? << 10)
}
