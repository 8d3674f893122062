//! Feature crosses: each way to take one value from every column of a row, joined or hashed.

use std::borrow::Cow;
use std::ops::Range;

use smallvec::smallvec;

use super::farm::{chain, fingerprint};
use super::hash::keyed_hasher;
use super::strings::{OutputBudget, generate, read, scalar, sparse_layout, total};
use crate::error::{Result, bail, ensure};
use crate::kernels::base::{
    ANY, Args, Context, Outputs, Registry, Setup, dims, kernel_with_outputs, size,
};
use crate::tensor::{DType, Element, Tensor};

const OUTPUTS: &[&str] = &["output_indices", "output_values", "output_shape"];

pub fn register(ops: &mut Registry) {
    ops.add("SparseCross", 1..=ANY, |setup| {
        let (sparse, style) = (setup.get("N")?, Style::new(setup, "out_type")?);
        kernel_with_outputs(move |args, cx| style.apply(cx, &Table::new(cx, args, sparse, 0)?))
    })
    .outputs(OUTPUTS)
    .data_dependent_shape();
    ops.add("SparseCrossV2", 2..=ANY, |setup| {
        let sparse = setup.get("N")?;
        kernel_with_outputs(move |args, cx| {
            Table::new(cx, args, sparse, 1)?.joined(cx, scalar(&args[args.len() - 1])?)
        })
    })
    .outputs(OUTPUTS)
    .data_dependent_shape();
    ops.add("SparseCrossHashed", 4..=ANY, |setup| {
        let sparse = setup.get("N")?;
        kernel_with_outputs(move |args, cx| cross_hashed(args, cx, sparse))
    })
    .outputs(OUTPUTS)
    .data_dependent_shape();
}

fn cross_hashed(args: &Args, cx: &Context, sparse: usize) -> Result<Outputs> {
    let (table, end) = (Table::new(cx, args, sparse, 3)?, args.len());
    let (buckets, hasher) = (size(&args[end - 3])?, keyed_hasher(&args[end - 1].integers()?)?);
    let &[strong] = args[end - 2].as_slice::<bool>()? else {
        bail!(InvalidArgument, "strong_hash must be a scalar")
    };
    let dense_integers = table.columns[sparse..].iter().any(Column::has_integers);
    ensure!(!(strong && dense_integers), Unimplemented, "strong_hash cannot take dense integers");
    let hash = |bytes: &[u8]| if strong { hasher.hash(bytes) } else { fingerprint(bytes) };
    table.hashed(cx, None, buckets, &|column, value| match value {
        Value::Text(text) => hash(text),
        // TensorFlow hashes only the low half.
        Value::Integer(number) if column < sparse => hash(&(number as u32).to_le_bytes()),
        Value::Integer(number) => number as u64,
    })
}

/// What the attributes say to make of each cross.
pub struct Style {
    is_hashed: bool,
    buckets: usize,
    key: i64,
}

impl Style {
    /// `type_attr` declares the dtype of the values.
    pub fn new(setup: &Setup, type_attr: &'static str) -> Result<Self> {
        let (is_hashed, dtype): (bool, DType) =
            (setup.get("hashed_output")?, setup.get(type_attr)?);
        let made = if is_hashed { DType::I64 } else { DType::String };
        ensure!(dtype == made, "hashed_output={is_hashed} cannot give {dtype}");
        Ok(Self { is_hashed, buckets: setup.get("num_buckets")?, key: setup.get("hash_key")? })
    }

    pub fn apply(&self, cx: &Context, table: &Table) -> Result<Outputs> {
        if !self.is_hashed {
            return table.joined(cx, b"_X_");
        }
        table.hashed(cx, Some(self.key as u64), self.buckets, &|_, value| match value {
            Value::Text(text) => fingerprint(text),
            Value::Integer(number) => number as u64,
        })
    }
}

enum Value<'a> {
    Text(&'a [u8]),
    Integer(i64),
}

pub struct Column<'a> {
    rows: usize,
    values: &'a Tensor,
    /// The row and position of each value, unless the column is dense.
    indices: Option<&'a [[i64; 2]]>,
}

impl<'a> Column<'a> {
    pub fn dense(values: &'a Tensor) -> Result<Self> {
        Ok(Self { rows: dims::<2>(values)?[0], values, indices: None })
    }

    pub fn sparse(cx: &Context, [indices, values, shape]: [&'a Tensor; 3]) -> Result<Self> {
        let fits = indices.shape() == [dims::<1>(values)?[0], 2] && shape.shape() == [2];
        ensure!(fits, "a sparse column is not a matrix with one index for each value");
        cx.spend(indices.len())?;
        let (indices, rows) = (indices.as_slice::<i64>()?.as_chunks().0, shape.as_slice()?[0]);
        let inside = rows >= 0i64 && indices.iter().all(|index| (0..rows).contains(&index[0]));
        let ordered = indices.is_sorted_by_key(|index| index[0]);
        ensure!(inside && ordered, "the rows of a sparse column are out of range or order");
        Ok(Self { rows: rows as usize, values, indices: Some(indices) })
    }

    fn has_integers(&self) -> bool {
        self.values.dtype() == DType::I64
    }

    fn row(&self, row: usize) -> Range<usize> {
        let start = |row: usize| match self.indices {
            Some(indices) => indices.partition_point(|index| index[0] < row as i64),
            None => row * self.values.shape()[1],
        };
        start(row)..start(row + 1)
    }

    fn values(&self) -> impl Iterator<Item = Value<'a>> {
        let (values, integers) = (self.values, self.has_integers());
        (0..values.len()).map(move |at| match integers {
            true => Value::Integer(values.words()[at]),
            false => Value::Text(&values.words::<Vec<u8>>()[at]),
        })
    }
}

