//! Zeroed, cache-line-aligned memory, and the pointer through which tasks write disjoint parts of it.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;

use memmap2::MmapMut;

/// The alignment of every [`Buffer`]: one cache line, and one AVX-512 vector.
pub const ALIGNMENT: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

/// The system refused memory.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("out of memory: {} MiB were asked for at once", .bytes.div_ceil(1 << 20))]
pub struct OutOfMemory {
    /// The size of the refused request.
    pub bytes: usize,
}

impl From<OutOfMemory> for onnxfit_error::Error {
    fn from(error: OutOfMemory) -> Self {
        Self::wrapping(onnxfit_error::ErrorKind::System, error)
    }
}

/// Zeroed, aligned bytes. Large ones ask for huge pages, since streaming weights otherwise thrashes the TLB.
pub struct Buffer {
    start: NonNull<u8>,
    len: usize,
    mapping: Option<MmapMut>,
}

// SAFETY: the buffer owns its bytes as a `Vec<u8>` does.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Allocates `len` zero bytes.
    pub fn zeroed(len: usize) -> Result<Self, OutOfMemory> {
        Self::in_small_pages(len).inspect(Self::ask_for_huge_pages)
    }

    /// As [`zeroed`](Self::zeroed), for scattered writes: each would otherwise take a whole huge page at once.
    pub fn in_small_pages(len: usize) -> Result<Self, OutOfMemory> {
        let refused = OutOfMemory { bytes: len };
        // A sanitizer watches the ends of what is on the heap only.
        if len < HUGE_PAGE || cfg!(separate_buffers) && len < 1 << 30 {
            // SAFETY: the layout's size is not zero.
            let start = NonNull::new(unsafe { alloc_zeroed(Self::heap_layout(len)) }).ok_or(refused)?;
            return Ok(Self { start, len, mapping: None });
        }
        let mut mapping = MmapMut::map_anon(len.checked_add(HUGE_PAGE).ok_or(refused)?).map_err(|_| refused)?;
        let skip = mapping.as_ptr().align_offset(HUGE_PAGE);
        Ok(Self { start: NonNull::from(&mut mapping[skip..]).cast(), len, mapping: Some(mapping) })
    }

    /// Only a hint, which kernels without huge pages refuse. The partial last page stays small, to waste nothing.
    pub fn ask_for_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        if let Some(mapping) = &self.mapping {
            let skip = mapping.as_ptr().align_offset(HUGE_PAGE);
            let _ = mapping.advise_range(memmap2::Advice::HugePage, skip, self.len - self.len % HUGE_PAGE);
        }
    }

    fn heap_layout(len: usize) -> Layout {
        Layout::from_size_align(len.max(1), ALIGNMENT).expect("heap buffers are small")
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `start` points at `len` initialised bytes that the buffer owns.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.mapping.is_none() {
            // SAFETY: `zeroed` allocated it with this layout.
            unsafe { dealloc(self.start.as_ptr(), Self::heap_layout(self.len)) }
        }
    }
}

/// An output that the tasks of one job share, each writing its own part.
pub(crate) struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    borrow: std::marker::PhantomData<&'a mut [T]>,
}

// SAFETY: every access goes through an unsafe method or a raw pointer, whose user keeps the parts disjoint.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub(crate) fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: std::marker::PhantomData }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn at(&self, offset: usize) -> *mut T {
        self.start.wrapping_add(offset)
    }

    /// # Safety
    /// Nothing else may touch `range` while the slice lives.
    #[allow(clippy::mut_from_ref)]
    pub(crate) unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}
