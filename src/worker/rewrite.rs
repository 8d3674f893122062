//! Python optimizes a function for TensorFlow's own kernels before it sends a part of it. This
//! module rewrites TensorFlow's fused ops as the plain ones that they stand for, which the CPU
//! backend then fuses its own way.

use std::collections::{BTreeMap, HashSet};
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use crate::error::{Result, bail, ensure, error};
use crate::graph::{Attrs, encode_tensor};
use crate::proto::{AttrKind, AttrList, AttrValue, FunctionDef, NodeDef};
use crate::tensor::{DType, Tensor};

/// Outputs that only TensorFlow's own gradient kernels read.
const SIDE_OUTPUTS: [&str; 4] = ["workspace", "batch_mean", "batch_variance", "reserve_space"];
/// Attributes that describe the fusion, or tune a kernel that is not ours.
const FUSION_ATTRS: [&str; 14] = [
    "fused_ops",
    "num_args",
    "num_host_args",
    "TArgs",
    "epsilon",
    "leakyrelu_alpha",
    "is_filter_const",
    "is_bias_const",
    "workspace_enabled",
    "filter_format",
    "activation_mode",
    "num_side_inputs",
    "Tpaddings",
    "is_weight_const",
];

/// Returns an internal op's name without the marks of the library that runs it.
fn stem(op: &str) -> Option<&str> {
    let stem = op.strip_prefix('_')?;
    Some(stem.strip_prefix("MklNative").or(stem.strip_prefix("Mkl")).unwrap_or(stem))
}

/// Returns the number of outputs of an op that is rewritten here, and `None` for any other op.
pub fn output_count(op: &str) -> Option<usize> {
    match op {
        "DisableCopyOnRead" => Some(0),
        "FakeParam" => Some(1),
        _ => stem(op).map(|_| 1),
    }
}

pub fn ensure_no_side_outputs(function: &FunctionDef) -> Result<()> {
    let internal = function.node_def.iter().filter(|node| stem(&node.op).is_some());
    let internal: HashSet<_> = internal.map(|node| node.name.as_str()).collect();
    for input in function.node_def.iter().flat_map(|node| &node.input).chain(function.ret.values())
    {
        let is_side = |(node, output): (&str, &str)| {
            internal.contains(node) && SIDE_OUTPUTS.iter().any(|side| output.starts_with(side))
        };
        ensure!(
            !input.split_once(':').is_some_and(is_side),
            Unimplemented,
            "{input:?} is private to one of TensorFlow's fused kernels; start Python with \
             TF_ENABLE_ONEDNN_OPTS=0, or call the function inside the worker's device scope"
        );
    }
    Ok(())
}

pub fn into_plain_ops(
    mut function: FunctionDef,
    is_function: impl Fn(&str) -> bool,
) -> Result<FunctionDef> {
    ensure_no_side_outputs(&function)?;
    for node in std::mem::take(&mut function.node_def) {
        match output_count(&node.op).filter(|_| !is_function(&node.op)) {
            Some(_) => function.node_def.extend(Expansion::expand(&node).map_err(|error| {
                error.within(format_args!("node {:?} ({})", node.name, node.op))
            })?),
            None => function.node_def.push(node),
        }
    }
    Ok(function)
}

type Attributes = BTreeMap<String, AttrValue>;

fn attributes<const N: usize>(attrs: [(&str, AttrKind); N]) -> Attributes {
    attrs
        .into_iter()
        .map(|(name, value)| (name.to_owned(), AttrValue { value: Some(value) }))
        .collect()
}

/// The plain nodes that replace one fused node. Values are named as a function body reads them.
struct Expansion<'a> {
    original: &'a NodeDef,
    attrs: Attrs,
    /// The original node's inputs that have not been used yet.
    inputs: &'a [String],
    nodes: Vec<NodeDef>,
}

impl<'a> Expansion<'a> {
    fn expand(original: &'a NodeDef) -> Result<Vec<NodeDef>> {
        let (inputs, waits) = original
            .input
            .split_at(original.input.partition_point(|input| !input.starts_with('^')));
        let mut expansion = Self {
            original,
            attrs: Attrs::decode(&original.attr, &Attrs::default()),
            inputs,
            nodes: Vec::new(),
        };
        expansion.expand_op(stem(&original.op).unwrap_or(&original.op))?;
        ensure!(expansion.inputs.is_empty(), "it has {} inputs too many", expansion.inputs.len());
        let last =
            expansion.nodes.last_mut().ok_or_else(|| error!(InvalidArgument, "it fuses no op"))?;
        last.name = original.name.clone();
        last.input.extend_from_slice(waits);
        Ok(expansion.nodes)
    }

    fn take(&mut self) -> Result<String> {
        self.inputs
            .split_off_first()
            .cloned()
            .ok_or_else(|| error!(InvalidArgument, "it has too few inputs"))
    }

