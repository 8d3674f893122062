//! A JSON value that is still text, and is taken apart one level at a time.

use std::borrow::Cow;
use std::fmt;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use serde::de::{self, Deserialize, Deserializer as _, MapAccess, SeqAccess, Visitor};
use serde_json::Deserializer;
use serde_json::value::RawValue;

use super::spelling::NonFinite;
use crate::error::{Error, Result, bail, error};

/// As lenient as TensorFlow Serving's decoder.
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

/// The text of one value, with no space around it.
#[derive(Clone, Copy)]
pub struct RawJson<'a>(pub &'a str);

pub enum Token<'a> {
    Open,
    Close,
    /// Any value but an array.
    Leaf(RawJson<'a>),
}

impl<'a> RawJson<'a> {
    /// Checks the syntax of the whole text, without recursion.
    pub fn parse(text: &'a str) -> Result<Self> {
        serde_json::from_str(text).map_err(not_json)
    }

    pub fn is_array(self) -> bool {
        self.0.starts_with('[')
    }

    pub fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    pub fn is_string(self) -> bool {
        self.0.starts_with('"')
    }

    pub fn is_number(self) -> bool {
        matches!(self.0.as_bytes(), [b'-' | b'0'..=b'9', ..])
    }

    pub fn is_empty_array(self) -> bool {
        self.is_array() && self.inside().starts_with(']')
    }

    /// Whether this is an object that gives values by name, rather than a value in base64.
    pub fn is_record(self) -> bool {
        self.is_object() && self.base64().is_none()
    }

    /// Whether this is an array that begins with a [record](Self::is_record).
    pub fn is_array_of_records(self) -> bool {
        self.is_array()
            && self.inside().starts_with('{')
            && (!Self(self.inside()).may_be_base64() || self.first().is_some_and(Self::is_record))
    }

    /// The first element of an array.
    pub fn first(self) -> Option<Self> {
        Self::leading(self.inside())
    }

    fn leading(text: &'a str) -> Option<Self> {
        Self::deserialize(&mut Deserializer::from_str(text)).ok()
    }

