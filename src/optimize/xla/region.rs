//! Walks the ops of functions and regions, and hands each to its rule.

use super::array::Array;
use super::instruction::{Declared, Instruction};
use super::size::Size;
use super::{Translation, Translator, elementwise};
use crate::error::{Code, Result, bail, ensure, error};
use crate::optimize::inline::{MAX_DEPTH, MAX_NODES};
use crate::stablehlo::{Op, Region, Type, ValueId};

/// TensorFlow's slices have a bit for each axis, and some rules add axes of their own.
const MAX_RANK: usize = 32;
/// Sizes are computed in `int32`, as JAX computes them.
const MAX_SIZE: usize = i32::MAX as usize;

/// Ops that write to the world outside the module, or read from it.
const EFFECTS: [&str; 6] = ["after_all", "create_token", "infeed", "outfeed", "recv", "send"];
pub const HAS_EFFECTS: &str =
    "effects or callbacks; export it without `jax.debug`, callbacks and `call_tf`";

/// No call that we know gives a longer tuple.
const MAX_CALL_RESULTS: usize = 16;

fn tensor_type(ty: &Type) -> Result<Declared<'_>> {
    match ty {
        Type::Tensor(_, shape) if shape.len() > MAX_RANK => {
            bail!(Unimplemented, "a tensor of rank {}", shape.len())
        }
        Type::Tensor(_, shape) if shape.iter().flatten().any(|&size| size > MAX_SIZE) => {
            bail!(Unimplemented, "an axis of more than {MAX_SIZE} elements")
        }
        Type::Tensor(dtype, shape) => Ok((*dtype, shape)),
        Type::Token => bail!(Unimplemented, "{HAS_EFFECTS}"),
        Type::Tuple(_) => bail!(Unimplemented, "a tuple that passes between regions"),
        Type::Other(description) => bail!(Unimplemented, "{description}"),
    }
}

