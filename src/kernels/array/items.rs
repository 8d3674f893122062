//! The items of a tensor list, in a tree whose branches the list's versions share.
//!
//! So a write copies only the path to its item, even while an earlier version is still to be read.

use std::ops::Index;
use std::sync::Arc;

use crate::error::{Result, ensure};
use crate::kernels::base::Context;
use crate::tensor::{Reservation, Tensor};

/// The work of making or copying one item's handle.
pub const ITEM_WORK: usize = 20;
/// How many bits of an index each level of the tree takes.
const BITS: u32 = 4;
const WIDTH: usize = 1 << BITS;
/// TensorFlow counts items in `int32`.
const MAX_LEN: usize = i32::MAX as usize;

/// An item is `None` if it was never set.
#[derive(Clone, Default)]
pub struct Items {
    root: Link,
    /// The number of levels above the leaves.
    height: u32,
    len: usize,
}

/// A link is `None` if no item below it is set.
type Link = Option<Arc<Node>>;

struct Node {
    contents: Contents,
    /// The charge covers the node alone. Each item has a charge of its own.
    _charge: Option<Reservation>,
}

enum Contents {
    Branch([Link; WIDTH]),
    /// The last leaf may be short, so that a short list is small.
    Leaf(Vec<Option<Tensor>>),
}

fn digit(index: usize, level: u32) -> usize {
    (index >> (level * BITS)) % WIDTH
}

impl Items {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Option<Tensor>> + Clone {
        (0..self.len).map(|index| &self[index])
    }

    pub fn set(&mut self, cx: &Context, index: usize, item: Option<Tensor>) -> Result<()> {
        self.leaf_mut(Some(cx), index).map(|leaf| leaf[digit(index, 0)] = item)
    }

    /// Sets every item, in order from the first.
    pub fn fill(
        &mut self,
        cx: &Context,
        item: &mut dyn FnMut(usize) -> Result<Option<Tensor>>,
    ) -> Result<()> {
        let len = self.len;
        for first in (0..len).step_by(WIDTH) {
            for (slot, index) in self.leaf_mut(Some(cx), first)?.iter_mut().zip(first..len) {
                *slot = item(index)?;
            }
        }
        Ok(())
    }

    pub fn resize(&mut self, cx: &Context, len: usize) -> Result<()> {
        cx.spend(len.abs_diff(self.len).saturating_mul(ITEM_WORK))?;
        if len > self.len + WIDTH {
            // Unset items take no room here, but do once they are read together.
            drop(cx.reserve(len.saturating_mul(size_of::<Tensor>()))?);
        }
        for index in len..self.len {
            if self[index].is_some() {
                self.set(cx, index, None)?;
            }
        }
        self.set_len(len)
    }

    /// Appends an item without a device to charge.
    #[cfg(feature = "remote")]
    pub fn push(&mut self, item: Option<Tensor>) -> Result<()> {
        let index = self.len;
        self.set_len(index + 1)?;
        self.leaf_mut(None, index).map(|leaf| leaf[digit(index, 0)] = item)
    }

    /// Empties the list, and moves to `to` the items that no other version holds.
    pub fn drain_into(&mut self, to: &mut Vec<Tensor>) {
        fn drain(link: Link, to: &mut Vec<Tensor>) {
            match link.and_then(Arc::into_inner).map(|node| node.contents) {
                Some(Contents::Branch(links)) => links.into_iter().for_each(|link| drain(link, to)),
                Some(Contents::Leaf(items)) => to.extend(items.into_iter().flatten()),
                None => {}
            }
        }
        drain(std::mem::take(self).root, to);
    }

    /// No item from `len` on may be set.
    fn set_len(&mut self, len: usize) -> Result<()> {
        ensure!(len <= MAX_LEN, ResourceExhausted, "cannot allocate a list of {len} items");
        while len as u64 > (WIDTH as u64) << (self.height * BITS) {
            if self.root.is_some() {
                let contents = Contents::Branch(std::array::from_fn(|_| self.root.take()));
                self.root = Some(Arc::new(Node { contents, _charge: None }));
            }
            self.height += 1;
        }
        self.len = len;
        Ok(())
    }

