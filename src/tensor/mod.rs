//! Tensors: dense, row-major, and cheap to clone.

mod arena;
#[cfg(any(test, feature = "ndarray"))]
mod arrays;
mod cast;
mod checked;
mod display;
mod dtype;
mod memory;
pub mod npy;
mod raw;
mod resource;
mod shape;
mod small;
mod storage;
mod variable;
mod variant;

use std::any::Any;
use std::sync::Arc;

use num_complex::Complex;

pub(crate) use arena::{Arena, IdleArenas};
pub(crate) use cast::convert;
pub use dtype::DType;
pub(crate) use dtype::{with_complex, with_number, with_types, with_word};
#[cfg(feature = "remote")]
pub(crate) use memory::Cache;
pub use memory::{Memory, Reservation};
pub(crate) use raw::Zeros;
pub use shape::PartialShape;
pub(crate) use shape::{Shape, element_count};
pub use storage::Element;
use storage::{Block, Buffer, Inline, Storage, wrong_view};
pub(crate) use variable::{Contents, Variable};
#[cfg(feature = "json")]
pub(crate) use {checked::Misfit, checked::Narrow, shape::MAX_RANK};

use crate::error::{Result, ensure, error};

/// An immutable array of any rank, in row-major order. Clones share the elements.
///
/// ```
/// use tensorcast::{DType, Tensor};
///
/// let matrix = Tensor::from_vec([2, 3], vec![1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
/// assert_eq!((matrix.dtype(), matrix.shape()), (DType::F32, &[2, 3][..]));
/// assert_eq!(matrix.as_slice::<f32>()?[4], 5.0);
/// assert_eq!(matrix.to_string(), "[[1.0, 2.0, 3.0],\n [4.0, 5.0, 6.0]]");
/// # Ok::<(), tensorcast::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    len: usize,
    shape: Shape,
    storage: Storage,
}

impl Tensor {
    /// Takes over `values` without copying them, unless they are `Complex<f32>`. The number of
    /// values must match the shape.
    pub fn from_vec<T: Element>(shape: impl AsRef<[usize]>, values: Vec<T>) -> Result<Self> {
        Self::from(values).reshape(shape)
    }

    /// A tensor of rank 0.
    pub fn scalar<T: Element>(value: T) -> Self {
        if T::DTYPE == DType::String {
            return Self { shape: Shape::new(), ..Self::from(vec![value]) };
        }
        let mut words = Inline::default();
        T::view_inline_mut(&mut words)[0] = value;
        Self { dtype: T::DTYPE, len: 1, shape: Shape::new(), storage: Storage::Inline(words) }
    }

    /// A string tensor, copied from anything that holds bytes, such as `&str`.
    pub fn from_strings<S: AsRef<[u8]>>(
        shape: impl AsRef<[usize]>,
        values: impl IntoIterator<Item = S>,
    ) -> Result<Self> {
        Self::from_vec(shape, values.into_iter().map(|value| value.as_ref().to_vec()).collect())
    }

    /// A tensor of zeros, `false` or empty strings. A tensor too large for memory is an error.
    pub fn zeros(dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        Self::allocate(dtype, shape.as_ref(), |len| {
            Buffer::zeroed(dtype, len).map(Block::uncharged)
        })
    }

    #[inline]
    fn allocate(
        dtype: DType,
        shape: &[usize],
        block: impl FnOnce(usize) -> Result<Arc<Block>>,
    ) -> Result<Self> {
        let len = element_count(shape)?;
        let storage = if dtype.size().is_some_and(|size| size * len <= size_of::<Inline>()) {
            Storage::Inline(Inline::default())
        } else {
            let block =
                block(len).map_err(|error| error.within(format_args!("shape {shape:?}")))?;
            Storage::Heap { start: block.buffer.aligned_start(), block }
        };
        Ok(Self { dtype, len, shape: Shape::from_slice(shape), storage })
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension. A scalar has none.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of dimensions.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether some dimension is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The elements in row-major order. `T` must match the dtype.
    #[inline]
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        ensure!(self.dtype == T::DTYPE, "expected a {} tensor, got {}", T::DTYPE, self.summary());
        Ok(self.words())
    }

    /// The same elements under another shape, without a copy.
    pub fn reshape(mut self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        let len = element_count(shape)?;
        ensure!(
            len == self.len,
            "shape {shape:?} needs {len} elements, but there are {}",
            self.len
        );
        self.shape = Shape::from_slice(shape);
        Ok(self)
    }

    /// The elements as any type of their size.
    #[inline]
    pub(crate) fn words<T: Element>(&self) -> &[T] {
        match &self.storage {
            Storage::Inline(words) => &T::view_inline(words)[..self.len],
            Storage::Heap { block, start } => &T::view(&block.buffer)[*start..][..self.len],
            Storage::Opaque(_) => wrong_view(T::DTYPE),
        }
    }

