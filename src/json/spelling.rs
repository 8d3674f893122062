//! JSON as other tools write it: with a byte order mark, or with Python's bare `NaN`.

use std::borrow::Cow;

use crate::error::{Result, ensure, error};

/// A word that JSON lacks, and the number that stands in for it.
pub struct NonFinite {
    pub name: &'static str,
    /// A number as long as the name, so that errors have the right column. A string would not do,
    /// since `NaN` and `"NaN"` must stay apart.
    placeholder: &'static str,
    pub value: f64,
}

static WORDS: [NonFinite; 6] = [
    NonFinite { name: "NaN", placeholder: "0E0", value: f64::NAN },
    NonFinite { name: "-NaN", placeholder: "-0E0", value: f64::NAN },
    NonFinite { name: "Inf", placeholder: "1E0", value: f64::INFINITY },
    NonFinite { name: "-Inf", placeholder: "-1E0", value: f64::NEG_INFINITY },
    NonFinite { name: "Infinity", placeholder: "1E000000", value: f64::INFINITY },
    NonFinite { name: "-Infinity", placeholder: "-1E000000", value: f64::NEG_INFINITY },
];

impl NonFinite {
    pub fn named(name: &str) -> Option<&'static Self> {
        WORDS.iter().find(|word| word.name == name)
    }

    /// Returns the word that was written where [`standardize`] has left this token.
    #[inline]
    pub fn of_placeholder(token: &str) -> Option<&'static Self> {
        // Nearly every number is ruled out at a glance.
        let ([_, b'E', ..] | [_, _, b'E', ..]) = token.as_bytes() else { return None };
        WORDS.iter().find(|word| word.placeholder == token)
    }
}

/// Returns the text as standard JSON. The text is copied only if it has a bare [`NonFinite`] word.
pub fn standardize(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let is_wide = matches!(bytes, [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, ..] | [_, 0, ..]);
    ensure!(!is_wide, "the text is UTF-16 or UTF-32; save it as UTF-8");
    let text = str::from_utf8(bytes).map_err(|cause| {
        let at = cause.valid_up_to();
        error!(
            InvalidArgument,
            r#"byte {at} is not UTF-8; save the text as UTF-8, with binary data as {{"b64": ...}}"#
        )
    })?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let mut standard = Cow::Borrowed(text);
    // A search is many times as fast as a walk through the tokens.
    if ["NaN", "Inf", "E0"].iter().any(|part| text.contains(part)) {
        for (start, token) in bare_tokens(text) {
            let place = start..start + token.len();
            if let Some(word) = NonFinite::named(token) {
                standard.to_mut().replace_range(place, word.placeholder);
            } else if NonFinite::of_placeholder(token).is_some() {
                // A real number that is spelled like a placeholder is changed to lower case, which
                // no placeholder uses.
                standard.to_mut().replace_range(place, &token.to_lowercase());
            }
        }
    }
    Ok(standard)
}

/// The numbers and words outside strings, each with its offset.
fn bare_tokens(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let is_part = |byte: &&u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.');
    let (bytes, mut at, mut in_string) = (text.as_bytes(), 0, false);
    std::iter::from_fn(move || {
        loop {
            match bytes.get(at)? {
                b'"' => in_string = !in_string,
                b'\\' => at += 1,
                byte if !in_string && is_part(&byte) => break,
                _ => {}
            }
            at += 1;
        }
        let start = at;
        at += bytes[start..].iter().take_while(is_part).count();
        Some((start, &text[start..at]))
    })
}
