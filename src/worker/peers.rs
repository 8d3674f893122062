//! The other tasks of a client's cluster, and which of them this worker may dial.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::{Result, ensure, error};
use crate::proto::eager::{RecvTensorRequest, RecvTensorResponse, method};
use crate::remote::{Address, Credentials, Link};
use crate::tensor::Reservation;

const DIAL_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Peers {
    /// The addresses that may be dialled. Port 0 stands for any port.
    allowed: Vec<Address>,
    allows_loopback: bool,
    credentials: Credentials,
}

/// One task's address as a client gave it.
pub struct Peer {
    address: String,
    link: Mutex<Option<Arc<Link>>>,
}

impl Peer {
    pub fn new(address: &str) -> Arc<Self> {
        Arc::new(Self { address: address.to_owned(), link: Mutex::default() })
    }
}

impl Peers {
    pub fn new(
        allowed: Option<Vec<String>>,
        is_on_loopback: bool,
        credentials: Credentials,
    ) -> Result<Self> {
        let parse = |peer: &String| {
            let address = peer.parse().or_else(|_| format!("{peer}:0").parse());
            address.map_err(|_| {
                error!(InvalidArgument, "the peer {peer:?} is neither HOST nor HOST:PORT")
            })
        };
        let allows_loopback = allowed.is_none() && is_on_loopback;
        Ok(Self {
            allowed: allowed.iter().flatten().map(parse).collect::<Result<_>>()?,
            allows_loopback,
            credentials,
        })
    }

    /// Compares spellings only, so that a client cannot even have a name looked up.
    fn allows(&self, address: &Address) -> bool {
        let covers = |allowed: &Address| {
            allowed.host().eq_ignore_ascii_case(address.host())
                && [0, address.port()].contains(&allowed.port())
        };
        (self.allows_loopback && address.is_loopback()) || self.allowed.iter().any(covers)
    }

    /// Fetches a tensor, and waits for as long as the peer shows life within each
    /// `silence_timeout`. The `charges` grow by the tensor's size as it begins to arrive.
    pub async fn recv_tensor(
        &self,
        peer: &Peer,
        request: RecvTensorRequest,
        silence_timeout: Duration,
        charges: Vec<Arc<Reservation>>,
    ) -> Result<RecvTensorResponse> {
        let address: Address = peer.address.parse()?;
        ensure!(
            self.allows(&address),
            PermissionDenied,
            "this worker may not dial {address}; start it with --allow-peer {address}"
        );
        let dial = || Arc::new(Link::new(address, self.credentials.clone(), DIAL_TIMEOUT));
        let link = peer.link.lock().get_or_insert_with(dial).clone();
        let reply = tokio::select! {
            reply = link.call_counted(method::RECV_TENSOR, request, charges) => reply,
            silence = link.silence(silence_timeout) => {
                // The other fetches on this link would wait until TCP gave up.
                peer.link.lock().take_if(|current| Arc::ptr_eq(current, &link));
                link.close();
                Err(silence)
            }
        };
        reply.map_err(|error| {
            error.within(format_args!("cannot fetch a tensor from {}", link.address))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allowed(list: Option<&[&str]>, is_on_loopback: bool) -> [bool; 5] {
        let list = list.map(|list| list.iter().map(|&peer| peer.to_owned()).collect());
        let peers = Peers::new(list, is_on_loopback, Credentials::new()).unwrap();
        ["localhost:1", "[::1]:1", "a.example:1", "A.example:2", "localhost.example:1"]
            .map(|address| peers.allows(&address.parse().unwrap()))
    }

    #[test]
    fn only_listed_peers_are_allowed_or_else_loopback_from_loopback() {
        assert_eq!(allowed(None, true), [true, true, false, false, false]);
        assert_eq!(allowed(None, false), [false; 5]);
        assert_eq!(allowed(Some(&[]), true), [false; 5]);
        assert_eq!(allowed(Some(&["a.example"]), true), [false, false, true, true, false]);
        assert_eq!(
            allowed(Some(&["a.example:2", "[::1]"]), false),
            [false, true, false, true, false]
        );
    }
}
