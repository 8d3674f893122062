//! Finding a model's graph file.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result, bail, error};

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
        ["saved_model.pb", "saved_model.pbtxt", "saved_model.cpb"]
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
        Some((version_number(&entry.path())?, model_in(&entry.path())?))
    });
    versions.max().map(|(_, file)| file).ok_or_else(|| {
        error!(
            NotFound,
            "{} has no saved_model.pb, in itself or in a numbered version folder",
            folder.display()
        )
    })
}

/// The version that a folder's name gives: digits alone, which fit TensorFlow Serving's `int64`.
pub fn version_number(folder: &Path) -> Option<u64> {
    let name =
        folder.file_name()?.to_str().filter(|name| name.bytes().all(|it| it.is_ascii_digit()))?;
    name.parse::<i64>().ok().map(i64::cast_unsigned)
}
