//! What a running kernel may use: memory, threads and an allowance of work.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};

use super::cancellation::WORK_BETWEEN_POLLS;
use super::{
    Args, Cancellation, DryRun, IsCancelled, Kernel, Loop, Operand, Order, Outputs, Progress,
};
use crate::error::{Result, catch_panic, ensure};
use crate::kernels::simd::{Denormals, DenormalsGuard, Simd};
use crate::pool::{Group, Pool};
use crate::tensor::{Arena, DType, Element, Reservation, Tensor, convert};

/// Work is counted in units of about one simple operation on one element, a nanosecond or less.
///
/// A kernel [spends](Self::spend) before it works, and before it has any effect. So when the
/// allowance runs out, the kernel has done nothing and can run again on a thread with more time.
///
/// Spending also fails once the run is cancelled. A kernel that spends once for a loop that is not
/// linear in its tensors reports its [progress](Self::progress) through that loop.
///
/// While a context lives, its thread flushes denormals as TensorFlow's threads do. Users' code must
/// not run in that mode.
pub struct Context<'a> {
    pub simd: Simd,
    pub cancellation: Cancellation<'a>,
    pub(super) pool: &'a Pool,
    arena: RefCell<&'a mut Arena>,
    spent: Cell<usize>,
    /// The part of the work that was in loops with chunks enough for every thread.
    pub(super) wide_work: Cell<usize>,
    allowance: usize,
    /// Whether the thread must not block.
    is_brief: bool,
    pub(super) group: Option<Group>,
    /// Spending beyond this amount exceeds the allowance, or is due for a poll.
    next_stop: Cell<usize>,
    pub(super) order: Cell<Order>,
    pub(super) dry_run: Option<&'a DryRun>,
    _denormals: DenormalsGuard,
}

impl<'a> Context<'a> {
    pub fn new(simd: Simd, pool: &'a Pool, arena: &'a mut Arena) -> Self {
        let (arena, spent) = (RefCell::new(arena), Cell::new(0));
        let (order, _denormals) = (Cell::new(Order::Forwards), Denormals::FLUSHED.enter());
        Self {
            simd,
            cancellation: Cancellation::default(),
            pool,
            arena,
            spent,
            wide_work: Cell::new(0),
            allowance: usize::MAX,
            is_brief: false,
            group: None,
            next_stop: Cell::new(WORK_BETWEEN_POLLS),
            order,
            dry_run: None,
            _denormals,
        }
    }

    pub fn with_allowance(self, allowance: usize) -> Self {
        Self { allowance, next_stop: Cell::new(allowance.min(WORK_BETWEEN_POLLS)), ..self }
    }

    /// Like [`Self::with_allowance`], for a thread that must not block either.
    pub fn brief(self, allowance: usize) -> Self {
        Self { is_brief: true, ..self.with_allowance(allowance) }
    }

    pub fn in_group(self, group: Group) -> Self {
        Self { group: Some(group), ..self }
    }

    pub fn cancelled_by(self, source: Option<&'a IsCancelled<'a>>) -> Self {
        Self { cancellation: Cancellation::new(source), ..self }
    }

    pub fn with_dry_run(self, dry_run: &'a DryRun) -> Self {
        Self { dry_run: Some(dry_run), ..self }
    }

    /// Calls a kernel outside a run, and gives it the inputs to reuse. A panic becomes an error.
    pub fn call(&self, kernel: &Kernel, mut inputs: Vec<Tensor>) -> Result<Outputs> {
        let operands = Vec::from_iter((0..inputs.len()).map(Operand::LastUse));
        catch_panic(|| kernel(&mut Args::new(&operands, &mut inputs, false), self)).flatten()
    }

    pub fn is_dry_run(&self) -> bool {
        self.dry_run.is_some()
    }

    /// Whether memory may be held for the sake of speed alone.
    pub fn has_room_to_spare(&self) -> bool {
        self.arena.borrow().is_roomy()
    }

    /// Whether there is memory for this many runs as large as any so far.
    pub fn has_room_for_copies(&self, count: usize) -> bool {
        self.arena.borrow().memory().has_room_for_copies(count)
    }

    /// Tells a dry run the next loop's kind, its work in that kind's unit, and its arithmetic.
    #[inline]
    pub fn announce(&self, describe: impl FnOnce() -> (Loop, f64, f64)) {
        if let Some(dry_run) = self.dry_run {
            let (kind, work, operations) = describe();
            dry_run.announce(kind, work, operations);
        }
    }

    #[inline]
    pub fn spend(&self, work: usize) -> Result<()> {
        self.spent.set(self.spent.get().saturating_add(work));
        if self.spent.get() > self.next_stop.get() || self.cancellation.is_known() {
            return self.stop_or_go_on();
        }
        Ok(())
    }

    /// Uses up the allowance of a thread that must not block, so that the kernel is run again on one
    /// that may.
    pub fn may_block(&self) -> Result<()> {
        if self.is_brief { self.spend(self.allowance + 1) } else { Ok(()) }
    }

    #[cold]
    fn stop_or_go_on(&self) -> Result<()> {
        ensure!(!self.is_exhausted(), Aborted, "the allowance of work is used up");
        self.next_stop.set(self.allowance.min(self.spent().saturating_add(WORK_BETWEEN_POLLS)));
        self.cancellation.poll()
    }

