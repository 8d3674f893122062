//! Custom calls and composites: the ops that StableHLO knows only by name.

use super::Translator;
use super::array::Array;
use super::instruction::{Instruction, ensure_rank, first_of_one_rank};
use super::region::HAS_EFFECTS;
use super::size::Size;
use crate::error::{Result, bail, ensure, error};
use crate::graph::Node;
use crate::stablehlo::{Attr, Attrs, Region};
use crate::tensor::{DType, Tensor};

/// The starts of the names of calls into a platform's own libraries.
const PLATFORMS: [(&str, &str); 7] = [
    ("cu", "CUDA"),
    ("__cudnn", "CUDA"),
    ("__gpu$", "a GPU"),
    ("mosaic_gpu", "a GPU"),
    ("triton", "a GPU"),
    ("hip", "ROCm"),
    ("tpu", "TPU"),
];

/// The functions that are one op of TensorFlow's, by their names after `chlo.` or `mhlo.`.
const FUNCTIONS: [(&str, &str); 10] = [
    ("acos", "Acos"),
    ("acosh", "Acosh"),
    ("asin", "Asin"),
    ("asinh", "Asinh"),
    ("atanh", "Atanh"),
    ("cosh", "Cosh"),
    ("erf", "Erf"),
    ("erfc", "Erfc"),
    ("sinh", "Sinh"),
    ("tan", "Tan"),
];

pub fn dictionary<'a>(it: &Instruction<'a>, names: &[&str]) -> Attrs {
    let found = names.iter().find_map(|name| match it.op.attrs.get(name) {
        Some(Attr::Dictionary(attrs)) => Some(attrs.clone()),
        _ => None,
    });
    found.unwrap_or_default()
}

impl<'a> Translator<'a> {
    pub fn composite_op(&mut self, it: &Instruction<'a>) -> Result<Vec<Array>> {
        match self.known_function(
            it,
            it.op.attrs.text("name")?,
            &dictionary(it, &["composite_attributes"]),
        )? {
            Some(results) => Ok(results),
            None => self.call(it.op.attrs.text("decomposition")?, it.operands.clone()),
        }
    }

    /// The functions of XLA's other dialects that we have kernels for.
    fn known_function(
        &mut self,
        it: &Instruction,
        name: &str,
        attrs: &Attrs,
    ) -> Result<Option<Vec<Array>>> {
        let (Some(("chlo" | "mhlo", name)), [x]) = (name.split_once('.'), &it.operands[..]) else {
            return Ok(None);
        };
        Ok(match FUNCTIONS.iter().find(|(own, _)| *own == name) {
            Some((_, op)) if x.dtype.is_float() => Some(vec![self.map(op, &[x])]),
            None if matches!(name, "top_k" | "topk") && attrs.flag("largest").unwrap_or(true) => {
                Some(self.top_k(x, &attrs.int("k")?.into())?)
            }
            _ => None,
        })
    }

    pub fn custom_call_op(&mut self, it: &Instruction<'a>) -> Result<Vec<Array>> {
        let target = it.op.attrs.text("call_target_name")?;
        if let Some(results) =
            self.known_function(it, target, &dictionary(it, &["mhlo.attributes"]))?
        {
            return Ok(results);
        }
        match target {
            "shape_assertion" => self.shape_assertion(it).map(|()| Vec::new()),
            // These only guide a compiler.
            "Sharding"
            | "LayoutConstraint"
            | "annotate_device_placement"
            | "xla.sdy.FuncResultSharding" => Ok(it.operands.clone()),
            "stablehlo.dynamic_rng_bit_generator" => self.rng_bits_op(it),
            "ducc_fft" | "dynamic_ducc_fft" => Ok(vec![self.ducc_fft(it, target != "ducc_fft")?]),
            _ if let Some(results) = self.lapack_call(it, target)? => Ok(results),
            _ if let Some(results) = self.portable_call(it, target)? => Ok(results),
            "stablehlo.dynamic_top_k" => {
                let [x, count] = it.operands()?;
                let count = self.scalar_size(count)?;
                self.top_k(x, &count)
            }
            "ApproxTopK" | "stablehlo.dynamic_approx_top_k" => self.approximate_top_k(it),
            "stablehlo.dynamic_reduce_window" => {
                self.dynamic_reduce_window(it, self.called_computation(it)?)
            }
            _ if target.contains("callback") || target == "tf.call_tf_function" => {
                bail!(Unimplemented, "{HAS_EFFECTS}")
            }
            _ => match PLATFORMS.iter().find(|(prefix, _)| target.starts_with(prefix)) {
                Some((_, platform)) => bail!(
                    Unimplemented,
                    "the call {target:?}, which only {platform} has; export it with \"cpu\" among its platforms"
                ),
                None => bail!(Unimplemented, "the custom call {target:?}"),
            },
        }
    }

