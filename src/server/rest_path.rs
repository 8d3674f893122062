//! The paths of the REST API: `/v1/models/NAME[/versions/N|/labels/LABEL][:VERB|/metadata]`.

use http::Method;
use percent_encoding::percent_decode_str;

use crate::repository::Version;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Predict,
    Classify,
    Regress,
    Status,
    Metadata,
}

impl Action {
    pub fn name(self) -> &'static str {
        match self {
            Self::Predict => "predict",
            Self::Classify => "classify",
            Self::Regress => "regress",
            Self::Status => "status",
            Self::Metadata => "metadata",
        }
    }
}

#[derive(Debug, PartialEq)]
pub struct RestPath {
    pub model: String,
    pub version: Version,
    pub action: Action,
}

impl RestPath {
    /// As in TensorFlow Serving, the fixed words may be in any case.
    pub fn parse(method: &Method, path: &str) -> Option<Self> {
        let is = |part: &str, word: &str| part.eq_ignore_ascii_case(word);
        let decode = |part| Some(percent_decode_str(part).decode_utf8().ok()?.into_owned());
        let (path, verb) =
            path.split_once(':').map_or((path, None), |(path, verb)| (path, Some(verb)));
        let parts = smallvec::SmallVec::<[_; 8]>::from_iter(path.splitn(8, '/'));
        let ["", v1, models, model, ref rest @ ..] = parts[..] else { return None };
        let (version, rest) = match *rest {
            [kind, number, ref rest @ ..] if is(kind, "versions") => {
                (Version::Number(number.parse().ok()?), rest)
            }
            [kind, label, ref rest @ ..] if is(kind, "labels") => {
                (Version::Label(decode(label)?), rest)
            }
            _ => (Version::Latest, rest),
        };
        let is_read = method == Method::GET || method == Method::HEAD;
        let action = match (verb, rest) {
            (Some(verb), []) if method == Method::POST => {
                [Action::Predict, Action::Classify, Action::Regress]
                    .into_iter()
                    .find(|it| is(verb, it.name()))?
            }
            (None, []) if is_read => Action::Status,
            (None, [last]) if is_read && is(last, "metadata") => Action::Metadata,
            _ => return None,
        };
        let is_valid = is(v1, "v1") && is(models, "models") && !model.is_empty();
        is_valid.then_some(Self { model: decode(model)?, version, action })
    }
}