    /// Tracks a long loop on the kernel's own thread.
    #[inline]
    pub fn progress(&self) -> Progress<'_> {
        self.cancellation.progress()
    }

    #[inline]
    pub fn spent(&self) -> usize {
        self.spent.get()
    }

    /// What has been spent, without the excess that an exhausted kernel never did.
    #[inline]
    pub fn work_done(&self) -> usize {
        self.spent().min(self.allowance)
    }

    /// The part of the [spent](Self::spent) work that could keep every thread busy.
    pub fn wide_work(&self) -> usize {
        self.wide_work.get()
    }

    #[inline]
    pub fn is_exhausted(&self) -> bool {
        self.spent.get() > self.allowance
    }

    /// A tensor with arbitrary contents, every element of which the caller writes.
    #[inline]
    pub fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let per_element = if dtype == DType::String { 32 } else { 1 };
        let work = shape.iter().fold(per_element, |work: usize, &dim| work.saturating_mul(dim));
        self.spend(match self.dry_run.filter(|_| dtype != DType::String) {
            Some(dry_run) => dry_run.note_allocation(work, dtype),
            None => work,
        })?;
        self.arena.borrow_mut().allocate(dtype, shape)
    }

    /// Counts memory that is not a tensor's against the device.
    pub fn reserve(&self, bytes: usize) -> Result<Reservation> {
        self.arena.borrow_mut().reserve(bytes)
    }

    /// Checks in advance that there is time and room to repeat these strings up to `len` elements.
    pub fn afford_repeats(&self, strings: &Tensor, len: usize) -> Result<()> {
        if strings.dtype() != DType::String || !(1..=len).contains(&strings.len()) {
            return Ok(());
        }
        self.afford(strings.footprint().saturating_mul(len / strings.len()))
    }

    /// Checks in advance that there is time and room to make this many bytes.
    pub fn afford(&self, bytes: usize) -> Result<()> {
        self.spend(bytes)?;
        self.reserve(bytes).map(drop)
    }

    /// Returns the tensor in a buffer of the device's that holds nothing else, as a tensor that
    /// outlives the run needs.
    pub fn own(&self, tensor: &Tensor) -> Result<Tensor> {
        if self.arena.borrow().accounts_for(tensor) && !tensor.pins_larger_buffer() {
            return Ok(tensor.clone());
        }
        self.copy(tensor)
    }

    pub fn copy(&self, tensor: &Tensor) -> Result<Tensor> {
        self.spend(tensor.footprint() / 4)?;
        self.arena.borrow_mut().copy(tensor)
    }

    /// The tensor itself if nothing shares it, and otherwise a copy.
    pub fn writable(&self, tensor: Tensor) -> Result<Tensor> {
        if tensor.is_unique() { Ok(tensor) } else { self.copy(&tensor) }
    }

    /// Offers a tensor's buffer to later allocations.
    #[inline]
    pub fn release(&self, tensor: Tensor) {
        self.arena.borrow_mut().release(tensor);
    }

    #[inline]
    fn writes(&self, tensor: &Tensor) -> bool {
        self.dry_run.is_none_or(|dry_run| dry_run.writes(tensor.len()))
    }

    /// Makes a tensor of the given shape from an iterator of its elements.
    pub fn collect<T: Element>(
        &self,
        shape: &[usize],
        values: impl IntoIterator<Item = T>,
    ) -> Result<Tensor> {
        let mut tensor = self.allocate(T::DTYPE, shape)?;
        if self.writes(&tensor) {
            tensor.words_mut().iter_mut().zip(values).for_each(|(element, value)| *element = value);
        }
        Ok(tensor)
    }

    pub fn cast(&self, tensor: Tensor, dtype: DType) -> Result<Tensor> {
        if tensor.dtype() == dtype {
            return Ok(tensor);
        }
        let mut converted = self.allocate(dtype, tensor.shape())?;
        if !self.convert_vectors(&tensor, &mut converted)? && self.writes(&tensor) {
            convert(&tensor, &mut converted)?;
        }
        self.release(tensor);
        Ok(converted)
    }

    /// The tensor in the type that its arithmetic is done in. See [`super::Number`].
    #[inline]
    pub fn widen<'t>(&self, tensor: &'t Tensor) -> Result<Cow<'t, Tensor>> {
        match wide(tensor.dtype()) {
            dtype if dtype == tensor.dtype() => Ok(Cow::Borrowed(tensor)),
            dtype => self.cast(tensor.clone(), dtype).map(Cow::Owned),
        }
    }

    pub fn widen_owned(&self, tensor: Tensor) -> Result<Tensor> {
        let dtype = wide(tensor.dtype());
        self.cast(tensor, dtype)
    }
}

#[inline]
fn wide(dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::BF16 => DType::F32,
        DType::I8 | DType::I16 | DType::U8 | DType::U16 => DType::I32,
        DType::U32 => DType::U64,
        other => other,
    }
}

/// Runs `test` once for each instruction set that this machine has, on three threads.
#[cfg(test)]
pub fn for_each_context(mut test: impl FnMut(&Context)) {
    let workers = crate::pool::ComputePool::new(3).unwrap();
    for simd in Simd::available() {
        test(&Context::new(simd, workers.pool(), &mut Arena::default()));
    }
}
