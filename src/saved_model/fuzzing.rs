//! The way in to private parsers, for the targets in `.fuzz/`.

use std::path::Path;

use prost::Message;

use super::Bundle;
use crate::proto::{schema, text};

/// Reads every tensor of a checkpoint.
pub fn read_checkpoint(prefix: &Path) {
    if let Ok(bundle) = Bundle::open(prefix) {
        bundle
            .keys()
            .for_each(|key| drop(bundle.read(key, "", &crate::tensor::Memory::budget(1 << 30))));
    }
}

/// Joins the chunks of a `saved_model.cpb`.
pub fn join_chunks(file: &[u8]) {
    let charge = crate::tensor::Memory::budget(1 << 28).reserve(0).unwrap();
    drop(super::chunked::join(file, &schema::SAVED_MODEL, &charge));
}

/// Parses text as each kind of graph file, and checks that the result is well formed.
pub fn parse_text(text: &[u8]) {
    for schema in [&schema::GRAPH_DEF, &schema::SAVED_MODEL] {
        if let Ok(bytes) = text::text_to_binary(text, schema) {
            <()>::decode(&bytes[..]).unwrap();
        }
    }
}
