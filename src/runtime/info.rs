//! Descriptions of a model, for people and for tools.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use super::interface::position;
use crate::tensor::{DType, PartialShape};

/// What a model offers, and what it would need that tensorcast lacks.
#[derive(Clone, Debug)]
pub struct ModelInfo {
    pub(super) path: PathBuf,
    pub(super) version: Option<u64>,
    pub(super) tags: Vec<String>,
    pub(super) tensorflow_version: Option<String>,
    pub(super) signatures: Vec<SignatureInfo>,
    pub(super) variables: Vec<VariableInfo>,
    /// The files in `assets` that the graph says it has.
    pub(crate) assets: Vec<PathBuf>,
    /// Each `SignatureDef` by name. They are encoded, since a decoded one may keep the whole graph
    /// file in memory.
    #[cfg_attr(not(feature = "server"), expect(dead_code))]
    pub(crate) signature_defs: BTreeMap<String, Vec<u8>>,
}

impl ModelInfo {
    /// The graph file that was read.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The number that the model's folder has for a name, or that [`Load::version`](crate::Load::version)
    /// gave.
    pub fn version(&self) -> Option<u64> {
        self.version
    }

    /// The tags of the graph that was chosen. A frozen graph has none.
    pub fn tags(&self) -> &[String] {
        &self.tags
    }

    /// The release of TensorFlow that saved the model, if it says.
    pub fn tensorflow_version(&self) -> Option<&str> {
        self.tensorflow_version.as_deref()
    }

    /// The signatures, by name. A frozen graph has one, `serving_default`, from its placeholders
    /// to the nodes that nothing reads.
    pub fn signatures(&self) -> &[SignatureInfo] {
        &self.signatures
    }

    /// The variables that the model's checkpoint restores, by name.
    pub fn variables(&self) -> &[VariableInfo] {
        &self.variables
    }
}

/// The inputs and outputs of a signature.
#[derive(Clone, Debug)]
pub struct SignatureInfo {
    pub(super) name: String,
    pub(super) inputs: Vec<TensorSpec>,
    pub(super) outputs: Vec<TensorSpec>,
    pub(super) unsupported: Vec<String>,
}

impl SignatureInfo {
    /// The name to give to [`Model::signature`](super::Model::signature).
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What a call takes.
    pub fn inputs(&self) -> &[TensorSpec] {
        &self.inputs
    }

    /// The input that a call knows by this name. As in TensorFlow, `x` and `x:0` are the same.
    pub fn input(&self, name: &str) -> Option<&TensorSpec> {
        position(&self.inputs, name).map(|index| &self.inputs[index])
    }

    /// What a call gives.
    pub fn outputs(&self) -> &[TensorSpec] {
        &self.outputs
    }

    /// Everything that keeps the signature from running: each op that is missing, and each
    /// attribute or dtype that is refused. Empty if it can run.
    pub fn unsupported(&self) -> &[String] {
        &self.unsupported
    }
}

/// A named tensor as the model declares it. It prints as `name: float32 [?, 64]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    pub(super) name: String,
    pub(super) dtype: Option<DType>,
    pub(super) shape: PartialShape,
}

impl TensorSpec {
    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The dtype, if the model declares one that tensorcast has.
    pub fn dtype(&self) -> Option<DType> {
        self.dtype
    }

    /// The shape.
    pub fn shape(&self) -> &PartialShape {
        &self.shape
    }
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.name.escape_debug())?;
        if let Some(dtype) = self.dtype {
            write!(f, "{dtype} ")?;
        }
        self.shape.fmt(f)
    }
}

/// A node of a signature, from [`Model::nodes`](super::Model::nodes).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeInfo {
    /// The name to give to [`Model::fetch`](super::Model::fetch).
    pub name: String,
    /// TensorFlow's name for the op.
    pub op: String,
    /// The tensors that it reads: other nodes' outputs, or the signature's inputs. In a loop or a branch,
    /// an argument has its position for a name, as in `#2`.
    pub inputs: Vec<String>,
    /// The number of its outputs.
    pub outputs: usize,
    /// The loop, branch or call that it is in.
    pub within: Option<String>,
}

/// A variable of a model.
#[derive(Clone, Debug)]
pub struct VariableInfo {
    pub(super) spec: TensorSpec,
    pub(super) written: bool,
}

impl VariableInfo {
    /// The variable's name, dtype and shape.
    pub fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    /// Whether a signature or the init op may write the variable. Other variables are compiled in
    /// as constants.
    pub fn is_written(&self) -> bool {
        self.written
    }
}
