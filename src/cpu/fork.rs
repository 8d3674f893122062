//! Runs the branches of a graph, or the rows of a batch, on several threads.
//!
//! The steps of a fork are ordinary ones, and usually run in order. That shows whether their ops can
//! fill the cores by themselves. If they cannot, the next run that finds idle threads gives each part a
//! [`State`] of its own. The results have the same bits either way.

use std::ops::{Add, Range, Sub};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::execute::{CpuProgram, State};
use super::images::{Parts, join_rows, some_rows};
use crate::backend::Turn;
use crate::error::{Code, Error, Result, catch_panic};
use crate::kernels::{Context, TILE_ROWS};
use crate::pool::Group;
use crate::tensor::{DType, Tensor};

/// The work that a fork must take off a run's own thread, to repay waking the others.
const MIN_GAIN: usize = 50_000;
/// A matrix multiplication sums a row in the same order if the row keeps its place in a whole tile, and
/// there is more than one tile.
const DENSE_ROWS: usize = 2 * TILE_ROWS;

pub struct Fork {
    pub division: Division,
    /// The steps of each part. The step after them is an `EndBranch`.
    pub branches: Vec<Branch>,
    /// The slots of the values from before the fork that nothing reads after it.
    pub dying: Vec<usize>,
    /// Whether the latest run would have gained by forking.
    pub is_worthwhile: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Division {
    /// Each branch is a part.
    Branches,
    /// The one branch is dense layers, with one input and one output. Each part has some of the rows.
    Rows,
    /// The same for convolutions, whose branch begins with a `Divide`.
    Images,
}

pub struct Branch {
    pub steps: Range<usize>,
    /// The slots that the branch reads from before the fork, and those that it leaves values in.
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
}

#[derive(Clone, Copy, Default)]
pub struct Work {
    all: usize,
    /// The part that was in loops wide enough for every thread.
    wide: usize,
}

impl Work {
    pub fn of(cx: &Context) -> Self {
        Self { all: cx.work_done(), wide: cx.wide_work() }
    }
}

impl Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { all: self.all.saturating_add(other.all), wide: self.wide.saturating_add(other.wide) }
    }
}

impl Sub for Work {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { all: self.all.saturating_sub(other.all), wide: self.wide.saturating_sub(other.wide) }
    }
}

/// Adds up the work of the branches that leave cores idle.
#[derive(Default)]
struct Tally {
    sum: usize,
    longest: usize,
}

impl Tally {
    fn add(&mut self, branch: Work) {
        if branch.wide < branch.all / 2 {
            self.sum = self.sum.saturating_add(branch.all);
            self.longest = self.longest.max(branch.all);
        }
    }
}

/// A fork whose steps are running in order.
struct Measurement {
    branch_began: Work,
    /// This is `None` if the run says nothing of the fork, as when there was no thread to spare.
    tally: Option<Tally>,
}

/// One part of a fork, which any thread may take up.
struct Task {
    state: State,
    branch: usize,
    outcome: Result<bool>,
}

/// What a run keeps for its forks.
#[derive(Default)]
pub struct Forks {
    /// The work of earlier turns, and of tasks.
    pub earlier_work: Work,
    /// The innermost fork is last.
    measurements: Vec<Measurement>,
    /// The tasks of the fork that the run is at, if it has paused there.
    tasks: Vec<Task>,
}

impl Fork {
    fn past(&self) -> usize {
        self.branches.last().map_or(0, |branch| branch.steps.end + 1)
    }

    fn learn(&self, tally: &Tally) {
        let kept = if self.division == Division::Branches { tally.longest } else { tally.sum / 2 };
        let is_worthwhile = tally.sum - kept >= MIN_GAIN;
        // Every run reads the flag, so a needless write would cost each a cache miss.
        if self.is_worthwhile.load(Relaxed) != is_worthwhile {
            self.is_worthwhile.store(is_worthwhile, Relaxed);
        }
    }

