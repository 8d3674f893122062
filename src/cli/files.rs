//! Input and output files.

use std::fmt::Display;
use std::fs;
use std::io::{self, BufWriter, Cursor, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;
use tensorcast::{Code, Error, Outputs, Result, Tensor, TensorSpec, npy};

use crate::json;

fn in_file(path: &Path, code: Code, cause: impl Display) -> Error {
    Error::new(code, format!("{}: {cause}", path.display()))
}

fn io_error(path: &Path, cause: io::Error) -> Error {
    let code = match cause.kind() {
        io::ErrorKind::NotFound => Code::NotFound,
        io::ErrorKind::PermissionDenied => Code::PermissionDenied,
        _ => Code::Unknown,
    };
    in_file(path, code, cause)
}

/// The contents of an input file. JSON has no dtypes, so it is converted once the function is
/// known.
#[derive(Default)]
pub struct Inputs {
    path: PathBuf,
    /// A bare array has no name.
    values: Vec<(Option<String>, Input)>,
}

enum Input {
    Array(Tensor),
    Json(Value),
}

impl Inputs {
    /// Goes by the contents rather than the name, so that a pipe works too.
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).map_err(|cause| io_error(path, cause))?;
        let values = if bytes.starts_with(b"PK") || has_extension(path, "npz") {
            npy::read_npz(Cursor::new(bytes)).map(|arrays| {
                arrays.into_iter().map(|(name, array)| (Some(name), Input::Array(array))).collect()
            })
        } else if bytes.starts_with(b"\x93NUMPY") || has_extension(path, "npy") {
            npy::read_npy(&bytes[..]).map(|array| vec![(None, Input::Array(array))])
        } else {
            json::parse(&bytes).map(|values| {
                values.into_iter().map(|(name, value)| (name, Input::Json(value))).collect()
            })
        };
        Ok(Self {
            path: path.to_owned(),
            values: values.map_err(|error| in_file(path, error.code(), error.message()))?,
        })
    }

    /// `None` if the file holds a bare array.
    pub fn names(&self) -> Option<Vec<&str>> {
        self.values.iter().map(|(name, _)| name.as_deref()).collect()
    }

    pub fn into_tensors(self, specs: &[TensorSpec]) -> Result<Vec<(String, Tensor)>> {
        let invalid = |cause: String| in_file(&self.path, Code::InvalidArgument, cause);
        let convert = |(name, input): (Option<String>, Input)| {
            let name = match (name, specs) {
                (Some(name), _) => name,
                (None, [only]) => only.name().to_owned(),
                (None, _) => {
                    let names: Vec<_> = specs.iter().map(TensorSpec::name).collect();
                    return Err(invalid(format!(
                        "it holds one array without a name, but the inputs \
                         are {names:?}; use .npz or a JSON object"
                    )));
                }
            };
            let spec = specs
                .iter()
                .find(|spec| spec.name() == name || spec.name().strip_suffix(":0") == Some(&name));
            let tensor = match input {
                Input::Array(tensor) => tensor,
                // An unknown name is reported by the call, with the names that are known.
                Input::Json(_) if spec.is_none() => Tensor::default(),
                Input::Json(value) => json::to_tensor(&value, spec)
                    .map_err(|cause| invalid(format!("input {name:?}: {cause}")))?,
            };
            Ok((name, tensor))
        };
        self.values.into_iter().map(convert).collect()
    }
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

/// Where the results go, and in which format.
#[derive(Clone)]
pub struct OutputFile {
    path: PathBuf,
    format: Format,
}

#[derive(Clone, Copy)]
enum Format {
    Npz,
    Npy,
    Json,
}

impl OutputFile {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let (path, formats) = (
            PathBuf::from(text),
            [("npz", Format::Npz), ("npy", Format::Npy), ("json", Format::Json)],
        );
        let (_, format) = formats
            .into_iter()
            .find(|(extension, _)| has_extension(&path, extension))
            .ok_or("the name must end in .npz, .npy or .json")?;
        Ok(Self { path, format })
    }

    /// Writes beside the destination and then renames, so that the file is whole or untouched.
    pub fn write(&self, outputs: &Outputs) -> Result<()> {
        write_whole(&self.path, |mut writer| {
            match (self.format, &outputs.iter().collect::<Vec<_>>()[..]) {
                (Format::Npz, _) => npy::write_npz(&mut writer, outputs.iter()),
                (Format::Npy, [(_, only)]) => npy::write_npy(&mut writer, only),
                (Format::Npy, all) => Err(Error::new(
                    Code::InvalidArgument,
                    format!(".npy holds one array, but there are {} outputs; use .npz", all.len()),
                )),
                (Format::Json, _) => {
                    json::from_outputs(outputs).and_then(|value| write_json(writer, &value))
                }
            }
        })
    }
}

/// Writes a file whole or not at all.
pub fn write_whole(
    named: &Path,
    write: impl FnOnce(&mut BufWriter<&fs::File>) -> Result<()>,
) -> Result<()> {
    // Renaming onto a link would replace the link rather than the file that it names.
    let path = named.canonicalize().unwrap_or_else(|_| named.to_owned());
    let failed = |cause| io_error(named, cause);
    // A pipe or a terminal is written to rather than replaced, and so is whatever file the shell has
    // put behind /dev/stdout.
    let is_stream =
        ["/dev/stdout", "/dev/stderr", "/dev/fd"].iter().any(|stream| named.starts_with(stream))
            || named.metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir());
    let fill = |file: &fs::File| {
        let mut writer = BufWriter::new(file);
        write(&mut writer).map_err(|error| in_file(named, error.code(), error.message()))?;
        writer.flush().map_err(failed)
    };
    if is_stream {
        return fill(&fs::File::options().append(true).open(named).map_err(failed)?);
    }
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // Made by `create_new` rather than by the builder, so that it gets the usual permissions.
    let temporary = tempfile::Builder::new()
        .prefix(".tensorcast-")
        .make_in(folder, |path| fs::File::create_new(path))
        .map_err(failed)?;
    fill(temporary.as_file())?;
    temporary.as_file().sync_all().map_err(failed)?;
    temporary.persist(path).map(drop).map_err(|failure| failed(failure.error))
}

pub fn write_json(writer: &mut impl Write, value: &serde_json::Value) -> Result<()> {
    writeln!(writer, "{value}").map_err(|cause| Error::new(Code::Unknown, cause.to_string()))
}
