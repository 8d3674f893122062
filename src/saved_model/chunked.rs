//! Joins the chunks of a `saved_model.cpb`, which is how TensorFlow stores a graph of over 2 GB.
//!
//! The last record says where in the message each of the others belongs. They are put there as
//! encoded bytes, and only the messages on the way to a chunk are taken apart.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};
use prost::Message;
use prost::encoding::{
    DecodeContext, WireType, decode_key, decode_varint, encode_key, encode_varint, skip_field,
};

use super::riegeli;
use crate::error::{Error, Result, bail, ensure, error};
use crate::proto::schema::{Kind, MAX_DEPTH, Schema};
use crate::proto::{ChunkMetadata, ChunkedMessage, FieldIndex, FieldStep, MapKey};
use crate::tensor::Reservation;

/// The field numbers in a map's entry.
const KEY: u32 = 1;
const VALUE: u32 = 2;

/// Returns the message in its usual encoding. All that this makes counts against `charge`.
pub fn join(file: &[u8], schema: &'static Schema, charge: &Reservation) -> Result<Vec<u8>> {
    let mut chunks = riegeli::records(file, charge)?;
    let metadata = chunks.pop().unwrap_or_default();
    // An empty field takes two bytes in the file.
    charge.grow(64 * metadata.len() as u64)?;
    let layout = ChunkMetadata::decode(metadata).map_err(malformed)?.message;
    let layout = layout.ok_or_else(|| malformed("its last record does not list the chunks"))?;
    let mut root = Value::default();
    Joiner { chunks, charge }.fill(&mut root, Kind::Message(schema), layout, 0)?;
    let mut encoded = Vec::with_capacity(root.encoded_len());
    root.encode(&mut encoded);
    Ok(encoded)
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    error!(DataLoss, "its chunks do not fit together: {cause}")
}

/// The value of a length-delimited field: a message or a string.
#[derive(Default)]
struct Value {
    /// The fields that no chunk can go into.
    others: Vec<Bytes>,
    fields: BTreeMap<u32, Vec<Value>>,
    /// The map entries that have been looked up, by field and key.
    entries: BTreeMap<(u32, Vec<u8>), Value>,
    /// What has not been taken apart. It follows all the above, and so is merged into it.
    pieces: Vec<Bytes>,
}

impl Value {
    fn of(bytes: Bytes) -> Self {
        Self { pieces: vec![bytes], ..Self::default() }
    }

    fn children(&self) -> impl Iterator<Item = (u32, &Value)> {
        let fields = self.fields.iter().flat_map(|(&tag, all)| all.iter().map(move |it| (tag, it)));
        self.entries.iter().map(|((tag, _), entry)| (*tag, entry)).chain(fields)
    }

    /// An upper bound.
    fn encoded_len(&self) -> usize {
        let own: usize = self.others.iter().chain(&self.pieces).map(Bytes::len).sum();
        own + self.children().map(|(_, child)| 15 + child.encoded_len()).sum::<usize>()
    }

    fn encode(&self, out: &mut Vec<u8>) {
        self.others.iter().for_each(|bytes| out.extend_from_slice(bytes));
        for (tag, child) in self.children() {
            encode_key(tag, WireType::LengthDelimited, out);
            // The length is known only afterwards, so it is padded to a fixed width.
            let start = out.len();
            encode_varint(u64::MAX >> 1, out);
            let content = out.len();
            child.encode(out);
            let len = out.len() - content;
            for (digit, byte) in out[start..content].iter_mut().enumerate() {
                *byte = *byte & 0x80 | (len as u64 >> (7 * digit)) as u8 & 0x7f;
            }
        }
        self.pieces.iter().for_each(|bytes| out.extend_from_slice(bytes));
    }

    fn take_apart(&mut self, schema: &Schema, charge: &Reservation) -> Result<()> {
        for mut rest in std::mem::take(&mut self.pieces) {
            while rest.has_remaining() {
                charge.grow(2 * size_of::<Self>() as u64)?;
                let field = rest.clone();
                let (tag, wire_type) = decode_key(&mut rest).map_err(malformed)?;
                let mut content = rest.clone();
                skip_field(wire_type, tag, &mut rest, DecodeContext::default())
                    .map_err(malformed)?;
                if wire_type == WireType::LengthDelimited
                    && matches!(schema.kind_of(tag), Kind::Message(_) | Kind::Bytes)
                {
                    let len = decode_varint(&mut content).map_err(malformed)?;
                    let value = Self::of(content.split_to(len as usize));
                    self.fields.entry(tag).or_default().push(value);
                } else {
                    self.others.push(field.slice(..field.len() - rest.len()));
                }
            }
        }
        Ok(())
    }

