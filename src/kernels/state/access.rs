//! How kernels read and write the cell of a variable or table, so that no read waits for a long write.
//!
//! A short write changes the value in place, under its lock. A long one computes beside the value
//! while reads go on, and takes effect in one short step. That step swaps in a whole new value, or
//! publishes a patch of the few rows or entries that change, which is then copied in piece by piece.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{MutexGuard, RwLockReadGuard, RwLockWriteGuard};
use smallvec::SmallVec;

use crate::error::Result;
use crate::kernels::base::Context;
use crate::tensor::{Contents, Tensor, Variable};

/// The most work that a write does while it keeps readers out: about 50 µs.
pub const SHORT_WORK: usize = 50_000;
/// How long a thread that must not block waits for a lock, before its run moves to one that may.
const BRIEF_WAIT: Duration = Duration::from_micros(100);
/// How often a longer wait asks whether its run has been cancelled.
const POLL: Duration = Duration::from_millis(1);

pub type Reading<'a> = RwLockReadGuard<'a, Contents>;
pub type Locked<'a> = RwLockWriteGuard<'a, Contents>;
/// One for each variable of a write.
pub type Each<T> = SmallVec<[T; 2]>;

#[inline]
fn acquire<G>(cx: &Context, try_for: impl Fn(Duration) -> Option<G>) -> Result<G> {
    let mut wait = BRIEF_WAIT;
    loop {
        if let Some(guard) = try_for(wait) {
            return Ok(guard);
        }
        cx.may_block()?;
        cx.cancellation.poll()?;
        wait = POLL;
    }
}

/// Reads contents that may have a patch.
pub fn read_with_patch<'a>(cx: &Context, variable: &'a Variable) -> Result<Reading<'a>> {
    acquire(cx, |wait| variable.contents.try_read_for(wait))
}

/// Reads contents that have no patch. Waiting for one is quicker than copying the value to apply it.
pub fn read_whole<'a>(cx: &Context, variable: &'a Variable) -> Result<Reading<'a>> {
    loop {
        let contents = read_with_patch(cx, variable)?;
        if contents.patch.is_none() {
            return Ok(contents);
        }
        drop(contents);
        drop(acquire(cx, |wait| variable.patching.try_lock_for(wait))?);
    }
}

/// Whether a long write may hold a second copy of values that take this many bytes.
pub fn has_room_for(cx: &Context, bytes: usize) -> bool {
    cx.has_room_to_spare() && cx.reserve(bytes).is_ok()
}

/// The sole right to write some variables.
pub struct Write<'a> {
    pub variables: Each<&'a Variable>,
    _writers: Each<MutexGuard<'a, ()>>,
}

impl<'a> Write<'a> {
    /// Waits for earlier writes. No variable may be given twice.
    pub fn begin(cx: &Context, variables: &[&'a Variable]) -> Result<Self> {
        // The order of addresses keeps two writes from waiting for each other.
        let mut order = Each::from_slice(variables);
        order.sort_by_key(|variable| std::ptr::from_ref(*variable));
        let lock = |variable: &'a Variable| acquire(cx, |wait| variable.writer.try_lock_for(wait));
        let _writers = order.into_iter().map(lock).collect::<Result<_>>()?;
        Ok(Self { variables: variables.into(), _writers })
    }

    /// The contents, which others can read meanwhile.
    pub fn read(&self) -> Each<Reading<'a>> {
        self.variables.iter().map(|variable| variable.contents.read()).collect()
    }

    fn lock(&self, cx: &Context) -> Result<Each<Locked<'a>>> {
        let lock = |variable: &&'a Variable| {
            let variable = *variable;
            acquire(cx, |wait| variable.contents.try_write_for(wait))
        };
        self.variables.iter().map(lock).collect()
    }

    /// Gives all the variables new values, or none.
    pub fn replace(&self, cx: &Context, values: impl IntoIterator<Item = Tensor>) -> Result<()> {
        let swap = |(mut contents, value): (Locked, _)| contents.value.replace(value);
        let old: Each<_> = self.lock(cx)?.into_iter().zip(values).filter_map(swap).collect();
        old.into_iter().for_each(|old| cx.release(old));
        Ok(())
    }

    /// Locks the contents for a short change in place. A value that a reader still holds is first
    /// copied, with no lock held.
    pub fn lock_unshared(
        &self,
        cx: &Context,
        copy: &dyn Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Each<Locked<'a>>> {
        let mut copies: Each<Option<Tensor>> = self.variables.iter().map(|_| None).collect();
        loop {
            let mut locked = self.lock(cx)?;
            let shared = |(index, contents): (usize, &Locked)| {
                let value = contents.value.as_ref().filter(|_| copies[index].is_none())?;
                (!value.is_unique()).then(|| (index, value.clone()))
            };
            let shared: Each<_> = locked.iter().enumerate().filter_map(shared).collect();
            if shared.is_empty() {
                for (contents, copy) in locked.iter_mut().zip(copies) {
                    contents.value = copy.or(contents.value.take());
                }
                return Ok(locked);
            }
            drop(locked);
            for (index, value) in shared {
                copies[index] = Some(copy(&value)?);
            }
        }
    }

    /// Makes a patch for each variable take effect at once, and then has `apply` copy each of their
    /// `pieces` in. Readers get their turn between any two. The thread must be one that may block,
    /// and `apply` must have what it needs to succeed.
    pub fn patch<P: Any + Send + Sync>(
        &self,
        mut unshared: Each<Locked<'a>>,
        patches: impl IntoIterator<Item = P>,
        pieces: usize,
        apply: &dyn Fn(&P, usize, &mut Tensor) -> Result<()>,
    ) -> Result<()> {
        let mut published = Each::new();
        for ((contents, &variable), patch) in unshared.iter_mut().zip(&self.variables).zip(patches)
        {
            let (patch, _patching) = (Arc::new(patch), variable.patching.lock());
            contents.patch = Some(patch.clone());
            published.push(Published { variable, patch, _patching });
        }
        unshared.into_iter().for_each(Locked::unlock_fair);
        for published in published {
            for piece in 0..pieces {
                let mut contents = published.variable.contents.write();
                contents
                    .value
                    .iter_mut()
                    .try_for_each(|value| apply(&published.patch, piece, value))?;
                Locked::unlock_fair(contents);
            }
        }
        Ok(())
    }
}

/// A patch that readers can see until this is dropped.
struct Published<'a, P> {
    variable: &'a Variable,
    patch: Arc<P>,
    _patching: MutexGuard<'a, ()>,
}

impl<P> Drop for Published<'_, P> {
    fn drop(&mut self) {
        self.variable.contents.write().patch = None;
    }
}
