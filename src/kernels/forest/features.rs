//! A forest's input features, and the form in which its nodes test them.
//!
//! Each value of a row becomes an integer *key*, so that one comparison serves nearly every
//! condition. Each feature has two keys, which differ only if the value is missing: the first is
//! then 0 and the second [`MISSING`]. A condition tests whichever takes a missing value its way.

use std::collections::HashMap;

use prost::Message;

use super::files::{damaged, ensure_sound};
use super::proto::{Column, DataSpec};
use crate::error::{Result, bail, ensure};
use crate::kernels::base::{Args, dims};
use crate::kernels::text::strings::excerpt;

/// No value has this key, or the key 0.
pub const MISSING: u32 = u32::MAX;
/// With up to this many categories, a key has one bit for each. With more, it is the category plus 1.
pub const MAX_MASKED: i32 = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Numerical,
    Boolean,
    Categorical,
    CategoricalSet,
}

pub struct Feature {
    pub kind: Kind,
    /// The position among the features of this kind.
    pub index: usize,
    pub categories: i32,
    /// The mean, or the most frequent value, of the training data.
    pub typical: f64,
    pub boundaries: Vec<f32>,
}

/// A key whose order is that of the numbers.
pub fn number_key(value: f32) -> u32 {
    // The sum has no negative zero.
    let bits = (value + 0.0).to_bits();
    if bits >> 31 == 0 { bits | 1 << 31 } else { !bits }
}

/// The number that has this key. It is NaN for [`MISSING`].
pub fn key_number(key: u32) -> f32 {
    f32::from_bits(if key >> 31 == 1 { key & !(1 << 31) } else { !key })
}

impl DataSpec {
    pub fn column(&self, index: i32) -> Result<Column> {
        let column = usize::try_from(index).ok().and_then(|index| self.columns.get(index));
        let column = column.ok_or_else(|| damaged(format_args!("it has no column {index}")))?;
        Column::decode(column.clone()).map_err(damaged)
    }
}

/// How many features of each kind a forest takes.
#[derive(Default)]
pub struct Layout {
    numerical: usize,
    boolean: usize,
    /// The number of categories of each categorical feature, and of each set.
    categorical: Vec<i32>,
    sets: Vec<i32>,
    /// Whether a boolean is true unless it is 0, rather than from 0.5 up. YDF's engines differ.
    pub is_nonzero_true: bool,
}

impl Layout {
    /// Also gives the features by their columns in the training data.
    pub fn of(spec: &DataSpec, columns: &[i32]) -> Result<(Self, HashMap<i32, Feature>)> {
        let (mut layout, mut features, mut counts) = (Self::default(), HashMap::new(), [0; 4]);
        for &number in columns {
            let column = spec.column(number)?;
            let is_mostly_true = column.boolean.trues >= column.boolean.falses;
            let (kind, typical) = match column.kind {
                1 | 9 => (Kind::Numerical, column.numerical.mean),
                4 => (Kind::Categorical, column.categorical.most_frequent as f64),
                5 => (Kind::CategoricalSet, 0.0),
                7 => (Kind::Boolean, is_mostly_true.into()),
                other => bail!(
                    Unimplemented,
                    "the feature {} has YDF's column type {other}, which is not supported",
                    excerpt(&column.name)
                ),
            };
            let categories = column.categorical.count.clamp(1, i32::MAX.into()) as i32;
            match kind {
                Kind::Numerical => layout.numerical += 1,
                Kind::Boolean => layout.boolean += 1,
                Kind::Categorical => layout.categorical.push(categories),
                Kind::CategoricalSet => layout.sets.push(categories),
            }
            let (index, boundaries) = (counts[kind as usize], column.discretized.boundaries);
            counts[kind as usize] += 1;
            let feature = Feature { kind, index, categories, typical, boundaries };
            ensure_sound!(
                features.insert(number, feature).is_none(),
                "it takes column {number} twice"
            );
        }
        Ok((layout, features))
    }

    /// The numbers of numerical, boolean and categorical features.
    pub fn widths(&self) -> [usize; 3] {
        [self.numerical, self.boolean, self.categorical.len()]
    }

    pub fn sets(&self) -> usize {
        self.sets.len()
    }

    /// The number of keys in a row. Leaves read a key too, so there is always one.
    pub fn keys(&self) -> usize {
        (2 * self.widths().iter().sum::<usize>()).max(1)
    }

