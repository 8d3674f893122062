//! A graph's function library.

use std::cell::OnceCell;
use std::collections::HashMap;

use bytes::Bytes;
use prost::Message;

use crate::error::{Result, ensure, error};
use crate::proto::{FunctionDef, FunctionDefLibrary, FunctionHead, GraphDef, OpDef};

/// Functions by name, each decoded when it is first called.
pub struct Library(HashMap<String, (Bytes, OnceCell<FunctionDef>)>);

impl FromIterator<(String, Bytes)> for Library {
    fn from_iter<I: IntoIterator<Item = (String, Bytes)>>(functions: I) -> Self {
        Self(functions.into_iter().map(|(name, bytes)| (name, (bytes, OnceCell::new()))).collect())
    }
}

impl Library {
    pub fn of(graph: &GraphDef) -> Result<Self> {
        graph.library.iter().flat_map(Self::entries).collect()
    }

    /// Each function's name, with its encoded definition.
    pub fn entries(library: &FunctionDefLibrary) -> impl Iterator<Item = Result<(String, Bytes)>> {
        library.function.iter().map(|bytes| {
            let head = FunctionHead::decode(bytes.clone())
                .map_err(|cause| error!(DataLoss, "the function library is damaged: {cause}"))?;
            Ok((head.signature.unwrap_or_default().name, bytes.clone()))
        })
    }

    /// Whether two encodings are of one function. Their bytes may differ, as maps have no order.
    pub fn define_the_same(left: &Bytes, right: &Bytes) -> bool {
        left == right
            || FunctionDef::decode(left.clone())
                .is_ok_and(|left| FunctionDef::decode(right.clone()) == Ok(left))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn get(&self, name: &str) -> Result<&FunctionDef> {
        let (bytes, decoded) = self
            .0
            .get(name)
            .ok_or_else(|| error!(NotFound, "function {name:?} is not in the library"))?;
        if let Some(function) = decoded.get() {
            return Ok(function);
        }
        let function = FunctionDef::decode(bytes.clone())
            .map_err(|cause| error!(DataLoss, "function {name:?} is damaged: {cause}"))?;
        Ok(decoded.get_or_init(|| function))
    }

    /// The signature of a function that can be called.
    pub fn signature(&self, name: &str) -> Result<&OpDef> {
        let signature = self.get(name)?.signature.as_ref();
        let signature =
            signature.ok_or_else(|| error!(DataLoss, "function {name:?} has no signature"))?;
        let mut arguments = signature.input_arg.iter().chain(&signature.output_arg);
        ensure!(
            arguments.all(|arg| arg.number_attr.is_empty() && arg.type_list_attr.is_empty()),
            Unimplemented,
            "function {name:?} has list arguments, which are not supported"
        );
        Ok(signature)
    }
}

/// Splits `node:2` into the node and its output. A bare `node` means output 0.
pub fn split_tensor_name(name: &str) -> (&str, usize) {
    let split = name.rsplit_once(':').and_then(|(node, index)| Some((node, index.parse().ok()?)));
    split.unwrap_or((name, 0))
}