impl<'a> Translator<'a> {
    pub fn declared(&self, id: ValueId) -> Result<Declared<'a>> {
        tensor_type(&self.state.module.types[id])
    }

    pub fn value(&self, id: ValueId) -> Result<Array> {
        self.declared(id)?;
        let value = self.state.values[id].as_ref().map(|x| self.with_assumptions(x));
        value.ok_or_else(|| error!(InvalidArgument, "a value is used before it is defined"))
    }

    pub fn call(&mut self, name: &str, arguments: Vec<Array>) -> Result<Vec<Array>> {
        let function = self.state.module.functions.get(name);
        let function =
            function.ok_or_else(|| error!(InvalidArgument, "there is no function {name:?}"))?;
        self.region(&function.body, arguments)
    }

    pub fn region(&mut self, region: &'a Region, arguments: Vec<Array>) -> Result<Vec<Array>> {
        ensure!(
            self.state.depth < MAX_DEPTH,
            Unimplemented,
            "calls and regions nested more than {MAX_DEPTH} deep"
        );
        let (expected, given) = (region.arguments.len(), arguments.len());
        ensure!(expected == given, "a region takes {expected} arguments, not {given}");
        for (&id, argument) in region.arguments.iter().zip(arguments) {
            self.state.values[id] = Some(argument);
        }
        let outer = self.state.current_op;
        self.state.depth += 1;
        let outcome = region.ops.iter().try_for_each(|op| self.op(op));
        (self.state.depth, self.state.current_op) = (self.state.depth - 1, outer);
        outcome?;
        region.results.iter().map(|&id| self.value(id)).collect()
    }

    /// Applies a region on scalars to each element of some arrays of one shape.
    pub fn apply(&mut self, region: &'a Region, arguments: Vec<Array>) -> Result<Vec<Array>> {
        let dims = arguments.first().map_or(Vec::new(), |first| first.dims.clone());
        let mut typed = Vec::new();
        for (&id, argument) in region.arguments.iter().zip(&arguments) {
            let (dtype, shape) = self.declared(id)?;
            ensure!(
                shape.is_empty(),
                Unimplemented,
                "a reduction whose body takes more than scalars"
            );
            ensure!(argument.rank() == dims.len(), "the operands differ in rank");
            typed.push(self.convert(argument, dtype));
        }
        ensure!(typed.len() == arguments.len(), "a region takes too few arguments");
        let outer = std::mem::replace(&mut self.state.is_vectorizing, true);
        let results = self.region(region, typed);
        self.state.is_vectorizing = outer;
        Ok(results?.iter().map(|result| result.broadcast(&dims)).collect())
    }

    fn op(&mut self, op: &'a Op) -> Result<()> {
        self.state.ops_seen += 1;
        ensure!(
            self.state.ops_seen <= MAX_NODES,
            ResourceExhausted,
            "the module has more than {MAX_NODES} ops once calls are inlined"
        );
        self.check()?;
        self.state.current_op = &op.name;
        if self.tuple_op(op)? {
            return Ok(());
        }
        ensure!(!EFFECTS.contains(&&*op.name), Unimplemented, "{HAS_EFFECTS}");
        let operands = op.operands.iter().map(|&id| self.value(id)).collect::<Result<_>>()?;
        let (ids, results) = self.results_of(op)?;
        let it = Instruction { op, operands, results };
        let frame = self.frame_number();
        let results = match self.instruction(&it) {
            // Going on with stand-ins lets one message name all that is missing.
            Err(error) if error.code() == Code::Unimplemented && frame == self.frame_number() => {
                self.state.refusals.insert(error.message().to_owned());
                let stand_in = |&(dtype, shape): &Declared| {
                    let value = self.int(dtype, 0).value;
                    self.measured(value, dtype, shape)
                };
                it.results.iter().map(stand_in).collect()
            }
            Err(error)
                if error.code() == Code::InvalidArgument
                    && op.regions.is_empty()
                    && &*op.name != "call" =>
            {
                return Err(error.within(format_args!("its op {}", op.name.escape_debug())));
            }
            results => results?,
        };
        for (id, result) in ids.into_iter().zip(results) {
            self.state.values[id] = Some(result);
        }
        Ok(())
    }

    /// Returns where an op's results go, and their types. Older custom calls give one tuple, whose
    /// elements get places of their own.
    fn results_of(&mut self, op: &Op) -> Result<(Vec<ValueId>, Vec<Declared<'a>>)> {
        let Translation { module, values, tuples, .. } = &mut self.state;
        if let ("custom_call", &[tuple]) = (&*op.name, &op.results[..])
            && let Type::Tuple(parts) = &*module.types[tuple]
        {
            ensure!(
                parts.len() <= MAX_CALL_RESULTS,
                Unimplemented,
                "a custom call with {} results",
                parts.len()
            );
            let ids = tuples.entry(tuple).or_insert_with(|| {
                values.resize(values.len() + parts.len(), None);
                (values.len() - parts.len()..values.len()).collect()
            });
            return Ok((
                ids.clone(),
                parts.iter().map(|it| tensor_type(it)).collect::<Result<_>>()?,
            ));
        }
        Ok((
            op.results.clone(),
            op.results.iter().map(|&id| self.declared(id)).collect::<Result<_>>()?,
        ))
    }

    /// A tuple is only a list of the values in it. Returns whether the op is one on tuples.
    fn tuple_op(&mut self, op: &Op) -> Result<bool> {
        match (&*op.name, &op.operands[..], &op.results[..]) {
            ("tuple", parts, &[tuple]) => drop(self.state.tuples.insert(tuple, parts.into())),
            ("get_tuple_element", &[tuple], &[result]) => {
                let parts = self
                    .state
                    .tuples
                    .get(&tuple)
                    .ok_or_else(|| error!(Unimplemented, "an op that gives a tuple"))?;
                let part = parts.get(op.attrs.int("index")? as usize).copied();
                let part =
                    part.ok_or_else(|| error!(InvalidArgument, "a tuple has too few elements"))?;
                self.state.values[result] = self.state.values[part].clone();
                if let Some(inner) = self.state.tuples.get(&part).cloned() {
                    self.state.tuples.insert(result, inner);
                }
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn instruction(&mut self, it: &Instruction<'a>) -> Result<Vec<Array>> {
        let is_scalar = |&id: &ValueId| self.declared(id).is_ok_and(|(_, shape)| shape.is_empty());
        let mut operands = it.op.operands.iter().zip(&it.operands);
        let is_vectorized =
            self.state.is_vectorizing && operands.any(|(id, x)| is_scalar(id) && x.rank() > 0);
        if is_vectorized {
            return match it.name() {
                "call" | "composite" => self.rule(it),
                "broadcast_in_dim" | "reshape" if it.result()?.1.is_empty() => {
                    Ok(it.operands.clone())
                }
                name => match elementwise::translate(self, it)? {
                    Some(result) => Ok(vec![result]),
                    None => {
                        bail!(Unimplemented, "{name} in the body of a reduction, sort or scatter")
                    }
                },
            };
        }
        let is_empty = |(_, shape): &Declared| shape.contains(&Some(0)) && !shape.contains(&None);
        if !it.results.is_empty() && it.results.iter().all(is_empty) {
            let empty = |&(dtype, shape): &Declared| {
                let dims =
                    Vec::from_iter(shape.iter().flatten().map(|&size| Size::from(size as i64)));
                self.zeros(dtype, &dims)
            };
            return Ok(it.results.iter().map(empty).collect());
        }
        let results = self.rule(it)?;
        ensure!(
            results.len() == it.results.len(),
            "it gives {} results, not {}",
            results.len(),
            it.results.len()
        );
        let refine = |(result, declared)| {
            let result = self.refine(result, declared)?;
            Ok(self.follow(it, result))
        };
        results.into_iter().zip(it.results.iter().copied()).map(refine).collect()
    }

    /// Checks a result against its declared type, which may know more of its sizes.
    pub fn refine(&mut self, mut x: Array, (dtype, shape): Declared) -> Result<Array> {
        let agrees = |(size, declared): (&Size, &Option<usize>)| match (size.known(), declared) {
            (Some(size), Some(declared)) => size == *declared as i64,
            (size, _) => size.is_none_or(|size| size >= 0),
        };
        let fits =
            x.dtype == dtype && x.rank() == shape.len() && x.dims.iter().zip(shape).all(agrees);
        ensure!(fits, "a value does not have the type that the module declares for it");
        if x.dims.iter().any(Size::is_large) {
            let value = self.tensor(&x);
            x = self.measured(value, dtype, shape);
        }
        let size = |(size, declared): (&Size, &Option<usize>)| {
            declared.map_or(size.clone(), |it| (it as i64).into())
        };
        Ok(x.broadcast(&Vec::from_iter(x.dims.iter().zip(shape).map(size))))
    }

    fn rule(&mut self, it: &Instruction<'a>) -> Result<Vec<Array>> {
        if let Some(result) = elementwise::translate(self, it)? {
            return Ok(vec![result]);
        }
        let result = match it.name() {
            "constant" => self.constant_op(it),
            "get_dimension_size" => self.dimension_size_op(it),
            "iota" | "dynamic_iota" => self.iota_op(it),
            "broadcast" | "broadcast_in_dim" | "dynamic_broadcast_in_dim" => self.broadcast_op(it),
            "reshape" | "dynamic_reshape" => self.reshape_op(it),
            "transpose" => Self::transpose_op(it),
            "reverse" => self.reverse_op(it),
            "concatenate" => self.concatenate_op(it),
            "slice" | "real_dynamic_slice" => self.slice_op(it),
            "dynamic_slice" => self.dynamic_slice_op(it),
            "dynamic_update_slice" => self.update_slice_op(it),
            "pad" | "dynamic_pad" => self.pad_op(it),
            "dot" | "dot_general" => self.dot_op(it),
            "convolution" | "dynamic_conv" => self.convolution_op(it),
            "gather" | "dynamic_gather" => self.gather_op(it),
            "cholesky" => self.cholesky_op(it),
            "triangular_solve" => self.triangular_solve_op(it),
            "fft" => self.fft_op(it),
            "rng" => self.rng_op(it),
            "select_and_scatter" => self.select_and_scatter_op(it),
            _ => return self.rule_with_results(it),
        };
        Ok(vec![result?])
    }

    fn rule_with_results(&mut self, it: &Instruction<'a>) -> Result<Vec<Array>> {
        match it.name() {
            "call" => self.call(it.op.attrs.text("callee")?, it.operands.clone()),
            "composite" => self.composite_op(it),
            "custom_call" => self.custom_call_op(it),
            "while" => self.while_op(it),
            "if" | "case" => self.branch_op(it),
            "map" => self.apply(&it.regions::<1>()?[0], it.operands.clone()),
            "reduce" => self.reduce_op(it),
            "reduce_window" => self.reduce_window_op(it),
            "scatter" => self.scatter_op(it),
            "sort" => self.sort_op(it),
            "rng_bit_generator" => self.rng_bits_op(it),
            "batch_norm_grad" | "batch_norm_inference" | "batch_norm_training" => {
                self.batch_norm_op(it)
            }
            // These only guide a compiler.
            "optimization_barrier"
            | "builtin.unrealized_conversion_cast"
            | "sdy.propagation_barrier"
            | "sdy.reshard"
            | "sdy.sharding_constraint" => Ok(it.operands.clone()),
            "sdy.sharding_group" => Ok(Vec::new()),
            name => bail!(Unimplemented, "the op {}", name.escape_debug()),
        }
    }
}
