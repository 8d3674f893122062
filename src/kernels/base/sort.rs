//! A sort that can be cancelled.

use std::cmp::Ordering;

use super::Progress;
use crate::error::Result;

/// The standard library sorts this many values in a few milliseconds.
const SORTED_AT_ONCE: usize = 1 << 16;
/// The number of values whose median is a pivot.
const SAMPLES: usize = 63;
const COMPARISON_WORK: usize = 4;

/// Like [`slice::sort_unstable_by`], but divides a long slice into parts and can be cancelled
/// between them.
pub fn sort_by<T>(
    progress: &Progress,
    values: &mut [T],
    compare: &impl Fn(&T, &T) -> Ordering,
) -> Result<()> {
    let len = values.len();
    if len <= SORTED_AT_ONCE {
        progress.advance(len * len.max(1).ilog2() as usize * COMPARISON_WORK)?;
        values.sort_unstable_by(compare);
        return Ok(());
    }
    let mut middle = partition(progress, values, compare)?;
    if !(len / 8..len - len / 8).contains(&middle) {
        // Many values are equal, or the samples misled. The true median bounds the depth.
        middle = len / 2;
        values.select_nth_unstable_by(middle, compare);
    }
    let (lower, upper) = values.split_at_mut(middle);
    sort_by(progress, lower, compare)?;
    sort_by(progress, upper, compare)
}

/// Moves the values that are less than a pivot to the front, and counts them.
fn partition<T>(
    progress: &Progress,
    values: &mut [T],
    compare: &impl Fn(&T, &T) -> Ordering,
) -> Result<usize> {
    let last = values.len() - 1;
    let mut samples: [usize; SAMPLES] = std::array::from_fn(|at| at * (last / SAMPLES));
    samples.sort_unstable_by(|&a, &b| compare(&values[a], &values[b]));
    values.swap(samples[SAMPLES / 2], last);
    let (rest, pivot) = values.split_at_mut(last);
    let mut lesser = 0;
    for start in (0..last).step_by(SORTED_AT_ONCE) {
        progress.advance(SORTED_AT_ONCE * COMPARISON_WORK)?;
        for at in start..last.min(start + SORTED_AT_ONCE) {
            let is_less = compare(&rest[at], &pivot[0]).is_lt();
            rest.swap(at, lesser);
            lesser += usize::from(is_less);
        }
    }
    Ok(lesser)
}

#[cfg(test)]
mod tests {
    use super::super::Cancellation;
    use super::*;

    #[test]
    fn long_slices_are_sorted_whatever_their_pattern() {
        let patterns: [fn(usize) -> usize; 5] =
            [|at| at, |at| !at, |_| 7, |at| at % 3, |at| at * 7919 % 100_003];
        for pattern in patterns {
            let mut values = Vec::from_iter((0..2 * SORTED_AT_ONCE + 5).map(pattern));
            let mut expected = values.clone();
            expected.sort_unstable();
            sort_by(&Cancellation::default().progress(), &mut values, &usize::cmp).unwrap();
            assert!(values == expected);
        }
    }
}
