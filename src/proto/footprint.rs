//! How much memory a message takes once it is decoded, which can be a hundred times its length.

use prost::encoding::{WireType, decode_key, decode_varint};

use super::schema::{Kind, MAX_DEPTH, Schema};

/// About what a decoded message takes, with its share of the list or map that holds it.
const MESSAGE_BYTES: u64 = 256;

/// Estimates the bytes that decoding allocates, without allocating any. A damaged message is counted
/// up to the damage, where the decoder stops too.
pub fn decoded_footprint(message: &[u8], schema: &Schema) -> u64 {
    let mut total = 0;
    add_fields(message, schema, 0, &mut total);
    total
}

fn add_fields(mut bytes: &[u8], schema: &Schema, depth: usize, total: &mut u64) -> Option<()> {
    while !bytes.is_empty() && depth <= MAX_DEPTH {
        let (tag, wire_type) = decode_key(&mut bytes).ok()?;
        let length = match wire_type {
            WireType::LengthDelimited => decode_varint(&mut bytes).ok()?.try_into().ok()?,
            WireType::Varint => 1 + bytes.iter().position(|byte| byte & 0x80 == 0)?,
            WireType::ThirtyTwoBit => 4,
            WireType::SixtyFourBit => 8,
            WireType::StartGroup | WireType::EndGroup => 0,
        };
        let value = bytes.split_off(..length)?;
        match schema.kind_of(tag) {
            Kind::Unread => {}
            Kind::Message(schema) => {
                *total += MESSAGE_BYTES;
                add_fields(value, schema, depth + 1, total);
            }
            // Long values are tensors' contents, which share the file's buffer.
            Kind::Bytes => *total += 32 + MESSAGE_BYTES.min(length as u64),
            Kind::Float | Kind::Double => *total += length as u64,
            _ => *total += 8 * length as u64,
        }
    }
    Some(())
}