    fn add(&mut self, op: &str, inputs: &[&str], attr: Attributes) -> String {
        let (name, input) = (
            format!("{}#{}", self.original.name, self.nodes.len()),
            inputs.iter().map(|&input| input.to_owned()),
        );
        self.nodes.push(NodeDef {
            name: name.clone(),
            op: op.to_owned(),
            input: input.collect(),
            attr,
            device: String::new(),
        });
        format!("{name}:0")
    }

    fn plain(&mut self, op: &str, inputs: &[&str]) -> String {
        self.add(op, inputs, Attributes::new())
    }

    fn constant(&mut self, value: &Tensor) -> Result<String> {
        Ok(self.add(
            "Const",
            &[],
            attributes([("value", AttrKind::Tensor(encode_tensor(value)?.into()))]),
        ))
    }

    /// Adds `op(x, number)`.
    fn with_number(&mut self, op: &str, x: &str, number: f32) -> Result<String> {
        let number = self.constant(&Tensor::scalar(number).cast(self.attrs.get("T")?)?)?;
        Ok(self.plain(op, &[x, &number]))
    }

    fn only(&self, names: &[&str]) -> Attributes {
        let kept = self.original.attr.iter().filter(|(name, _)| names.contains(&name.as_str()));
        kept.map(|(name, value)| (name.clone(), value.clone())).collect()
    }

    fn unfused(&self) -> Attributes {
        let mut attrs = self.original.attr.clone();
        attrs.retain(|name, _| !FUSION_ATTRS.contains(&name.as_str()));
        attrs
    }

    fn expand_op(&mut self, stem: &str) -> Result<String> {
        match stem {
            "DisableCopyOnRead" => self.take().map(|_| self.plain("NoOp", &[])),
            // Nothing reads a `FakeParam`, so any value will do.
            "FakeParam" => self.constant(
                &Tensor::zeros(self.attrs.get("dtype")?, []).or(Tensor::zeros(DType::Bool, []))?,
            ),
            "EagerConst" => self.take().map(|x| self.plain("Identity", &[&x])),
            "Swish" | "FusedMish" => self.take().and_then(|x| self.epilogue_op(stem, x)),
            "UnaryOpsComposition" => {
                let (attrs, x) = (self.attrs.clone(), self.take()?);
                Ok(attrs
                    .get::<Vec<&str>>("op_names")?
                    .into_iter()
                    .fold(x, |x, op| self.plain(op, &[&x])))
            }
            "TensorToHashBucketFast" => {
                let text = self.take().map(|x| self.plain("AsString", &[&x]))?;
                Ok(self.add("StringToHashBucketFast", &[&text], self.only(&["num_buckets"])))
            }
            "LayerNorm" => self.layer_norm(),
            "FusedBatchNormEx" => {
                let mut x = self.take().and_then(|x| {
                    self.batch_norm(x, self.only(&["is_training", "exponential_avg_factor"]))
                })?;
                if !self.inputs.is_empty() {
                    x = self.epilogue_op("Add", x)?;
                }
                let attrs = self.attrs.clone();
                self.epilogue_op(attrs.optional("activation_mode")?.unwrap_or("Identity"), x)
            }
            _ if stem.starts_with("FusedBatchNorm") && !stem.contains("Grad") => {
                self.take().and_then(|x| {
                    self.batch_norm(x, self.only(&["is_training", "exponential_avg_factor"]))
                })
            }
            _ if ["Fused", "PadWith"].iter().any(|start| stem.starts_with(start))
                || stem.ends_with("WithBias") =>
            {
                self.contraction(stem)
            }
            _ => {
                ensure!(
                    self.original.op.starts_with("_Mkl"),
                    Unimplemented,
                    "it is internal to TensorFlow, and not supported"
                );
                let inputs =
                    Vec::from_iter(std::mem::take(&mut self.inputs).iter().map(String::as_str));
                Ok(self.add(stem, &inputs, self.unfused()))
            }
        }
    }

    /// Adds a matrix multiplication or a convolution, with the ops that are fused before and after
    /// it.
    fn contraction(&mut self, stem: &str) -> Result<String> {
        let op = stem
            .trim_start_matches("PadWith")
            .trim_start_matches("Fused")
            .trim_end_matches("WithBias");
        let is_known = matches!(
            op,
            "MatMul" | "BatchMatMulV2" | "Conv2D" | "Conv3D" | "DepthwiseConv2dNative"
        );
        ensure!(is_known, Unimplemented, "that fusion is not supported");
        let (mut x, weights, attrs) = (self.take()?, self.take()?, self.attrs.clone());
        ensure!(
            attrs.optional("filter_format")?.unwrap_or("HWIO") == "HWIO",
            Unimplemented,
            "its filter format is not supported"
        );
        if let Some(paddings) =
            stem.starts_with("PadWith").then(|| self.inputs.split_off_last()).flatten()
        {
            x = self.plain("Pad", &[&x, paddings]);
        }
        let mut own = self.unfused();
        // The fused forms all declare `explicit_paddings`, whether or not the plain op does.
        own.retain(|name, value| {
            name != "explicit_paddings"
                || value.value != Some(AttrKind::List(AttrList::default().into()))
        });
        x = self.add(op, &[&x, &weights], own);
        let fused_ops = if stem.ends_with("WithBias") {
            vec!["BiasAdd"]
        } else {
            attrs.optional("fused_ops")?.unwrap_or_default()
        };
        fused_ops.into_iter().try_fold(x, |x, epilogue_op| self.epilogue_op(epilogue_op, x))
    }

