//! Accounting for the memory of a device, and for the budget that a runtime's CPU devices share.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::error::{Result, error};

/// A device's memory budget. Clones share it.
///
/// A backend [reserves](Self::reserve) bytes before it allocates them, so the limit is never
/// passed.
#[derive(Clone)]
pub struct Memory(Arc<MemoryCounter>);

struct MemoryCounter {
    device: String,
    limit: Option<u64>,
    used: AtomicU64,
    peak: AtomicU64,
    /// The budget that the device shares with other devices, and that its reservations count
    /// against too.
    shared: Option<Memory>,
    /// The caches to clear when memory runs out. Only a budget has them.
    caches: Option<Mutex<Vec<Weak<dyn Cache>>>>,
}

// A panic cannot leave the counts or the list of caches half changed.
impl std::panic::RefUnwindSafe for MemoryCounter {}

/// Memory that is held for the sake of speed alone.
pub(crate) trait Cache: Send + Sync {
    /// Frees what it can without waiting.
    fn clear(&self);
}

impl MemoryCounter {
    fn new(device: String, limit: Option<u64>) -> Self {
        let (used, peak, shared, caches) = Default::default();
        Self { device, limit, used, peak, shared, caches }
    }

    /// Adds to the count, or fails with the number of bytes that are in use.
    fn try_add(&self, bytes: u64) -> Result<(), u64> {
        let limit = self.limit.unwrap_or(u64::MAX);
        let before = self.used.fetch_update(Relaxed, Relaxed, |used| {
            used.checked_add(bytes).filter(|&total| total <= limit)
        })?;
        self.peak.fetch_max(before + bytes, Relaxed);
        Ok(())
    }

    fn add(&self, bytes: u64) -> Result<()> {
        let Self { device, limit, caches, .. } = self;
        let limit = limit.unwrap_or(u64::MAX);
        self.try_add(bytes).or_else(|used| match caches {
            None => Err(error!(
                ResourceExhausted,
                "{device} cannot allocate {bytes} bytes: its memory \
                 limit is {limit} bytes, and {used} are in use"
            )),
            Some(caches) => {
                // Caches should not lose their buffers to a request that can never fit.
                let caches = if bytes <= limit { caches.lock().clone() } else { Vec::new() };
                caches.iter().filter_map(Weak::upgrade).for_each(|cache| cache.clear());
                self.try_add(bytes).map_err(|used| {
                    error!(
                        ResourceExhausted,
                        "cannot allocate {bytes} bytes: the runtime's memory budget is {limit} \
                         bytes, and {used} are in use; give the process more memory, or set a \
                         higher memory limit"
                    )
                })
            }
        })
    }
}

impl Memory {
    pub(crate) fn new(device: String, limit: Option<u64>) -> Self {
        Self(Arc::new(MemoryCounter::new(device, limit)))
    }

    /// The host's memory, for devices to [share](Self::sharing) and for work that has no device.
    pub(crate) fn budget(limit: u64) -> Self {
        let counter = MemoryCounter::new(String::new(), Some(limit));
        Self(Arc::new(MemoryCounter { caches: Some(Mutex::default()), ..counter }))
    }

    /// Returns the memory of a device whose only limit is a shared budget.
    pub(crate) fn sharing(device: String, budget: Self) -> Self {
        Self(Arc::new(MemoryCounter { shared: Some(budget), ..MemoryCounter::new(device, None) }))
    }

    /// Returns a new count, with the same limits.
    pub(crate) fn renewed(&self) -> Self {
        let MemoryCounter { device, limit, shared, .. } = &*self.0;
        Self(Arc::new(MemoryCounter {
            shared: shared.clone(),
            ..MemoryCounter::new(device.clone(), *limit)
        }))
    }

    /// Returns the device's own limit, which excludes any budget that it shares.
    #[cfg(feature = "testkit")]
    pub(crate) fn own_limit(&self) -> Option<u64> {
        self.0.limit
    }

    /// Returns the shared budget's counter, or else this memory's own.
    fn root(&self) -> &MemoryCounter {
        self.0.shared.as_ref().map_or(&self.0, |budget| &budget.0)
    }

