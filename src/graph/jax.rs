//! The node in which a JAX export holds its StableHLO module.

use super::{Attr, Node};
use crate::error::{Result, bail, ensure};
use crate::tensor::{DType, PartialShape, Shape};

/// An `XlaCallModule` that a plugin can compile as it is.
#[cfg_attr(not(feature = "pjrt"), expect(dead_code))]
pub struct JaxModule<'a> {
    pub bytecode: &'a [u8],
    pub inputs: Vec<DType>,
    pub results: Vec<(DType, Shape)>,
    /// The platforms that the module was exported for, in capitals, such as `CUDA`.
    pub platforms: Vec<&'a str>,
    pub checks_platform: bool,
}

const POLYMORPHIC: &str = "its shapes are polymorphic; export it with every size fixed, as by \
    giving Keras an `input_signature` with a batch size, or with the TensorFlow backend";

impl<'a> JaxModule<'a> {
    pub const OP: &'static str = "XlaCallModule";

    /// Reads the node's module. If a plugin cannot compile the module, the error says what to do.
    pub fn of(node: &'a Node) -> Result<Self> {
        let attrs = &node.attrs;
        let Some(Attr::Bytes(bytecode)) = attrs.raw("module") else {
            bail!(
                InvalidArgument,
                "it holds no module; export it again, or with the TensorFlow backend"
            )
        };
        let list = |name| attrs.optional::<Vec<&str>>(name).map(Option::unwrap_or_default);
        let (mut has_token, mut has_open_sizes) = (false, false);
        // Names are stored whole in the bytecode, each followed by a zero.
        for name in bytecode.split(|&byte| byte == 0) {
            has_token |= name == b"jax.token";
            has_open_sizes |= matches!(name, b"shape_assertion" | b"get_dimension_size_v1");
        }
        let has_functions =
            !attrs.optional::<&[Attr]>("function_list")?.unwrap_or_default().is_empty();
        ensure!(
            !has_functions && attrs.optional("has_token_input_output")? != Some(true) && !has_token,
            Unimplemented,
            "it has effects or calls TensorFlow functions; export it without `call_tf` and callbacks"
        );
        let shapes: Option<Vec<_>> =
            attrs.get::<Vec<&PartialShape>>("Sout")?.into_iter().map(PartialShape::known).collect();
        let is_static = list("dim_args_spec")?.is_empty() && !has_open_sizes;
        let Some(shapes) = shapes.filter(|_| is_static) else {
            bail!(Unimplemented, "{POLYMORPHIC}")
        };
        let (inputs, outputs): (Vec<DType>, Vec<DType>) = (attrs.get("Tin")?, attrs.get("Tout")?);
        ensure!(
            inputs.len() == node.inputs.len()
                && outputs.len() == shapes.len()
                && node.outputs <= shapes.len(),
            "its types and shapes do not match its inputs and outputs"
        );
        Ok(Self {
            bytecode,
            inputs,
            results: outputs.into_iter().zip(shapes).collect(),
            platforms: list("platforms")?,
            checks_platform: !list("disabled_checks")?.contains(&"platform"),
        })
    }
}
