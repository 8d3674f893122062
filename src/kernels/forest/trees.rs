//! Trees as one flat array of nodes, and the walk from their roots to their leaves.

use std::hint::select_unpredictable;

use super::condition::{Comparison, Condition};
use super::features::{Batch, Layout};
use crate::error::Result;
use crate::kernels::base::Context;

/// This many trees are walked in step, so that the processor overlaps their loads.
const LANES: usize = 8;
/// This many rows go through some trees while those trees are in the cache.
const BLOCK: usize = 32;
/// The slot of a node whose mask is the number of its condition in [`Trees::conditions`].
const OTHER: u32 = u32::MAX;

/// Nodes are in preorder, so the child for a condition that fails is the next node. A leaf is a
/// node whose condition always holds and leads to itself. Its mask is its number.
#[derive(Clone, Copy)]
pub struct Node {
    test: Comparison,
    /// The child for a condition that holds.
    pub child: u32,
}

#[derive(Default)]
pub struct Trees {
    pub nodes: Vec<Node>,
    /// The conditions that are more than a comparison.
    pub conditions: Vec<Condition>,
    pub roots: Vec<u32>,
    /// The work of the longest way through each tree, summed.
    pub work: usize,
}

impl Trees {
    pub fn add_leaf(&mut self, number: u32) {
        let test = Comparison { slot: 0, mask: number, threshold: 0 };
        self.nodes.push(Node { test, child: self.nodes.len() as u32 });
    }

    /// The caller sets the node's child once that is known.
    pub fn add_split(&mut self, condition: Condition) {
        let test = match condition {
            Condition::Comparison(test) => test,
            other => {
                self.conditions.push(other);
                Comparison { slot: OTHER, mask: self.conditions.len() as u32 - 1, threshold: 0 }
            }
        };
        self.nodes.push(Node { test, child: 0 });
    }

    /// Makes a missing value count as its feature's typical value in one node.
    pub fn impute(&mut self, node: usize, if_typical: Option<bool>) {
        let test = &mut self.nodes[node].test;
        if test.slot == OTHER {
            return self.conditions[test.mask as usize].impute(if_typical);
        }
        test.slot = if_typical.map_or(test.slot, |holds| test.slot & !1 | u32::from(holds));
    }

    /// Gives each row `width` elements of `out`, and calls `visit` with those, a tree and the number
    /// of the leaf that the row reaches in that tree. A row's trees come in order.
    pub fn walk<T: Send>(
        &self,
        (layout, batch): (&Layout, &Batch),
        cx: &Context,
        (out, width): (&mut [T], usize),
        visit: impl Fn(&mut [T], usize, u32) + Sync,
    ) -> Result<()> {
        let (keys_per_row, cancellation) = (layout.keys(), &cx.cancellation);
        let block = BLOCK.min(batch.rows).max(1);
        let _keys = cx.reserve(cx.threads() * block * keys_per_row * size_of::<u32>())?;
        let items_per_row = batch.items.len() / batch.rows.max(1);
        let work = self.work.saturating_mul(1 + items_per_row).saturating_add(keys_per_row);
        let work_per_group = self.work.div_ceil(self.roots.len().div_ceil(LANES).max(1));
        // A few rows are divided evenly, and many in whole blocks.
        let unit = width * (batch.rows / (4 * cx.threads())).clamp(1, BLOCK);
        cx.fill(out, unit, work.div_ceil(width.max(1)), &|start, out| {
            let (mut keys, progress) = (vec![0; block * keys_per_row], cancellation.progress());
            for (first, out) in (start / width..).step_by(block).zip(out.chunks_mut(block * width))
            {
                let rows = first..first + out.len() / width;
                for (row, keys) in rows.clone().zip(keys.chunks_mut(keys_per_row)) {
                    batch.write_keys(row, keys);
                }
                for (group, roots) in self.roots.chunks(LANES).enumerate() {
                    let inputs = rows.clone().zip(keys.chunks(keys_per_row));
                    for ((row, keys), out) in inputs.zip(out.chunks_mut(width)) {
                        let work = work_per_group.saturating_mul(1 + batch.items_in(row));
                        if progress.advance(work).is_err() {
                            return;
                        }
                        let leaves = self.descend(roots, batch, row, keys);
                        for (lane, &leaf) in leaves[..roots.len()].iter().enumerate() {
                            visit(out, group * LANES + lane, self.nodes[leaf as usize].test.mask);
                        }
                    }
                }
            }
        })
    }

    /// The leaves that a row reaches from up to [`LANES`] roots.
    fn descend(&self, roots: &[u32], batch: &Batch, row: usize, keys: &[u32]) -> [u32; LANES] {
        // The last node is a leaf, where a lane without a tree stays.
        let idle = self.nodes.len() as u32 - 1;
        let mut lanes = std::array::from_fn(|lane| roots.get(lane).copied().unwrap_or(idle));
        loop {
            let mut moved = 0;
            for at in &mut lanes {
                let Node { test, child } = self.nodes[*at as usize];
                let holds = match keys.get(test.slot as usize) {
                    Some(key) => key & test.mask >= test.threshold,
                    None => self.conditions[test.mask as usize].holds(batch, row, keys),
                };
                moved |= child ^ *at;
                *at = select_unpredictable(holds, child, *at + 1);
            }
            if moved == 0 {
                return lanes;
            }
        }
    }
}
