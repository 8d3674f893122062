//! Devices on TensorFlow workers, reached over gRPC.
//!
//! An [`Endpoint`] is a worker's address for as long as we are connected to it. A [`Session`] is
//! one context on that worker, and ends when the worker is lost. Each of its devices has a backend
//! that turns segments into functions, and runs them with `RunComponentFunction`. `address`,
//! `link`, `wire`, `credentials` and `thread` serve our own worker too.

mod address;
mod backend;
mod background;
mod capture;
mod cluster;
mod credentials;
mod endpoint;
mod exchange;
mod export;
mod link;
mod lists;
mod monitored;
mod send_recv;
mod session;
mod stalls;
mod thread;
mod transfer;
mod uploads;
mod value;
pub mod wire;

pub use address::Address;
pub use backend::FUNCTION_PREFIX;
pub use cluster::ClusterState;
pub use credentials::Credentials;
pub use endpoint::{Endpoint, SessionConfig};
pub use link::{Link, Socket};
pub use session::Session;
pub use thread::NetworkThread;