    /// Has the cache cleared whenever the budget would otherwise refuse a reservation.
    pub(crate) fn register(&self, cache: Weak<dyn Cache>) {
        let Some(mut caches) = self.root().caches.as_ref().map(Mutex::lock) else { return };
        if caches.len() == caches.capacity() {
            caches.retain(|cache| cache.strong_count() > 0);
        }
        caches.push(cache);
    }

    /// Counts `bytes` as used until the reservation is dropped, or fails with
    /// [`Code::ResourceExhausted`](crate::Code::ResourceExhausted) if that would pass the limit.
    pub fn reserve(&self, bytes: u64) -> Result<Reservation> {
        let reservation = self.no_reservation(true);
        reservation.grow(bytes).map(|()| reservation)
    }

    /// Like [`reserve`](Self::reserve), but for weights, which a shared budget has already counted
    /// once for all its devices.
    pub(crate) fn reserve_for_weights(&self, bytes: u64) -> Result<Reservation> {
        let reservation = self.no_reservation(false);
        reservation.grow(bytes).map(|()| reservation)
    }

    fn no_reservation(&self, counts_as_shared: bool) -> Reservation {
        Reservation { memory: self.clone(), bytes: AtomicU64::new(0), counts_as_shared }
    }

    /// The limit in bytes, if there is one. A CPU device without a limit of its own has the
    /// [budget](crate::RuntimeBuilder::memory_budget) that it shares with the other CPU devices.
    pub fn limit(&self) -> Option<u64> {
        self.root().limit
    }

    /// Whether spare buffers may be kept. A budget takes them back when it needs the room, but not
    /// the buffers of runs in flight. A device's own limit is exact, so buffers are kept only far
    /// below that limit.
    pub(crate) fn is_roomy(&self) -> bool {
        let MemoryCounter { limit, used, caches, .. } = self.root();
        limit.is_none_or(|limit| match caches {
            Some(_) => used.load(Relaxed) <= limit - limit / 8,
            None => limit >= 1 << 30 && used.load(Relaxed) <= limit / 16,
        })
    }

    /// Whether the memory [is roomy](Self::is_roomy), and the rise from what is in use to the peak would
    /// fit this many times.
    pub(crate) fn has_room_for_copies(&self, count: usize) -> bool {
        let MemoryCounter { limit, used, peak, .. } = self.root();
        let (used, peak) = (used.load(Relaxed), peak.load(Relaxed));
        let wanted = peak.saturating_sub(used).saturating_mul(count as u64).saturating_add(used);
        self.is_roomy() && limit.is_none_or(|limit| wanted <= limit)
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

/// Bytes that count against a device's [`Memory`] until the reservation is dropped.
#[derive(Debug)]
#[must_use = "the bytes are given back when this is dropped"]
pub struct Reservation {
    memory: Memory,
    bytes: AtomicU64,
    counts_as_shared: bool,
}

impl Reservation {
    fn budget(&self) -> Option<&MemoryCounter> {
        self.memory.0.shared.as_ref().filter(|_| self.counts_as_shared).map(|budget| &*budget.0)
    }

    pub(crate) fn grow(&self, bytes: u64) -> Result<()> {
        // A device that shares a budget has no limit of its own, so only one of the two additions
        // can fail.
        self.budget().map_or(Ok(()), |budget| budget.add(bytes))?;
        self.memory.0.add(bytes)?;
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
        self.uncount(self.bytes.swap(0, Relaxed));
    }

    /// Gives back some of the reserved bytes. Nothing else may change the reservation meanwhile.
    pub(crate) fn shrink(&self, bytes: u64) {
        self.bytes.fetch_sub(bytes, Relaxed);
        self.uncount(bytes);
    }

    fn uncount(&self, bytes: u64) {
        self.memory.0.used.fetch_sub(bytes, Relaxed);
        if let Some(budget) = self.budget() {
            budget.used.fetch_sub(bytes, Relaxed);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.give_back();
    }
}