    /// Returns the brackets and leaves of nested arrays. serde has checked the syntax already, and
    /// would take over twice as long to visit the leaves.
    pub fn tokens(self) -> impl Iterator<Item = Token<'a>> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let start =
                rest.bytes().position(|byte| byte != b',' && !byte.is_ascii_whitespace())?;
            rest = &rest[start..];
            let leaf = |value: Self| (Token::Leaf(value), value.0.len());
            let (token, len) = match rest.as_bytes()[0] {
                b'[' => (Token::Open, 1),
                b']' => (Token::Close, 1),
                b'"' | b'{' => leaf(Self::leading(rest).expect("the syntax is sound")),
                _ => {
                    let end = rest.bytes().position(|byte| matches!(byte, b',' | b']'));
                    leaf(Self(rest[..end.unwrap_or(rest.len())].trim_ascii_end()))
                }
            };
            rest = &rest[len..];
            Some(token)
        })
    }

    /// Returns how many arrays open at the start of the value, and the text after their brackets.
    pub fn descend(self) -> (usize, &'a str) {
        let rest = self.0.trim_start_matches(|c: char| c == '[' || c.is_ascii_whitespace());
        (self.0[..self.0.len() - rest.len()].matches('[').count(), rest)
    }

    /// Returns the text after the opening bracket of an array or object.
    fn inside(self) -> &'a str {
        self.0[1..].trim_ascii_start()
    }

    pub fn boolean(self) -> Option<bool> {
        self.0.parse().ok()
    }

    pub fn string(self) -> Result<Option<Cow<'a, str>>> {
        if !self.is_string() {
            return Ok(None);
        }
        if !self.0.contains('\\') {
            return Ok(Some(self.0[1..self.0.len() - 1].into()));
        }
        // An unpaired surrogate is the only fault in a string that the syntax check lets through.
        let unpaired = |_| error!(InvalidArgument, "{self} has half of a surrogate pair");
        serde_json::from_str(self.0).map(Some).map_err(unpaired)
    }

    /// The bytes of a string, or of `{"b64": ...}`.
    pub fn bytes(self) -> Result<Option<Vec<u8>>> {
        let encoded = self.base64();
        let Some(text) = encoded.unwrap_or(self).string()? else { return Ok(None) };
        let mut bytes = text.into_owned().into_bytes();
        if encoded.is_none() {
            return Ok(Some(bytes));
        }
        // Many encoders wrap their lines.
        let decoded = BASE64.decode(&bytes).or_else(|_| {
            bytes.retain(|byte| !byte.is_ascii_whitespace());
            BASE64.decode(&bytes)
        });
        decoded.map(Some).map_err(|cause| {
            error!(InvalidArgument, "{self} is not base64 of the standard alphabet: {cause}")
        })
    }

    /// This quick test spares most objects a pass over their text.
    fn may_be_base64(self) -> bool {
        self.is_object() && self.inside().starts_with(r#""b64""#)
    }

    /// The string of an object whose only member is a string called `b64`.
    fn base64(self) -> Option<Self> {
        if !self.may_be_base64() {
            return None;
        }
        let (mut count, mut last) = (0, self);
        let note = |_, value| {
            (count, last) = (count + 1, value);
            Ok(())
        };
        self.members(note).ok()?;
        (count == 1 && last.is_string()).then_some(last)
    }

    /// Visits the elements of an array.
    pub fn elements(self, mut visit: impl FnMut(Self) -> Result<()>) -> Result<()> {
        if !self.is_array() {
            bail!(InvalidArgument, "expected an array, not {self}");
        }
        self.children(&mut |_, element| visit(element))
    }

    /// Visits the members of an object, in their order and with any that are repeated. Visiting
    /// checks the syntax too, and allows space around the object.
    pub fn members(self, mut visit: impl FnMut(Cow<'a, str>, Self) -> Result<()>) -> Result<()> {
        if !Self(self.0.trim_ascii_start()).is_object() {
            bail!(InvalidArgument, "expected an object, not {self}");
        }
        self.children(&mut |key, value| visit(key.string()?.unwrap_or_default(), value))
    }

    fn children(self, visit: &mut dyn FnMut(Self, Self) -> Result<()>) -> Result<()> {
        let (mut reader, mut failure) = (Deserializer::from_str(self.0), None);
        let read = reader.deserialize_any(ChildVisitor { visit, failure: &mut failure });
        read.and_then(|()| reader.end()).map_err(|cause| failure.unwrap_or_else(|| not_json(cause)))
    }
}

fn not_json(cause: serde_json::Error) -> Error {
    error!(InvalidArgument, "not valid JSON: {cause}")
}

impl<'de> Deserialize<'de> for RawJson<'de> {
    #[inline]
    fn deserialize<D: de::Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
        <&RawValue>::deserialize(reader).map(|value| Self(value.get()))
    }
}

/// Shows the start of the value on one line, for an error message.
impl fmt::Display for RawJson<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 40;
        let text = NonFinite::of_placeholder(self.0).map_or(self.0, |word| word.name);
        let mut characters = text.chars().filter(|c| !c.is_control());
        let start = String::from_iter(characters.by_ref().take(SHOWN));
        write!(f, "{start}{}", characters.next().map_or("", |_| "..."))
    }
}

/// A serde visitor that passes on each key and value. An array's keys are empty.
struct ChildVisitor<'v, 'a> {
    visit: &'v mut dyn FnMut(RawJson<'a>, RawJson<'a>) -> Result<()>,
    /// Carries an error of ours past serde, which would keep only its text.
    failure: &'v mut Option<Error>,
}

impl<'a> ChildVisitor<'_, 'a> {
    fn visit_child<E: de::Error>(&mut self, key: RawJson<'a>, value: RawJson<'a>) -> Result<(), E> {
        (self.visit)(key, value).map_err(|error| E::custom(self.failure.insert(error)))
    }
}

impl<'a> Visitor<'a> for ChildVisitor<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array or an object")
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut array: A) -> Result<(), A::Error> {
        while let Some(element) = array.next_element()? {
            self.visit_child(RawJson(""), element)?;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut object: A) -> Result<(), A::Error> {
        while let Some((key, value)) = object.next_entry()? {
            self.visit_child(key, value)?;
        }
        Ok(())
    }
}
