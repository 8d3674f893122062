//! A batch of examples, and the values of one feature as dense, sparse or ragged tensors.

use bytes::Bytes;
use prost::Message;

use super::strings::{excerpt, longest, read, row_splits, total};
use crate::error::{Result, bail, ensure, error};
use crate::kernels::base::Context;
use crate::proto::{
    Example, Feature, FeatureEntry, FeatureKind, FeatureList, FeatureMap, SequenceExample,
};
use crate::tensor::{DType, PartialShape, Reservation, Shape, Tensor, element_count, with_word};

/// About how much memory one byte of a record can take once decoded.
const GROWTH: usize = 16;

fn decode<M: Message + Default>(bytes: &Bytes) -> Result<M> {
    M::decode(bytes.clone())
        .map_err(|why| error!(InvalidArgument, "an example is malformed: {why}"))
}

/// A record's entries, sorted by key.
struct Entries(Vec<FeatureEntry>);

impl Entries {
    fn new(mut entries: Vec<FeatureEntry>) -> Self {
        entries.sort_by(|a, b| a.key.cmp(&b.key));
        Self(entries)
    }

    /// Finds the entry with a key. Of several such entries, the last counts.
    fn get(&self, key: &[u8]) -> Option<&Bytes> {
        let before = &self.0[..self.0.partition_point(|entry| entry.key[..] <= *key)];
        before.last().filter(|entry| entry.key == key).map(|entry| &entry.value)
    }
}

pub struct Batch<'a, 'c> {
    cx: &'a Context<'c>,
    /// The batch's shape, which is empty for a single example.
    shape: &'a [usize],
    features: Vec<Entries>,
    lists: Vec<Entries>,
    _room: Reservation,
}

impl<'a, 'c> Batch<'a, 'c> {
    pub fn new(cx: &'a Context<'c>, serialized: &'a Tensor, with_lists: bool) -> Result<Self> {
        ensure!(serialized.rank() <= 1, "the examples must be a scalar or a vector");
        let records = read(cx, serialized, 16)?;
        let _room = cx.reserve(serialized.footprint().saturating_mul(GROWTH))?;
        let (mut features, mut lists) = (Vec::new(), Vec::new());
        for record in records {
            let record = Bytes::copy_from_slice(record);
            let own = if with_lists {
                let example: SequenceExample = decode(&record)?;
                let map: FeatureMap = decode(&example.feature_lists.concat().into())?;
                lists.push(Entries::new(map.entries));
                example.features
            } else {
                decode::<Example>(&record)?.features
            };
            features.push(Entries::new(own.unwrap_or_default().entries));
        }
        Ok(Self { cx, shape: serialized.shape(), features, lists, _room })
    }

    /// Reads one feature, with a row for each example.
    pub fn feature(&'a self, key: &'a [u8], dtype: DType) -> Result<Column<'a, 'c>> {
        let rows = self.features.iter().map(|entries| entries.get(key));
        Column::new(self, key, dtype, rows, None)
    }

    /// Reads one feature list, with a row for each step of each example.
    pub fn feature_list(
        &'a self,
        key: &'a [u8],
        dtype: DType,
        needed: bool,
    ) -> Result<Column<'a, 'c>> {
        self.cx.spend(self.lists.len() * 64)?;
        let (mut rows, mut steps) = (Vec::new(), Vec::new());
        for list in self.lists.iter().map(|entries| entries.get(key)) {
            ensure!(list.is_some() || !needed, "the feature list {} is missing", excerpt(key));
            let list: FeatureList = list.map(decode).transpose()?.unwrap_or_default();
            steps.push(list.feature.len());
            rows.extend(list.feature);
        }
        Column::new(self, key, dtype, rows.iter().map(Some), Some(steps))
    }
}

pub struct Column<'a, 'c> {
    batch: &'a Batch<'a, 'c>,
    key: &'a [u8],
    dtype: DType,
    /// A row is `None` where the feature is absent, or is of no kind.
    rows: Vec<Option<Tensor>>,
    lengths: Vec<usize>,
    /// For a feature list, how many rows each example has.
    steps: Option<Vec<usize>>,
}

