//! A request's outermost object: which signature it is for, and where its inputs are.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use super::form::RequestForm;
use super::raw::RawJson;
use super::spelling;
use crate::error::{Result, bail, choices, ensure};
use crate::runtime::{TensorSpec, position};
use crate::tensor::Tensor;

const SIGNATURE_NAME: &str = "signature_name";
const INSTANCES: &str = "instances";
const INPUTS: &str = "inputs";
const EXAMPLES: &str = "examples";
const CONTEXT: &str = "context";

/// A request that is valid JSON, in any of [the forms](super#requests). The request borrows the
/// text.
///
/// JSON has no dtypes, so the inputs are read in a second step, once the signature is known.
pub struct Request<'a> {
    text: Cow<'a, str>,
    /// Where each member's value is in the text, or `None` if the text is not an object.
    members: Option<Vec<(Box<str>, Range<usize>)>>,
    /// The `signature_name`, if it is a string. The string may be empty.
    signature_name: Option<String>,
}

impl<'a> Request<'a> {
    /// Checks the syntax, and finds the signature's name.
    pub fn parse(text: &'a [u8]) -> Result<Self> {
        let text = spelling::standardize(text)?;
        if !text.trim_ascii_start().starts_with('{') {
            RawJson::parse(&text)?;
            return Ok(Self { text, members: None, signature_name: None });
        }
        let mut members = Vec::new();
        RawJson(&text).members(|key, RawJson(value)| {
            let start = value.as_ptr().addr() - text.as_ptr().addr();
            members.push((key.into(), start..start + value.len()));
            Ok(())
        })?;
        let mut request = Self { text, members: Some(members), signature_name: None };
        if let Some(name) = request.get(SIGNATURE_NAME)? {
            request.signature_name = name.string()?.map(Cow::into_owned);
        }
        Ok(request)
    }

    /// The signature that the request asks for, or `None` for the default signature.
    pub fn signature_name(&self) -> Option<&str> {
        self.signature_name.as_deref().filter(|name| !name.is_empty())
    }

    /// Reads the inputs of a function that takes `specs`, with the dtypes that the specs give.
    ///
    /// A name that is not among the specs, or a value that its dtype cannot hold, is
    /// [`InvalidArgument`](crate::Code::InvalidArgument). Shapes and missing inputs are left for
    /// the call to check.
    pub fn inputs(&self, specs: &[TensorSpec]) -> Result<Vec<(String, Tensor)>> {
        self.form(Some(specs))?.read(specs)
    }

    /// The names that the request gives to its inputs, for when the names choose the function, as
    /// with [`Model::subgraph`](crate::Model::subgraph). The result is `None` for one input without
    /// a name.
    ///
    /// With no specs to go by, any key whose value could be a tensor counts as a name, even `inputs`.
    pub fn input_names(&self) -> Result<Option<Vec<String>>> {
        self.form(None)?.names()
    }

    /// Whether the inputs are under `instances`, which TensorFlow Serving answers row by row.
    #[cfg(feature = "server")]
    pub(crate) fn has_instances(&self) -> bool {
        self.members().any(|(key, _)| key == INSTANCES)
    }

    #[cfg(feature = "server")]
    pub(crate) fn has_examples(&self) -> bool {
        self.members().any(|(key, _)| key == EXAMPLES)
    }

    fn members(&self) -> impl Iterator<Item = (&str, RawJson<'_>)> {
        self.members.iter().flatten().map(|(key, at)| (&**key, RawJson(&self.text[at.clone()])))
    }