    /// Translates a call into a platform's library that means the same on every platform.
    fn portable_call(&mut self, it: &Instruction, target: &str) -> Result<Option<Vec<Array>>> {
        let Some(("cpu" | "cu" | "hip" | "oneapi", name)) = target.split_once('_') else {
            return Ok(None);
        };
        Ok(Some(match (name.strip_suffix("_ffi").unwrap_or(name), it.data_operands()?) {
            ("digamma", [x]) => vec![self.map("Digamma", &[x])],
            ("lgamma", [x]) => vec![self.map("Lgamma", &[x])],
            ("lu_pivots_to_permutation", _) => vec![self.pivots_to_permutation(it)?],
            ("threefry2x32", _) => self.threefry_call(it)?,
            _ => return Ok(None),
        }))
    }

    /// The shape of one result: the declared one, or else what the call's operands say.
    pub fn custom_result_dims(&mut self, it: &Instruction, index: usize) -> Result<Vec<Size>> {
        let lacks = || error!(InvalidArgument, "nothing gives the shape of its result {index}");
        let (_, shape) = it.results.get(index).ok_or_else(lacks)?;
        if let Some(dims) = shape.iter().map(|size| size.map(|it| Size::from(it as i64))).collect()
        {
            return Ok(dims);
        }
        let shapes = &it.operands[it.data_operands()?.len()..];
        let dims = self.read_sizes(shapes.get(index).ok_or_else(lacks)?)?;
        Some(dims).filter(|dims| dims.len() == shape.len()).ok_or_else(lacks)
    }

    fn scalar_size(&mut self, x: &Array) -> Result<Size> {
        ensure_rank(x, 0)?;
        Ok(self.read_sizes(x)?.remove(0))
    }

    fn called_computation(&self, it: &Instruction) -> Result<&'a Region> {
        let function = match it.op.attrs.get("called_computations") {
            Some(Attr::Array(names)) if let [Attr::Text(name)] = &names[..] => {
                str::from_utf8(name).ok().and_then(|name| self.state.module.functions.get(name))
            }
            _ => None,
        };
        function
            .map(|it| &it.body)
            .ok_or_else(|| error!(InvalidArgument, "it must call one function"))
    }

    /// The result is exact, as it is on XLA's CPU.
    fn approximate_top_k(&mut self, it: &Instruction<'a>) -> Result<Vec<Array>> {
        let (attrs, comparator) = (
            dictionary(it, &["mhlo.backend_config", "backend_config"]),
            self.called_computation(it)?,
        );
        let ([x, positions, _, _], count) = it.split_operands()?;
        ensure!(
            attrs.flag("aggregate_to_topk")?,
            Unimplemented,
            "ApproxTopK with aggregate_to_topk=false"
        );
        let axis = crate::kernels::resolve_axis(
            attrs.int("reduction_dim")?,
            first_of_one_rank(&it.operands[..2])?.rank(),
        )?;
        let count = count
            .first()
            .map_or_else(|| Ok(attrs.int("top_k")?.into()), |count| self.scalar_size(count))?;
        let direction = match &comparator.ops[..] {
            [op] if comparator.arguments.starts_with(&op.operands) => {
                op.attrs.text("comparison_direction").ok()
            }
            _ => None,
        };
        ensure!(
            matches!(direction, Some("GT" | "LT")),
            Unimplemented,
            "ApproxTopK with a comparator of its own"
        );
        let best = self.top_positions(x, axis, &count, direction == Some("GT"))?;
        Ok([x, positions].map(|x| self.take_along(x, axis, &best)).into())
    }

    /// Fails the call with JAX's message, in which `{0}` stands for the first of the sizes.
    fn shape_assertion(&mut self, it: &Instruction) -> Result<()> {
        let ([condition], sizes) = it.split_operands()?;
        if !self.state.checks_shapes {
            return Ok(());
        }
        let mut inputs = vec![self.tensor(condition)];
        let (mut rest, mut text) = (it.op.attrs.text("error_message")?, String::new());
        while let Some((before, after)) = rest.split_once('{') {
            let named = after
                .split_once('}')
                .and_then(|(index, after)| Some((sizes.get(index.parse::<usize>().ok()?)?, after)));
            text += before;
            rest = named.map_or(after, |(_, after)| after);
            match named {
                // `Assert` puts a space between its inputs.
                Some((size, _)) => {
                    inputs.extend([self.words(&std::mem::take(&mut text)), self.tensor(size)])
                }
                None => text.push('{'),
            }
        }
        inputs.push(self.words(&(text + rest)));
        ensure!(condition.dtype == DType::Bool, "its condition must be a boolean");
        self.add(Node { outputs: 0, ..self.named_node("Assert") }, &inputs);
        if self.frame_number() == 0 {
            self.assume(condition);
        }
        Ok(())
    }

    fn words(&mut self, text: &str) -> super::Value {
        self.literal(Tensor::scalar(text.trim().as_bytes().to_vec()))
    }
}
