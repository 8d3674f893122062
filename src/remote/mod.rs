//! Devices on TensorFlow workers, reached over gRPC.
//!
//! An [`Endpoint`] is a worker's address for as long as we are connected to it. A [`Session`] is one
//! context there, and ends when the worker is lost. Each of its devices has a backend that turns
//! segments into functions, and runs them with `RunComponentFunction`. `address`, `link`, `wire`,
//! `credentials` and `thread` serve our own worker too.

mod address;
mod backend;
mod capture;
mod courier;
mod credentials;
mod endpoint;
mod exchange;
mod export;
mod link;
mod listening;
mod lists;
mod roster;
mod session;
mod stalls;
mod thread;
mod transfer;
mod upkeep;
mod uploads;
mod value;
pub mod wire;

pub use address::Address;
pub use backend::FUNCTION_PREFIX;
pub use credentials::Credentials;
pub use endpoint::{Dialing, Endpoint};
pub use link::{Link, Socket};
pub use roster::Roster;
pub use session::Session;
pub use thread::NetworkThread;
