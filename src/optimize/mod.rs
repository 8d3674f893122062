//! From a model's protobufs to a small, flat graph of TensorFlow ops that any backend can take.

mod fold;
mod inline;
mod merge;
mod options;
mod scope;
mod support;
mod variables;
mod wishes;

pub use fold::{Folder, Frozen};
pub use inline::{Boundary, Inliner};
pub use options::Optimizer;
pub use support::unsupported;
pub use variables::{Saved, Usage, saved_variables};
