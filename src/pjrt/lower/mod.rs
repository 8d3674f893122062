//! Lowers TensorFlow ops to StableHLO text, for given inputs.
//!
//! The nodes are walked in the order of a run. Values that follow from shapes and constants are
//! computed here. Every other node first gets a dry run of its CPU kernel, which checks the inputs
//! and gives the results' shapes, so a rule has to handle only valid cases. Lowering stops at a
//! node that cannot be lowered, and the run then executes that node by itself.

mod array;
mod contractions;
mod elementwise;
mod flow;
mod indexing;
mod layout;
mod lists;
mod module;
mod reduce;
mod rules;
mod trace;
mod tracer;
mod value;
mod windows;

pub use lists::stack_items;
pub use rules::supports;
pub use trace::{Feed, TraceResult, ValueSource};
pub use tracer::{cluster, least_module};
pub use value::is_size_like;
