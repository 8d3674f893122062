//! Reads a forest from bytes and runs it, for the target in `.fuzz/` and the tests of damage.

use super::files::Reader;
use super::{Loaded, read_into_tensor};
use crate::error::{Result, error};
use crate::kernels::base::{Args, Context, Operand};
use crate::kernels::forest::features::Batch;
use crate::kernels::simd::Simd;
use crate::pool::ComputePool;
use crate::tensor::{Arena, Memory, Tensor};

/// The header, the data spec, the header of the forest's own kind, and then the files of nodes.
pub type Files<'a> = [&'a [u8]];

fn with_context<T>(memory: Memory, run: &dyn Fn(&Context) -> Result<T>) -> Result<T> {
    let (threads, mut arena) = (ComputePool::new(1)?, Arena::new(memory));
    run(&Context::new(Simd::from_environment()?, threads.pool(), &mut arena))
}

pub fn read(files: &Files, memory: Memory) -> Result<Tensor> {
    let folder = |name: &str, read: &mut Reader| {
        let position = match name {
            "header.pb" => 0,
            "data_spec.pb" => 1,
            _ => name.get(6..11).and_then(|shard| shard.parse().ok()).map_or(2, |it: usize| 3 + it),
        };
        let mut file =
            *files.get(position).ok_or_else(|| error!(NotFound, "there is no {name}"))?;
        read(file.len() as u64, &mut file)
    };
    with_context(memory, &|cx| read_into_tensor(&folder, false, cx))
}

/// Reads a forest, and runs it on three rows of whatever features it takes.
pub fn run_forest(files: &Files) -> Result<()> {
    let loaded = read(files, Memory::budget(64 << 20))?;
    let Loaded { forest, .. } = loaded.as_resource()?;
    let ([numerical, boolean, categorical], sets) = (forest.layout.widths(), forest.layout.sets());
    let floats = [0.5, f32::NAN, -1.0, 0.0, f32::INFINITY].into_iter().cycle();
    let integers = [-1, 35, 2, i32::MAX, 0].into_iter().cycle();
    let inputs = [
        Tensor::from_vec([3, numerical], floats.clone().take(3 * numerical).collect())?,
        Tensor::from_vec([3, boolean], floats.take(3 * boolean).collect())?,
        Tensor::from_vec([3, categorical], integers.clone().take(3 * categorical).collect())?,
        Vec::from_iter(integers.take(6 * sets)).into(),
        Vec::from_iter((0..=3 * sets as i64).map(|set| 2 * set)).into(),
        Vec::from_iter((0..=3).map(|row| row * sets as i64)).into(),
    ]
    .map(Operand::Constant);
    with_context(Memory::budget(64 << 20), &|cx| {
        let args = Args::new(&inputs, &mut [], true);
        let batch = Batch::new(&forest.layout, &args)?;
        forest.predict(&batch, cx).and(forest.find_leaves(&batch, cx)).map(drop)
    })
}
