//! The conditions by which nodes split.

use std::collections::HashMap;

use super::features::{Batch, Feature, Kind, Layout, MAX_MASKED, MISSING, key_number, number_key};
use super::files::{damaged, ensure_sound};
use super::proto::{self, Split};
use crate::error::{Result, bail};

/// Holds if the key in a slot, masked, is at least the threshold.
#[derive(Clone, Copy)]
pub struct Comparison {
    pub slot: u32,
    pub mask: u32,
    pub threshold: u32,
}

pub enum Categories {
    Sorted(Vec<i32>),
    Bitmap(Vec<u8>),
}

impl Categories {
    fn contain(&self, category: i32) -> bool {
        match self {
            Self::Sorted(all) => all.binary_search(&category).is_ok(),
            Self::Bitmap(bits) => {
                bits.get(category as usize / 8).is_some_and(|byte| byte >> (category & 7) & 1 == 1)
            }
        }
    }
}

pub struct Term {
    slot: u32,
    weight: f32,
    /// What a missing value counts as. Without one, the whole condition is missing.
    replacement: Option<f32>,
    mean: f32,
}

pub enum Condition {
    Comparison(Comparison),
    /// For a feature with too many categories for a mask.
    Category {
        slot: u32,
        categories: Categories,
        if_missing: bool,
    },
    /// Holds if any item of the set is one of the categories.
    Set {
        index: usize,
        categories: Categories,
        if_missing: bool,
    },
    SetIsMissing {
        index: usize,
    },
    Oblique {
        terms: Vec<Term>,
        threshold: f32,
        if_missing: bool,
    },
}

impl Condition {
    /// Also gives the condition's value for its feature's typical value, if a missing value can
    /// be replaced by that.
    pub fn new(
        split: Split,
        layout: &Layout,
        features: &HashMap<i32, Feature>,
    ) -> Result<(Self, Option<bool>)> {
        use proto::Condition::*;
        let find = |column: i32| {
            let unknown = || damaged(format_args!("column {column} is not one of its features"));
            features.get(&column).ok_or_else(unknown)
        };
        let (feature, if_missing) = (find(split.column)?, split.if_missing);
        let (slot, index) = (layout.slot(feature, if_missing), feature.index);
        let compare =
            |slot, mask, threshold| Self::Comparison(Comparison { slot, mask, threshold });
        let at_least = |threshold: f32, typical: f64| {
            let key = if threshold.is_nan() { MISSING } else { number_key(threshold) };
            (compare(slot, u32::MAX, key), Some(typical >= threshold.into()))
        };
        let among = |categories: Categories| {
            if feature.kind == Kind::CategoricalSet {
                return (Self::Set { index, categories, if_missing }, None);
            }
            let if_typical = Some(categories.contain(feature.typical as i32));
            if feature.categories > MAX_MASKED {
                return (Self::Category { slot, categories, if_missing }, if_typical);
            }
            let bits = (0..MAX_MASKED).map(|it| u32::from(categories.contain(it)) << it);
            match bits.sum() {
                // No bit is left by which a missing value could pass the mask.
                0 => (compare(slot, u32::MAX, MISSING), if_typical),
                mask => (compare(slot, mask, 1), if_typical),
            }
        };
        let Some(condition) = split.condition.kind else {
            bail!(Unimplemented, "a node has a kind of condition that is not supported")
        };
        Ok(match (condition, feature.kind) {
            (IsMissing(()), Kind::CategoricalSet) => (Self::SetIsMissing { index }, None),
            (IsMissing(()), _) => (compare(layout.slot(feature, true), u32::MAX, MISSING), None),
            (AtLeast(threshold), Kind::Numerical) => {
                at_least(threshold.value, (feature.typical as f32).into())
            }
            (AtLeastBin(bin), Kind::Numerical) => {
                let boundary = feature.boundaries.get((bin.value as usize).wrapping_sub(1));
                let unknown = || damaged(format_args!("a feature has no bin {}", bin.value));
                at_least(*boundary.ok_or_else(unknown)?, feature.typical)
            }
            (IsTrue(()), Kind::Boolean) => at_least(0.5, feature.typical),
            (InList(mut list), Kind::Categorical | Kind::CategoricalSet) => {
                list.categories.sort_unstable();
                among(Categories::Sorted(list.categories))
            }
            (InBitmap(bitmap), Kind::Categorical | Kind::CategoricalSet) => {
                among(Categories::Bitmap(bitmap.bits))
            }
            (Oblique(proto::Oblique { columns, weights, threshold, replacements }), _) => {
                ensure_sound!(
                    weights.len() == columns.len()
                        && [0, columns.len()].contains(&replacements.len()),
                    "an oblique split does not have one weight for each feature"
                );
                let mut terms = Vec::with_capacity(columns.len());
                for (at, (column, weight)) in columns.into_iter().zip(weights).enumerate() {
                    let feature = find(column)?;
                    ensure_sound!(
                        feature.kind == Kind::Numerical,
                        "column {column} is not numerical"
                    );
                    let (slot, mean) = (layout.slot(feature, true), feature.typical as f32);
                    let replacement = replacements.get(at).copied();
                    terms.push(Term { slot, weight, replacement, mean });
                }
                (Self::Oblique { terms, threshold, if_missing }, None)
            }
            _ => return Err(damaged("a condition does not suit the type of its feature")),
        })
    }

    /// Makes a missing value count as its feature's typical value, given what [`Self::new`] found.
    pub fn impute(&mut self, if_typical: Option<bool>) {
        match (self, if_typical) {
            (Self::Category { if_missing, .. }, Some(holds)) => *if_missing = holds,
            (Self::Oblique { terms, .. }, _) => {
                terms.iter_mut().for_each(|term| term.replacement = Some(term.mean))
            }
            _ => {}
        }
    }

    /// The bytes that the condition holds outside itself.
    pub fn footprint(&self) -> usize {
        match self {
            Self::Category { categories, .. } | Self::Set { categories, .. } => match categories {
                Categories::Sorted(all) => all.capacity() * size_of::<i32>(),
                Categories::Bitmap(bits) => bits.capacity(),
            },
            Self::Oblique { terms, .. } => size_of_val(&terms[..]),
            Self::Comparison(_) | Self::SetIsMissing { .. } => 0,
        }
    }

    /// The work of one test, apart from that for the items of a set.
    pub fn work(&self) -> usize {
        match self {
            Self::Comparison(_) => 2,
            Self::Oblique { terms, .. } => 8 + 2 * terms.len(),
            _ => 8,
        }
    }

    pub fn holds(&self, batch: &Batch, row: usize, keys: &[u32]) -> bool {
        match *self {
            Self::Comparison(it) => keys[it.slot as usize] & it.mask >= it.threshold,
            Self::Category { slot, ref categories, if_missing } => match keys[slot as usize] {
                0 | MISSING => if_missing,
                key => categories.contain(key as i32 - 1),
            },
            Self::Set { index, ref categories, if_missing } => batch
                .set(row, index)
                .any(|item| item.map_or(if_missing, |it| categories.contain(it))),
            Self::SetIsMissing { index } => batch.set(row, index).next() == Some(None),
            Self::Oblique { ref terms, threshold, if_missing } => {
                let sum = terms.iter().try_fold(0.0, |sum, term| {
                    let key = keys[term.slot as usize];
                    let value = if key == MISSING { term.replacement? } else { key_number(key) };
                    Some(sum + value * term.weight)
                });
                sum.map_or(if_missing, |sum| sum >= threshold)
            }
        }
    }
}
