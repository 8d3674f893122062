//! How the chunks of a `saved_model.cpb` make up one message.

use prost::{Message, Oneof};

#[derive(Clone, PartialEq, Message)]
pub struct ChunkMetadata {
    #[prost(message, optional, tag = "3")]
    pub message: Option<ChunkedMessage>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ChunkedMessage {
    #[prost(uint64, optional, tag = "1")]
    pub chunk_index: Option<u64>,
    #[prost(message, repeated, tag = "2")]
    pub chunked_fields: Vec<ChunkedField>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ChunkedField {
    /// The way from the enclosing message to the field. It is empty for that message itself.
    #[prost(message, repeated, tag = "1")]
    pub field_tag: Vec<FieldIndex>,
    #[prost(message, required, tag = "3")]
    pub message: ChunkedMessage,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Message)]
pub struct FieldIndex {
    #[prost(oneof = "FieldStep", tags = "1, 2, 3")]
    pub kind: Option<FieldStep>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Oneof)]
pub enum FieldStep {
    #[prost(uint32, tag = "1")]
    Field(u32),
    #[prost(message, tag = "2")]
    Key(MapKey),
    #[prost(uint64, tag = "3")]
    Index(u64),
}

/// A map's key, or the key of one of its entries. Every map that we read has strings for keys.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Message)]
pub struct MapKey {
    #[prost(bytes = "vec", tag = "1")]
    pub text: Vec<u8>,
}
