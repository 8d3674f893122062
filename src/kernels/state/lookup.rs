//! The ops that make, fill and read lookup tables.

use std::sync::Arc;

use super::access::{SHORT_WORK, Write, has_room_for, read_whole, read_with_patch};
use super::table::{Table, TablePatch};
use super::vocabulary::Vocabulary;
use crate::error::{Result, ensure, error};
use crate::graph::{Node, ResourceUse, RowRule};
use crate::kernels::base::{
    Args, Context, Kernel, Outputs, Registry, Setup, kernel, kernel_with_outputs,
};
use crate::tensor::{Contents, DType, Reservation, Tensor, Variable};

/// The work of hashing and finding one key.
const KEY_WORK: usize = 40;
/// The keys that a write inserts or removes while it keeps readers out.
const SHORT_KEYS: usize = SHORT_WORK / KEY_WORK;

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
        read_patched(cx, &args[0], |table, patch| {
            ensure!(table.is_filled, FailedPrecondition, "the table has not been initialized");
            table.find(&args[1], &args[2], patch, |bytes| cx.afford(bytes))
        })
    })
    .reads_resource("LookupTableFindV2")
    .keeps_rows_apart(RowRule::Lookup);
    ops.add_plain("LookupTableSizeV2", 1, |args, cx| {
        read_patched(cx, &args[0], |table, patch| {
            Ok(Tensor::scalar(patch.map_or(table.len(), |patch| patch.len) as i64))
        })
    })
    .reads_resource("LookupTableSizeV2");
    ops.add("LookupTableExportV2", 1, |_| {
        kernel_with_outputs(|args, cx| {
            // This holds the value and not its lock, at which lookups would queue behind a write.
            let (value, empty) = match args[0].opaque() {
                Some(constant) => (None, constant),
                None => {
                    let Handle { cell, empty } = handle(&args[0])?;
                    (read_whole(cx, cell)?.value.clone(), empty)
                }
            };
            let table: &Table = value.as_ref().and_then(Tensor::opaque).unwrap_or(empty);
            ensure!(table.is_filled, FailedPrecondition, "the table has not been initialized");
            cx.spend(table.len() * KEY_WORK)?;
            Ok(table.export_as_saved(|bytes| cx.afford(bytes))?.into_iter().collect())
        })
    })
    .output_types(&[(0, "Tkeys"), (1, "Tvalues")])
    .outputs(&["keys", "values"])
    .reads_resource("LookupTableExportV2")
    .data_dependent_shape();

    type Writer = fn(&Args, &Context) -> Result<()>;
    let writers: [(_, usize, Writer); 4] = [
        ("LookupTableInsertV2", 3, |args, cx| change(cx, &args[0], &args[1], Some(&args[2]))),
        ("LookupTableRemoveV2", 2, |args, cx| change(cx, &args[0], &args[1], None)),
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
        .uses_resource(ResourceUse::Other)
        .writes_sparsely(matches!(name, "LookupTableInsertV2" | "LookupTableRemoveV2"));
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

fn table_in(contents: &Contents) -> Option<&Table> {
    contents.value.as_ref().and_then(Tensor::opaque)
}

#[cfg(feature = "text")]
pub fn read<T>(cx: &Context, tensor: &Tensor, read: impl FnOnce(&Table) -> Result<T>) -> Result<T> {
    if let Some(constant) = tensor.opaque() {
        return read(constant);
    }
    let Handle { cell, empty } = handle(tensor)?;
    read(table_in(&*read_whole(cx, cell)?).unwrap_or(empty))
}

fn read_patched<T>(
    cx: &Context,
    tensor: &Tensor,
    read: impl FnOnce(&Table, Option<&TablePatch>) -> Result<T>,
) -> Result<T> {
    if let Some(constant) = tensor.opaque() {
        return read(constant, None);
    }
    let Handle { cell, empty } = handle(tensor)?;
    let contents = read_with_patch(cx, cell)?;
    let patch = contents.patch.as_ref().and_then(|patch| patch.downcast_ref());
    read(table_in(&contents).unwrap_or(empty), patch)
}

/// Inserts the values, or with none removes the keys.
fn change(cx: &Context, tensor: &Tensor, keys: &Tensor, values: Option<&Tensor>) -> Result<()> {
    let Handle { cell, empty } = handle(tensor)?;
    ensure!(empty.is_mutable, Unimplemented, "a HashTable cannot change once it is filled");
    let (reserve, added) = (|bytes| cx.reserve(bytes), values.map_or(0, |_| keys.len()));
    let apply = |table: &mut Table| match values {
        Some(values) => table.insert(keys, values, &reserve),
        None => table.remove(keys),
    };
    let copy = |table: &Table| {
        cx.spend(table.len() * KEY_WORK)?;
        let mut copy = table.copy(reserve(table.footprint())?);
        copy.grow(added);
        Ok(copy)
    };

    let write = Write::begin(cx, &[cell])?;
    let contents = write.read();
    // Growing moves every entry, so it is a long write however few keys cause it.
    let old = table_in(&contents[0]);
    let outgrown = old.filter(|old| old.len() + added > SHORT_KEYS && !old.has_room_for(added));
    if outgrown.is_some() || keys.len() > SHORT_KEYS {
        cx.may_block()?;
    }
    let is_copied = outgrown.is_some_and(|old| has_room_for(cx, old.footprint()));
    let Some(table) = old.filter(|_| !is_copied) else {
        let mut new = copy(old.unwrap_or(empty))?;
        drop(contents);
        apply(&mut new)?;
        return write.replace(cx, [new.into_tensor()]);
    };
    let patch =
        (keys.len() > SHORT_KEYS).then(|| table.patch(keys, values, &reserve)).transpose()?;
    drop(contents);

    let unshare = |value: &Tensor| copy(value.opaque().unwrap_or(empty)).map(Table::into_tensor);
    let mut locked = write.lock_unshared(cx, &unshare)?;
    let table = unshared(locked[0].value.as_mut().expect("it was just read"));
    let Some(patch) = patch else { return apply(table) };
    table.prepay(patch.charge.as_ref().map_or(0, Reservation::bytes) as usize, &reserve)?;
    let count = patch.keys();
    write.patch(locked, [patch], count.div_ceil(SHORT_KEYS), &|patch, piece, value| {
        let part = piece * SHORT_KEYS..count.min((piece + 1) * SHORT_KEYS);
        unshared(value).apply(patch, part, &reserve)
    })
}

fn unshared(value: &mut Tensor) -> &mut Table {
    value.opaque_mut().expect("nothing else holds the table")
}

/// Replaces all the entries. A table that is filled once may be given the same ones again.
fn fill(cx: &Context, tensor: &Tensor, fill: impl FnOnce(&mut Table) -> Result<()>) -> Result<()> {
    let Handle { cell, empty } = handle(tensor)?;
    let mut table = empty.emptied();
    fill(&mut table)?;
    table.is_filled = true;
    let write = Write::begin(cx, &[cell])?;
    ensure!(
        table.is_mutable
            || table_in(&write.read()[0]).is_none_or(|old| old.has_the_entries_of(&table)),
        FailedPrecondition,
        "{} was initialized already, with other entries",
        cell.name
    );
    write.replace(cx, [table.into_tensor()])
}

fn import(args: &Args, cx: &Context) -> Result<()> {
    fill(cx, &args[0], |table| table.import(&args[1], &args[2], &|bytes| cx.reserve(bytes)))
}

fn from_text_file(setup: &Setup) -> Result<Kernel> {
    let vocabulary = Vocabulary::new(setup)?;
    kernel_with_outputs(move |args, cx| {
        fill(cx, &args[0], |table| vocabulary.read_into(table, &args[1], cx))
            .map(|()| Outputs::new())
    })
}
