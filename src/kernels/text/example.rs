//! The ops that parse examples. They differ in where the keys come from.

use super::features::Batch;
use super::strings::{Text, scalar};
use crate::error::{Result, ensure};
use crate::graph::RaggedRule;
use crate::kernels::base::{ANY, Args, Context, Outputs, Registry, Setup, kernel_with_outputs};
use crate::tensor::{DType, PartialShape, Tensor};

pub fn register(ops: &mut Registry) {
    ops.add("ParseExample", 2..=ANY, |setup| {
        let wanted = FeatureSpecs::new(setup, "Nsparse", PLAIN)?;
        let (sparse, dense) = (wanted.sparse.len(), wanted.dense.len());
        let fits = setup.get::<usize>("Ndense")? == dense;
        ensure!(fits && setup.node.inputs.len() == 2 + sparse + 2 * dense, "{MISCOUNT}");
        kernel_with_outputs(move |args, cx| {
            ensure!(args[0].rank() == 1, "the examples must be a vector");
            let keys = (2..2 + sparse + dense).map(|at| scalar(&args[at]).map(<[u8]>::to_vec));
            let keys = keys.collect::<Result<Vec<_>>>()?;
            let keys = [&keys[..sparse], &keys[sparse..], &[]];
            wanted.features(&named_batch(cx, args, false)?, keys, args, 2 + sparse + dense)
        })
    })
    .output_lists(&[
        ("sparse_indices", "Nsparse"),
        ("sparse_values", "Nsparse"),
        ("sparse_shapes", "Nsparse"),
        ("dense_values", "Tdense"),
    ])
    .keeps_ragged_rows_apart(RaggedRule::ParseExample);
    ops.add("ParseExampleV2", 5..=ANY, |setup| {
        let wanted = FeatureSpecs::new(setup, "num_sparse", PLAIN)?;
        kernel_with_outputs(move |args, cx| {
            wanted.features(&named_batch(cx, args, false)?, keys(args, 2)?, args, 5)
        })
    })
    .output_lists(&[
        ("sparse_indices", "num_sparse"),
        ("sparse_values", "num_sparse"),
        ("sparse_shapes", "num_sparse"),
        ("dense_values", "Tdense"),
        ("ragged_values", "ragged_value_types"),
        ("ragged_row_splits", "ragged_split_types"),
    ])
    .keeps_ragged_rows_apart(RaggedRule::ParseExample);
    ops.add("ParseSingleExample", 1..=ANY, |setup| {
        let wanted = FeatureSpecs::new(setup, "num_sparse", PLAIN)?;
        let keys = |name| -> Result<Vec<_>> {
            Ok(setup.get::<Vec<Text>>(name)?.into_iter().map(|key| key.0).collect())
        };
        let (sparse, dense) = (keys("sparse_keys")?, keys("dense_keys")?);
        kernel_with_outputs(move |args, cx| {
            ensure!(args[0].rank() == 0, "the example must be a scalar");
            wanted.features(&Batch::new(cx, &args[0], false)?, [&sparse, &dense, &[]], args, 1)
        })
    })
    .output_lists(&[
        ("sparse_indices", "num_sparse"),
        ("sparse_values", "num_sparse"),
        ("sparse_shapes", "num_sparse"),
        ("dense_values", "Tdense"),
    ]);
    ops.add("ParseSequenceExampleV2", 9..=ANY, |setup| {
        let context = FeatureSpecs::new(setup, "Ncontext_sparse", CONTEXT)?;
        let lists = FeatureSpecs::new(setup, "Nfeature_list_sparse", LISTS)?;
        ensure!(setup.get_or("Nfeature_list_dense", 0usize)? == lists.dense.len(), "{MISCOUNT}");
        kernel_with_outputs(move |args, cx| {
            let batch = named_batch(cx, args, true)?;
            let mut outputs = context.features(&batch, keys(args, 2)?, args, 9)?;
            outputs.extend(lists.feature_lists(&batch, keys(args, 5)?, args[8].as_slice()?)?);
            Ok(outputs)
        })
    })
    .output_lists(&[
        ("context_sparse_indices", "Ncontext_sparse"),
        ("context_sparse_values", "Ncontext_sparse"),
        ("context_sparse_shapes", "Ncontext_sparse"),
        ("context_dense_values", "Tcontext_dense"),
        ("context_ragged_values", "context_ragged_value_types"),
        ("context_ragged_row_splits", "context_ragged_split_types"),
        ("feature_list_sparse_indices", "Nfeature_list_sparse"),
        ("feature_list_sparse_values", "Nfeature_list_sparse"),
        ("feature_list_sparse_shapes", "Nfeature_list_sparse"),
        ("feature_list_dense_values", "Nfeature_list_dense"),
        ("feature_list_dense_lengths", "Nfeature_list_dense"),
        ("feature_list_ragged_values", "feature_list_ragged_value_types"),
        ("feature_list_ragged_outer_splits", "feature_list_ragged_split_types"),
        ("feature_list_ragged_inner_splits", "feature_list_ragged_split_types"),
    ])
    .data_dependent_shape();
}

