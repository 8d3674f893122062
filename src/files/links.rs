//! Where the symbolic links in a model may lead.
//!
//! A model's author chooses its links, and so the links must stay inside the model. The exception
//! is a model whose files are all links into one store. The store is where the graph file really
//! is, and never a common ancestor, so a model can read only from a folder in which its own graph
//! lies.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::system::is_public;
use crate::error::{Code, Error, Result, error};

const SUBFOLDERS: [&str; 2] = ["variables", "assets"];

pub struct Links {
    /// The graph file's path as it was named.
    graph: PathBuf,
    /// The graph file's path without links.
    real_graph: PathBuf,
    /// The real path of the folder in which the graph file was found.
    folder: PathBuf,
    /// The folder whose contents belong to the model.
    own: PathBuf,
    /// The folders that the user allows.
    allowed: Vec<PathBuf>,
    /// Whether the graph file may be read only because all the files are in the store.
    needs_store: bool,
    store: Option<Store>,
}

struct Store {
    folder: PathBuf,
    layout: StoreLayout,
}

enum StoreLayout {
    /// The store is laid out as a model, as in a Kubernetes volume.
    Tree,
    /// The files lie side by side under any names, as in the Hugging Face cache.
    Flat,
    /// The files are named by their hashes, in folders of two digits, as in DVC's cache.
    Hashed,
}

fn real(path: &Path) -> Result<PathBuf> {
    let named = if path.as_os_str().is_empty() { Path::new(".") } else { path };
    named.canonicalize().map_err(|error| Error::in_file(named, error))
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// Returns the folder two above a file such as `3f/9a0c…`.
fn hashed_store(file: &Path) -> Option<&Path> {
    let digits = |name: Option<&OsStr>| {
        let name = name.unwrap_or_default().as_encoded_bytes();
        if name.iter().all(u8::is_ascii_hexdigit) { name.len() } else { 0 }
    };
    let is_hashed = digits(file.file_name()) >= 30 && digits(parent(file).file_name()) == 2;
    is_hashed.then(|| parent(parent(file)))
}

impl Store {
    /// Returns the store that holds a graph file which the folder `model` links to, if the file is
    /// in a store.
    fn of(graph: &Path, model: &Path) -> Option<Self> {
        let is_model = SUBFOLDERS.iter().any(|it| parent(graph).join(it).is_dir());
        let (folder, layout) = match hashed_store(graph) {
            Some(folder) => (folder, StoreLayout::Hashed),
            None => (parent(graph), if is_model { StoreLayout::Tree } else { StoreLayout::Flat }),
        };
        // Shared folders are never stores: they hold much besides models, and a stranger's file can
        // easily land in them.
        let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
        let is_shared = model.starts_with(folder)
            || home.is_some_and(|home| home.starts_with(folder))
            || is_public(&folder.metadata().ok()?);
        (!is_shared).then(|| Self { folder: folder.to_owned(), layout })
    }

    fn has(&self, real: &Path) -> bool {
        match self.layout {
            StoreLayout::Tree => SUBFOLDERS.iter().any(|it| real.starts_with(self.folder.join(it))),
            StoreLayout::Flat => parent(real) == self.folder && !real.is_dir(),
            StoreLayout::Hashed => hashed_store(real) == Some(&self.folder) && !real.is_dir(),
        }
    }
}

impl Links {
    /// `named` is the folder that the user gave: the graph file's, or the one above its version.
    /// Only the links up to there are the user's own.
    pub fn of_saved_model(graph: &Path, named: &Path, allowed: &[PathBuf]) -> Result<Self> {
        let version = parent(graph).strip_prefix(named).unwrap_or(Path::new(""));
        let folder = real(named)?.join(version);
        let mut links = Self::new(graph, folder.clone(), folder, allowed)?;
        links.needs_store = links.is_graph_outside();
        if links.needs_store && links.store.is_some() {
            // A version that is a link has its folders at the other end. No file is read from those
            // folders.
            links.own = real(parent(graph))?;
        }
        Ok(links)
    }

    /// The user named the file itself, and of the folder around it only `assets` is the model's.
    pub fn of_graph_def(graph: &Path, allowed: &[PathBuf]) -> Result<Self> {
        let folder = real(parent(graph))?;
        Self::new(graph, folder.clone(), folder.join("assets"), allowed)
    }

    fn new(graph: &Path, folder: PathBuf, own: PathBuf, allowed: &[PathBuf]) -> Result<Self> {
        let (graph, real_graph) = (graph.to_owned(), real(graph)?);
        let allowed = allowed.iter().map(|folder| real(folder)).collect::<Result<_>>()?;
        let store = Store::of(&real_graph, &folder);
        Ok(Self { graph, real_graph, folder, own, allowed, needs_store: false, store })
    }

    fn is_allowed(&self, real: &Path) -> bool {
        self.allowed.iter().any(|folder| real.starts_with(folder))
    }

    fn is_graph_outside(&self) -> bool {
        !self.real_graph.starts_with(&self.folder) && !self.is_allowed(&self.real_graph)
    }

    /// Returns the real path of a file or folder in the model, if that path may be read.
    pub fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let (real, Self { graph, real_graph, .. }) = (real(path)?, self);
        let is_stored = |store: &Store| store.has(&real) || real == *real_graph;
        let is_given = !self.needs_store && real == *real_graph;
        if is_given || self.is_allowed(&real) || self.store.as_ref().is_some_and(is_stored) {
            return Ok(real);
        }
        if !real.starts_with(&self.own) {
            return Err(self.refusal(path, &real, ""));
        }
        if self.needs_store && !real.is_dir() {
            let reason = format!(", and {} is not stored with it", path.display());
            return Err(self.refusal(graph, real_graph, &reason));
        }
        Ok(real)
    }

    /// Hides why a file outside the model is not a graph, since the reason may quote the file.
    pub fn conceal(&self, error: Error) -> Error {
        match error.code() {
            Code::NotFound | Code::ResourceExhausted => error,
            _ if self.is_graph_outside() => {
                self.refusal(&self.graph, &self.real_graph, ", and is not a valid graph file")
            }
            _ => error,
        }
    }

    fn refusal(&self, path: &Path, real: &Path, reason: &str) -> Error {
        // The link is the file itself or a folder on the way, of which the version's is the last.
        let depth = path.strip_prefix(parent(&self.graph)).map_or(0, |it| it.iter().count());
        let mut candidates = path.ancestors().take(depth + usize::from(self.folder.is_symlink()));
        let link = candidates.find(|it| it.is_symlink()).unwrap_or(path);
        error!(
            PermissionDenied,
            "the link {} leads outside the model, to {}{reason}; if you trust the model with that, \
             allow a folder by `Load::allow_links_into` or --allow-links-into",
            link.display(),
            real.display()
        )
    }
}
