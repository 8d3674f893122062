//! From a model's protobufs to a small, flat graph of TensorFlow ops that any backend can take.

mod arithmetic;
mod fold;
mod generators;
mod inline;
mod legacy;
mod merge;
mod names;
mod numerics;
mod options;
mod pipelines;
mod precision;
mod saved;
mod select;
mod support;
mod variables;
mod writer;
#[cfg(feature = "stablehlo")]
mod xla;

pub use arithmetic::{RewriteStage, rewrite_arithmetic};
pub use fold::{Folder, Frozen};
pub use generators::{is_generator, use_generator_variables};
pub use inline::{Boundary, Inliner};
pub use names::make_names_unique;
pub use numerics::{NumericCheck, add_checks};
pub use options::Optimizer;
pub use precision::{Narrower, Precision, relax_products};
pub use saved::{Saved, saved_variables};
pub use select::{Selected, select};
pub use support::unsupported;
pub use variables::{Usage, drop_self_assignments};
#[cfg(all(fuzzing, feature = "stablehlo"))]
pub use xla::fuzzing::translate_stablehlo;
