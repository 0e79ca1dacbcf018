//! How tensors lie on a GPU. A shader can write nothing smaller than a 32-bit word, so a narrower element takes a whole
//! one.

use std::borrow::Cow;

use onnxfit_schedule::StridedCopy;
use onnxfit_tensor::{DType, Tensor, TensorType};

/// In bytes, like the next.
pub(crate) const WORD: usize = 4;
/// No adapter asks that a binding start at a multiple of more.
pub(crate) const ALIGNMENT: usize = 256;

pub(crate) fn words_in(dtype: DType) -> usize {
    dtype.size().div_ceil(WORD)
}

pub(crate) fn words_of(ty: &TensorType) -> usize {
    ty.count() * words_in(ty.dtype)
}

/// A tensor's bytes, as the GPU holds them.
pub(crate) fn widened(tensor: &Tensor) -> Cow<'_, [u8]> {
    let size = tensor.dtype().size();
    if size >= WORD {
        return tensor.bytes().into();
    }
    let mut words = vec![0; tensor.count() * WORD];
    words.chunks_exact_mut(WORD).zip(tensor.bytes().chunks_exact(size)).for_each(|(word, element)| {
        word[..size].copy_from_slice(element);
    });
    words.into()
}

/// Fills the start of a tensor's bytes from those that the GPU holds, and gives how many that makes.
pub(crate) fn narrow(dtype: DType, words: &[u8], bytes: &mut [u8]) -> usize {
    let size = dtype.size().min(WORD);
    if size == WORD {
        bytes[..words.len()].copy_from_slice(words);
    } else {
        let pairs = bytes.chunks_exact_mut(size).zip(words.chunks_exact(WORD));
        pairs.for_each(|(element, word)| element.copy_from_slice(&word[..size]));
    }
    words.len() / WORD * size
}

/// Fresh optimizer state is the same in any order, and takes no memory for as long as nothing writes it.
pub(crate) fn is_zero(tensor: &Tensor) -> bool {
    tensor.bytes().iter().all(|&byte| byte == 0)
}

/// The tensor with its elements in another order.
pub(crate) fn rearranged(tensor: &Tensor, copies: &[StridedCopy]) -> Tensor {
    fn walk<T: Copy>(copy: &StridedCopy, axis: usize, [from, to]: [usize; 2], source: &[T], target: &mut [T]) {
        let step = |at: usize| [from + at * copy.from.strides[axis] as usize, to + at * copy.to.strides[axis] as usize];
        let places = (0..copy.shape[axis]).map(step);
        if axis + 1 == copy.shape.len() {
            places.for_each(|[from, to]| target[to] = source[from]);
        } else {
            places.for_each(|place| walk(copy, axis + 1, place, source, target));
        }
    }
    fn run<const SIZE: usize>(copies: &[StridedCopy], source: &[u8], target: &mut [u8]) {
        let (source, target) = (source.as_chunks::<SIZE>().0, target.as_chunks_mut::<SIZE>().0);
        copies.iter().for_each(|copy| walk(copy, 0, [copy.from.offset, copy.to.offset], source, target));
    }
    if is_zero(tensor) {
        return tensor.clone();
    }
    let run = [run::<1>, run::<2>, run::<4>, run::<8>][tensor.dtype().size().ilog2() as usize];
    let Ok(result) = Tensor::filled_by(&tensor.ty(), |target| {
        run(copies, tensor.bytes(), target);
        Ok::<_, std::convert::Infallible>(())
    });
    result
}
