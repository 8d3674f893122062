//! A worker that we are connected to. An endpoint outlasts each of its sessions.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::time::{sleep, timeout};

use super::backend::{RemoteBackend, RemoteDevice};
use super::{Address, ClusterState, Credentials, NetworkThread, Session};
use crate::backend::{Backend, BackendSpec};
use crate::device::{CPU, Device, DeviceInfo, DeviceName, Pending};
use crate::error::{Error, Result, error};

/// How long each restart of a device waits for its worker to be reached again.
const RESTART_WAIT: Duration = Duration::from_millis(100);
/// How long a runtime that is shutting down waits for a worker to close its context.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// The settings that a session is opened with.
#[derive(Clone)]
pub struct SessionConfig {
    pub address: Address,
    pub credentials: Credentials,
    pub task: DeviceName,
    pub cluster: Arc<ClusterState>,
    /// The longest silence before the worker is given up.
    pub silence_timeout: Duration,
    /// The callback for the loss of the worker, which crashes the task's devices.
    pub on_loss: Arc<dyn Fn(&Error) + Send + Sync>,
}

/// Dropping an endpoint closes its session and joins its thread.
pub struct Endpoint {
    pub config: SessionConfig,
    latest: Arc<Mutex<Option<Arc<Session>>>>,
    opened: Condvar,
    thread: NetworkThread,
}

impl Endpoint {
    pub fn new(config: SessionConfig) -> Result<Arc<Self>> {
        let latest = Arc::<Mutex<Option<Arc<Session>>>>::default();
        let last = latest.clone();
        let on_stop = async move {
            let session = last.lock().take();
            if let Some(session) = session {
                session.close(CLOSE_TIMEOUT).await;
            }
        };
        let thread = NetworkThread::start("tc-remote", on_stop)?;
        Ok(Arc::new(Self { config, latest, opened: Condvar::new(), thread }))
    }

    /// Opens a new session. The previous session must have ended.
    pub async fn open(&self) -> Result<Arc<Session>> {
        let tasks = &self.thread.tasks;
        let session = tasks.run(Session::open(self.config.clone(), tasks.clone())).await?;
        *self.latest.lock() = Some(session.clone());
        self.opened.notify_all();
        Ok(session)
    }

    /// Ends the session, once its devices have been removed.
    pub fn close(&self) -> Pending<()> {
        let (session, silence_timeout) = (self.latest.lock().clone(), self.config.silence_timeout);
        self.thread.tasks.run(async move {
            let Some(session) = session else { return Ok(()) };
            // A call on another device may still be fetching an argument from here.
            let fetched = async {
                while session.live_values.load(Relaxed) > 0 && session.check().is_ok() {
                    sleep(Duration::from_millis(1)).await;
                }
            };
            let _ = timeout(silence_timeout, fetched).await;
            session.close(silence_timeout).await;
            Ok(())
        })
    }

    /// Returns a session's devices, ready to join a runtime.
    pub fn devices(self: &Arc<Self>, session: &Session) -> Result<Vec<(Device, BackendSpec)>> {
        let flavour = if session.is_tensorcast { "tensorcast" } else { "TensorFlow" };
        let mut devices = Vec::new();
        for attributes in &session.devices {
            let mut description = format!("{flavour} worker at {}", self.config.address);
            if !attributes.physical_device_desc.is_empty() {
                description += &format!(": {}", attributes.physical_device_desc.escape_debug());
            }
            let info = DeviceInfo::new(DeviceName::parse_full(&attributes.name)?)?;
            let kind = format!("{} of a {flavour} worker", info.device_type());
            let (device, endpoint) =
                (Device::new(info.with_description(description).on_worker(kind)), self.clone());
            let create = Arc::new(move |device: &Device| endpoint.backend_for(device));
            devices.push((device, BackendSpec { create, is_builtin: false, physical_index: 0 }));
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
