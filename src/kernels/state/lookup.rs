//! The ops that make, fill and read lookup tables.

use std::sync::Arc;

use super::table::Table;
use super::vocabulary::Vocabulary;
use crate::error::{Result, ensure, error};
use crate::graph::{Node, ResourceUse, RowRule};
use crate::kernels::base::{
    Args, Context, Kernel, Outputs, Registry, Setup, kernel, kernel_with_outputs,
};
use crate::tensor::{DType, Tensor, Variable};

/// The work of hashing and finding one key.
const KEY_WORK: usize = 40;

/// The attributes that are read from the node itself. The first three are those of any table.
const DECLARING: [&str; 7] = [
    "shared_name",
    "use_node_name_sharing",
    "value_shape",
    "initial_num_buckets",
    "max_load_factor",
    Node::RESERVED_KEYS[0],
    Node::RESERVED_KEYS[1],
];

/// Stands for a table that can change. A table that cannot change is a constant by the time a graph
/// runs.
struct Handle {
    cell: Arc<Variable>,
    /// What an empty cell counts as.
    empty: Table,
}

pub fn register(ops: &mut Registry) {
    for name in ["HashTableV2", "MutableHashTableV2", "MutableHashTableOfTensorsV2"] {
        ops.add(name, 0, declare).hints(&DECLARING[..3]).uses_resource(ResourceUse::DeclaresTable);
    }
    ops.add("MutableDenseHashTableV2", 0..=2, declare)
        .hints(&DECLARING)
        .uses_resource(ResourceUse::DeclaresTable);
    for (anonymous, name) in [
        ("AnonymousHashTable", "HashTableV2"),
        ("AnonymousMutableHashTable", "MutableHashTableV2"),
        ("AnonymousMutableHashTableOfTensors", "MutableHashTableOfTensorsV2"),
        ("AnonymousMutableDenseHashTable", "MutableDenseHashTableV2"),
    ] {
        ops.alias(anonymous, name);
    }
    ops.add_plain("LookupTableFindV2", 3, |args, cx| {
        cx.spend(args[1].len() * KEY_WORK)?;
        read(&args[0], |table| {
            ensure!(table.is_filled, FailedPrecondition, "the table has not been initialized");
            table.find(&args[1], &args[2], |bytes| cx.afford(bytes))
        })
    })
    .reads_resource("LookupTableFindV2")
    .keeps_rows_apart(RowRule::Lookup);
    ops.add_plain("LookupTableSizeV2", 1, |args, _| {
        read(&args[0], |table| Ok(Tensor::scalar(table.len() as i64)))
    })
    .reads_resource("LookupTableSizeV2");
    ops.add("LookupTableExportV2", 1, |_| {
        kernel_with_outputs(|args, cx| {
            read(&args[0], |table| {
                ensure!(table.is_filled, FailedPrecondition, "the table has not been initialized");
                cx.spend(table.len() * KEY_WORK)?;
                Ok(table.export_as_saved(|bytes| cx.afford(bytes))?.into_iter().collect())
            })
        })
    })
    .output_types(&[(0, "Tkeys"), (1, "Tvalues")])
    .outputs(&["keys", "values"])
    .reads_resource("LookupTableExportV2")
    .data_dependent_shape();

    type Write = fn(&Args, &Context) -> Result<()>;
    let writers: [(_, usize, Write); 4] = [
        ("LookupTableInsertV2", 3, |args, cx| {
            change(&args[0], cx, |table| {
                table.insert(&args[1], &args[2], &|bytes| cx.reserve(bytes))
            })
        }),
        ("LookupTableRemoveV2", 2, |args, cx| change(&args[0], cx, |table| table.remove(&args[1]))),
        ("LookupTableImportV2", 3, import),
        ("InitializeTableV2", 3, |args, cx| {
            ensure!(args[1].rank() == 1, "the keys must be a vector");
            import(args, cx)
        }),
    ];
    for (name, inputs, write) in writers {
        ops.add(name, inputs, move |_| {
            kernel_with_outputs(move |args, cx| {
                cx.spend(args[1].len() * KEY_WORK + args[inputs - 1].footprint() / 4)?;
                write(args, cx).map(|()| Outputs::new())
            })
        })
        .outputs(&[])
        .with_effects()
        .uses_resource(ResourceUse::Other);
    }
    ops.add("InitializeTableFromTextFileV2", 2, from_text_file)
        .outputs(&[])
        .with_effects()
        .uses_resource(ResourceUse::Other)
        .reads_assets();
    for name in [
        "HashTable",
        "MutableHashTable",
        "MutableHashTableOfTensors",
        "LookupTableFind",
        "LookupTableSize",
        "LookupTableExport",
        "LookupTableInsert",
        "LookupTableImport",
        "InitializeTable",
        "InitializeTableFromTextFile",
    ] {
        ops.alias(name, &format!("{name}V2"));
    }
}

