//! Admission control: memory is reserved for a request before the request is read.
//!
//! Large requests queue, so that they leave memory for their own runs. A request that waits is not
//! read, and HTTP/2's flow control then holds its sender back.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use super::buffer_pool::{BufferPool, LARGE_BYTES};
use crate::device::Device;
use crate::error::{Result, error};
use crate::remote::wire::{MAX_SHARED_BYTES, WINDOW_BYTES};
use crate::tensor::{DType, Memory, Reservation, Tensor};

/// A request up to this size never waits, since it may be the one that frees memory or ends a call.
pub const SMALL_BYTES: usize = 2 * MAX_SHARED_BYTES;
/// The memory that small requests can take together while they arrive, however full the budget is.
const SMALL_RESERVE_BYTES: u64 = 16 << 20;
/// The lower and upper bounds on the bytes that waiting requests may have sent already.
const BACKLOG_BYTES: (u64, u64) = (32 << 20, 256 << 20);
/// How long a request waits for others to end. The others may never end, or may be waiting for this
/// request.
const MAX_WAIT: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(5);

pub struct AdmissionControl {
    budget: Memory,
    buffer_pool: Arc<BufferPool>,
    /// The total size in KiB of the large requests that may be arriving or running at once. A
    /// larger request goes alone.
    share: u32,
    /// The permits for `share`, one for each KiB. The request at the head of the queue holds the
    /// lock.
    permits: Mutex<Arc<Semaphore>>,
    backlog: Memory,
    small_reserve: Memory,
}

/// The permits and the memory that a request holds until it has run.
#[derive(Default)]
pub struct RequestPermit {
    _permit: Option<OwnedSemaphorePermit>,
    /// The device memory that is set aside for the request's tensors.
    tensor_memory: Option<Reservation>,
}

impl RequestPermit {
    /// Releases the memory that was set aside. Call this just before making the tensors, which are
    /// then counted themselves.
    pub fn release_tensor_memory(&mut self) {
        self.tensor_memory = None;
    }
}

/// A message's bytes, which count against the budget for as long as any part of the decoded message
/// refers to them.
pub struct MessageBuffer {
    bytes: Tensor,
    charge: Reservation,
    /// The pool that gets the buffer afterwards, provided that this memory has room.
    reuse: Option<(Arc<BufferPool>, Memory)>,
}

impl MessageBuffer {
    pub fn as_mut(&mut self) -> &mut [u8] {
        self.bytes.words_mut()
    }

    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for MessageBuffer {
    fn as_ref(&self) -> &[u8] {
        self.bytes.words()
    }
}

impl Drop for MessageBuffer {
    fn drop(&mut self) {
        self.charge.give_back();
        if let Some((buffer_pool, memory)) = &self.reuse {
            buffer_pool.release(std::mem::take(&mut self.bytes), memory);
        }
    }
}

impl AdmissionControl {
    pub fn new(budget: &Memory, devices: &[Device], buffer_pool: Arc<BufferPool>) -> Self {
        let limit = |memory: &Memory| memory.limit().unwrap_or(u64::MAX);
        let limits = devices.iter().map(|device| limit(device.memory()));
        let (usable, (least, most)) =
            (limits.fold(0, u64::saturating_add).min(limit(budget)), BACKLOG_BYTES);
        let share = ((usable / 4) >> 10).clamp(1, 1 << 28) as u32;
        let backlog = (usable / 2).clamp(least, most).min(limit(budget) / 4);
        Self {
            budget: budget.clone(),
            buffer_pool,
            share,
            permits: Mutex::new(Arc::new(Semaphore::new(share as usize))),
            backlog: Memory::new(String::new(), Some(backlog)),
            small_reserve: Memory::new(String::new(), Some(SMALL_RESERVE_BYTES)),
        }
    }

    /// Returns a window larger than all the bytes that are left unread, or waiting requests would
    /// hold up the rest.
    pub fn connection_window(&self) -> u32 {
        4 * WINDOW_BYTES + self.backlog.limit().unwrap_or(0) as u32
    }

    pub fn small(&self, length: usize) -> Result<MessageBuffer> {
        let charge = self.small_reserve.reserve(length as u64);
        let charge = charge.or_else(|_| self.budget.reserve(length as u64))?;
        Ok(MessageBuffer { bytes: Tensor::zeros(DType::U8, [length])?, charge, reuse: None })
    }

