//! A loaded model.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::analysis::ModelSource;
use super::function::Function;
use super::info::{ModelInfo, NodeInfo, SignatureInfo};
use super::inside::may_be_inside;
use super::interface::{DEFAULT_SIGNATURE, Interface};
use super::model_context::ModelContext;
use super::{Library, Planner, Variables};
use crate::error::{Code, Error, Result, choices, error};
use crate::graph::Graph;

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
        Planner::of_signature(&self.0.context, signature, self.known(signature).map(drop))
    }

    /// Compiles a function between any tensors of the graph, named like `dense/Relu:0`.
    ///
    /// Whatever lies above a feed is cut off. Calls know the inputs and outputs by these names. If the
    /// feeds are inputs of a signature, the fetches may be [any of its nodes](Self::fetch). The default
    /// signature is tried first.
    pub async fn subgraph<F: Into<String>, R: Into<String>>(
        &self,
        feeds: impl IntoIterator<Item = F>,
        fetches: impl IntoIterator<Item = R>,
    ) -> Result<Function> {
        let names: Arc<[Vec<String>; 2]> = Arc::new([
            feeds.into_iter().map(Into::into).collect(),
            fetches.into_iter().map(Into::into).collect(),
        ]);
        let [feeds, fetches] = (*names).clone();
        let outer = match self.compile(move |source| source.import_subgraph(feeds, fetches)).await {
            Err(error) if may_be_inside(&error) => error,
            outcome => return outcome,
        };
        let (mut signatures, mut inner) = (Vec::from_iter(self.info().signatures()), Vec::new());
        signatures.retain(|signature| signature.unsupported().is_empty());
        signatures.sort_by_key(|signature| signature.name() != self.default_signature_name());
        for signature in signatures {
            let (signature, names) = (signature.name().to_owned(), names.clone());
            let import = move |source: &ModelSource| {
                source.import_selection(&signature, Some(&names[0]), &names[1])
            };
            match self.compile(import).await {
                Err(error) if error.code() == Code::Aborted => {}
                Err(error) if matches!(error.code(), Code::NotFound | Code::InvalidArgument) => {
                    inner.push(error)
                }
                outcome => return outcome,
            }
        }
        // A signature that has the node knows best what is wrong.
        Err(inner.into_iter().min_by_key(|error| error.code() == Code::NotFound).unwrap_or(outer))
    }

    /// Compiles a function from a signature's inputs to any of its outputs and [nodes](Self::nodes), each
    /// named like `dense/Relu` or `split:1`. Only what they need is run.
    ///
    /// A node in a loop gives its value in the last iteration. One that does not run, as in a branch that
    /// is not taken, gives an empty vector.
    ///
    /// ```
    /// # futures::executor::block_on(async {
    /// # let runtime = tensorcast::Runtime::builder().start().await?;
    /// let model = runtime.load("examples/digits/model").await?;
    /// let features = model.fetch("serving_default", ["sequential/flatten/Reshape"]).await?;
    /// let outputs = features.call(features.made_up_inputs(2)?).await?;
    /// assert_eq!(outputs["sequential/flatten/Reshape"].shape()[0], 2);
    /// # Ok::<(), tensorcast::Error>(())
    /// # }).unwrap();
    /// ```
    pub async fn fetch<S: Into<String>>(
        &self,
        signature: &str,
        tensors: impl IntoIterator<Item = S>,
    ) -> Result<Function> {
        let (signature, tensors) =
            (self.known(signature)?, Vec::from_iter(tensors.into_iter().map(Into::into)));
        self.compile(move |source| source.import_selection(&signature, None, &tensors)).await
    }

    /// A signature's nodes once it is optimized, in the order in which they run. Their names are those
    /// in traces, plans, placements and errors. This reads the weights.
    pub async fn nodes(&self, signature: &str) -> Result<Vec<NodeInfo>> {
        let (signature, source) = (self.known(signature)?, self.0.context.source.clone());
        self.0.context.runtime().system.blocking(move || source.nodes(&signature)).await
    }

    fn known(&self, signature: &str) -> Result<String> {
        let found = self.0.functions.get_key_value(signature).map(|(name, _)| name.clone());
        found.ok_or_else(|| unknown_signature(self.info(), signature))
    }

    async fn compile(
        &self,
        import: impl FnOnce(&ModelSource) -> Result<(Interface, Graph)> + Send + 'static,
    ) -> Result<Function> {
        let (context, source) = (&self.0.context, self.0.context.source.clone());
        let (mut interface, graph) =
            context.runtime().system.blocking(move || import(&source)).await?;
        interface.version = self.info().version();
        let interface = Arc::new(interface);
        let replica_set = context.compile(interface.clone(), graph).await?;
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