    /// Adds one of the ops that can be fused after a matrix multiplication or a convolution.
    fn epilogue_op(&mut self, epilogue_op: &str, x: String) -> Result<String> {
        Ok(match epilogue_op.trim_start_matches("_Mkl").trim_start_matches('_') {
            "BiasAdd" => {
                let (bias, is_planar) = (
                    self.take()?,
                    self.attrs
                        .optional("data_format")?
                        .is_some_and(|format: &str| format.starts_with("NC")),
                );
                let format = AttrKind::Bytes(if is_planar { "NCHW" } else { "NHWC" }.into());
                self.add("BiasAdd", &[&x, &bias], attributes([("data_format", format)]))
            }
            "Add" => self.take().map(|other| self.plain("AddV2", &[&x, &other]))?,
            "Mul" => self.take().map(|other| self.plain("Mul", &[&x, &other]))?,
            "FusedBatchNorm" => {
                self.batch_norm(x, attributes([("is_training", AttrKind::Bool(false))]))?
            }
            op @ ("Identity" | "Relu" | "Relu6" | "Elu" | "Tanh" | "Sigmoid") => {
                self.plain(op, &[&x])
            }
            "LeakyRelu" => {
                let alpha = self.attrs.optional("leakyrelu_alpha")?.unwrap_or(0.2);
                self.add("LeakyRelu", &[&x], attributes([("alpha", AttrKind::Float(alpha))]))
            }
            gated => {
                let gate = self.gate(gated, &x)?;
                self.plain("Mul", &[&x, &gate])
            }
        })
    }

    /// Returns the factor by which a gated activation multiplies its input.
    fn gate(&mut self, activation: &str, x: &str) -> Result<String> {
        let centred = match activation {
            "Swish" => return Ok(self.plain("Sigmoid", &[x])),
            "FusedMish" | "Mish" => {
                let soft = self.plain("Softplus", &[x]);
                return Ok(self.plain("Tanh", &[&soft]));
            }
            "FusedHardSwish" => {
                let shifted = self.with_number("AddV2", x, 3.0)?;
                let clipped = self.plain("Relu6", &[&shifted]);
                return self.with_number("RealDiv", &clipped, 6.0);
            }
            "GeluExact" => self
                .with_number("Mul", x, FRAC_1_SQRT_2)
                .map(|scaled| self.plain("Erf", &[&scaled]))?,
            "GeluApproximate" => {
                let cube = self.with_number("Pow", x, 3.0)?;
                let bend = self.with_number("Mul", &cube, 0.044715)?;
                let sum = self.plain("AddV2", &[x, &bend]);
                self.with_number("Mul", &sum, FRAC_2_PI.sqrt())
                    .map(|scaled| self.plain("Tanh", &[&scaled]))?
            }
            _ => bail!(Unimplemented, "the fused op {activation:?} is not supported"),
        };
        let raised = self.with_number("AddV2", &centred, 1.0)?;
        self.with_number("Mul", &raised, 0.5)
    }

    fn batch_norm(&mut self, x: String, mut attrs: Attributes) -> Result<String> {
        let (scale, offset, mean, variance) =
            (self.take()?, self.take()?, self.take()?, self.take()?);
        attrs.extend(self.only(&["epsilon", "data_format"]));
        Ok(self.add("FusedBatchNormV3", &[&x, &scale, &offset, &mean, &variance], attrs))
    }

    /// Adds a layer normalization along the last axis.
    fn layer_norm(&mut self) -> Result<String> {
        let (x, scale, offset, axis) =
            (self.take()?, self.take()?, self.take()?, self.constant(&Tensor::scalar(-1i32))?);
        let keep = || attributes([("keep_dims", AttrKind::Bool(true))]);
        let mean = self.add("Mean", &[&x, &axis], keep());
        let centred = self.plain("Sub", &[&x, &mean]);
        let squares = self.plain("Square", &[&centred]);
        let variance = self.add("Mean", &[&squares, &axis], keep());
        let padded =
            self.with_number("AddV2", &variance, self.attrs.optional("epsilon")?.unwrap_or(0.001))?;
        let factor = self.plain("Rsqrt", &[&padded]);
        let normal = self.plain("Mul", &[&centred, &factor]);
        let scaled = self.plain("Mul", &[&normal, &scale]);
        Ok(self.plain("AddV2", &[&scaled, &offset]))
    }
}