    fn get(&self, key: &str) -> Result<Option<RawJson<'_>>> {
        let mut values = self.members().filter(|member| member.0 == key).map(|member| member.1);
        let first = values.next();
        ensure!(values.next().is_none(), "{key:?} is given twice");
        Ok(first)
    }

    /// Works out the request's form. Without specs, any name may be an input's.
    fn form(&self, specs: Option<&[TensorSpec]>) -> Result<RequestForm<'_>> {
        let is_declared = |key: &str| specs.is_some_and(|specs| position(specs, key).is_some());
        let may_be_input = |key: &str| specs.is_none() || is_declared(key);
        let whole = RawJson(self.text.trim_ascii());
        if self.members.is_none() || (!whole.is_record() && !is_declared("b64")) {
            return Ok(RequestForm::Bare(whole));
        }

        let mut payloads = Vec::new();
        for key in [INSTANCES, INPUTS, EXAMPLES] {
            let Some(value) = self.get(key)? else { continue };
            let is_tensor = !value.is_record() && !value.is_array_of_records();
            // If the signature has only one input, both readings give the same tensor, and there is
            // no other input to misspell.
            let is_alone = key != EXAMPLES && specs.is_some_and(|specs| specs.len() == 1);
            if !(is_tensor && may_be_input(key)) || is_alone {
                payloads.push((key, value));
            }
        }
        if let (Some(name), None) = (self.get(SIGNATURE_NAME)?, &self.signature_name) {
            let is_input = payloads.is_empty() && may_be_input(SIGNATURE_NAME);
            ensure!(is_input, "{SIGNATURE_NAME:?} must be a string, not {name}");
        }

        match payloads[..] {
            [] if self.signature_name.is_none() => Ok(RequestForm::Plain(self.members().collect())),
            [] if is_declared(SIGNATURE_NAME) => bail!(
                InvalidArgument,
                "{SIGNATURE_NAME:?} could name the signature or be the input of that name; \
                 put the inputs in an object under {INPUTS:?}"
            ),
            // A request for a signature without inputs may have extra keys, as any other may.
            [] if specs.is_some_and(<[_]>::is_empty) => Ok(RequestForm::Plain(Vec::new())),
            [] => {
                Ok(RequestForm::Plain(self.members().filter(|it| it.0 != SIGNATURE_NAME).collect()))
            }
            [(key, value)] => self.payload(key, value, specs.unwrap_or_default()),
            [(one, _), (other, _), ..] => {
                bail!(InvalidArgument, "the request has both {one:?} and {other:?}; give only one")
            }
        }
    }

    /// Returns the form of a TensorFlow Serving request, which has its inputs under `key`.
    fn payload<'s>(
        &'s self,
        key: &str,
        value: RawJson<'s>,
        specs: &[TensorSpec],
    ) -> Result<RequestForm<'s>> {
        // Extra keys are ignored, but not one that looks like an input.
        let is_own =
            |name| name == key || name == SIGNATURE_NAME || (name, key) == (CONTEXT, EXAMPLES);
        let mut names = self.members().map(|member| member.0);
        if let Some(stray) = names.find(|&name| !is_own(name) && position(specs, name).is_some()) {
            bail!(
                InvalidArgument,
                "input {stray:?} is outside {key:?}, which should hold all of the inputs: {}",
                choices(specs.iter().map(TensorSpec::name))
            );
        }
        Ok(match key {
            EXAMPLES => RequestForm::Examples { examples: value, context: self.get(CONTEXT)? },
            INPUTS if value.is_record() => RequestForm::Columns(value),
            INPUTS if value.is_array_of_records() => {
                bail!(InvalidArgument, "an array of objects goes under {INSTANCES:?}, not {key:?}")
            }
            INSTANCES if value.is_record() => {
                bail!(InvalidArgument, "an object of inputs goes under {INPUTS:?}, not {key:?}")
            }
            INSTANCES if value.is_array_of_records() => RequestForm::Rows(value),
            INSTANCES
                if value.is_empty_array()
                    && !specs.is_empty()
                    && position(specs, key).is_none() =>
            {
                bail!(
                    InvalidArgument,
                    "{key:?} is empty; give inputs without rows under {INPUTS:?}"
                )
            }
            _ => RequestForm::Bare(value),
        })
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("signature_name", &self.signature_name())
            .finish_non_exhaustive()
    }
}
