//! The types that the checked files name, and that play no part in their synchronization.

pub mod device {
    pub struct Argument;
}

pub mod place {
    pub struct Placement;
}

pub mod simulator {
    pub enum RunEvent<'a> {
        Done(Option<&'a crate::error::Error>),
    }
}

pub mod meters {
    pub struct CallMeter;

    impl CallMeter {
        pub fn record(&self, _: &super::simulator::RunEvent) {}
    }
}

pub mod host {
    use std::future::pending;
    use std::time::{Duration, Instant};

    use tokio::sync::Notify;

    /// A host on which no timer fires.
    #[derive(Clone)]
    pub struct Host;

    pub type CallHost = Host;

    impl Host {
        pub fn now(&self) -> Instant {
            Instant::now()
        }

        pub fn record(&self, _: super::simulator::RunEvent) {}

        pub fn simulated_id(&self) -> Option<u128> {
            None
        }

        pub async fn sleep_until(&self, _: Instant) {
            pending().await
        }

        pub async fn timeout<T>(&self, _: Duration, work: impl Future<Output = T>) -> Option<T> {
            Some(work.await)
        }
    }

    pub async fn wait_until(changed: &Notify, holds: impl Fn() -> bool) {
        while let (change, false) = (changed.notified(), holds()) {
            change.await;
        }
    }
}
