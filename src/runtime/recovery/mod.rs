//! Keeps state through a crash.
//!
//! `transaction` admits each call that writes, and commits it to its model's journal. `upkeep` keeps
//! that journal short. After a loss, `replay` brings the variables back. `lineage` does the same for
//! the tensors of handles, by making the calls that gave them again.

mod lineage;
mod replay;
mod transaction;
mod upkeep;

pub use lineage::{Recording, protect_upload};
pub use replay::Fallback;
