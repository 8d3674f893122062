//! The switches of the optimizer.

/// Which optimizations a function gets. All are on by default.
///
/// Only [`arithmetic`](Self::arithmetic) changes a result by more than rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Optimizer {
    pub(crate) folds: bool,
    pub(crate) merges: bool,
    pub(crate) inlines: bool,
    pub(crate) fuses: bool,
    pub(crate) rewrites_arithmetic: bool,
}

impl Default for Optimizer {
    fn default() -> Self {
        Self::all()
    }
}

impl Optimizer {
    /// Turns every optimization on.
    pub fn all() -> Self {
        Self { folds: true, merges: true, inlines: true, fuses: true, rewrites_arithmetic: true }
    }

    /// Turns every optimization off. Nodes that nothing needs are still left out, as TensorFlow
    /// requires.
    pub fn none() -> Self {
        Self {
            folds: false,
            merges: false,
            inlines: false,
            fuses: false,
            rewrites_arithmetic: false,
        }
    }

    /// Computes once, in advance, the nodes whose inputs are all constants.
    pub fn constant_folding(self, on: bool) -> Self {
        Self { folds: on, ..self }
    }

    /// Merges stateless nodes that compute the same value on the same device.
    pub fn common_subexpressions(self, on: bool) -> Self {
        Self { merges: on, ..self }
    }

    /// Replaces calls by their bodies, so that the other optimizations reach across them.
    pub fn inlining(self, on: bool) -> Self {
        Self { inlines: on, ..self }
    }

    /// Rewrites arithmetic as TensorFlow's default optimizer does, such as `log(1 + x)` to
    /// `log1p(x)`. Without these rewrites, the results are those of TensorFlow running one op at a
    /// time.
    pub fn arithmetic(self, on: bool) -> Self {
        Self { rewrites_arithmetic: on, ..self }
    }

    /// Lets the CPU backend pack constant weights, and run several nodes as one kernel.
    pub fn fusion(self, on: bool) -> Self {
        Self { fuses: on, ..self }
    }
}
