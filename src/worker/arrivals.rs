//! Room for a request, which it gets before it is read.
//!
//! Large requests take turns, so that they leave memory for their own runs. One that waits is not read,
//! and HTTP/2's flow control then holds its sender back.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use super::spares::{LARGE_BYTES, Spares};
use crate::device::Device;
use crate::error::{Result, error};
use crate::remote::wire::{MAX_SHARED_BYTES, WINDOW_BYTES};
use crate::tensor::{DType, Memory, Reservation, Tensor};

/// A request up to this size never waits, since it may be the one that frees memory or ends a call.
pub const SMALL_BYTES: usize = 2 * MAX_SHARED_BYTES;
/// What those can take together while they arrive, however full the budget is.
const SMALL_RESERVE_BYTES: u64 = 16 << 20;
/// The range of what the requests that wait may have sent already.
const BACKLOG_BYTES: (u64, u64) = (32 << 20, 256 << 20);
/// How long a request waits for others to end. They may never do so, or may be waiting for it.
const PATIENCE: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(5);

pub struct Arrivals {
    budget: Memory,
    spares: Arc<Spares>,
    /// In KiB, the large requests that may be arriving or running at once. A larger one goes alone.
    share: u32,
    /// It is locked by the first in the queue.
    turns: Mutex<Arc<Semaphore>>,
    backlog: Memory,
    small_reserve: Memory,
}

/// What a request holds until it has run.
#[derive(Default)]
pub struct Room {
    _turn: Option<OwnedSemaphorePermit>,
    /// For the tensors in it.
    promise: Option<Reservation>,
}

impl Room {
    /// Comes just before the tensors are made, which are then counted themselves.
    pub fn redeem(&mut self) {
        self.promise = None;
    }
}

/// A message's bytes, which count against the budget for as long as any part of it refers to them.
pub struct Buffer {
    bytes: Tensor,
    charge: Reservation,
    /// Where it goes afterwards, if that memory has room.
    reuse: Option<(Arc<Spares>, Memory)>,
}

impl Buffer {
    pub fn as_mut(&mut self) -> &mut [u8] {
        self.bytes.words_mut()
    }

    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self.bytes.words()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.charge.give_back();
        if let Some((spares, memory)) = &self.reuse {
            spares.release(std::mem::take(&mut self.bytes), memory);
        }
    }
}

impl Arrivals {
    pub fn new(budget: &Memory, devices: &[Device], spares: Arc<Spares>) -> Self {
        let limit = |memory: &Memory| memory.limit().unwrap_or(u64::MAX);
        let limits = devices.iter().map(|device| limit(device.memory()));
        let (usable, (least, most)) =
            (limits.fold(0, u64::saturating_add).min(limit(budget)), BACKLOG_BYTES);
        let share = ((usable / 4) >> 10).clamp(1, 1 << 28) as u32;
        let backlog = (usable / 2).clamp(least, most).min(limit(budget) / 4);
        Self {
            budget: budget.clone(),
            spares,
            share,
            turns: Mutex::new(Arc::new(Semaphore::new(share as usize))),
            backlog: Memory::new(String::new(), Some(backlog)),
            small_reserve: Memory::new(String::new(), Some(SMALL_RESERVE_BYTES)),
        }
    }

    /// It is larger than all that is left unread, or those that wait would hold up the rest.
    pub fn connection_window(&self) -> u32 {
        4 * WINDOW_BYTES + self.backlog.limit().unwrap_or(0) as u32
    }

    pub fn small(&self, length: usize) -> Result<Buffer> {
        let charge = self.small_reserve.reserve(length as u64);
        let charge = charge.or_else(|_| self.budget.reserve(length as u64))?;
        Ok(Buffer { bytes: Tensor::zeros(DType::U8, &[length])?, charge, reuse: None })
    }

