//! A signature's sparse and ragged tensors become the dense ones that they are made of.

use std::collections::BTreeMap;

use crate::graph::{decode_shape, encode_dtype, encode_shape};
use crate::proto::{CompositeTensor, CooSparse, SignatureDef, TensorInfo};
use crate::tensor::{DType, PartialShape};

/// Classes of `TypeSpec`.
const SPARSE: i32 = 1;
const RAGGED: i32 = 3;

const SPARSE_PARTS: [&str; 3] = ["indices", "values", "dense_shape"];

/// Each part is named `KEY.PART`. A tensor stays whole, to be refused, if such a name is taken.
pub fn flatten(signature: &mut SignatureDef) {
    for side in [&mut signature.inputs, &mut signature.outputs] {
        for (key, info) in side.clone() {
            let parts = parts(info).into_iter().map(|(part, info)| (format!("{key}.{part}"), info));
            let parts = BTreeMap::from_iter(parts);
            if !parts.is_empty() && !parts.keys().any(|name| side.contains_key(name)) {
                side.remove(&key);
                side.extend(parts);
            }
        }
    }
}

fn parts(info: TensorInfo) -> Vec<(String, TensorInfo)> {
    let (class, components) = match (info.coo_sparse, info.composite_tensor) {
        (Some(CooSparse { values, indices, dense_shape }), _) => {
            let declared = decode_shape(info.tensor_shape.as_ref());
            let rank = declared.dims().map_or(-1, |dims| dims.len() as i64);
            let dense = |name, dtype, sizes: &[i64]| {
                let shape = encode_shape(&PartialShape::from_sizes(sizes.iter().copied()));
                TensorInfo { name, dtype, tensor_shape: Some(shape), ..TensorInfo::default() }
            };
            let index = encode_dtype(DType::I64);
            let (indices, values) =
                (dense(indices, index, &[-1, rank]), dense(values, info.dtype, &[-1]));
            (SPARSE, vec![indices, values, dense(dense_shape, index, &[rank])])
        }
        (_, Some(CompositeTensor { type_spec, components })) => {
            (type_spec.unwrap_or_default().class, components)
        }
        _ => return Vec::new(),
    };
    let name = |at: usize| match (class, at) {
        (SPARSE, 0..3) => SPARSE_PARTS[at].to_owned(),
        (RAGGED, 0) => "values".to_owned(),
        (RAGGED, _) => format!("row_splits_{}", at - 1),
        _ => at.to_string(),
    };
    (0..).map(name).zip(components).collect()
}
