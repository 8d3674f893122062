//! Values small enough to live in the tensor itself, changed where they lie.
//!
//! Moving a whole tensor that has only just been written stalls the processor, for longer than an op
//! on a few elements takes.

use super::storage::{Inline, Storage};
use super::{Element, Tensor};

impl Tensor {
    /// The most `f32`s that need no buffer.
    pub(crate) const INLINE_FLOATS: usize = size_of::<Inline>() / size_of::<f32>();

    /// Whether the elements are inline, so that the tensor has no buffer to release.
    #[inline]
    pub(crate) fn is_inline(&self) -> bool {
        matches!(self.storage, Storage::Inline(_))
    }

    /// Overwrites the tensor with a new shape and elements, which must fit inline.
    #[inline(always)]
    pub(crate) fn overwrite<T: Element + Copy>(&mut self, shape: &[usize], elements: &[T]) {
        debug_assert_eq!(shape.iter().product::<usize>(), elements.len());
        (self.dtype, self.len) = (T::DTYPE, elements.len());
        if !self.shape.iter().eq(shape) {
            self.shape = shape.into();
        }
        // Bytes that are left over from another dtype might not be valid as this one.
        self.storage = Storage::Inline(Inline::default());
        self.words_mut().iter_mut().zip(elements).for_each(|(to, from)| *to = *from);
    }
}