impl<'a, 'c> Column<'a, 'c> {
    fn new<'b>(
        batch: &'a Batch<'a, 'c>,
        key: &'a [u8],
        dtype: DType,
        encoded: impl ExactSizeIterator<Item = Option<&'b Bytes>>,
        steps: Option<Vec<usize>>,
    ) -> Result<Self> {
        let known = matches!(dtype, DType::F32 | DType::I64 | DType::String);
        ensure!(known, "a feature cannot be {dtype}");
        batch.cx.spend(encoded.len() * 128)?;
        let values = |bytes: Option<&Bytes>| {
            batch.cx.spend(bytes.map_or(0, Bytes::len))?;
            let feature: Feature = bytes.map(decode).transpose()?.unwrap_or_default();
            let values = match feature.kind {
                None => return Ok(None),
                Some(FeatureKind::Strings(list)) => Tensor::from(list.value),
                Some(FeatureKind::Floats(list)) => Tensor::from(list.value),
                Some(FeatureKind::Integers(list)) => Tensor::from(list.value),
            };
            let found = values.dtype();
            ensure!(found == dtype, "feature {} is {found}, not {dtype}", excerpt(key));
            Ok(Some(values))
        };
        let rows = encoded.map(values).collect::<Result<Vec<_>>>()?;
        let lengths = rows.iter().map(|row| row.as_ref().map_or(0, Tensor::len)).collect();
        Ok(Self { batch, key, dtype, rows, lengths, steps })
    }

    fn values(&self) -> Result<Tensor> {
        let mut out = self.batch.cx.allocate(self.dtype, &[total(&self.lengths)])?;
        let mut at = 0;
        for row in self.rows.iter().flatten() {
            place(&mut out, at, row)?;
            at += row.len();
        }
        Ok(out)
    }

    /// The example and the step of each row.
    fn places(&self) -> impl Iterator<Item = (usize, usize)> {
        let steps = |example: usize| self.steps.as_ref().map_or(1, |steps| steps[example]);
        (0..self.batch.features.len())
            .flat_map(move |example| (0..steps(example)).map(move |step| (example, step)))
    }

    /// Indices, values and dense shape.
    pub fn sparse(&self) -> Result<Vec<Tensor>> {
        let (cx, steps) = (self.batch.cx, self.steps.as_deref().map(longest));
        let shape = self.batch.shape.iter().copied().chain(steps).chain([longest(&self.lengths)]);
        let shape: Vec<_> = shape.map(|size| size as i64).collect();
        let batched = !self.batch.shape.is_empty();
        let indices = self.places().zip(&self.lengths).flat_map(|((example, step), &len)| {
            (0..len).flat_map(move |at| [batched.then_some(example), steps.map(|_| step), Some(at)])
        });
        let indices = indices.flatten().map(|index| index as i64);
        let indices = cx.collect(&[total(&self.lengths), shape.len()], indices)?;
        Ok(vec![indices, self.values()?, cx.collect(&[shape.len()], shape)?])
    }

    /// Values, and row splits from the outermost on.
    pub fn ragged(&self, splits: DType) -> Result<Vec<Tensor>> {
        let levels = self.steps.iter().chain([&self.lengths]);
        let splits = levels.map(|lengths| row_splits(self.batch.cx, lengths, splits));
        [self.values()].into_iter().chain(splits).collect()
    }

    pub fn dense(&self, shape: &PartialShape, default: &Tensor) -> Result<Tensor> {
        let known = |dims: &[Option<usize>]| dims.iter().copied().collect::<Option<Shape>>();
        match (shape.known(), shape.dims()) {
            (Some(shape), _) => self.fixed(&shape, default),
            (_, Some([None, inner @ ..])) if let Some(inner) = known(inner) => {
                self.padded(&inner, default)
            }
            _ => bail!(InvalidArgument, "only the first dimension of shape {shape} may be open"),
        }
    }

    fn fixed(&self, shape: &[usize], default: &Tensor) -> Result<Tensor> {
        let (cx, width, key) = (self.batch.cx, element_count(shape)?, || excerpt(self.key));
        let fits = default.is_empty() || default.shape() == shape;
        ensure!(fits, "the default for feature {} does not have shape {shape:?}", key());
        let mut out = cx.allocate(self.dtype, &[self.batch.shape, shape].concat())?;
        cx.afford_repeats(default, self.rows.iter().filter(|row| row.is_none()).count() * width)?;
        for (example, row) in self.rows.iter().enumerate() {
            let Some(row) = row.as_ref().or(Some(default).filter(|default| !default.is_empty()))
            else {
                bail!(InvalidArgument, "example {example} lacks the required feature {}", key())
            };
            self.check_width(row.len(), width)?;
            place(&mut out, example * width, row)?;
        }
        Ok(out)
    }

    fn check_width(&self, len: usize, width: usize) -> Result<()> {
        ensure!(len == width, "feature {} has {len} values, not {width}", excerpt(self.key));
        Ok(())
    }

    /// Any number of items of shape `inner` for each example.
    fn padded(&self, inner: &[usize], padding: &Tensor) -> Result<Tensor> {
        let (cx, item, key) = (self.batch.cx, element_count(inner)?, || excerpt(self.key));
        ensure!(padding.len() == 1, "the padding for feature {} must be one value", key());
        let whole = self.lengths.iter().all(|len| len.is_multiple_of(item));
        ensure!(whole, "the values of feature {} do not come in groups of {item}", key());
        let width = longest(&self.lengths);
        let shape = [self.batch.shape, &[width / item.max(1)], inner].concat();
        let mut out = cx.allocate(self.dtype, &shape)?;
        cx.afford_repeats(padding, out.len())?;
        with_word!(self.dtype, T => out.words_mut::<T>().fill(padding.words::<T>()[0].to_owned()));
        for (example, row) in self.rows.iter().enumerate() {
            row.iter().try_for_each(|row| place(&mut out, example * width, row))?;
        }
        Ok(out)
    }

    /// A feature list's steps, padded with zeros, and the number that each example has.
    pub fn dense_steps(&self, shape: &PartialShape) -> Result<Vec<Tensor>> {
        let (cx, steps) = (self.batch.cx, self.steps.as_deref().unwrap_or_default());
        let Some(shape) = shape.known() else { bail!(InvalidArgument, "shape {shape} is open") };
        let (width, most) = (element_count(&shape)?, longest(steps));
        self.lengths.iter().try_for_each(|&len| self.check_width(len, width))?;
        let mut out = cx.allocate(self.dtype, &[self.batch.shape, &[most], &shape].concat())?;
        with_word!(self.dtype, T => out.words_mut::<T>().fill(T::default()));
        for ((example, step), row) in self.places().zip(&self.rows) {
            row.iter().try_for_each(|row| place(&mut out, (example * most + step) * width, row))?;
        }
        Ok(vec![out, cx.collect(self.batch.shape, steps.iter().map(|&steps| steps as i64))?])
    }
}

fn place(out: &mut Tensor, at: usize, values: &Tensor) -> Result<()> {
    with_word!(out.dtype(), T => {
        out.words_mut::<T>()[at..][..values.len()].clone_from_slice(values.words());
    });
    Ok(())
}
