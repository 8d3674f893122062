//! From a classify or regress request's features to serialized `tf.Example`s.

use std::borrow::Cow;
use std::collections::HashSet;

use prost::Message;

use super::number;
use super::raw::RawJson;
use crate::error::{Result, bail, ensure};
use crate::proto::{
    BytesList, Example, Feature, FeatureEntry, FeatureKind, FeatureMap, FloatList, Int64List,
    prepend_context,
};
use crate::tensor::Tensor;

type Names<'a> = HashSet<Cow<'a, str>>;

/// Returns a string vector with each example serialized.
pub fn read(examples: RawJson<'_>, context: Option<RawJson<'_>>) -> Result<Tensor> {
    let context = context.map(|context| serialize(context, &Names::new())).transpose();
    let (context, shared) = context.map_err(|it| it.about(r#""context""#))?.unwrap_or_default();

    ensure!(examples.is_array(), r#""examples" must be an array of objects, not {examples}"#);
    let mut serialized = Vec::new();
    examples.elements(|example| {
        let locate = format_args!("example {}", serialized.len());
        let (bytes, _) = serialize(example, &shared).map_err(|error| error.about(locate))?;
        serialized.push(bytes);
        Ok(())
    })?;

    ensure!(!serialized.is_empty(), r#""examples" is empty"#);
    prepend_context(&context, &mut serialized)?;
    Ok(serialized.into())
}

/// Returns a serialized `Example`, and the names of its features.
fn serialize<'a>(features: RawJson<'a>, shared: &Names<'_>) -> Result<(Vec<u8>, Names<'a>)> {
    let (mut entries, mut names) = (Vec::new(), Names::new());
    features.members(|name, values| {
        ensure!(!shared.contains(&*name), r#"feature {name:?} is in the "context" too"#);
        ensure!(!names.contains(&name), "feature {name:?} is given twice");
        let feature = feature(values).map_err(|it| it.about(format_args!("feature {name:?}")))?;
        let (key, value) = (name.as_bytes().to_vec().into(), feature.encode_to_vec().into());
        entries.push(FeatureEntry { key, value });
        names.insert(name);
        Ok(())
    })?;
    let features = (!entries.is_empty()).then_some(FeatureMap { entries });
    Ok((Example { features }.encode_to_vec(), names))
}

/// Reads a feature, whose kind follows from how its first value is spelled. An empty list has no
/// kind.
fn feature(values: RawJson<'_>) -> Result<Feature> {
    let (mut kind, mut index) = (None, 0);
    let mut add = |value| {
        let own = kind_of(value)?;
        let list = kind.get_or_insert_with(|| own.clone());
        ensure!(
            std::mem::discriminant(list) == std::mem::discriminant(&own),
            "element {index} is {value}, but those before it are {}",
            describe(list)
        );
        match list {
            FeatureKind::Strings(list) => list.value.extend(value.bytes()?),
            FeatureKind::Floats(list) => list.value.push(number::read(index, value)?),
            FeatureKind::Integers(list) => list.value.push(match value.boolean() {
                Some(flag) => flag.into(),
                None => number::read(index, value)?,
            }),
        }
        index += 1;
        Ok(())
    };
    if values.is_array() { values.elements(add) } else { add(values) }?;
    Ok(Feature { kind })
}

/// Returns an empty list of the kind that a value belongs in.
fn kind_of(value: RawJson<'_>) -> Result<FeatureKind> {
    Ok(if number::is_integer(value) || value.boolean().is_some() {
        FeatureKind::Integers(Int64List::default())
    } else if value.is_number() {
        FeatureKind::Floats(FloatList::default())
    } else if value.is_string() || (value.is_object() && !value.is_record()) {
        FeatureKind::Strings(BytesList::default())
    } else {
        bail!(InvalidArgument, r#"{value} is not a number, a boolean, a string or {{"b64": ...}}"#)
    })
}

fn describe(kind: &FeatureKind) -> &'static str {
    match kind {
        FeatureKind::Strings(_) => "strings",
        FeatureKind::Floats(_) => "floats, which are written like 1.0",
        FeatureKind::Integers(_) => "integers; write every float with a point, like 1.0",
    }
}
