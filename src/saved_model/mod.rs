//! Model files: SavedModels with their tensor bundles, and frozen GraphDefs.

mod bundle;
mod chunked;
mod composite;
#[cfg(fuzzing)]
pub mod fuzzing;
mod locate;
mod objects;
mod riegeli;
mod slices;
mod table;
mod writer;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use bundle::{Bundle, Part};
use bytes::Bytes;
use locate::Format;
pub use locate::version_number;
use prost::Message;
pub use table::matches_stored;
pub use writer::write_bundle;

use crate::error::{Code, Error, Result, bail, choices, ensure, error};
use crate::files::{Assets, Links, OpenFile, Snapshot, ensure_asset};
use crate::graph::{Library, split_tensor_name};
use crate::proto::{AssetFileDef, GraphDef, MetaGraphDef, SavedModel, SignatureDef};
use crate::proto::{decoded_footprint, schema, text};
use crate::tensor::{Memory, Reservation};

const INIT_SIGNATURE: &str = "__saved_model_init_op";

/// Which files make up a model.
#[derive(Clone, Debug, Default)]
pub struct Location {
    pub path: PathBuf,
    /// The tags of the graph to load. Without tags, the `serve` graph or the only graph is loaded.
    pub tags: Option<BTreeSet<String>>,
    pub checkpoint: Option<PathBuf>,
    /// The folders into which the model's links may lead.
    pub allowed: Vec<PathBuf>,
}

/// A model's files as they were at the load, to be read again whatever becomes of the folder.
pub struct ModelFiles {
    graph: Arc<OpenFile>,
    format: Format,
    /// The graph file's checksum when it was opened, to notice if a file without a private copy is
    /// overwritten.
    checksum: u32,
    tags: Option<BTreeSet<String>>,
    pub bundle: Option<Bundle>,
    /// The assets, which are opened only for a graph with an op that reads them.
    pub assets: Option<Arc<Assets>>,
    /// The graph counts against this budget while it is in memory.
    budget: Memory,
}

/// The decoded graph file. It is large, and is dropped once functions are compiled.
pub struct MetaGraph {
    pub graph: GraphDef,
    pub library: Library,
    /// The rest of the `MetaGraphDef`. A frozen graph has nothing here.
    pub meta: MetaGraphDef,
    _charge: Reservation,
}

impl ModelFiles {
    /// Opens a SavedModel or GraphDef. The files are not safe from change until the snapshot is
    /// finished. Assets are opened if the graph has one of the ops in `asset_readers`.
    pub fn open(
        location: Location,
        asset_readers: &[&str],
        snapshot: &mut Snapshot,
    ) -> Result<(Self, MetaGraph)> {
        let Location { path: named, tags, checkpoint, allowed } = location;
        let (path, format) = locate::graph_file(&named)?;
        let folder = if named == path { named.parent().unwrap_or(&named) } else { &named };
        let links = match format {
            Format::SavedModel => Links::of_saved_model(&path, folder, &allowed)?,
            Format::GraphDef => Links::of_graph_def(&path, &allowed)?,
        };
        let graph = snapshot.open(path, &links)?;
        let budget = snapshot.budget().clone();
        let (bytes, charge) = graph.read_counted(&budget)?;
        let checksum = crc32c::crc32c(&bytes);
        let mut files = Self { graph, format, checksum, tags, bundle: None, assets: None, budget };
        let meta_graph = files.decode(bytes, charge).map_err(|error| links.conceal(error))?;
        let prefix = files.folder().join("variables").join("variables");
        // A TF1 model without variables may have a saver and yet no checkpoint.
        let has_variables = meta_graph
            .graph
            .node
            .iter()
            .any(|node| matches!(node.op.as_str(), "VarHandleOp" | "Variable" | "VariableV2"));
        if let Some(checkpoint) = checkpoint {
            ensure!(
                meta_graph.meta.saver_def.is_some(),
                "{} has no variables to read from a checkpoint",
                files.path().display()
            );
            let prefix = Bundle::prefix_of(&checkpoint)?;
            files.bundle = Some(Bundle::open_by(&prefix, |path| snapshot.open_given(path))?);
        } else if meta_graph.meta.saver_def.is_some()
            && (has_variables || prefix.with_extension("index").exists())
        {
            files.bundle = Some(Bundle::open_by(&prefix, |path| snapshot.open(path, &links))?);
        }
        // The graph is handed these paths, and a user's kernel may open them.
        for asset in meta_graph.assets().unwrap_or_default() {
            let path = files.asset(&asset.filename).ok();
            let refusal = path.and_then(|path| links.resolve(&path).err());
            refusal.filter(|error| error.code() == Code::PermissionDenied).map_or(Ok(()), Err)?;
        }
        if meta_graph.may_have_any(asset_readers) {
            files.assets = Some(Arc::new(Assets::open(&files.assets_folder(), &links, snapshot)?));
        }
        snapshot.start_copying()?;
        Ok((files, meta_graph))
    }