    /// The number of parts for these inputs, and the rows in each but the last.
    fn parts(&self, slots: &[Tensor], threads: usize) -> (usize, usize) {
        let batch = || &slots[self.branches[0].inputs[0]];
        match self.division {
            Division::Branches => (self.branches.len(), 0),
            Division::Images => Parts::of(batch())
                .map_or((1, 0), |parts| (parts.images().div_ceil(parts.each()), parts.each())),
            Division::Rows => match (batch().dtype(), batch().shape()) {
                (DType::F32, &[rows, columns]) if rows >= DENSE_ROWS && columns > 0 => {
                    let each = (rows / DENSE_ROWS).div_ceil(threads) * DENSE_ROWS;
                    (rows / each + usize::from(rows % each >= DENSE_ROWS), each)
                }
                _ => (1, 0),
            },
        }
    }
}

impl State {
    /// Takes the step that begins a fork. Returns the next step, or `None` to pause.
    pub(super) fn fork(
        &mut self,
        fork: &Fork,
        program: &CpuProgram,
        cx: &Context,
        turn: Turn,
    ) -> Result<Option<usize>> {
        if self.forks.tasks.is_empty() {
            let (count, each) = fork.parts(&self.slots, cx.threads());
            let could_fork = count > 1 && !program.cpu.pool.is_saturated();
            // An observer follows one op at a time.
            let forks = could_fork
                && fork.is_worthwhile.load(Relaxed)
                && turn.observer.is_none()
                && cx.has_room_for_copies(count.min(cx.threads()));
            if !forks {
                return Ok(Some(self.run_in_order(cx, could_fork)));
            }
            if turn.is_brief() {
                return Ok(None);
            }
            self.forks.tasks = self.divide(fork, count, each)?;
        }
        let outcome = self.run_tasks(fork, program, cx, turn);
        match outcome.and_then(|is_done| is_done.then(|| self.join(fork, cx)).transpose()) {
            // The whole batch gives the error with its true shapes, or fits where its parts did not.
            Err(error)
                if fork.division != Division::Branches && error.code() != Code::Cancelled =>
            {
                self.forks.tasks.clear();
                Ok(Some(self.run_in_order(cx, false)))
            }
            outcome => outcome.map(|joined| joined.map(|()| fork.past())),
        }
    }

    fn run_in_order(&mut self, cx: &Context, is_measured: bool) -> usize {
        let (branch_began, tally) =
            (self.forks.earlier_work + Work::of(cx), is_measured.then(Tally::default));
        self.forks.measurements.push(Measurement { branch_began, tally });
        self.next + 1
    }

    /// Takes the step after a branch that ran in order.
    pub(super) fn end_branch(&mut self, fork: &Fork, cx: &Context) {
        let Forks { earlier_work, measurements, .. } = &mut self.forks;
        let Measurement { branch_began, tally } = measurements.last_mut().expect("a fork is open");
        let work = *earlier_work + Work::of(cx);
        tally.iter_mut().for_each(|tally| tally.add(work - *branch_began));
        *branch_began = work;
        if self.next + 1 == fork.past() {
            measurements.pop().and_then(|it| it.tally).inspect(|tally| fork.learn(tally));
        }
    }

    fn divide(&mut self, fork: &Fork, count: usize, each: usize) -> Result<Vec<Task>> {
        let task = |part: usize| {
            let branch = if fork.division == Division::Branches { part } else { 0 };
            let Branch { steps, inputs, .. } = &fork.branches[branch];
            let mut slots = vec![Tensor::default(); self.slots.len()];
            for &slot in inputs {
                let input = &self.slots[slot];
                slots[slot] = match fork.division {
                    Division::Branches => input.clone(),
                    _ if part + 1 < count => some_rows(input, part * each..(part + 1) * each)?,
                    _ => some_rows(input, part * each..input.shape()[0])?,
                };
            }
            let first = steps.start + usize::from(fork.division == Division::Images);
            Ok(Task { state: State::new(slots, first), branch, outcome: Ok(false) })
        };
        let tasks = (0..count).map(task).collect::<Result<_>>()?;
        if fork.division == Division::Branches {
            // A branch that is then alone in holding a value can reuse its buffer.
            fork.dying.iter().for_each(|&slot| self.slots[slot] = Tensor::default());
        }
        Ok(tasks)
    }