fn declare(setup: &Setup) -> Result<Kernel> {
    let handle = Handle { cell: super::variable::cell(setup)?, empty: Table::of(setup.node)? };
    let handle = Tensor::from_opaque(DType::Resource, Arc::new(handle));
    kernel(move |_, _| Ok(handle.clone()))
}

fn handle(tensor: &Tensor) -> Result<&Handle> {
    tensor
        .opaque()
        .ok_or_else(|| error!(InvalidArgument, "expected a table, got {}", tensor.summary()))
}

pub fn read<T>(tensor: &Tensor, read: impl FnOnce(&Table) -> Result<T>) -> Result<T> {
    if let Some(constant) = tensor.opaque() {
        return read(constant);
    }
    let Handle { cell, empty } = handle(tensor)?;
    read(cell.value.lock().as_ref().and_then(Tensor::opaque).unwrap_or(empty))
}

fn change(
    tensor: &Tensor,
    cx: &Context,
    change: impl FnOnce(&mut Table) -> Result<()>,
) -> Result<()> {
    let Handle { cell, empty } = handle(tensor)?;
    ensure!(empty.is_mutable, Unimplemented, "a HashTable cannot change once it is filled");
    let mut value = cell.value.lock();
    if let Some(table) = value.as_mut().and_then(Tensor::opaque_mut) {
        return change(table);
    }
    let shared = value.as_ref().and_then(Tensor::opaque).unwrap_or(empty);
    cx.spend(shared.len() * KEY_WORK)?;
    let mut copy = shared.copy(cx.reserve(shared.footprint())?);
    change(&mut copy)?;
    *value = Some(copy.into_tensor());
    Ok(())
}

/// Replaces all the entries. A table that is filled once may be given the same ones again.
fn fill(tensor: &Tensor, fill: impl FnOnce(&mut Table) -> Result<()>) -> Result<()> {
    let Handle { cell, empty } = handle(tensor)?;
    let mut table = empty.emptied();
    fill(&mut table)?;
    table.is_filled = true;
    let mut value = cell.value.lock();
    let old = value.as_ref().and_then(Tensor::opaque::<Table>);
    ensure!(
        table.is_mutable || old.is_none_or(|old| old.has_the_entries_of(&table)),
        FailedPrecondition,
        "{} was initialized already, with other entries",
        cell.name
    );
    *value = Some(table.into_tensor());
    Ok(())
}

fn import(args: &Args, cx: &Context) -> Result<()> {
    fill(&args[0], |table| table.import(&args[1], &args[2], &|bytes| cx.reserve(bytes)))
}

fn from_text_file(setup: &Setup) -> Result<Kernel> {
    let vocabulary = Vocabulary::new(setup)?;
    kernel_with_outputs(move |args, cx| {
        fill(&args[0], |table| vocabulary.read_into(table, &args[1], cx)).map(|()| Outputs::new())
    })
}