const MISCOUNT: &str = "the numbers of keys, types, shapes and defaults do not agree";

/// The attributes with the sparse types, the dense types and shapes, and the two ragged types.
type Names = [&'static str; 5];

const PLAIN: Names =
    ["sparse_types", "Tdense", "dense_shapes", "ragged_value_types", "ragged_split_types"];
const CONTEXT: Names = [
    "context_sparse_types",
    "Tcontext_dense",
    "context_dense_shapes",
    "context_ragged_value_types",
    "context_ragged_split_types",
];
const LISTS: Names = [
    "feature_list_sparse_types",
    "feature_list_dense_types",
    "feature_list_dense_shapes",
    "feature_list_ragged_value_types",
    "feature_list_ragged_split_types",
];

/// The keys of the sparse, the dense and the ragged features.
type Keys<'a> = [&'a [Vec<u8>]; 3];

fn keys<'a>(args: &'a Args, at: usize) -> Result<Keys<'a>> {
    Ok([args[at].as_slice()?, args[at + 1].as_slice()?, args[at + 2].as_slice()?])
}

/// The names in the second input are only for TensorFlow's error messages.
fn named_batch<'a, 'c>(
    cx: &'a Context<'c>,
    args: &'a Args,
    with_lists: bool,
) -> Result<Batch<'a, 'c>> {
    let fits = args[1].is_empty() || args[1].shape() == args[0].shape();
    ensure!(fits, "there must be a name for each example, or none");
    Batch::new(cx, &args[0], with_lists)
}

struct FeatureSpecs {
    sparse: Vec<DType>,
    dense: Vec<(DType, PartialShape)>,
    /// The types of the values and of the splits.
    ragged: Vec<(DType, DType)>,
}

impl FeatureSpecs {
    fn new(setup: &Setup, sparse_count: &'static str, names: Names) -> Result<Self> {
        let types = |at: usize| setup.get_or(names[at], Vec::<DType>::new());
        let (sparse, dense, values, splits) = (types(0)?, types(1)?, types(3)?, types(4)?);
        let shapes = setup.get_or(names[2], Vec::<&PartialShape>::new())?;
        let counts = [setup.get_or(sparse_count, 0)?, shapes.len(), splits.len()];
        ensure!(counts == [sparse.len(), dense.len(), values.len()], "{MISCOUNT}");
        let dense = dense.into_iter().zip(shapes.into_iter().cloned()).collect();
        Ok(Self { sparse, dense, ragged: values.into_iter().zip(splits).collect() })
    }

    fn check(&self, keys: Keys, per_dense: usize) -> Result<()> {
        let counts = [self.sparse.len(), self.dense.len(), self.ragged.len()];
        ensure!(keys.map(<[_]>::len) == counts && per_dense == counts[1], "{MISCOUNT}");
        Ok(())
    }

    /// The inputs from `defaults` on are those of the dense features.
    fn features(&self, batch: &Batch, keys: Keys, args: &Args, defaults: usize) -> Result<Outputs> {
        self.check(keys, args.len() - defaults)?;
        let mut outputs = Outputs::new();
        by_part(&mut outputs, keys[0], &|at, key| batch.feature(key, self.sparse[at])?.sparse())?;
        by_part(&mut outputs, keys[1], &|at, key| {
            let ((dtype, shape), default) = (&self.dense[at], &args[defaults + at]);
            ensure!(default.dtype() == *dtype, "default {at} is not {dtype}");
            Ok(vec![batch.feature(key, *dtype)?.dense(shape, default)?])
        })?;
        by_part(&mut outputs, keys[2], &|at, key| {
            batch.feature(key, self.ragged[at].0)?.ragged(self.ragged[at].1)
        })?;
        Ok(outputs)
    }

    fn feature_lists(&self, batch: &Batch, keys: Keys, optional: &[bool]) -> Result<Outputs> {
        self.check(keys, optional.len())?;
        let mut outputs = Outputs::new();
        by_part(&mut outputs, keys[0], &|at, key| {
            batch.feature_list(key, self.sparse[at], false)?.sparse()
        })?;
        by_part(&mut outputs, keys[1], &|at, key| {
            batch.feature_list(key, self.dense[at].0, !optional[at])?.dense_steps(&self.dense[at].1)
        })?;
        by_part(&mut outputs, keys[2], &|at, key| {
            batch.feature_list(key, self.ragged[at].0, false)?.ragged(self.ragged[at].1)
        })?;
        Ok(outputs)
    }
}

type Parts<'a> = dyn Fn(usize, &[u8]) -> Result<Vec<Tensor>> + 'a;

/// Adds the first part of every feature, then the second, and so on.
fn by_part(outputs: &mut Outputs, keys: &[Vec<u8>], parts: &Parts) -> Result<()> {
    let features = keys.iter().enumerate().map(|(at, key)| parts(at, key));
    let mut features = features.collect::<Result<Vec<_>>>()?;
    for part in 0..features.first().map_or(0, Vec::len) {
        outputs.extend(features.iter_mut().map(|parts| std::mem::take(&mut parts[part])));
    }
    Ok(())
}
