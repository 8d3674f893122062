//! Arrays in a device's memory.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::abi::*;
use super::event::Event;
use super::{Client, PjrtDevice};
use crate::error::{Result, bail, error};
use crate::tensor::{DType, Shape, Tensor, element_count};

/// The dtypes in the order of `PJRT_Buffer_Type`, whose codes begin at 1.
const ELEMENTS: [DType; 15] = {
    use DType::*;
    [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64, BF16, Complex64, Complex128]
};

/// Returns PJRT's code for a dtype, or `None` for a dtype that no device holds.
pub fn element_code(dtype: DType) -> Option<i32> {
    ELEMENTS.iter().position(|&known| known == dtype).map(|index| index as i32 + 1)
}

/// The dtype and shape of an array.
#[derive(Clone, PartialEq)]
pub struct Type {
    pub dtype: DType,
    pub shape: Shape,
}

impl Type {
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.into() }
    }

    pub fn of(tensor: &Tensor) -> Self {
        Self::new(tensor.dtype(), tensor.shape())
    }

    pub fn bytes(&self) -> Result<u64> {
        Ok((element_count(&self.shape)? * self.dtype.footprint()) as u64)
    }
}

impl fmt::Debug for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

pub struct Buffer {
    client: Arc<Client>,
    pub(super) raw: Object,
}

// SAFETY: PJRT's objects may be used from any thread, and we never change a buffer.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl PjrtDevice {
    /// Copies a tensor to the device. The copy is complete when this method returns.
    pub fn upload(&self, tensor: &Tensor) -> Result<Buffer> {
        let Some(element) = element_code(tensor.dtype()) else {
            bail!(InvalidArgument, "a plugin's device cannot hold {}", tensor.summary())
        };
        let dims = Vec::from_iter(tensor.shape().iter().map(|&size| size as i64));
        let request = ClientBufferFromHostBuffer {
            client: self.client.raw,
            data: tensor.raw()?.as_ptr(),
            element,
            dims: dims[..].into(),
            device: self.raw,
            ..Default::default()
        };
        // SAFETY: the data is dense and of that type, and with the default semantics it is read only
        // during the call. The event and the buffer are ours.
        unsafe {
            let made = self.client.api.call(request)?;
            drop(Event::own(&self.client, made.done));
            Ok(Buffer::own(&self.client, made.buffer))
        }
    }
}

impl Buffer {
    /// # Safety
    /// `raw` must be one of this client's buffers that nothing else owns.
    pub(super) unsafe fn own(client: &Arc<Client>, raw: Object) -> Self {
        client.buffers.fetch_add(1, Relaxed);
        Self { client: client.clone(), raw }
    }

    pub fn array_type(&self) -> Result<Type> {
        let (api, buffer) = (self.client.api, self.raw);
        // SAFETY: the buffer is alive, and owns its dimensions.
        let (element, dims) = unsafe {
            (
                api.call(BufferElementType { buffer, element: 0 })?.element,
                api.call(BufferDimensions { buffer, ..Default::default() })?.dims.read(),
            )
        };
        let dtype = ELEMENTS.into_iter().find(|&dtype| element_code(dtype) == Some(element));
        Ok(Type {
            dtype: dtype
                .ok_or_else(|| error!(Unimplemented, "a result has PJRT type {element}"))?,
            shape: dims.iter().map(|&size| size as usize).collect(),
        })
    }

    /// Copies the buffer to the host. The copy begins at once.
    pub fn download(&self) -> Result<impl Future<Output = Result<Tensor>> + use<>> {
        let Type { dtype, shape } = self.array_type()?;
        // Not every byte is a valid `bool`. The box gives a stable address to small tensors, which
        // hold their elements inline.
        let stored = if dtype == DType::Bool { DType::U8 } else { dtype };
        let mut tensor = Box::new(Tensor::zeros(stored, &shape)?);
        let (bytes, minor_to_major) =
            (tensor.raw_mut()?, Vec::from_iter((0..shape.len() as i64).rev()));
        let layout = Versioned::new(MemoryLayout::new(&minor_to_major));
        let request = BufferToHostBuffer {
            buffer: self.raw,
            layout: &raw const layout,
            destination: bytes.as_mut_ptr(),
            size: bytes.len(),
            ..Default::default()
        };
        // SAFETY: the destination has the buffer's size, and nothing reads or frees it until the
        // event, which is ours, gives it back.
        let event = unsafe { Event::own(&self.client, self.client.api.call(request)?.event) };
        let copied = event.ready(tensor);
        Ok(async move { copied.await?.cast(dtype) })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the buffer is ours. The plugin keeps the memory until work that uses it has
        // ended.
        unsafe { self.client.api.destroy(BufferDestroy { buffer: self.raw }) };
        self.client.buffers.fetch_sub(1, Relaxed);
    }
}
