//! Limits on a module. `docs/limits.md` states them.

/// This is also the limit of the protobuf message that holds a module.
pub const MAX_BYTES: usize = 2 << 30;

pub const MAX_OPS: usize = 1 << 20;

/// The most entries in one table of strings, op names, attributes, types or properties.
pub const MAX_ENTRIES: usize = 1 << 22;

/// The most memory that a module may take once read, apart from the elements of its constants.
/// One byte of a file can name a long entry again, so the file's size is no bound.
pub const MAX_FOOTPRINT: usize = 512 << 20;

pub const MAX_REGION_DEPTH: usize = 64;

/// How deeply attributes may nest, and types too.
pub const MAX_ENTRY_DEPTH: usize = 32;

/// The most types in a tuple, counting those in the tuples within it.
pub const MAX_TUPLE_SIZE: usize = 1 << 16;
