//! From a model's protobufs to a small, flat graph of TensorFlow ops that any backend can take.

mod fold;
mod inline;
mod scope;
mod support;
mod variables;

pub use fold::Folder;
pub use inline::{Boundary, inline};
pub use support::unsupported;
pub use variables::{Saved, Usage, saved_variables};
