//! Input and output files.

use std::fmt::Display;
use std::fs;
use std::io::{self, BufWriter, Cursor, Write};
use std::path::{Path, PathBuf};

use tensorcast::{Code, DType, Error, Outputs, Result, Tensor, TensorSpec, json, npy};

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

/// The contents of an input file. Their dtypes are settled once the function is known.
#[derive(Clone, Default)]
pub struct Inputs {
    path: PathBuf,
    contents: Contents,
}

#[derive(Clone, Default)]
enum Contents {
    #[default]
    Nothing,
    Npz(Vec<(String, Tensor)>),
    Npy(Tensor),
    Json(Vec<u8>),
}

impl Inputs {
    /// Goes by the contents rather than the name, so that a pipe works too.
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).map_err(|cause| io_error(path, cause))?;
        let contents = if bytes.starts_with(b"PK") || has_extension(path, "npz") {
            npy::read_npz(Cursor::new(bytes)).map(Contents::Npz)
        } else if bytes.starts_with(b"\x93NUMPY") || has_extension(path, "npy") {
            npy::read_npy(&bytes[..]).map(Contents::Npy)
        } else {
            Ok(Contents::Json(bytes))
        };
        let contents = contents.map_err(|error| in_file(path, error.code(), error.message()))?;
        Ok(Self { path: path.to_owned(), contents })
    }

    /// `None` if the file holds a bare array.
    pub fn names(&self) -> Result<Option<Vec<String>>> {
        let names = |named: &[(String, Tensor)]| named.iter().map(|it| it.0.clone()).collect();
        Ok(match &self.contents {
            Contents::Nothing => Some(Vec::new()),
            Contents::Npz(arrays) => Some(names(arrays)),
            Contents::Json(text) if text.contains(&b'{') => {
                match serde_json::from_slice::<serde_json::Map<_, _>>(text) {
                    Ok(object) => Some(object.into_iter().map(|(name, _)| name).collect()),
                    // It may be in a spelling that only our own reader takes.
                    Err(_) => Some(names(&self.clone().into_tensors(&[])?)),
                }
            }
            Contents::Npy(_) | Contents::Json(_) => None,
        })
    }

    pub fn into_tensors(self, specs: &[TensorSpec]) -> Result<Vec<(String, Tensor)>> {
        let invalid = |cause: String| in_file(&self.path, Code::InvalidArgument, cause);
        let convert = |(name, array): (String, Tensor)| {
            let spec = specs
                .iter()
                .find(|spec| spec.name() == name || spec.name().strip_suffix(":0") == Some(&name));
            let array =
                narrowed(array, spec).map_err(|it| invalid(format!("input {name:?}: {it}")));
            Ok((name, array?))
        };
        match (self.contents, specs) {
            (Contents::Nothing, _) => Ok(Vec::new()),
            (Contents::Npz(arrays), _) => arrays.into_iter().map(convert).collect(),
            (Contents::Npy(array), [only]) => Ok(vec![convert((only.name().to_owned(), array))?]),
            (Contents::Npy(_), _) => {
                let names: Vec<_> = specs.iter().map(TensorSpec::name).collect();
                Err(invalid(format!(
                    "it holds one array without a name, but the inputs are {names:?}; use .npz or JSON"
                )))
            }
            (Contents::Json(text), _) => {
                json::read_inputs(&text, specs).map_err(|error| invalid(error.message().to_owned()))
            }
        }
    }
}

/// numpy makes 64-bit arrays unless it is told otherwise. Values that do not fit are refused.
fn narrowed(array: Tensor, spec: Option<&TensorSpec>) -> Result<Tensor, String> {
    let (dtype, too_large) = match (
        array.as_slice::<f64>(),
        array.as_slice::<i64>(),
        spec.and_then(TensorSpec::dtype),
    ) {
        (Ok(values), _, Some(dtype @ DType::F32)) => {
            (dtype, values.iter().position(|&x| x.is_finite() && (x as f32).is_infinite()))
        }
        (_, Ok(values), Some(dtype @ DType::I32)) => {
            (dtype, values.iter().position(|&x| i32::try_from(x).is_err()))
        }
        (_, Ok(values), Some(dtype @ DType::F32)) => {
            (dtype, values.iter().position(|&x| x as f32 as i128 != i128::from(x)))
        }
        // numpy has no such type.
        (.., Some(dtype @ DType::BF16)) if array.dtype().is_float() => (dtype, None),
        _ => return Ok(array),
    };
    match too_large {
        Some(index) => Err(format!("element {index} is too large for {dtype}")),
        None => array.cast(dtype).map_err(|error| error.message().to_owned()),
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
                    json::write_outputs(outputs.iter()).and_then(|text| write_json(writer, &text))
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

pub fn write_text(path: &Path, text: &str) -> Result<()> {
    let failed = |cause: io::Error| Error::new(Code::Unknown, cause.to_string());
    write_whole(path, |writer| writer.write_all(text.as_bytes()).map_err(failed))
}

pub fn write_json(writer: &mut impl Write, value: &impl Display) -> Result<()> {
    writeln!(writer, "{value}").map_err(|cause| Error::new(Code::Unknown, cause.to_string()))
}