    /// Like [`Self::words`], for a tensor that is new or [unique](Self::is_unique).
    #[inline]
    pub(crate) fn words_mut<T: Element>(&mut self) -> &mut [T] {
        match &mut self.storage {
            Storage::Inline(words) => &mut T::view_inline_mut(words)[..self.len],
            Storage::Heap { block, start } => {
                let block = Arc::get_mut(block).expect("only an unshared tensor is written");
                &mut T::view_mut(&mut block.buffer)[*start..][..self.len]
            }
            Storage::Opaque(_) => wrong_view(T::DTYPE),
        }
    }

    /// Whether nothing else can see the elements, so that they may be overwritten.
    #[inline]
    pub(crate) fn is_unique(&self) -> bool {
        match &self.storage {
            Storage::Inline(_) => true,
            Storage::Heap { block, .. } => Arc::strong_count(block) == 1,
            Storage::Opaque(value) => Arc::strong_count(value) == 1,
        }
    }

    /// A run of consecutive elements, from element `offset` on, that shares this tensor's buffer.
    pub(crate) fn view(&self, offset: usize, shape: &[usize]) -> Result<Self> {
        let len = element_count(shape)?;
        ensure!(offset + len <= self.len, Internal, "a view lies outside its tensor");
        if self.dtype == DType::Variant {
            let scalars = (offset..offset + len).map(|index| self.variant(index));
            return Self::from_variants(shape, scalars.collect());
        }
        let Storage::Heap { block, start } = &self.storage else {
            let mut part = Self::zeros(self.dtype, shape)?;
            with_word!(self.dtype, T => {
                part.words_mut::<T>().clone_from_slice(&self.words()[offset..][..len])
            });
            return Ok(part);
        };
        let storage = Storage::Heap { block: block.clone(), start: start + offset };
        Ok(Self { dtype: self.dtype, len, shape: Shape::from_slice(shape), storage })
    }

    /// A scalar that stands for a resource or a tensor list.
    pub(crate) fn from_opaque(dtype: DType, value: Arc<dyn Any + Send + Sync>) -> Self {
        Self { dtype, len: 1, shape: Shape::new(), storage: Storage::Opaque(value) }
    }

    pub(crate) fn opaque<T: Any>(&self) -> Option<&T> {
        let Storage::Opaque(value) = &self.storage else { return None };
        value.downcast_ref()
    }

    pub(crate) fn opaque_mut<T: Any>(&mut self) -> Option<&mut T> {
        let Storage::Opaque(value) = &mut self.storage else { return None };
        Arc::get_mut(value)?.downcast_mut()
    }

    /// The elements of an `int32` or `int64` tensor, as graphs use for shapes, axes and indices.
    pub(crate) fn integers(&self) -> Result<smallvec::SmallVec<[i64; 8]>> {
        match self.dtype {
            DType::I32 => Ok(self.words::<i32>().iter().map(|&value| i64::from(value)).collect()),
            DType::I64 => Ok(self.words::<i64>().into()),
            _ => Err(error!(InvalidArgument, "expected int32 or int64, got {}", self.summary())),
        }
    }

    /// The single element of an `int32` or `int64` tensor.
    pub(crate) fn integer(&self) -> Result<i64> {
        ensure!(self.len == 1, "expected one integer, got {}", self.summary());
        Ok(self.integers()?[0])
    }
}

/// An empty `float32` vector.
impl Default for Tensor {
    #[inline]
    fn default() -> Self {
        let shape = Shape::from_buf_and_len([0; 4], 1);
        Self { dtype: DType::F32, len: 0, shape, storage: Storage::Inline(Inline::default()) }
    }
}

/// Makes a vector, as [`Tensor::from_vec`] makes it.
impl<T: Element> From<Vec<T>> for Tensor {
    fn from(values: Vec<T>) -> Self {
        let len = values.len();
        let storage = Storage::Heap { block: Block::uncharged(T::into_buffer(values)), start: 0 };
        Self { dtype: T::DTYPE, len, shape: Shape::from_slice(&[len]), storage }
    }
}

/// Tensors are equal if their dtypes, shapes and elements are. As with floats themselves, NaN
/// equals nothing.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        fn same<T: Element>(left: &Tensor, right: &Tensor) -> bool {
            left.words::<T>() == right.words::<T>()
        }
        self.dtype == other.dtype
            && self.shape == other.shape
            && with_number!(self.dtype, T => same::<T>(self, other), _ => match self.dtype {
                DType::Complex64 => same::<Complex<f32>>(self, other),
                DType::Complex128 => same::<Complex<f64>>(self, other),
                DType::Bool => same::<bool>(self, other),
                DType::String => same::<Vec<u8>>(self, other),
                _ => false,
            })
    }
}
