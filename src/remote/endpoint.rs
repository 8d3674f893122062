//! A worker that we are connected to, through all its sessions.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::time::{sleep, timeout};

use super::backend::{RemoteBackend, RemoteDevice};
use super::{Address, Credentials, NetworkThread, Roster, Session};
use crate::backend::{Backend, Blueprint};
use crate::device::{CPU, Device, DeviceInfo, DeviceName, Pending};
use crate::error::{Error, Result, error};

/// How long each restart of a device waits for its worker to be reached again.
const RESTART_WAIT: Duration = Duration::from_millis(100);
/// How long a runtime that is shutting down waits for a worker to close its context.
const FAREWELL: Duration = Duration::from_millis(500);

/// All that it takes to open a session.
#[derive(Clone)]
pub struct Dialing {
    pub address: Address,
    pub credentials: Credentials,
    pub task: DeviceName,
    pub roster: Arc<Roster>,
    /// The longest silence before the worker is given up.
    pub patience: Duration,
    /// Crashes the task's devices.
    pub on_loss: Arc<dyn Fn(&Error) + Send + Sync>,
}

/// Dropping it closes the session and joins the thread.
pub struct Endpoint {
    pub dialing: Dialing,
    latest: Arc<Mutex<Option<Arc<Session>>>>,
    opened: Condvar,
    thread: NetworkThread,
}

impl Endpoint {
    pub fn new(dialing: Dialing) -> Result<Arc<Self>> {
        let latest = Arc::<Mutex<Option<Arc<Session>>>>::default();
        let last = latest.clone();
        let farewell = async move {
            let session = last.lock().take();
            if let Some(session) = session {
                session.close(FAREWELL).await;
            }
        };
        let thread = NetworkThread::start("tc-remote", farewell)?;
        Ok(Arc::new(Self { dialing, latest, opened: Condvar::new(), thread }))
    }

    /// The session before must have ended.
    pub async fn open(&self) -> Result<Arc<Session>> {
        let tasks = &self.thread.tasks;
        let session = tasks.run(Session::open(self.dialing.clone(), tasks.clone())).await?;
        *self.latest.lock() = Some(session.clone());
        self.opened.notify_all();
        Ok(session)
    }

    /// Ends the session, once its devices have been removed.
    pub fn close(&self) -> Pending<()> {
        let (session, patience) = (self.latest.lock().clone(), self.dialing.patience);
        self.thread.tasks.run(async move {
            let Some(session) = session else { return Ok(()) };
            // A call on another device may still be fetching an argument from here.
            let fetched = async {
                while session.live_values.load(Relaxed) > 0 && session.check().is_ok() {
                    sleep(Duration::from_millis(1)).await;
                }
            };
            let _ = timeout(patience, fetched).await;
            session.close(patience).await;
            Ok(())
        })
    }

    /// A session's devices, ready to join a runtime.
    pub fn devices(self: &Arc<Self>, session: &Session) -> Result<Vec<(Device, Blueprint)>> {
        let flavour = if session.is_tensorcast { "tensorcast" } else { "TensorFlow" };
        let mut devices = Vec::new();
        for attributes in &session.devices {
            let mut description = format!("{flavour} worker at {}", self.dialing.address);
            if !attributes.physical_device_desc.is_empty() {
                description += &format!(": {}", attributes.physical_device_desc.escape_debug());
            }
            let info = DeviceInfo::new(DeviceName::parse_full(&attributes.name)?)?;
            let kind = format!("{} of a {flavour} worker", info.device_type());
            let (device, endpoint) =
                (Device::new(info.with_description(description).on_worker(kind)), self.clone());
            let create = Arc::new(move |device: &Device| endpoint.backend_for(device));
            devices.push((device, Blueprint { create, is_builtin: false, physical_index: 0 }));
        }
        Ok(devices)
    }

    fn backend_for(&self, device: &Device) -> Result<Arc<dyn Backend>> {
        let mut latest = self.latest.lock();
        let is_lost = |latest: &mut Option<Arc<Session>>| {
            latest.as_ref().is_none_or(|session| session.check().is_err())
        };
        self.opened.wait_while_for(&mut latest, is_lost, RESTART_WAIT);
        let (session, name) =
            (latest.clone().ok_or_else(super::thread::disconnected)?, device.info().full_name());
        session.check()?;
        let attributes = session.devices.iter().find(|attributes| attributes.name == name);
        let attributes =
            attributes.ok_or_else(|| error!(Unavailable, "the worker no longer has {name}"))?;
        let remote =
            RemoteDevice { is_cpu: attributes.device_type == CPU, name: name.into(), session };
        device.set_store(Arc::new(remote.clone()));
        Ok(Arc::new(RemoteBackend { remote, device: device.clone() }))
    }
}
