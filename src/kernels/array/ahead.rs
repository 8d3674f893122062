//! Reading ahead in a list that a loop goes through, to multiply many of its items at once.
//!
//! A recurrent layer's input product thus reads its weights once for many turns, as if it had been
//! taken out of the loop, but it needs little memory, and wastes little if the loop ends early.

use parking_lot::Mutex;

use super::list::List;
use crate::error::Result;
use crate::kernels::base::Context;
use crate::tensor::Tensor;

/// Enough rows for a product to run at its full rate.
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

/// The result of `product` for a list's item, unless the caller is to compute that alone. The
/// product must treat each row of a matrix by itself, and `reader` must be the same only for it.
pub fn read_ahead(
    cx: &Context,
    [list, index]: [&Tensor; 2],
    reader: usize,
    product: &dyn Fn(&Tensor) -> Result<Tensor>,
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
        // A rehearsal skips from the early turns of a long loop to its last.
        index = index.min(window.first + window.count - 1);
    }
    if (window.first, window.count) == (index, 0) {
        let count = (ROWS / rows).min(len - index);
        let items = whole.view(index * rows * depth, &[count * rows, depth]).ok()?;
        (window.results, window.count) = (product(&items).ok()?, count);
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
