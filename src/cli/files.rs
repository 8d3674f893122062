//! Output files, and errors that name a file.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tensorcast::{Code, Error, Outputs, Result, json, npy};

pub fn in_file(path: &Path, error: Error) -> Error {
    Error::new(error.code(), format!("{}: {}", path.display(), error.message()))
}

pub fn io_error(path: &Path, cause: io::Error) -> Error {
    let code = match cause.kind() {
        io::ErrorKind::NotFound => Code::NotFound,
        io::ErrorKind::PermissionDenied => Code::PermissionDenied,
        _ => Code::Unknown,
    };
    in_file(path, Error::new(code, cause.to_string()))
}

pub fn has_extension(path: &Path, extension: &str) -> bool {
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
                    write_reply(writer, &json::Reply::new(outputs.iter())?).map_err(write_error)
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
        write(&mut writer).map_err(|error| in_file(named, error))?;
        writer.flush().map_err(failed)
    };
    if is_stream {
        return fill(&fs::File::options().append(true).open(named).map_err(failed)?);
    }
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // The file is made by `create_new` rather than by the builder, so that it gets the usual
    // permissions.
    let temporary = tempfile::Builder::new()
        .prefix(".tensorcast-")
        .make_in(folder, |path| fs::File::create_new(path))
        .map_err(failed)?;
    fill(temporary.as_file())?;
    temporary.as_file().sync_all().map_err(failed)?;
    temporary.persist(path).map(drop).map_err(|failure| failed(failure.error))
}

pub fn write_text(path: &Path, text: &str) -> Result<()> {
    write_whole(path, |writer| writer.write_all(text.as_bytes()).map_err(write_error))
}

pub fn write_reply(writer: &mut impl Write, reply: &json::Reply<'_>) -> io::Result<()> {
    reply.write_to(&mut *writer)?;
    writeln!(writer)
}

fn write_error(cause: io::Error) -> Error {
    Error::new(Code::Unknown, cause.to_string())
}

/// Writes to stdout.
pub fn print(write: impl FnOnce(&mut BufWriter<io::Stdout>) -> io::Result<()>) -> Result<()> {
    let mut stdout = BufWriter::with_capacity(64 << 10, io::stdout());
    match write(&mut stdout).and_then(|()| stdout.flush()) {
        // A reader such as `head` may stop early.
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::new(Code::Unknown, format!("cannot write the results: {cause}")))
        }
        _ => Ok(()),
    }
}
