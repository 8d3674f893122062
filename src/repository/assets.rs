//! Finds an asset whose copy has stopped part-way. A SavedModel gives no length or checksum for its
//! assets, so the evidence is how a file ends, and how it compares with the last version's.
//! Everything here blocks.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::folder::Listing;
use crate::error::{Error, error};

/// Copying programs and file servers write in multiples of this.
const BLOCK: u64 = 4096;
/// How much of a file's end is looked at to tell text from other data.
const TAIL: u64 = 256;

/// How each asset of a version ends, by its path within the version.
#[derive(Clone, Default)]
pub struct AssetEndings {
    version: PathBuf,
    endings: BTreeMap<PathBuf, Ending>,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Empty,
    WholeLine,
    InLine,
    NotText,
}

fn ending(file: &Path, len: u64) -> io::Result<Ending> {
    let (mut file, mut tail) = (File::open(file)?, Vec::new());
    file.seek(SeekFrom::Start(len.saturating_sub(TAIL)))?;
    file.take(TAIL).read_to_end(&mut tail)?;
    Ok(match tail.last() {
        None => Ending::Empty,
        _ if tail.iter().any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace()) => {
            Ending::NotText
        }
        Some(b'\n') => Ending::WholeLine,
        Some(_) => Ending::InLine,
    })
}

fn is_start_of(part: &Path, whole: &Path) -> io::Result<bool> {
    if part.metadata()?.len() >= whole.metadata()?.len() {
        return Ok(false);
    }
    let bytes = |path| File::open(path).map(|file| BufReader::new(file).bytes());
    for (one, other) in bytes(part)?.zip(bytes(whole)?) {
        if one? != other? {
            return Ok(false);
        }
    }
    Ok(true)
}

impl AssetEndings {
    /// Leaves out what cannot be read, of which a load gives the better account.
    pub fn of(version: &Path, listing: &Listing) -> Self {
        let read = |(name, len): (&Path, _)| {
            Some((name.to_owned(), ending(&version.join(name), len).ok()?))
        };
        Self {
            version: version.to_owned(),
            endings: listing.assets(version).filter_map(read).collect(),
        }
    }

    /// Says why one of these assets seems to be cut short, given those of the version served before.
    pub fn doubt(&self, listing: &Listing, earlier: &Self) -> Option<Error> {
        let doubt = |(name, len): (&Path, u64)| {
            let (file, before) = (self.version.join(name), earlier.endings.get(name));
            let why = match (self.endings.get(name)?, before) {
                (Ending::Empty, Some(Ending::Empty)) => return None,
                (Ending::Empty, _) => "it is empty",
                (Ending::InLine, Some(Ending::WholeLine)) => {
                    "it ends inside a line, unlike the last version's"
                }
                (Ending::InLine, _) if len.is_multiple_of(BLOCK) => {
                    "it ends inside a line, after a whole block"
                }
                _ if is_start_of(&file, &earlier.version.join(name)).ok()? => {
                    "it is the start of the last version's"
                }
                _ => return None,
            };
            let (file, version) = (file.display(), self.version.display());
            let error = error!(
                DataLoss,
                "the asset {file} seems to be cut short: {why}; if it is whole, touch {version}"
            );
            Some(error.with_reason("one of the model's assets seems to be cut short"))
        };
        listing.assets(&self.version).filter(|_| !listing.is_sealed).find_map(doubt)
    }
}
