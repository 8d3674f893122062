//! The address of a worker.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use http::uri::Authority;

use crate::error::{Error, Result, error};

/// A host and a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address(pub(super) Authority);

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let authority = text.strip_prefix("grpc://").unwrap_or(text).parse::<Authority>().ok();
        let is_plain = |parsed: &Authority| {
            parsed.port_u16().is_some() && !parsed.host().is_empty() && !text.contains('@')
        };
        authority.filter(is_plain).map(Self).ok_or_else(|| {
            error!(InvalidArgument, "{text:?} is not an address of the form HOST:PORT")
        })
    }
}

impl Address {
    pub fn host(&self) -> &str {
        self.0.host().trim_matches(['[', ']'])
    }

    pub fn port(&self) -> u16 {
        self.0.port_u16().unwrap_or_default()
    }

    /// Judges by the host's spelling alone, and looks up no name.
    pub fn is_loopback(&self) -> bool {
        let host = self.host();
        host.parse().map_or(host.eq_ignore_ascii_case("localhost"), |ip: IpAddr| ip.is_loopback())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
