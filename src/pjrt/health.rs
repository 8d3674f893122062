//! Notices that a card has died. XLA reports that as `INTERNAL`, like the faults of one program.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::ffi::PjrtDevice;
use super::thread::ThreadSpawner;
use crate::device::Device;
use crate::error::{Code, Error, Result, ensure};
use crate::tensor::Tensor;

pub struct Health {
    hardware: PjrtDevice,
    device: Device,
    is_checking: AtomicBool,
}

impl Health {
    pub fn new(hardware: PjrtDevice, device: Device) -> Arc<Self> {
        Arc::new(Self { hardware, device, is_checking: AtomicBool::new(false) })
    }

    /// Sends a number to the device and back. Once CUDA has lost a card, every copy fails.
    pub async fn probe(&self) -> Result<()> {
        let sent = Tensor::from(vec![1.5f32]);
        let round_trip = async {
            let buffer = self.hardware.upload(&sent)?;
            let back = buffer.download()?.await?;
            ensure!(back == sent, DataLoss, "a copy came back changed");
            Ok(())
        };
        match round_trip.await {
            Err(error) if Error::code(&error) == Code::ResourceExhausted => Ok(()),
            outcome => outcome.map_err(|error| error.within("the hardware failed a probe")),
        }
    }

    /// Ends the device if it fails a probe. The error then has a call retried, on whichever device
    /// the call meets it.
    pub async fn check(&self) -> Result<()> {
        self.probe().await.map_err(|cause| {
            self.device.crash(&cause);
            Error::interruption(format!("{} crashed: {}", self.device.name(), cause.message()))
        })
    }

    /// Passes an outcome on, unless it is an error that a dead card explains.
    pub async fn explain<T>(&self, outcome: Result<T>) -> Result<T> {
        let Err(error) = outcome else { return outcome };
        if !error.is_fatal() && error.code() != Code::Cancelled {
            self.check().await?;
        }
        Err(error)
    }

    /// A copy can queue behind a long program, so nothing waits for this check.
    pub fn check_in_background(self: Arc<Self>, thread: &ThreadSpawner) {
        if !self.is_checking.swap(true, Relaxed) {
            drop(thread.run(async move {
                self.check().await.map(|()| self.is_checking.store(false, Relaxed))
            }));
        }
    }
}