pub struct Table<'a> {
    rows: usize,
    columns: Vec<Column<'a>>,
}

impl<'a> Table<'a> {
    /// Reads the columns from all but the last `others` inputs.
    fn new(cx: &Context, args: &'a Args, sparse: usize, others: usize) -> Result<Self> {
        let inputs = args.len() - others;
        ensure!(sparse <= inputs / 3, "there are too few inputs for {sparse} sparse columns");
        let parts = |at| [0, 1, 2].map(|part| &args[part * sparse + at]);
        let dense = (3 * sparse..inputs).map(|at| Column::dense(&args[at]));
        let columns = (0..sparse).map(|at| Column::sparse(cx, parts(at))).chain(dense);
        Self::of(cx, columns.collect::<Result<_>>()?)
    }

    pub fn of(cx: &Context, columns: Vec<Column<'a>>) -> Result<Self> {
        for column in &columns {
            match column.has_integers() {
                true => cx.spend(column.values.len() * 32)?,
                false => read(cx, column.values, 1).map(drop)?,
            }
        }
        let heights = Vec::from_iter(columns.iter().map(|column| column.rows));
        let rows = heights[0];
        ensure!(heights.iter().all(|&height| height == rows), "batch sizes {heights:?} differ");
        Ok(Self { rows, columns })
    }

    fn work(&self, count: usize) -> usize {
        count.saturating_mul(self.columns.len()).saturating_mul(16)
    }

    fn ranges(&self, row: usize) -> impl Iterator<Item = Range<usize>> {
        self.columns.iter().map(move |column| column.row(row))
    }

    /// How many crosses each row has.
    pub fn lengths(&self, cx: &Context) -> Result<Vec<usize>> {
        cx.spend(self.work(self.rows))?;
        let mut lengths = zeroed_lengths(self.rows)?;
        let progress = cx.progress();
        for (row, len) in lengths.iter_mut().enumerate() {
            progress.advance(self.work(1))?;
            *len = self.ranges(row).fold(1, |len: usize, range| len.saturating_mul(range.len()));
        }
        Ok(lengths)
    }

    /// `make` gets the position of the value that is taken from each column.
    fn cross<T: Element>(
        &self,
        cx: &Context,
        mut make: impl FnMut(&[usize]) -> Result<T>,
    ) -> Result<Outputs> {
        let _room = cx.reserve(self.rows.saturating_mul(size_of::<usize>()))?;
        let lengths = &self.lengths(cx)?;
        let (indices, shape) = sparse_layout(cx, lengths)?;
        cx.spend(self.work(total(lengths)))?;
        let places = indices.words::<i64>().as_chunks::<2>().0;
        let (mut current, mut taken) = (Vec::new(), vec![0; self.columns.len()]);
        let progress = cx.progress();
        let values = generate(cx, &[places.len()], |at| {
            progress.advance(self.work(1))?;
            let [row, mut rest] = places[at].map(|index| index as usize);
            if rest == 0 {
                current.clear();
                current.extend(self.ranges(row));
            }
            for (taken, range) in taken.iter_mut().zip(&current).rev() {
                (*taken, rest) = (range.start + rest % range.len(), rest / range.len());
            }
            make(&taken)
        })?;
        Ok(smallvec![indices, values, shape])
    }

    fn joined(&self, cx: &Context, separator: &[u8]) -> Result<Outputs> {
        let text = |value| match value {
            Value::Text(text) => Cow::Borrowed(text),
            Value::Integer(number) => Cow::Owned(number.to_string().into_bytes()),
        };
        let mut budget = OutputBudget::new(cx);
        budget.add(self.columns.iter().map(|column| column.values.len() * 48).sum())?;
        let texts: Vec<Vec<_>> =
            self.columns.iter().map(|column| column.values().map(text).collect()).collect();
        self.cross(cx, |taken| {
            budget.join(texts.iter().zip(taken).map(|(texts, &at)| &texts[at][..]), separator)
        })
    }

    fn hashed(
        &self,
        cx: &Context,
        key: Option<u64>,
        buckets: usize,
        hash: &dyn Fn(usize, Value) -> u64,
    ) -> Result<Outputs> {
        let buckets = if buckets == 0 { i64::MAX as u64 } else { buckets as u64 };
        let hashes = self.columns.iter().enumerate().map(|(at, column)| {
            cx.collect(column.values.shape(), column.values().map(|value| hash(at, value)))
        });
        let hashes = hashes.collect::<Result<Vec<_>>>()?;
        self.cross(cx, |taken| {
            let parts = hashes.iter().zip(taken).map(|(hashes, &at)| hashes.words::<u64>()[at]);
            Ok((key.into_iter().chain(parts).reduce(chain).unwrap_or(0) % buckets) as i64)
        })
    }
}

fn zeroed_lengths(rows: usize) -> Result<Vec<usize>> {
    bytemuck::allocation::try_zeroed_vec(rows)
        .or_else(|()| bail!(ResourceExhausted, "cannot allocate {rows} rows"))
}
