//! Makes a dry run of one kernel.
//!
//! Sizes, indices and text are really computed, since shapes depend on them. For arithmetic on
//! floats the kernel checks its inputs and allocates its results, and its loops are only counted.

use super::stage::bytes_of;
use crate::cpu::CpuContext;
use crate::error::{Code, Result, bail, error};
use crate::kernels::{DryRun, FusedContraction, Kernel};
use crate::plan::workload::Work;
use crate::tensor::{Arena, DType, Memory, Tensor};

/// The work that one kernel may really do, and the work that all of a function's kernels may do.
const WORK_PER_KERNEL: usize = 64 << 20;
const WORK_PER_FUNCTION: usize = 1 << 30;
/// A tensor of so few floats may be a scale or a size.
const FEW: usize = 4;
/// Larger tensors of floats, and of anything else, are not filled with guesses.
const MAX_GUESSED: [usize; 2] = [1 << 20, 1 << 26];

/// What is known of a value.
#[derive(Clone, Debug, Default)]
pub enum Value {
    Exact(Tensor),
    /// The dtype and shape are right, and the elements mean nothing.
    ShapeOnly(Tensor),
    #[default]
    Unknown,
}

impl Value {
    pub fn tensor(&self) -> Option<&Tensor> {
        match self {
            Self::Exact(tensor) | Self::ShapeOnly(tensor) => Some(tensor),
            Self::Unknown => None,
        }
    }

    pub fn exact(&self) -> Option<&Tensor> {
        if let Self::Exact(tensor) = self { Some(tensor) } else { None }
    }

    pub fn into_shape_only(self) -> Self {
        if let Self::Exact(tensor) = self { Self::ShapeOnly(tensor) } else { self }
    }
}

pub struct Outcome {
    pub outputs: Vec<Value>,
    pub work: Work,
    pub kept: u64,
    pub scratch: u64,
    /// Why the outputs' shapes may be wrong.
    pub doubt: Option<String>,
}

/// One call of a kernel.
pub struct ProbeCall<'a> {
    pub kernel: &'a Kernel,
    pub reads_only_shapes: bool,
    /// Whether the kernel's results depend on its inputs alone.
    pub is_pure: bool,
    /// The bytes of weights inside the kernel, if it is a fused contraction.
    pub packed: Option<usize>,
    /// For each input, whether it is a constant.
    pub is_constant: Vec<bool>,
    /// Whether to find out if the outputs' shapes depend on values that are not known.
    pub is_first: bool,
}

pub struct KernelProbe<'a> {
    cpu: &'a CpuContext,
    work_left: usize,
}

impl<'a> KernelProbe<'a> {
    pub fn new(cpu: &'a CpuContext) -> Self {
        Self { cpu, work_left: WORK_PER_FUNCTION }
    }

    /// Makes a dry run of a call. The error says why the node cannot be estimated.
    pub fn dry_run(&mut self, call: &ProbeCall, inputs: Vec<Value>) -> Result<Outcome> {
        if inputs.iter().any(|input| input.tensor().is_none()) {
            bail!(Unknown, "the shape of an input is not known");
        }
        let tensors = |inputs: &[Value]| inputs.iter().filter_map(Value::tensor).cloned().collect();
        let is_computable = |tensor: &Tensor| !is_real(tensor) || tensor.len() <= FEW;
        let is_known = inputs.iter().all(|input| input.exact().is_some_and(is_computable));
        if ((is_known && call.is_pure && call.packed.is_none()) || call.reads_only_shapes)
            && let Ok(outcome) = self.call(call, tensors(&inputs), false)
        {
            return Ok(outcome);
        }
        // If two guesses at the unknown values give the same shapes, the shapes do not depend on
        // those values.
        let is_guessed = |input: &Value| matches!(input, Value::ShapeOnly(it) if can_guess(it));
        let is_decisive = |input: &Value| is_guessed(input) && !input.tensor().is_some_and(is_real);
        let has_text =
            |input: &Value| matches!(input, Value::ShapeOnly(it) if it.dtype() == DType::String);
        let guesses_text = inputs.iter().any(has_text);
        let second = inputs.iter().any(|input| {
            is_decisive(input) || (call.is_first && call.packed.is_none() && is_guessed(input))
        });
        let second = second.then(|| self.call(call, guess(inputs.clone(), true), true));
        let is_doubtful = second.is_some();
        let first = self.call(call, guess(inputs, false), true);
        let (mut outcome, is_sure) = match (first, second) {
            (Ok(first), None) => (first, true),
            (Ok(first), Some(Ok(second))) if shapes(&first).eq(shapes(&second)) => (first, true),
            (Ok(first), Some(Ok(second))) => {
                (std::cmp::max_by_key(first, second, |outcome| outcome.kept), false)
            }
            (Ok(only), Some(Err(_))) | (Err(_), Some(Ok(only))) => (only, !guesses_text),
            (Err(error), _) if is_doubtful && error.code() != Code::Aborted => bail!(
                Unknown,
                "it fails on stand-ins for values that only a run can give: {}",
                error.message()
            ),
            (Err(error), _) => return Err(error),
        };
        if !is_sure {
            let assumed = outcome.outputs.iter().find_map(Value::tensor).map(Tensor::summary);
            outcome.doubt = Some(format!(
                "its result's shape depends on values that are not known; what follows assumes {}",
                assumed.unwrap_or_default()
            ));
        }
        Ok(outcome)
    }

