//! A graph's function library.

use std::cell::OnceCell;
use std::collections::HashMap;

use bytes::Bytes;
use prost::Message;

use crate::error::{Result, error};
use crate::proto::{FunctionDef, FunctionHead, GraphDef};

/// Functions by name, each decoded when it is first called.
pub struct Library(HashMap<String, (Bytes, OnceCell<FunctionDef>)>);

impl Library {
    pub fn of(graph: &GraphDef) -> Result<Self> {
        let encoded = graph.library.iter().flat_map(|library| &library.function);
        let functions = encoded.map(|bytes| {
            let head = FunctionHead::decode(bytes.clone())
                .map_err(|cause| error!(DataLoss, "the function library is damaged: {cause}"))?;
            Ok((head.signature.unwrap_or_default().name, (bytes.clone(), OnceCell::new())))
        });
        functions.collect::<Result<_>>().map(Self)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn get(&self, name: &str) -> Result<&FunctionDef> {
        let (bytes, decoded) = self
            .0
            .get(name)
            .ok_or_else(|| error!(NotFound, "function {name:?} is not in the model's library"))?;
        if let Some(function) = decoded.get() {
            return Ok(function);
        }
        let function = FunctionDef::decode(bytes.clone())
            .map_err(|cause| error!(DataLoss, "function {name:?} is damaged: {cause}"))?;
        Ok(decoded.get_or_init(|| function))
    }
}

/// Splits `node:2` into the node and its output. A bare `node` means output 0.
pub fn split_tensor_name(name: &str) -> (&str, usize) {
    let split = name.rsplit_once(':').and_then(|(node, index)| Some((node, index.parse().ok()?)));
    split.unwrap_or((name, 0))
}
