//! JSON as other tools write it: Python's bare `NaN`, and TensorFlow Serving's requests.

use std::collections::BTreeMap;

use serde_json::Value;

/// Puts `NaN`, `Infinity` and `-Infinity` in quotes, which JSON needs and Python leaves out.
pub fn quote_bare_numbers(mut text: &[u8]) -> Vec<u8> {
    let (mut quoted, mut in_string) = (Vec::with_capacity(text.len()), false);
    while let Some(&first) = text.first() {
        let words = [&b"NaN"[..], b"Infinity", b"-Infinity"];
        let bare = words.into_iter().find(|word| !in_string && text.starts_with(word));
        let len = bare.map_or(1 + usize::from(first == b'\\'), <[u8]>::len).min(text.len());
        let quote = bare.map(|_| b'"');
        quoted.extend(quote.iter().chain(&text[..len]).chain(&quote));
        (in_string, text) = (in_string ^ (first == b'"'), &text[len..]);
    }
    quoted
}

/// Whether an object with these keys is a predict request, rather than the inputs themselves.
pub fn is_request(keys: &[&str], is_input: impl Fn(&str) -> bool) -> bool {
    let fields = Vec::from_iter(keys.iter().copied().filter(|&key| key != "signature_name"));
    matches!(fields[..], [field @ ("instances" | "inputs")] if !is_input(field))
}

/// The inputs of a predict request. One without a name is for a function's only input.
pub fn request_inputs(
    fields: impl Iterator<Item = (String, Value)>,
) -> Result<Vec<(Option<String>, Value)>, String> {
    let mut fields = BTreeMap::from_iter(fields);
    let named = |(name, value)| (Some(name), value);
    match (fields.remove("inputs"), fields.remove("instances").unwrap_or_default()) {
        (Some(Value::Object(columns)), _) => Ok(columns.into_iter().map(named).collect()),
        (None, Value::Array(rows)) if rows.first().is_some_and(Value::is_object) => {
            let (count, mut columns) = (rows.len(), BTreeMap::<_, Vec<_>>::new());
            for row in rows {
                let Value::Object(row) = row else {
                    return Err("every instance must be an object, as the first is".to_owned());
                };
                row.into_iter()
                    .for_each(|(name, value)| columns.entry(name).or_default().push(value));
            }
            match columns.iter().find(|(_, column)| column.len() < count) {
                Some((name, _)) => Err(format!("only some of the instances have {name:?}")),
                None => Ok(columns
                    .into_iter()
                    .map(|(name, column)| named((name, column.into())))
                    .collect()),
            }
        }
        (Some(only), _) | (None, only) => Ok(vec![(None, only)]),
    }
}