    /// Any of the devices may be the one that the request is for. While the worker `is_busy`, memory may
    /// come free.
    pub async fn large(
        &self,
        length: usize,
        devices: &[Device],
        is_busy: impl Fn() -> bool,
    ) -> Result<(Buffer, Room)> {
        let mut admission = pin!(self.admit(length, devices, is_busy));
        let admitted = async {
            if let Some(outcome) = admission.as_mut().now_or_never() {
                return outcome;
            }
            let unread = length.min(WINDOW_BYTES as usize) as u64;
            let _place = self.backlog.reserve(unread).map_err(|_| {
                error!(ResourceExhausted, "too many are waiting already; retry later")
            })?;
            let _charge = self.budget.reserve(unread)?;
            admission.await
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
    ) -> Result<(Buffer, Room)> {
        let (arrived, mut turns) = (Instant::now(), self.turns.lock().await);
        let size = (length >> 10).min(self.share as usize) as u32;
        let turn = loop {
            match timeout(PATIENCE, turns.clone().acquire_many_owned(size)).await {
                Ok(turn) => break turn.ok(),
                // From here on, those that are under way count only against the memory.
                Err(_) => *turns = Arc::new(Semaphore::new(self.share as usize)),
            }
        };
        let others_arrive = || turns.available_permits() + (size as usize) < self.share as usize;
        let (charge, promise) = loop {
            match self.reserve(length as u64, devices) {
                Err(_) if (is_busy() || others_arrive()) && arrived.elapsed() < PATIENCE => {
                    sleep(TICK).await
                }
                outcome => break outcome?,
            }
        };
        let (bytes, reuse) = match length >= LARGE_BYTES {
            true => {
                let reuse = (self.spares.clone(), promise.memory().clone());
                (self.spares.allocate(DType::U8, &[length])?, Some(reuse))
            }
            false => (Tensor::zeros(DType::U8, &[length])?, None),
        };
        Ok((Buffer { bytes, charge, reuse }, Room { _turn: turn, promise: Some(promise) }))
    }

    /// For the message, and for the tensors that are copied out of it.
    fn reserve(&self, bytes: u64, devices: &[Device]) -> Result<(Reservation, Reservation)> {
        let none = Err(error!(Unavailable, "it has no device"));
        let promise = devices
            .iter()
            .fold(none, |found, device| found.or_else(|_| device.memory().reserve(bytes)))?;
        Ok((self.budget.reserve(bytes)?, promise))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::{DeviceInfo, DeviceName};
    use crate::error::Code;

    const MIB: usize = 1 << 20;

    fn with_limit(mebibytes: u64) -> (Arrivals, [Device; 1]) {
        let name = DeviceName::new("localhost", 0, 0, "CPU", 0).unwrap();
        let info = DeviceInfo::new(name).unwrap().with_memory_limit(Some(mebibytes << 20));
        let (budget, devices) = (Memory::budget(1 << 30), [Device::new(info)]);
        (Arrivals::new(&budget, &devices, Spares::new(&budget)), devices)
    }

    #[cfg(feature = "testkit")]
    #[tokio::test(start_paused = true)]
    async fn one_that_never_ends_holds_the_others_up_only_once() {
        let ((arrivals, devices), start) = (with_limit(40), Instant::now());
        let _endless = arrivals.large(15 * MIB, &devices, || true).await.unwrap();
        for _ in 0..3 {
            arrivals.large(15 * MIB, &devices, || true).await.unwrap();
        }
        assert_eq!(start.elapsed(), PATIENCE);
        let refusal = arrivals.large(30 * MIB, &devices, || true).await.err().unwrap();
        assert_eq!((refusal.code(), start.elapsed()), (Code::ResourceExhausted, 2 * PATIENCE));
    }

    #[tokio::test]
    async fn those_that_wait_are_counted_and_bounded() {
        let (arrivals, devices) = with_limit(40);
        let arrive = || Box::pin(arrivals.large(10 * MIB, &devices, || true));
        let (first, mut waiting) = (arrive().await.unwrap(), [(); 4].map(|()| arrive()));
        assert!(waiting.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
        assert_eq!(arrivals.budget.used() as usize, (10 + 4 * 8) * MIB);
        assert_eq!(arrive().await.err().unwrap().code(), Code::ResourceExhausted);
        drop(first);
        for waiter in waiting {
            waiter.await.unwrap();
        }
        assert_eq!((arrivals.budget.used(), devices[0].memory().peak() as usize), (0, 10 * MIB));
    }
}