    /// Waits until there is memory for a large request, which may be for any of the `devices`.
    /// While the worker `is_busy`, memory may come free.
    pub async fn large(
        &self,
        length: usize,
        devices: &[Device],
        is_busy: impl Fn() -> bool,
    ) -> Result<(MessageBuffer, RequestPermit)> {
        let mut admitting = pin!(self.admit(length, devices, is_busy));
        let admitted = async {
            if let Some(outcome) = admitting.as_mut().now_or_never() {
                return outcome;
            }
            let unread = length.min(WINDOW_BYTES as usize) as u64;
            let _place = self.backlog.reserve(unread).map_err(|_| {
                error!(ResourceExhausted, "too many are waiting already; retry later")
            })?;
            let _charge = self.budget.reserve(unread)?;
            admitting.await
        };
        admitted.await.map_err(|error| {
            error.within(format_args!("the worker has no room for a request of {length} bytes"))
        })
    }

    async fn admit(
        &self,
        length: usize,
        devices: &[Device],
        is_busy: impl Fn() -> bool,
    ) -> Result<(MessageBuffer, RequestPermit)> {
        let (arrived, mut permits) = (Instant::now(), self.permits.lock().await);
        let size = (length >> 10).min(self.share as usize) as u32;
        let permit = loop {
            match timeout(MAX_WAIT, permits.clone().acquire_many_owned(size)).await {
                Ok(permit) => break permit.ok(),
                // From here on, the requests that are under way count only against the memory.
                Err(_) => *permits = Arc::new(Semaphore::new(self.share as usize)),
            }
        };
        let others_arrive = || permits.available_permits() + (size as usize) < self.share as usize;
        let (charge, tensor_memory) = loop {
            match self.reserve(length as u64, devices) {
                Err(_) if (is_busy() || others_arrive()) && arrived.elapsed() < MAX_WAIT => {
                    sleep(TICK).await
                }
                outcome => break outcome?,
            }
        };
        let (bytes, reuse) = match length >= LARGE_BYTES {
            true => {
                let reuse = (self.buffer_pool.clone(), tensor_memory.memory().clone());
                (self.buffer_pool.allocate(DType::U8, &[length])?, Some(reuse))
            }
            false => (Tensor::zeros(DType::U8, [length])?, None),
        };
        Ok((
            MessageBuffer { bytes, charge, reuse },
            RequestPermit { _permit: permit, tensor_memory: Some(tensor_memory) },
        ))
    }

    /// Reserves memory for the message, and for the tensors that are copied out of the message.
    fn reserve(&self, bytes: u64, devices: &[Device]) -> Result<(Reservation, Reservation)> {
        let none = Err(error!(Unavailable, "it has no device"));
        let tensor_memory = devices
            .iter()
            .fold(none, |found, device| found.or_else(|_| device.memory().reserve(bytes)))?;
        Ok((self.budget.reserve(bytes)?, tensor_memory))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::{DeviceInfo, DeviceName};
    use crate::error::Code;

    const MIB: usize = 1 << 20;

    fn with_limit(mebibytes: u64) -> (AdmissionControl, [Device; 1]) {
        let name = DeviceName::new("localhost", 0, 0, "CPU", 0).unwrap();
        let info = DeviceInfo::new(name).unwrap().with_memory_limit(Some(mebibytes << 20));
        let (budget, devices) = (Memory::budget(1 << 30), [Device::new(info)]);
        (AdmissionControl::new(&budget, &devices, BufferPool::new(&budget)), devices)
    }

    #[cfg(feature = "testkit")]
    #[tokio::test(start_paused = true)]
    async fn a_request_that_never_ends_holds_the_others_up_only_once() {
        let ((admission, devices), start) = (with_limit(40), Instant::now());
        let _endless = admission.large(15 * MIB, &devices, || true).await.unwrap();
        for _ in 0..3 {
            admission.large(15 * MIB, &devices, || true).await.unwrap();
        }
        assert_eq!(start.elapsed(), MAX_WAIT);
        let refusal = admission.large(30 * MIB, &devices, || true).await.err().unwrap();
        assert_eq!((refusal.code(), start.elapsed()), (Code::ResourceExhausted, 2 * MAX_WAIT));
    }

    #[tokio::test]
    async fn waiting_requests_are_counted_and_bounded() {
        let (admission, devices) = with_limit(40);
        let arrive = || Box::pin(admission.large(10 * MIB, &devices, || true));
        let (first, mut waiting) = (arrive().await.unwrap(), [(); 4].map(|()| arrive()));
        assert!(waiting.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
        assert_eq!(admission.budget.used() as usize, (10 + 4 * 8) * MIB);
        assert_eq!(arrive().await.err().unwrap().code(), Code::ResourceExhausted);
        drop(first);
        for waiter in waiting {
            waiter.await.unwrap();
        }
        assert_eq!((admission.budget.used(), devices[0].memory().peak() as usize), (0, 10 * MIB));
    }
}
