//! A TCP relay in front of a worker, to count what passes and to break it.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

pub struct Relay {
    pub address: String,
    bytes: Arc<AtomicUsize>,
    cuts: watch::Sender<()>,
    is_open: watch::Sender<bool>,
    newcomers: watch::Sender<Newcomers>,
    ignored: Arc<Mutex<Vec<TcpStream>>>,
}

/// What becomes of new connections.
#[derive(Clone, Copy)]
pub enum Newcomers {
    Passed,
    Closed,
    Ignored,
}

impl Relay {
    pub async fn to(worker: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, bytes) =
            (listener.local_addr().unwrap().to_string(), Arc::<AtomicUsize>::default());
        let relay = Self {
            address,
            bytes: bytes.clone(),
            cuts: watch::Sender::new(()),
            is_open: watch::Sender::new(true),
            newcomers: watch::Sender::new(Newcomers::Passed),
            ignored: Arc::default(),
        };
        let (cuts, is_open) = (relay.cuts.clone(), relay.is_open.clone());
        let (newcomers, ignored) = (relay.newcomers.subscribe(), relay.ignored.clone());
        tokio::spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                match *newcomers.borrow() {
                    Newcomers::Passed => {}
                    Newcomers::Closed => continue,
                    Newcomers::Ignored => {
                        ignored.lock().unwrap().push(near);
                        continue;
                    }
                }
                let Ok(mut far) = TcpStream::connect(&worker).await else { continue };
                let (mut cuts, bytes, is_open) = (cuts.subscribe(), bytes.clone(), is_open.clone());
                [&near, &far].iter().for_each(|stream| stream.set_nodelay(true).unwrap());
                tokio::spawn(async move {
                    let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
                    tokio::select! {
                        _ = pass(from_near, to_far, &bytes, &is_open) => {}
                        _ = pass(from_far, to_near, &bytes, &is_open) => {}
                        _ = cuts.changed() => {}
                    }
                });
            }
        });
        relay
    }

    /// In both directions.
    pub fn bytes(&self) -> usize {
        self.bytes.load(SeqCst)
    }

    pub fn set_newcomers(&self, newcomers: Newcomers) {
        self.newcomers.send_replace(newcomers);
    }

    /// How many connections it has ignored.
    pub fn ignored(&self) -> usize {
        self.ignored.lock().unwrap().len()
    }

    /// Closes the connections that it has now.
    pub fn cut(&self) {
        self.cuts.send_replace(());
    }

    /// While it is shut, nothing passes and nothing is closed.
    pub fn set_open(&self, is_open: bool) {
        self.is_open.send_replace(is_open);
    }
}

async fn pass(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    bytes: &AtomicUsize,
    is_open: &watch::Sender<bool>,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    while let count @ 1.. = from.read(&mut buffer).await? {
        drop(is_open.subscribe().wait_for(|is_open| *is_open).await);
        bytes.fetch_add(count, SeqCst);
        to.write_all(&buffer[..count]).await?;
    }
    Ok(())
}
