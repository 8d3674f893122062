//! Where a tensor's elements live, and how Rust types map onto that.

use std::any::Any;
use std::sync::Arc;

use bytemuck::allocation::{cast_vec, pod_collect_to_vec, try_zeroed_vec};
use half::{bf16, f16};
use memmap2::MmapMut;
use num_complex::Complex;

use super::{DType, Reservation};
use crate::error::{Result, bail, error};

/// Room for the shapes, counters and predicates that make up most of a graph's values.
pub(super) type Inline = [u64; 3];

const CACHE_LINE: usize = 64;
/// A smaller buffer would waste too much of its last page.
const MIN_MAPPED_BYTES: usize = 64 << 10;
/// glibc reuses the memory of a smaller buffer, and maps new pages for each one of this size.
const MIN_HUGE_RESULT_BYTES: usize = 32 << 20;

#[derive(Clone)]
pub(super) enum Storage {
    Inline(Inline),
    Heap {
        block: Arc<Block>,
        start: usize,
    },
    /// A resource handle or a tensor list.
    Opaque(Arc<dyn Any + Send + Sync>),
}

pub(super) struct Block {
    pub buffer: Buffer,
    /// The reservation, while the buffer counts against a device.
    pub charge: Option<Reservation>,
}

impl Block {
    pub fn uncharged(buffer: Buffer) -> Arc<Self> {
        Arc::new(Self { buffer, charge: None })
    }
}

/// Elements by size rather than by type, so that one buffer can serve `f32` and then `i32`.
pub enum Buffer {
    Bits8(Vec<u8>),
    Bits16(Vec<u16>),
    Bits32(Vec<u32>),
    Bits64(Vec<u64>),
    Bits128(Vec<Complex<f64>>),
    Bools(Vec<bool>),
    Strings(Vec<Vec<u8>>),
    /// Numbers of up to 64 bits, in whole words.
    Mapped(MmapMut),
}

impl Buffer {
    /// Zeroed room for `len` elements from [`Self::aligned_start`] on.
    pub(super) fn zeroed(dtype: DType, len: usize) -> Result<Self> {
        let padded = len + dtype.size().map_or(0, |size| CACHE_LINE / size);
        let buffer = match (dtype, dtype.size()) {
            (DType::Bool, _) => try_zeroed_vec(padded).map(Self::Bools),
            (DType::String, _) => empty_strings(len).map(Self::Strings).ok_or(()),
            (_, Some(1)) => try_zeroed_vec(padded).map(Self::Bits8),
            (_, Some(2)) => try_zeroed_vec(padded).map(Self::Bits16),
            (_, Some(4)) => try_zeroed_vec(padded).map(Self::Bits32),
            (_, Some(8)) => try_zeroed_vec(padded).map(Self::Bits64),
            (_, Some(_)) => try_zeroed_vec(padded).map(Self::Bits128),
            (_, None) => bail!(Unimplemented, "cannot make a tensor of {dtype} elements"),
        };
        buffer.map_err(|()| error!(ResourceExhausted, "cannot allocate {len} {dtype} elements"))
    }

    /// Like [`Self::zeroed`], for a buffer that a kernel is about to fill.
    pub(super) fn for_result(dtype: DType, len: usize) -> Result<Self> {
        match len * dtype.footprint() >= MIN_HUGE_RESULT_BYTES {
            true => Self::untouched(dtype, len).inspect(|it| it.ask_for_huge_pages(false)),
            false => Self::zeroed(dtype, len),
        }
    }

    /// Like [`Self::zeroed`], for a buffer that lasts. A large buffer gets pages of its own, which
    /// go back to the system when the buffer is dropped, whereas an allocator would keep them.
    pub(super) fn mapped(dtype: DType, len: usize) -> Result<Self> {
        Self::untouched(dtype, len).inspect(|it| it.ask_for_huge_pages(true))
    }

    /// Like [`Self::mapped`], but a page takes no memory until it is written.
    pub(super) fn untouched(dtype: DType, len: usize) -> Result<Self> {
        let bytes = mappable_size(dtype).map_or(0, |size| (len * size).next_multiple_of(8));
        let pages = (bytes >= MIN_MAPPED_BYTES).then(|| MmapMut::map_anon(bytes).ok()).flatten();
        pages.map_or_else(|| Self::zeroed(dtype, len), |pages| Ok(Self::Mapped(pages)))
    }

    /// Huge pages take less time to get and to find. A kernel that does not know the advice gives
    /// ordinary pages as they are touched.
    #[cfg(target_os = "linux")]
    fn ask_for_huge_pages(&self, at_once: bool) {
        let Self::Mapped(pages) = self else { return };
        drop(pages.advise(memmap2::Advice::HugePage));
        if at_once {
            drop(pages.advise(memmap2::Advice::PopulateWrite));
        }
    }

    #[cfg(not(target_os = "linux"))]
    fn ask_for_huge_pages(&self, _at_once: bool) {}

    /// The first element on a cache line, where vector loads never straddle two lines.
    pub(super) fn aligned_start(&self) -> usize {
        match self {
            Self::Bits32(words) => words.as_ptr().align_offset(CACHE_LINE).min(words.len()),
            _ => 0,
        }
    }

