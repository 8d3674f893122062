//! What the supervisor publishes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use arc_swap::ArcSwap;
use tokio::sync::Notify;

use crate::actors::device::DeviceHandle;
use crate::actors::host::{shut_down, wait_until};
use crate::device::StaticDeviceManager;
use crate::error::Result;

/// The devices at one moment.
#[derive(Default)]
pub struct Membership {
    pub devices: StaticDeviceManager,
    /// The actors, by incarnation. A device that has crashed has none.
    pub actors: BTreeMap<u64, DeviceHandle>,
}

/// The latest membership. tokio's `watch` would wake its readers in a random order, which a
/// simulation could not replay.
#[derive(Default)]
pub struct MembershipWatch {
    latest: ArcSwap<Membership>,
    /// A copy of the latest epoch, which is cheaper for a call to read.
    epoch: AtomicU64,
    is_final: AtomicBool,
    changed: Notify,
}

/// The supervisor's end of a [`MembershipWatch`]. Dropping it tells the readers that no more
/// changes will come.
pub struct MembershipPublisher(pub Arc<MembershipWatch>);

impl MembershipPublisher {
    pub fn publish(&self, membership: Membership) {
        let epoch = membership.devices.epoch();
        self.0.latest.store(Arc::new(membership));
        self.0.epoch.store(epoch, SeqCst);
        self.0.changed.notify_waiters();
    }
}

impl Drop for MembershipPublisher {
    fn drop(&mut self) {
        self.0.is_final.store(true, SeqCst);
        self.0.changed.notify_waiters();
    }
}

impl MembershipWatch {
    pub fn latest(&self) -> Arc<Membership> {
        self.latest.load_full()
    }

    pub fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    pub async fn change_after(&self, epoch: u64) -> Result<()> {
        wait_until(&self.changed, || self.epoch() > epoch || self.is_final.load(SeqCst)).await;
        if self.epoch() > epoch { Ok(()) } else { Err(shut_down()) }
    }
}
