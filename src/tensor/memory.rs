//! Accounting for one device's memory.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::error::{Result, error};

/// A device's memory budget. Clones share it.
///
/// A backend [reserves](Self::reserve) bytes before it allocates them, so the limit is never
/// passed.
#[derive(Clone)]
pub struct Memory(Arc<Ledger>);

struct Ledger {
    device: String,
    limit: Option<u64>,
    used: AtomicU64,
    peak: AtomicU64,
}

impl Memory {
    pub(crate) fn new(device: String, limit: Option<u64>) -> Self {
        Self(Arc::new(Ledger { device, limit, used: AtomicU64::new(0), peak: AtomicU64::new(0) }))
    }

    /// Counts `bytes` as used until the reservation is dropped, or fails with
    /// [`Code::ResourceExhausted`](crate::Code::ResourceExhausted) if that would pass the limit.
    pub fn reserve(&self, bytes: u64) -> Result<Reservation> {
        let reservation = Reservation { memory: self.clone(), bytes: AtomicU64::new(0) };
        reservation.grow(bytes).map(|()| reservation)
    }

    /// The limit in bytes, if there is one.
    pub fn limit(&self) -> Option<u64> {
        self.0.limit
    }

    /// Whether spare buffers may be kept: with no limit, or within a sixteenth of a large one.
    pub(crate) fn is_roomy(&self) -> bool {
        self.0.limit.is_none_or(|limit| limit >= 1 << 30 && self.used() <= limit / 16)
    }

    /// The bytes in use now.
    pub fn used(&self) -> u64 {
        self.0.used.load(Relaxed)
    }

    /// The most bytes that have been in use at once.
    pub fn peak(&self) -> u64 {
        self.0.peak.load(Relaxed)
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory")
            .field("used", &self.used())
            .field("peak", &self.peak())
            .field("limit", &self.limit())
            .finish()
    }
}

/// Bytes that count against a device's [`Memory`] until this is dropped.
#[derive(Debug)]
#[must_use = "the bytes are given back when this is dropped"]
pub struct Reservation {
    memory: Memory,
    bytes: AtomicU64,
}

impl Reservation {
    pub(crate) fn grow(&self, bytes: u64) -> Result<()> {
        let Ledger { device, limit, used, peak } = &*self.memory.0;
        let limit = limit.unwrap_or(u64::MAX);
        let before = used.fetch_update(Relaxed, Relaxed, |used| {
            used.checked_add(bytes).filter(|&total| total <= limit)
        });
        let before = before.map_err(|used| {
            error!(
                ResourceExhausted,
                "{device} cannot allocate {bytes} bytes: its memory \
                 limit is {limit} bytes, and {used} are in use"
            )
        })?;
        peak.fetch_max(before + bytes, Relaxed);
        self.bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }

    #[cfg(feature = "remote")]
    pub(crate) fn memory(&self) -> &Memory {
        &self.memory
    }

    pub(crate) fn is_from(&self, memory: &Memory) -> bool {
        Arc::ptr_eq(&self.memory.0, &memory.0) && self.bytes() > 0
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub(crate) fn give_back(&self) {
        self.memory.0.used.fetch_sub(self.bytes.swap(0, Relaxed), Relaxed);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.give_back();
    }
}
