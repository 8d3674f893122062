//! `RaggedCross`: a feature cross of ragged, sparse and dense columns, with a ragged result.

use smallvec::smallvec;

use super::cross::{Column, Style, Table};
use super::strings::{ragged_rows, row_splits, sparse_layout};
use crate::error::{Result, ensure};
use crate::kernels::base::{ANY, Kernel, Registry, Setup, dims, kernel_with_outputs};

pub fn register(ops: &mut Registry) {
    ops.add("RaggedCross", 1..=ANY, cross)
        .outputs(&["output_values", "output_row_splits"])
        .hints(&["Nsparse"])
        .data_dependent_shape();
}

fn cross(setup: &Setup) -> Result<Kernel> {
    let order = setup.get::<&str>("input_order")?.to_owned();
    let style = Style::new(setup, "out_values_type")?;
    let splits_type = setup.get("out_row_splits_type")?;
    let [ragged, sparse, dense] = ['R', 'S', 'D'].map(|kind| order.matches(kind).count());
    let (first_sparse, first_dense) = (2 * ragged, 2 * ragged + 3 * sparse);
    ensure!(
        (ragged + sparse + dense, first_dense + dense) == (order.len(), setup.node.inputs.len()),
        "input_order={order:?} does not describe the inputs"
    );
    kernel_with_outputs(move |args, cx| {
        let layout = |at: usize| {
            let rows = ragged_rows(cx, &args[ragged + at], dims::<1>(&args[at])?[0])?;
            sparse_layout(cx, &Vec::from_iter(rows.iter().map(ExactSizeIterator::len)))
        };
        let layouts = (0..ragged).map(layout).collect::<Result<Vec<_>>>()?;
        let (mut seen, mut columns) = ([0; 3], Vec::new());
        for kind in order.chars().flat_map(|kind| "RSD".find(kind)) {
            let at = seen[kind];
            seen[kind] += 1;
            columns.push(match kind {
                0 => Column::sparse(cx, [&layouts[at].0, &args[at], &layouts[at].1]),
                1 => Column::sparse(cx, [0, 1, 2].map(|n| &args[first_sparse + n * sparse + at])),
                _ => Column::dense(&args[first_dense + at]),
            }?);
        }
        let table = Table::of(cx, columns)?;
        let values = style.apply(cx, &table)?.remove(1);
        Ok(smallvec![values, row_splits(cx, &table.lengths(cx)?, splits_type)?])
    })
}