    /// How many elements of `dtype` fit after the aligned start. Strings are never reused.
    pub(super) fn room_for(&self, dtype: DType) -> usize {
        match (self, dtype.size()) {
            (Self::Bools(words), _) if dtype == DType::Bool => words.len(),
            (Self::Bits8(words), Some(1)) if dtype != DType::Bool => words.len(),
            (Self::Bits16(words), Some(2)) => words.len(),
            (Self::Bits32(words), Some(4)) => words.len() - self.aligned_start(),
            (Self::Bits64(words), Some(8)) => words.len(),
            (Self::Bits128(words), Some(16)) => words.len(),
            (Self::Mapped(pages), _) => mappable_size(dtype).map_or(0, |size| pages.len() / size),
            _ => 0,
        }
    }

    /// Like [`Self::room_for`], for the dtype that it holds, which may be strings.
    pub(super) fn len(&self, dtype: DType) -> usize {
        if let Self::Strings(strings) = self { strings.len() } else { self.room_for(dtype) }
    }
}

fn mappable_size(dtype: DType) -> Option<usize> {
    dtype.size().filter(|&size| size <= 8 && dtype != DType::Bool)
}

fn empty_strings(len: usize) -> Option<Vec<Vec<u8>>> {
    let mut strings = Vec::new();
    strings.try_reserve_exact(len).ok()?;
    strings.resize(len, Vec::new());
    Some(strings)
}

/// A Rust type that a [`Tensor`](super::Tensor) can hold.
///
/// The element types are the primitive integers up to 64 bits, `f32`, `f64`, [`f16`](struct@f16),
/// [`bf16`], [`Complex`] of `f32` or `f64`, `bool`, and `Vec<u8>` for byte strings.
pub trait Element: Stored + Clone + Default + PartialEq + Send + Sync + 'static {
    /// The dtype of a tensor of this type.
    const DTYPE: DType;
}

/// The sealed half of [`Element`]. The views panic on a buffer of another element size, which
/// callers rule out by checking the dtype.
pub trait Stored: Sized {
    fn into_buffer(values: Vec<Self>) -> Buffer;
    fn view(buffer: &Buffer) -> &[Self];
    fn view_mut(buffer: &mut Buffer) -> &mut [Self];
    fn view_inline(words: &[u64]) -> &[Self];
    fn view_inline_mut(words: &mut [u64]) -> &mut [Self];
}

macro_rules! element {
    (
        $type:ty, $dtype:ident, $variant:ident,
        $wrap:expr, $view:expr, $view_mut:expr, $inline:expr, $inline_mut:expr
    ) => {
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl Stored for $type {
            fn into_buffer(values: Vec<Self>) -> Buffer {
                Buffer::$variant($wrap(values))
            }

            #[inline]
            fn view(buffer: &Buffer) -> &[Self] {
                match buffer {
                    Buffer::$variant(words) => $view(words),
                    Buffer::Mapped(pages) => Self::view_inline(bytemuck::cast_slice(pages)),
                    _ => wrong_view(Self::DTYPE),
                }
            }

            #[inline]
            fn view_mut(buffer: &mut Buffer) -> &mut [Self] {
                match buffer {
                    Buffer::$variant(words) => $view_mut(words),
                    Buffer::Mapped(pages) => Self::view_inline_mut(bytemuck::cast_slice_mut(pages)),
                    _ => wrong_view(Self::DTYPE),
                }
            }

            #[inline]
            fn view_inline(words: &[u64]) -> &[Self] {
                $inline(words)
            }

            #[inline]
            fn view_inline_mut(words: &mut [u64]) -> &mut [Self] {
                $inline_mut(words)
            }
        }
    };
}

macro_rules! numbers {
    ($($type:ty: $dtype:ident in $variant:ident),+) => {$(
        element!($type, $dtype, $variant, cast_vec, bytemuck::cast_slice, bytemuck::cast_slice_mut,
            bytemuck::cast_slice, bytemuck::cast_slice_mut);
    )+};
}

numbers!(
    u8: U8 in Bits8, i8: I8 in Bits8,
    u16: U16 in Bits16, i16: I16 in Bits16, f16: F16 in Bits16, bf16: BF16 in Bits16,
    u32: U32 in Bits32, i32: I32 in Bits32, f32: F32 in Bits32,
    u64: U64 in Bits64, i64: I64 in Bits64, f64: F64 in Bits64
);
element!(
    Complex<f32>,
    Complex64,
    Bits64,
    // The values are copied, since the buffer's words are more strictly aligned.
    |values: Vec<Self>| pod_collect_to_vec(&values),
    bytemuck::cast_slice,
    bytemuck::cast_slice_mut,
    bytemuck::cast_slice,
    bytemuck::cast_slice_mut
);
element!(
    Complex<f64>,
    Complex128,
    Bits128,
    Vec::from,
    Vec::as_slice,
    Vec::as_mut_slice,
    |words| bytemuck::cast_slice(<[u64]>::split_at(words, 2).0),
    |words| bytemuck::cast_slice_mut(<[u64]>::split_at_mut(words, 2).0)
);
element!(
    bool,
    Bool,
    Bools,
    Vec::from,
    Vec::as_slice,
    Vec::as_mut_slice,
    bytemuck::checked::cast_slice,
    bytemuck::checked::cast_slice_mut
);
element!(
    Vec<u8>,
    String,
    Strings,
    Vec::from,
    Vec::as_slice,
    Vec::as_mut_slice,
    |_| wrong_view(DType::String),
    |_| wrong_view(DType::String)
);

#[cold]
pub(super) fn wrong_view(dtype: DType) -> ! {
    panic!("a tensor of another element size was read as {dtype}")
}