    pub fn path(&self) -> &Path {
        &self.graph.path
    }

    fn folder(&self) -> &Path {
        self.path().parent().unwrap_or(Path::new(""))
    }

    pub fn read_graph(&self) -> Result<MetaGraph> {
        let (bytes, charge) = self.graph.read_counted(&self.budget)?;
        let unchanged = crc32c::crc32c(&bytes) == self.checksum;
        ensure!(
            unchanged,
            DataLoss,
            "{} was overwritten after it was loaded; load it again",
            self.path().display()
        );
        self.decode(bytes, charge)
    }

    /// The path of an asset, which must lie inside the model's `assets` folder.
    pub fn asset(&self, name: &str) -> Result<PathBuf> {
        let path = self.assets_folder().join(name);
        ensure_asset(&path, &self.assets_folder())?;
        Ok(path)
    }

    fn assets_folder(&self) -> PathBuf {
        self.folder().join("assets")
    }

    fn decode(&self, bytes: Vec<u8>, charge: Reservation) -> Result<MetaGraph> {
        let extension = self.path().extension().unwrap_or_default().to_ascii_lowercase();
        let schema = match self.format {
            Format::SavedModel => &schema::SAVED_MODEL,
            Format::GraphDef => &schema::GRAPH_DEF,
        };
        let decode = || {
            let bytes = Bytes::from(match extension.to_str() {
                Some("pbtxt") => {
                    // A number of two characters can become a double of nine bytes.
                    let _translation = self.budget.reserve(5 * bytes.len() as u64)?;
                    text::text_to_binary(&bytes, schema)?
                }
                Some("cpb") => {
                    let joined = chunked::join(&bytes, schema, &self.budget.reserve(0)?);
                    let joined = joined.map_err(|error| match error.code() {
                        Code::DataLoss => self.damaged(error.message()),
                        _ => error,
                    })?;
                    charge.grow(joined.len() as u64)?;
                    joined
                }
                _ => bytes,
            });
            charge.grow(decoded_footprint(&bytes, schema))?;
            let mut meta = match self.format {
                Format::SavedModel => {
                    self.select(SavedModel::decode(bytes).map_err(|cause| self.damaged(cause))?)?
                }
                Format::GraphDef => {
                    let graph = GraphDef::decode(bytes).map_err(|cause| self.damaged(cause))?;
                    MetaGraphDef { graph_def: Some(graph), ..MetaGraphDef::default() }
                }
            };
            meta.signature_def.values_mut().for_each(composite::flatten);
            let graph = meta.graph_def.take().filter(|graph| !graph.node.is_empty());
            let graph = graph.ok_or_else(|| self.damaged("it has no nodes"))?;
            Ok(MetaGraph { library: Library::of(&graph)?, graph, meta, _charge: charge })
        };
        decode().map_err(|error: Error| error.within(self.path().display()))
    }

