//! Walks a double-array trie in the layout of darts-clone, where a tokenizer's model holds it.

use super::flatbuffer::damaged;
use crate::error::Result;

/// Marks a unit that holds a value, which no label matches.
const IS_VALUE: u32 = 1 << 31;
const HAS_VALUE: u32 = 1 << 8;
const IS_FAR: u32 = 1 << 9;

#[derive(Clone, Copy)]
pub struct Trie<'a>(&'a [[u8; 4]]);

#[derive(Clone, Copy)]
pub struct TrieNode {
    pub id: u32,
    unit: u32,
}

impl TrieNode {
    /// The node's children are at this position, xor their labels.
    #[inline]
    fn base(self) -> u32 {
        self.id ^ (self.unit >> 10) << if self.unit & IS_FAR == 0 { 0 } else { 8 }
    }
}

impl<'a> Trie<'a> {
    pub fn new(units: &'a [[u8; 4]]) -> Result<Self> {
        if units.is_empty() { Err(damaged("it has no trie")) } else { Ok(Self(units)) }
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn root(&self) -> TrieNode {
        TrieNode { id: 0, unit: u32::from_le_bytes(self.0[0]) }
    }

    #[inline]
    pub fn node(&self, id: u32) -> Result<TrieNode> {
        let unit =
            self.0.get(id as usize).ok_or_else(|| damaged("a link leads out of its trie"))?;
        Ok(TrieNode { id, unit: u32::from_le_bytes(*unit) })
    }

    /// The node that `path` leads to, if there is one.
    #[inline]
    pub fn descend(&self, mut node: TrieNode, path: &[u8]) -> Result<Option<TrieNode>> {
        for label in path.iter().copied().map(u32::from) {
            node = self.node(node.base() ^ label)?;
            if node.unit & (IS_VALUE | 0xff) != label {
                return Ok(None);
            }
        }
        Ok(Some(node))
    }

    /// The value of the key that ends at this node, if one does.
    #[inline]
    pub fn value(&self, node: TrieNode) -> Result<Option<u32>> {
        if node.unit & HAS_VALUE == 0 {
            return Ok(None);
        }
        Ok(Some(self.node(node.base())?.unit & !IS_VALUE))
    }
}
