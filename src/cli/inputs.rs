//! The files of `--inputs` and `--expect`.

use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use tensorcast::{Code, DType, Error, Result, SignatureInfo, Tensor, TensorSpec, json, npy};

use crate::files::{has_extension, in_file, io_error};

pub type NamedTensors = Vec<(String, Tensor)>;

/// An input file's bytes. The default stands for no file.
#[derive(Default)]
pub struct InputFile {
    path: PathBuf,
    contents: Contents<Vec<u8>>,
}

/// The contents of an input file. The inputs' dtypes are settled once the function is known.
pub struct Inputs<'a> {
    path: &'a Path,
    contents: Contents<json::Request<'a>>,
}

enum Contents<Json> {
    Npz(NamedTensors),
    Npy(Tensor),
    Json(Json),
}

impl<Json> Default for Contents<Json> {
    fn default() -> Self {
        Self::Npz(Vec::new())
    }
}

impl InputFile {
    /// Reads a file. The format is detected from the contents as well as the name, so that a pipe
    /// works too.
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).map_err(|cause| io_error(path, cause))?;
        let contents = if bytes.starts_with(b"PK") || has_extension(path, "npz") {
            npy::read_npz(Cursor::new(bytes)).map(Contents::Npz)
        } else if bytes.starts_with(b"\x93NUMPY") || has_extension(path, "npy") {
            npy::read_npy(&bytes[..]).map(Contents::Npy)
        } else {
            Ok(Contents::Json(bytes))
        };
        Ok(Self { path: path.to_owned(), contents: contents.map_err(|it| in_file(path, it))? })
    }

    /// Reads the file as some of a function's outputs. JSON may also be a reply of TensorFlow Serving.
    pub fn into_outputs(mut self, signature: &SignatureInfo) -> Result<NamedTensors> {
        let specs = signature.outputs();
        let find = |name: &str| {
            let bare = |name: &'_ str| name.strip_suffix(":0").unwrap_or(name).to_owned();
            specs.iter().find(|spec| bare(spec.name()) == bare(name))
        };
        let names = Vec::from_iter(specs.iter().map(TensorSpec::name));
        let refuse = |cause: &str| {
            Error::new(Code::InvalidArgument, format!("{cause}; the outputs are {names:?}"))
        };
        // A reply has the form of a request, under another key.
        if let Contents::Json(text) = &mut self.contents {
            for (key, request) in [("outputs", "inputs"), ("predictions", "instances")] {
                let (whole, quoted) = (String::from_utf8_lossy(text), format!("{key:?}"));
                let first = whole
                    .trim_start_matches(|it: char| it.is_whitespace() || "\u{feff}{".contains(it));
                if first.starts_with(&quoted) && find(key).is_none() {
                    *text = whole.replacen(&quoted, &format!("{request:?}"), 1).into();
                }
            }
        }
        let arrays = match (self.parse()?.contents, specs) {
            (Contents::Npz(arrays), _) => Ok(arrays),
            (Contents::Npy(array), [only]) => Ok(vec![(only.name().to_owned(), array)]),
            (Contents::Npy(_), _) => Err(refuse("it holds one array without a name")),
            (Contents::Json(request), _) => {
                let is_form = |name: &str| matches!(name, "inputs" | "instances");
                let given = request.input_names().ok().flatten().unwrap_or_default();
                match given.iter().find(|name| find(name).is_none() && !is_form(name)) {
                    Some(name) => Err(refuse(&format!("there is no output {name:?}"))),
                    None => request.inputs(specs),
                }
            }
        };
        let known = |(name, array): (String, _)| match find(&name) {
            Some(spec) => Ok((spec.name().to_owned(), array)),
            None => Err(refuse(&format!("there is no output {name:?}"))),
        };
        let arrays = arrays.and_then(|arrays| match arrays.is_empty() {
            true => Err(refuse("it holds no array")),
            false => arrays.into_iter().map(known).collect(),
        });
        arrays.map_err(|error| in_file(&self.path, error))
    }

    pub fn parse(&self) -> Result<Inputs<'_>> {
        let contents = match &self.contents {
            Contents::Npz(arrays) => Contents::Npz(arrays.clone()),
            Contents::Npy(array) => Contents::Npy(array.clone()),
            Contents::Json(text) => {
                Contents::Json(json::Request::parse(text).map_err(|it| in_file(&self.path, it))?)
            }
        };
        Ok(Inputs { path: &self.path, contents })
    }
}

impl Inputs<'_> {
    pub fn signature_name(&self) -> Option<&str> {
        let Contents::Json(request) = &self.contents else { return None };
        request.signature_name()
    }

    /// Returns the inputs' names, or `None` if the file holds a bare array.
    pub fn names(&self) -> Result<Option<Vec<String>>> {
        match &self.contents {
            Contents::Npz(arrays) => Ok(Some(arrays.iter().map(|it| it.0.clone()).collect())),
            Contents::Npy(_) => Ok(None),
            Contents::Json(request) => request.input_names().map_err(|error| self.locate(error)),
        }
    }

    pub fn tensors(&self, signature: &SignatureInfo) -> Result<NamedTensors> {
        let convert = |name: &str, array| match narrowed(array, signature.input(name)) {
            Ok(tensor) => Ok((name.to_owned(), tensor)),
            Err(it) => Err(Error::new(it.code(), format!("input {name:?}: {}", it.message()))),
        };
        let tensors = match (&self.contents, signature.inputs()) {
            (Contents::Json(request), specs) => request.inputs(specs),
            (Contents::Npz(arrays), _) => arrays.iter().map(|it| convert(&it.0, &it.1)).collect(),
            (Contents::Npy(array), [only]) => convert(only.name(), array).map(|it| vec![it]),
            (Contents::Npy(_), specs) => {
                let names = Vec::from_iter(specs.iter().map(TensorSpec::name));
                let cause = format!(
                    "it holds one array without a name, but the inputs are {names:?}; use .npz or JSON"
                );
                Err(Error::new(Code::InvalidArgument, cause))
            }
        };
        tensors.map_err(|error| self.locate(error))
    }

    /// Says where the name came from, if the error is that the file's signature is missing.
    pub fn blame(&self, error: Error) -> Error {
        let is_named = |name| error.message().contains(&format!("{name:?}"));
        if error.code() != Code::NotFound || !self.signature_name().is_some_and(is_named) {
            return error;
        }
        self.locate(Error::new(error.code(), format!(r#""signature_name": {}"#, error.message())))
    }

    /// Names the file in an error.
    pub fn locate(&self, error: Error) -> Error {
        in_file(self.path, error)
    }
}

/// Narrows an array to the declared dtype, since numpy makes its widest arrays unless it is told
/// otherwise, and it has no `bfloat16`. Any other dtype was chosen on purpose, so it is left for
/// the call to check.
fn narrowed(array: &Tensor, spec: Option<&TensorSpec>) -> Result<Tensor> {
    let from = array.dtype();
    let is_converted = |to: &DType| match from {
        DType::F64 => to.is_float(),
        DType::I64 => to.is_integer() || to.is_float(),
        DType::Complex128 => to.is_complex(),
        _ => from.is_float() && *to == DType::BF16,
    };
    array.checked_cast(spec.and_then(TensorSpec::dtype).filter(is_converted).unwrap_or(from))
}