    /// Returns whether all the tasks have finished. If not, the turn is over.
    fn run_tasks(
        &mut self,
        fork: &Fork,
        program: &CpuProgram,
        cx: &Context,
        turn: Turn,
    ) -> Result<bool> {
        let (Turn { should_pause, is_cancelled, .. }, pool) = (turn, &program.cpu.pool);
        loop {
            let unfinished =
                self.forks.tasks.iter_mut().filter(|it| matches!(it.outcome, Ok(false)));
            let unfinished = Vec::from_iter(unfinished.map(Mutex::new));
            let (owner, has_failed) = (std::thread::current().id(), AtomicBool::new(false));
            cx.fork(unfinished.len() as u32, &|index, group| {
                // A helper leaves as soon as another call needs its thread.
                let is_helper = std::thread::current().id() != owner;
                let should_pause = || {
                    has_failed.load(Relaxed)
                        || should_pause.is_some_and(|should_pause| should_pause())
                        || (is_helper && pool.has_backlog())
                };
                let mut task = unfinished[index].lock();
                // The first task always gets somewhere, however soon the turn is over.
                if index == 0 || !should_pause() {
                    task.advance(fork, program, group, Turn::until(&should_pause, is_cancelled));
                    has_failed.fetch_or(task.outcome.is_err(), Relaxed);
                }
            });
            drop(unfinished);
            let mut outcomes = self.forks.tasks.iter().map(|task| task.outcome.clone());
            let is_done =
                outcomes.try_fold(true, |all, outcome| Ok::<_, Error>(outcome? && all))?;
            if is_done || turn.should_pause() {
                return Ok(is_done);
            }
        }
    }

    /// Leaves the slots as running the steps in order would have.
    fn join(&mut self, fork: &Fork, cx: &Context) -> Result<()> {
        let (mut tasks, mut tally) = (std::mem::take(&mut self.forks.tasks), Tally::default());
        if fork.division != Division::Branches {
            let output = fork.branches[0].outputs.first();
            let whole =
                output.map(|&slot| join_rows(cx, tasks.iter().map(|it| &it.state.slots[slot])));
            let whole = whole.transpose()?;
            fork.dying.iter().for_each(|&slot| self.slots[slot] = Tensor::default());
            output.into_iter().zip(whole).for_each(|(&slot, whole)| self.slots[slot] = whole);
        }
        for Task { state, branch, .. } in &mut tasks {
            if fork.division == Division::Branches {
                let outputs = fork.branches[*branch].outputs.iter();
                outputs.for_each(|&slot| self.slots[slot] = std::mem::take(&mut state.slots[slot]));
            }
            tally.add(state.forks.earlier_work);
            self.forks.earlier_work = self.forks.earlier_work + state.forks.earlier_work;
        }
        fork.learn(&tally);
        Ok(())
    }
}

impl Task {
    fn advance(&mut self, fork: &Fork, program: &CpuProgram, group: Group, turn: Turn) {
        let CpuProgram { cpu, plan, arenas, .. } = program;
        let (state, mut arena) = (&mut self.state, arenas.take());
        let cx = Context::new(cpu.simd, &cpu.pool, &mut arena);
        let cx = cx.cancelled_by(turn.is_cancelled).in_group(group);
        let end = fork.branches[self.branch].steps.end;
        let outcome = catch_panic(|| state.run(program, end, &cx, turn)).flatten();
        state.forks.earlier_work = state.forks.earlier_work + Work::of(&cx);
        self.outcome = outcome.map_err(|error| state.locate(error, &plan.steps));
        drop(cx);
        arenas.put_back(arena);
    }
}