    /// Which of a row's keys a condition tests. A set has no keys.
    pub fn slot(&self, feature: &Feature, if_missing: bool) -> u32 {
        let before = match feature.kind {
            Kind::Numerical => 0,
            Kind::Boolean => self.numerical,
            Kind::Categorical | Kind::CategoricalSet => self.numerical + self.boolean,
        };
        (2 * (before + feature.index)) as u32 + u32::from(if_missing)
    }
}

/// The inputs of an inference op, checked against a forest's layout.
pub struct Batch<'a> {
    layout: &'a Layout,
    pub rows: usize,
    numerical: &'a [f32],
    boolean: &'a [f32],
    categorical: &'a [i32],
    /// The items of all the sets, and where each set of each row starts.
    pub items: &'a [i32],
    set_splits: &'a [i64],
}

impl<'a> Batch<'a> {
    pub fn new(layout: &'a Layout, args: &'a Args) -> Result<Self> {
        let [set_splits, row_splits] = [args[4].as_slice::<i64>()?, args[5].as_slice()?];
        (3..6).try_for_each(|input| dims::<1>(&args[input]).map(drop))?;
        let sets = layout.sets();
        let mut rows = (sets > 0).then(|| row_splits.len().saturating_sub(1));
        let widths = layout.widths();
        for (input, kind) in ["numerical", "boolean", "categorical"].into_iter().enumerate() {
            let ([height, width], wanted) = (dims(&args[input])?, widths[input]);
            ensure!(width == wanted, "the forest has {wanted} {kind} features, but got {width}");
            let rows = if width > 0 { *rows.get_or_insert(height) } else { height };
            ensure!(height == rows, "the {kind} features have {height} rows, and others {rows}");
        }
        let (rows, items) = (rows.unwrap_or(0), args[3].as_slice::<i32>()?);
        if sets > 0 {
            let is_regular = |(row, &start): (usize, &i64)| start == (row * sets) as i64;
            ensure!(
                row_splits.iter().enumerate().all(is_regular) && set_splits.len() > rows * sets,
                "each row must have {sets} categorical sets"
            );
            ensure!(
                set_splits.is_sorted()
                    && set_splits[0] >= 0
                    && set_splits[rows * sets] <= items.len() as i64,
                "the row splits of the categorical sets do not fit their values"
            );
        }
        let (numerical, boolean, categorical) =
            (args[0].as_slice()?, args[1].as_slice()?, args[2].as_slice()?);
        Ok(Self { layout, rows, numerical, boolean, categorical, items, set_splits })
    }

    pub fn write_keys(&self, row: usize, keys: &mut [u32]) {
        let Layout { numerical, boolean, ref categorical, is_nonzero_true, .. } = *self.layout;
        let mut pairs = keys.as_chunks_mut().0.iter_mut();
        let pair = |key: Option<u32>| [key.unwrap_or(0), key.unwrap_or(MISSING)];
        for (&value, keys) in self.numerical[row * numerical..][..numerical].iter().zip(&mut pairs)
        {
            *keys = pair((!value.is_nan()).then(|| number_key(value)));
        }
        for (&value, keys) in self.boolean[row * boolean..][..boolean].iter().zip(&mut pairs) {
            let is_true = if is_nonzero_true { value != 0.0 } else { value >= 0.5 };
            *keys = pair((!value.is_nan()).then(|| number_key(is_true.into())));
        }
        let values = categorical.iter().zip(&self.categorical[row * categorical.len()..]);
        for ((&count, &value), keys) in values.zip(pairs) {
            let key = |it: i32| if count <= MAX_MASKED { 1 << it } else { it as u32 + 1 };
            *keys = pair(category(value, count).map(key));
        }
    }

    /// The categories in one of a row's sets. A set that starts with a missing one is missing.
    pub fn set(&self, row: usize, index: usize) -> impl Iterator<Item = Option<i32>> {
        let (at, count) = (row * self.layout.sets.len() + index, self.layout.sets[index]);
        let items = &self.items[self.set_splits[at] as usize..self.set_splits[at + 1] as usize];
        let items = if items.first() == Some(&-1) { &items[..1] } else { items };
        items.iter().map(move |&item| category(item, count))
    }

    /// The number of items in all of a row's sets.
    pub fn items_in(&self, row: usize) -> usize {
        match self.layout.sets.len() {
            0 => 0,
            sets => (self.set_splits[(row + 1) * sets] - self.set_splits[row * sets]) as usize,
        }
    }
}

/// The value -1 is missing, and any other that is out of range is category 0.
fn category(value: i32, count: i32) -> Option<i32> {
    (value != -1).then_some(if (0..count).contains(&value) { value } else { 0 })
}
