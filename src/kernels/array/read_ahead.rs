//! Reading ahead in a list that a loop goes through, to multiply many of its items at once.
//!
//! A recurrent layer's input matrix multiplication thus reads its weights once for many iterations,
//! as if it had been hoisted out of the loop. Unlike hoisting, this needs little memory, and wastes
//! little if the loop ends early.

use parking_lot::Mutex;

use super::list::List;
use crate::error::Result;
use crate::kernels::base::Context;
use crate::tensor::Tensor;

/// A matrix multiplication needs about this many rows to run at its full rate.
const ROWS: usize = 60;

/// The tensor that a list was cut from, for as long as the list is unchanged.
pub struct Source {
    whole: Tensor,
    windows: Mutex<Vec<Window>>,
}

/// What one reader has computed for some items.
struct Window {
    reader: usize,
    first: usize,
    count: usize,
    results: Tensor,
}

impl Source {
    pub fn new(whole: Tensor) -> Self {
        Self { whole, windows: Mutex::default() }
    }
}

/// Returns the result of `multiply` for a list's item, or `None` if the caller must compute that
/// item alone. `multiply` must treat each row of a matrix by itself, and `reader` must identify it
/// uniquely.
pub fn read_ahead(
    cx: &Context,
    [list, index]: [&Tensor; 2],
    reader: usize,
    multiply: &dyn Fn(&Tensor) -> Result<Tensor>,
) -> Option<Tensor> {
    let Source { whole, windows } = list.opaque::<List>()?.source.as_deref()?;
    let &[len, rows @ (1..), depth] = whole.shape() else { return None };
    let mut index = usize::try_from(index.integer().ok()?).ok().filter(|&index| index < len)?;
    let mut windows = windows.try_lock().filter(|_| 2 * rows <= ROWS && cx.has_room_to_spare())?;
    let place = windows.iter().position(|window| window.reader == reader).unwrap_or_else(|| {
        windows.push(Window { reader, first: len, count: 0, results: Tensor::default() });
        windows.len() - 1
    });
    let window = &mut windows[place];
    if cx.is_dry_run() && window.count > 0 {
        // A dry run skips from the early iterations of a long loop to the last one.
        index = index.min(window.first + window.count - 1);
    }
    if (window.first, window.count) == (index, 0) {
        let count = (ROWS / rows).min(len - index);
        let items = whole.view(index * rows * depth, &[count * rows, depth]).ok()?;
        (window.results, window.count) = (multiply(&items).ok()?, count);
    }
    let offset = index.checked_sub(window.first).filter(|&offset| offset < window.count);
    let result = offset.and_then(|offset| {
        let columns = window.results.shape()[1];
        window.results.view(offset * rows * columns, &[rows, columns]).ok()
    });
    if offset.is_none_or(|offset| offset + 1 == window.count) {
        *window = Window { reader, first: index + 1, count: 0, results: Tensor::default() };
    }
    result
}