    /// A field that is not repeated. If it occurs several times, those are merged.
    fn single(&mut self, tag: u32) -> &mut Self {
        let all = self.fields.entry(tag).or_default();
        if all.is_empty() {
            all.push(Self::default());
        }
        // Only the first has been taken apart.
        for later in all.split_off(1) {
            all[0].pieces.extend(later.pieces);
        }
        &mut all[0]
    }

    fn item(&mut self, tag: u32, index: u64) -> Result<&mut Self> {
        let all = self.fields.entry(tag).or_default();
        if index == all.len() as u64 {
            all.push(Self::default());
        }
        all.get_mut(index as usize).ok_or_else(|| malformed("a list lacks an item"))
    }

    fn entry(&mut self, tag: u32, key: &MapKey) -> Result<&mut Self> {
        for entry in self.fields.remove(&tag).unwrap_or_default() {
            let mut key = MapKey::default();
            entry.pieces.iter().try_for_each(|it| key.merge(&it[..])).map_err(malformed)?;
            self.entries.insert((tag, key.text), entry);
        }
        Ok(self.entries.entry((tag, key.text.clone())).or_insert_with(|| {
            let fields = [(KEY, vec![Self::of(key.text.clone().into())])].into();
            Self { fields, ..Self::default() }
        }))
    }
}

struct Joiner<'a> {
    chunks: Vec<Bytes>,
    charge: &'a Reservation,
}

impl Joiner<'_> {
    fn fill(
        &self,
        value: &mut Value,
        kind: Kind,
        layout: ChunkedMessage,
        depth: usize,
    ) -> Result<()> {
        if let Some(index) = layout.chunk_index {
            let chunk = self.chunks.get(index as usize);
            let chunk =
                chunk.ok_or_else(|| malformed(format_args!("there is no chunk {index}")))?;
            self.charge.grow(chunk.len() as u64)?;
            value.pieces.push(chunk.clone());
        }
        // A message comes before its fields, and a list's items come in order.
        let mut fields = layout.chunked_fields;
        fields.sort_by(|a, b| {
            (&a.field_tag, a.message.chunk_index).cmp(&(&b.field_tag, b.message.chunk_index))
        });
        for field in fields {
            let depth = depth + field.field_tag.len();
            ensure!(depth <= MAX_DEPTH, DataLoss, "a chunk lies more than {MAX_DEPTH} fields deep");
            if let Some((inner, kind)) = self.find(value, kind, &field.field_tag)? {
                self.fill(inner, kind, field.message, depth)?;
            }
        }
        Ok(())
    }

    /// Follows a path, making what is missing. Returns `None` for a field that we never read.
    fn find<'v>(
        &self,
        mut value: &'v mut Value,
        mut kind: Kind,
        path: &[FieldIndex],
    ) -> Result<Option<(&'v mut Value, Kind)>> {
        let mut steps = path.iter().map(|step| step.kind.as_ref()).peekable();
        while let Some(step) = steps.next() {
            let (Some(&FieldStep::Field(tag)), Kind::Message(schema)) = (step, kind) else {
                return Err(malformed("a path leads nowhere"));
            };
            self.charge.grow(8 * size_of::<Value>() as u64)?;
            value.take_apart(schema, self.charge)?;
            kind = schema.kind_of(tag);
            match kind {
                Kind::Message(_) | Kind::Bytes => {}
                Kind::Unread => return Ok(None),
                _ => bail!(Unimplemented, "a chunk that is a single number is not supported"),
            }
            let selector = steps.next_if(|step| !matches!(step, Some(FieldStep::Field(_))));
            value = match (selector.flatten(), kind) {
                (Some(FieldStep::Index(index)), _) => value.item(tag, *index)?,
                (Some(FieldStep::Key(key)), Kind::Message(entry_schema)) => {
                    let entry = value.entry(tag, key)?;
                    entry.take_apart(entry_schema, self.charge)?;
                    kind = entry_schema.kind_of(VALUE);
                    entry.single(VALUE)
                }
                _ => value.single(tag),
            };
        }
        Ok(Some((value, kind)))
    }
}