    fn damaged(&self, cause: impl std::fmt::Display) -> Error {
        error!(
            DataLoss,
            "the file is truncated, damaged or not a {:?} ({cause}); copy or export it again",
            self.format
        )
    }

    fn select(&self, model: SavedModel) -> Result<MetaGraphDef> {
        let tags_of = |meta: &MetaGraphDef| -> BTreeSet<String> {
            meta.meta_info_def.iter().flat_map(|info| info.tags.clone()).collect()
        };
        let mut graphs = model.meta_graphs;
        if graphs.is_empty() {
            return Err(self.damaged("it has no graph"));
        }
        let wanted = match &self.tags {
            Some(tags) => tags.clone(),
            None if graphs.len() == 1 => tags_of(&graphs[0]),
            None => BTreeSet::from(["serve".to_owned()]),
        };
        let joined = |tags: BTreeSet<String>| Vec::from_iter(tags).join(",");
        match graphs.iter().position(|meta| tags_of(meta) == wanted) {
            Some(index) => Ok(graphs.swap_remove(index)),
            None => {
                let present = choices(graphs.iter().map(tags_of).map(joined));
                bail!(
                    NotFound,
                    "no graph has the tags {:?}; the tag sets are {present}",
                    joined(wanted)
                )
            }
        }
    }
}

impl MetaGraph {
    /// The signatures that are meant for callers.
    pub fn signatures(&self) -> impl Iterator<Item = (&String, &SignatureDef)> {
        self.meta.signature_def.iter().filter(|(name, _)| !name.starts_with("__saved_model_"))
    }

    /// The node to run once after the variables are restored.
    pub fn init_op(&self) -> Option<&str> {
        let signature = self.meta.signature_def.get(INIT_SIGNATURE);
        let from_signature =
            signature.and_then(|signature| Some(&signature.outputs.get(INIT_SIGNATURE)?.name));
        let from_collection =
            |key: &str| self.meta.collection_def.get(key)?.node_list.as_ref()?.value.first();
        let name = from_signature
            .or_else(|| from_collection("saved_model_main_op"))
            .or_else(|| from_collection("legacy_init_op"))
            .or_else(|| self.tables_initializer())?;
        Some(split_tensor_name(name).0)
    }

    /// A frozen graph names no init op, but TF1 gives the one for tables a fixed name.
    fn tables_initializer(&self) -> Option<&String> {
        let mut names = self.graph.node.iter().map(|node| &node.name);
        names.find(|name| *name == "init_all_tables").filter(|_| self.meta.meta_info_def.is_none())
    }

    /// The functions' bytes are searched rather than decoded, since most of them are never called.
    fn may_have_any(&self, wanted: &[&str]) -> bool {
        let functions = self.graph.library.iter().flat_map(|library| &library.function);
        let ops = self.graph.node.iter().map(|node| node.op.as_bytes());
        let readers = Vec::from_iter(wanted.iter().map(memchr::memmem::Finder::new));
        ops.chain(functions.map(|bytes| &bytes[..]))
            .any(|text| readers.iter().any(|reader| reader.find(text).is_some()))
    }

    /// Returns the assets, which TF1 lists in a collection.
    pub fn assets(&self) -> Result<Vec<AssetFileDef>> {
        let collection = self.meta.collection_def.get("saved_model_assets");
        match collection.and_then(|collection| collection.any_list.as_ref()) {
            Some(list) if self.meta.asset_file_def.is_empty() => {
                let assets = list.value.iter().map(|any| AssetFileDef::decode(&any.value[..]));
                assets
                    .collect::<Result<_, _>>()
                    .map_err(|cause| error!(DataLoss, "the list of assets is damaged: {cause}"))
            }
            _ => Ok(self.meta.asset_file_def.clone()),
        }
    }

    /// Old graphs wrote an empty shape to mean an unknown one.
    pub fn has_legacy_shapes(&self) -> bool {
        self.graph.versions.as_ref().is_none_or(|versions| versions.producer <= 21)
    }
}
