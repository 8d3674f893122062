//! Lowers TensorFlow ops to StableHLO text, for given inputs.
//!
//! The nodes are walked as a run would. Values that follow from shapes and constants are computed
//! here, and every other node is first rehearsed on its CPU kernel, which checks its inputs and gives
//! its results' shapes. So a rule has only valid cases to spell out. Lowering stops at a node that
//! cannot be lowered, and the run then takes that node by itself.

mod array;
mod elementwise;
mod flow;
mod indexing;
mod layout;
mod lists;
mod module;
mod products;
mod reduce;
mod rules;
mod trace;
mod tracer;
mod value;
mod windows;

pub use lists::stack_items;
pub use rules::supports;
pub use trace::{Feed, Guard, Origin, TraceResult};
pub use tracer::cluster;
pub use value::is_size_like;