    /// Returns the leaf of an item, after copying each shared node on the path to it. The leaf has
    /// room for all of its items.
    fn leaf_mut(&mut self, cx: Option<&Context>, index: usize) -> Result<&mut [Option<Tensor>]> {
        assert!(index < self.len);
        let (mut link, mut level) = (&mut self.root, self.height);
        let room = (self.len - index / WIDTH * WIDTH).min(WIDTH).next_power_of_two();
        let is_short =
            |node: &Node| matches!(&node.contents, Contents::Leaf(it) if it.len() < room);
        loop {
            if link.as_ref().is_none_or(|node| Arc::strong_count(node) > 1 || is_short(node)) {
                *link = Some(Node::like(cx, link.as_deref(), if level == 0 { room } else { 0 })?);
            }
            match &mut link.as_mut().and_then(Arc::get_mut).expect("it is unshared").contents {
                Contents::Branch(links) => link = &mut links[digit(index, level)],
                Contents::Leaf(items) => return Ok(items),
            }
            level -= 1;
        }
    }
}

impl Node {
    /// A copy of `model`, or else an empty node. A leaf has `room` for items, and a branch has none.
    fn like(cx: Option<&Context>, model: Option<&Self>, room: usize) -> Result<Arc<Self>> {
        let bytes = size_of::<Self>() + room * size_of::<Tensor>();
        let work = if model.is_some() { WIDTH * ITEM_WORK } else { ITEM_WORK };
        let _charge = cx.map(|cx| cx.spend(work).and_then(|()| cx.reserve(bytes))).transpose()?;
        let contents = match model.map(|model| &model.contents) {
            Some(Contents::Branch(links)) => Contents::Branch(links.clone()),
            Some(Contents::Leaf(items)) => {
                Contents::Leaf((0..room).map(|at| items.get(at).cloned().flatten()).collect())
            }
            None if room > 0 => Contents::Leaf(vec![None; room]),
            None => Contents::Branch(Default::default()),
        };
        Ok(Arc::new(Self { contents, _charge }))
    }
}

impl Index<usize> for Items {
    type Output = Option<Tensor>;

    fn index(&self, index: usize) -> &Option<Tensor> {
        assert!(index < self.len);
        let (mut link, mut level) = (&self.root, self.height);
        while let Some(node) = link {
            match &node.contents {
                Contents::Branch(links) => link = &links[digit(index, level)],
                Contents::Leaf(items) => return items.get(digit(index, 0)).unwrap_or(&None),
            }
            level -= 1;
        }
        &None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::base::for_each_context;

    #[test]
    fn every_version_keeps_its_own_items() {
        for_each_context(|cx| {
            let mut rng = fastrand::Rng::with_seed(1);
            let mut versions = vec![(Items::default(), Vec::new())];
            for iteration in 0..300 {
                let (mut items, mut expected) = rng.choice(&versions).unwrap().clone();
                let len = rng.choice([0, 1, 16, 17, 256, 257, 700]).unwrap();
                items.resize(cx, len).unwrap();
                expected.resize(len, None);
                if iteration % 10 == 0 {
                    expected = Vec::from_iter((0..len as i32).map(|at| Some(Tensor::scalar(-at))));
                    items.fill(cx, &mut |index| Ok(expected[index].clone())).unwrap();
                }
                for index in (0..len.min(5)).map(|_| rng.usize(..len)) {
                    expected[index] = Some(Tensor::scalar(iteration));
                    items.set(cx, index, expected[index].clone()).unwrap();
                }
                versions.push((items, expected));
            }
            assert!(versions.iter().all(|(items, expected)| items.iter().eq(expected)));
        });
    }

    #[test]
    fn a_write_beside_an_earlier_version_copies_one_path() {
        for_each_context(|cx| {
            let mut earlier = Items::default();
            earlier.resize(cx, WIDTH.pow(4)).unwrap();
            earlier.fill(cx, &mut |_| Ok(Some(Tensor::scalar(0)))).unwrap();
            let (mut later, before) = (earlier.clone(), cx.spent());
            later.set(cx, 12_345, None).unwrap();
            assert_eq!(cx.spent() - before, 4 * WIDTH * ITEM_WORK);
            assert_eq!((&earlier[12_345], &later[12_345]), (&Some(Tensor::scalar(0)), &None));
        });
    }
}
