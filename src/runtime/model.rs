//! A loaded model.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::function::Function;
use super::info::{ModelInfo, SignatureInfo};
use super::interface::DEFAULT_SIGNATURE;
use super::model_context::ModelContext;
use super::{Library, Planner, Variables};
use crate::error::{Error, Result, choices, error};

/// A model whose signatures are compiled and ready to call. Clones share it.
///
/// Its functions outlive it, and its memory is freed when the last of them is dropped.
///
/// ```
/// use tensorcast::Code;
///
/// # futures::executor::block_on(async {
/// # let runtime = tensorcast::Runtime::builder().start().await?;
/// let model = runtime.load("examples/digits/model").await?;
/// let classify = model.signature("serving_default")?;
/// assert_eq!(classify.info().inputs()[0].name(), "pixels");
/// assert_eq!(model.signature("train").unwrap_err().code(), Code::NotFound);
/// # Ok::<(), tensorcast::Error>(())
/// # }).unwrap();
/// ```
#[derive(Clone)]
pub struct Model(Arc<ModelInner>);

struct ModelInner {
    info: ModelInfo,
    functions: BTreeMap<String, Result<Function>>,
    context: ModelContext,
}

pub(super) fn unknown_signature(info: &ModelInfo, name: &str) -> Error {
    let known = choices(info.signatures().iter().map(SignatureInfo::name));
    let error = error!(NotFound, "the model has no signature {name:?}; its signatures are {known}");
    error.disclosed().within(info.path().display())
}

impl Model {
    pub(super) fn new(
        info: ModelInfo,
        functions: BTreeMap<String, Result<Function>>,
        context: ModelContext,
    ) -> Self {
        Self(Arc::new(ModelInner { info, functions, context }))
    }

    /// The model's signatures and variables.
    pub fn info(&self) -> &ModelInfo {
        &self.0.info
    }

    /// The function of a signature. If it cannot run, the error lists all that it lacks.
    pub fn signature(&self, name: &str) -> Result<Function> {
        self.0.functions.get(name).ok_or_else(|| unknown_signature(self.info(), name))?.clone()
    }

    /// The function of the model's only signature, or else of `serving_default`.
    pub fn default_signature(&self) -> Result<Function> {
        self.signature(self.default_signature_name())
    }

    pub(crate) fn default_signature_name(&self) -> &str {
        match self.info().signatures() {
            [only] => only.name(),
            _ => DEFAULT_SIGNATURE,
        }
    }

    /// Predicts where a call of a signature would run and what it would cost. See
    /// [`plan`](crate::plan).
    ///
    /// The signature need not have been compiled, so a model that was loaded with
    /// [`no_signatures`](crate::Load::no_signatures) can be planned for devices that are not here.
    pub fn plan(&self, signature: &str) -> Planner {
        let known = self.0.functions.get(signature).map(drop);
        let check = known.ok_or_else(|| unknown_signature(self.info(), signature));
        Planner::of_signature(&self.0.context, signature, check)
    }

    /// Compiles a function between any tensors of the graph, named like `dense/Relu:0`.
    ///
    /// Whatever lies above a feed is cut off. Calls know the inputs and outputs by these names.
    pub async fn subgraph<F: Into<String>, R: Into<String>>(
        &self,
        feeds: impl IntoIterator<Item = F>,
        fetches: impl IntoIterator<Item = R>,
    ) -> Result<Function> {
        let (feeds, fetches) = (
            feeds.into_iter().map(Into::into).collect(),
            fetches.into_iter().map(Into::into).collect(),
        );
        let source = self.0.context.source.clone();
        let import = move || source.import_subgraph(feeds, fetches);
        let (mut interface, graph) = self.0.context.runtime().system.blocking(import).await?;
        interface.version = self.info().version();
        let interface = Arc::new(interface);
        let replica_set = self.0.context.compile(interface.clone(), graph).await?;
        Ok(Function::of_model(interface, replica_set))
    }

    pub(super) fn context(&self) -> &ModelContext {
        &self.0.context
    }

    /// The model's variables, by the names in [`ModelInfo::variables`].
    pub fn variables(&self) -> Variables {
        Variables(self.0.context.variable_store.clone())
    }

    /// A new library that has all of the model's functions, and shares its variables.
    pub async fn library(&self) -> Result<Library> {
        let (variable_store, source) =
            (self.0.context.variable_store.clone(), self.0.context.source.clone());
        let functions = variable_store.runtime.system.blocking(move || source.functions()).await?;
        Ok(Library::new(variable_store, functions))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("path", &self.info().path())
            .field("signatures", &self.0.functions.keys())
            .finish()
    }
}
