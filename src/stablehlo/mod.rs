//! Reads StableHLO's portable artifacts, which are MLIR bytecode in the versioned dialect VHLO.

mod attributes;
mod container;
mod cursor;
mod ir;
mod limits;
mod opset;
mod reader;
mod regions;
#[cfg(test)]
mod tests;
mod types;

pub use ir::{Attr, Attrs, Module, Op, Region, Type, ValueId};

use crate::error::Result;
use crate::tensor::Memory;

/// Reads a module, whose constants count against the budget for as long as they live.
pub fn read(bytes: &[u8], budget: &Memory) -> Result<Module> {
    let container = container::Container::parse(bytes)?;
    regions::read_module(reader::Reader::new(&container, budget)?)
}