    fn call(&mut self, call: &ProbeCall, slots: Vec<Tensor>, skips_loops: bool) -> Result<Outcome> {
        let sizes: Vec<_> = slots.iter().map(Tensor::footprint).collect();
        // Under a limit an arena keeps nothing, so this counts just what the kernel holds.
        let memory = Memory::new("the host".to_owned(), Some(u64::MAX));
        let (dry_run, allowance) =
            (DryRun::new(skips_loops), self.work_left.clamp(1 << 12, WORK_PER_KERNEL));
        let evaluator = self.cpu.evaluator(Arena::new(memory.clone()));
        let mut evaluator = evaluator.with_allowance(allowance).with_dry_run(&dry_run);
        let outputs = evaluator.call(call.kernel, slots);
        self.work_left = self.work_left.saturating_sub(evaluator.spent().min(allowance));
        if evaluator.spent() > allowance {
            return Err(error!(Aborted, "its kernel would have to run for too long to tell"));
        }
        let (outputs, (tally, allocated)) = (outputs?, dry_run.finish(evaluator.spent()));

        let mut work = Work { runs: 1.0, tally, ..Work::default() };
        // A kernel that picks from an input reads no more of it than it has work for.
        let reach = match tally.is_heavy() {
            true => f64::INFINITY,
            false => (4.0 * tally.elements()).max(allocated as f64),
        };
        for (index, (&size, &is_constant)) in sizes.iter().zip(&call.is_constant).enumerate() {
            let is_packed = call.packed.is_some() && index == FusedContraction::WEIGHTS;
            let (total, size) = match call.packed.filter(|_| is_packed) {
                Some(packed) => (&mut work.weight_bytes, packed),
                None if is_constant => (&mut work.weight_bytes, size),
                None => (&mut work.value_bytes, size),
            };
            *total += reach.min(size as f64);
        }
        let made = outputs.iter().map(Tensor::footprint).sum::<usize>();
        work.value_bytes += reach.min(made as f64).max(allocated as f64);

        let is_exact = |tensor: &Tensor| !skips_loops && tensor.dtype() != DType::Variant;
        let strings = outputs.iter().filter(|output| output.dtype() == DType::String);
        let kept = memory.used().max(strings.map(bytes_of).sum());
        let outputs = outputs.into_iter().map(|output| match is_exact(&output) {
            true => Value::Exact(output),
            false => Value::ShapeOnly(output),
        });
        let scratch = memory.peak().saturating_sub(kept);
        Ok(Outcome { outputs: outputs.collect(), work, kept, scratch, doubt: None })
    }
}

fn shapes(outcome: &Outcome) -> impl Iterator<Item = &[usize]> {
    outcome.outputs.iter().filter_map(Value::tensor).map(Tensor::shape)
}

fn is_real(tensor: &Tensor) -> bool {
    tensor.dtype().real().is_float()
}

fn can_guess(tensor: &Tensor) -> bool {
    !matches!(tensor.dtype(), DType::Variant | DType::Resource)
        && tensor.len() <= MAX_GUESSED[usize::from(!is_real(tensor))]
}

/// The first guess is all zeros. The second is ones and then twos, which differ from zero and from
/// each other, and are sorted.
fn guess(inputs: Vec<Value>, is_second: bool) -> Vec<Tensor> {
    let stand_in = |like: &Tensor| {
        let (len, dtype) = (like.len(), like.dtype());
        let is_early = |index: usize| 2 * index < len;
        let values = match dtype {
            _ if !is_second => return Tensor::zeros(dtype, like.shape()),
            DType::String => Tensor::from(vec![b"1 2".to_vec(); len]),
            DType::Bool => Tensor::from(Vec::from_iter((0..len).map(is_early))),
            _ => Tensor::from(Vec::from_iter((0..len).map(|at| 2 - i32::from(is_early(at))))),
        };
        values.cast(dtype)?.reshape(like.shape())
    };
    let each = inputs.into_iter().map(|input| match input {
        Value::ShapeOnly(like) if can_guess(&like) && (is_second || !is_real(&like)) => {
            stand_in(&like).unwrap_or(like)
        }
        Value::Exact(tensor) | Value::ShapeOnly(tensor) => tensor,
        Value::Unknown => Tensor::default(),
    });
    each.collect()
}
