//! Finding and opening a model's files.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::error::{Error, Result, bail, ensure, error};
use crate::files;

/// Protobuf's own limit on a message.
const MAX_WHOLE_FILE: u64 = 2 << 30;

#[derive(Clone, Copy, Debug)]
pub enum Format {
    SavedModel,
    GraphDef,
}

/// Resolves a SavedModel folder, a folder of numbered versions, or a file.
pub fn graph_file(path: &Path) -> Result<(PathBuf, Format)> {
    let is_folder = path.metadata().map_err(|error| Error::in_file(path, error))?.is_dir();
    let file = if is_folder { in_folder(path)? } else { path.to_owned() };
    let shown = file.display();
    match file.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("keras" | "h5" | "hdf5") => {
            bail!(
                InvalidArgument,
                "{shown} is a Keras file; make a SavedModel of it with model.export(folder)"
            )
        }
        Some(format @ ("onnx" | "tflite")) => {
            bail!(
                InvalidArgument,
                "{shown} is a .{format} file; give the SavedModel that it was converted from"
            )
        }
        _ if file.file_stem().is_some_and(|stem| stem == "saved_model") => {
            Ok((file, Format::SavedModel))
        }
        _ => Ok((file, Format::GraphDef)),
    }
}

fn in_folder(folder: &Path) -> Result<PathBuf> {
    let model_in = |folder: &Path| {
        ["saved_model.pb", "saved_model.pbtxt"]
            .iter()
            .map(|name| folder.join(name))
            .find(|file| file.exists())
    };
    if let Some(file) = model_in(folder) {
        return Ok(file);
    }
    let entries = folder.read_dir().map_err(|error| Error::in_file(folder, error))?;
    let versions = entries.filter_map(|entry| {
        let entry = entry.ok()?;
        Some((entry.file_name().to_str()?.parse::<u64>().ok()?, model_in(&entry.path())?))
    });
    versions.max().map(|(_, file)| file).ok_or_else(|| {
        error!(
            NotFound,
            "{} has no saved_model.pb, in itself or in a numbered version folder",
            folder.display()
        )
    })
}

/// A file that stays readable after its path is unlinked or replaced.
pub struct OpenFile {
    pub path: PathBuf,
    pub len: u64,
    file: Mutex<File>,
}

impl OpenFile {
    pub fn open(path: PathBuf) -> Result<Self> {
        let (file, len) = files::open(&path)?;
        Ok(Self { path, len, file: Mutex::new(file) })
    }

    /// Lends `read` the `len` bytes at `offset`. Its errors get the file's path.
    pub fn read_at<T>(
        &self,
        offset: u64,
        len: u64,
        read: impl FnOnce(&mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        let mut file = self.file.lock();
        let sought = file.seek(SeekFrom::Start(offset)).map_err(Error::from_io);
        sought
            .and_then(|_| read(&mut (&mut *file).take(len)))
            .map_err(|error| error.within(self.path.display()))
    }

    pub fn read_all(&self) -> Result<Vec<u8>> {
        self.read_at(0, self.len, |reader| {
            ensure!(self.len <= MAX_WHOLE_FILE, "the file is larger than the limit of 2 GiB");
            read_bytes(reader, self.len)
        })
    }
}

pub fn read_bytes(reader: &mut dyn Read, len: u64) -> Result<Vec<u8>> {
    let mut bytes = bytemuck::allocation::try_zeroed_vec(len as usize)
        .map_err(|()| error!(ResourceExhausted, "cannot allocate {len} bytes"))?;
    reader.read_exact(&mut bytes).map_err(Error::from_io)?;
    Ok(bytes)
}
