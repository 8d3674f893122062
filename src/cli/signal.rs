//! The signals that stop a server.

use std::io::{self, Write};

use tensorcast::{Code, Error, Result};

/// Listens for SIGTERM and Ctrl-C.
#[cfg(unix)]
pub struct StopSignal([tokio::signal::unix::Signal; 2]);

#[cfg(unix)]
impl StopSignal {
    fn register() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

#[cfg(windows)]
pub struct StopSignal(tokio::signal::windows::CtrlC);

#[cfg(windows)]
impl StopSignal {
    fn register() -> io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    pub async fn next(&mut self) {
        self.0.recv().await;
    }
}

impl StopSignal {
    pub fn listen() -> Result<Self> {
        Self::register().map_err(|cause| {
            Error::new(Code::Unknown, format!("cannot listen for signals: {cause}"))
        })
    }

    /// Waits for `drained`, unless another signal comes first.
    pub async fn drain(&mut self, drained: impl Future) {
        // Write errors are ignored, since nobody need be reading stderr.
        let _ = writeln!(io::stderr(), "draining; stop it again to quit at once");
        tokio::select! {
            _ = drained => {}
            () = self.next() => {}
        }
    }
}
