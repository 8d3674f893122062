//! The ops that apply an optimizer's step to a variable and its slots, in place.

use half::{bf16, f16};
use num_traits::Float;

use super::rule::Rule;
use super::update::{Places, update, update_rows};
use super::variable::rows;
use crate::error::{Result, bail, ensure};
use crate::kernels::base::{Args, Context, Outputs, Registry, kernel_with_outputs};
use crate::tensor::{DType, Element, Tensor};

/// Each op's inputs, a letter for each: a variable, a scalar, the gradient, its indices, or the
/// global step.
const OPS: [(&str, Rule, &str); 30] = [
    ("ResourceApplyGradientDescent", Rule::GradientDescent, "vsg"),
    ("ResourceApplyProximalGradientDescent", Rule::ProximalGradientDescent, "vsssg"),
    ("ResourceApplyMomentum", Rule::Momentum, "vvsgs"),
    ("ResourceApplyKerasMomentum", Rule::KerasMomentum, "vvsgs"),
    ("ResourceApplyAdagrad", Rule::Adagrad, "vvsg"),
    ("ResourceApplyAdagradV2", Rule::AdagradV2, "vvssg"),
    ("ResourceApplyAdagradDA", Rule::DualAveraging, "vvvgssst"),
    ("ResourceApplyProximalAdagrad", Rule::ProximalAdagrad, "vvsssg"),
    ("ResourceApplyAdadelta", Rule::Adadelta, "vvvsssg"),
    ("ResourceApplyFtrl", Rule::Ftrl, "vvvgssss"),
    ("ResourceApplyFtrlV2", Rule::FtrlV2, "vvvgsssss"),
    ("ResourceApplyAdam", Rule::Adam, "vvvssssssg"),
    ("ResourceApplyAdamWithAmsgrad", Rule::Amsgrad, "vvvvssssssg"),
    ("ResourceApplyAdaMax", Rule::AdaMax, "vvvsssssg"),
    ("ResourceApplyRMSProp", Rule::RmsProp, "vvvssssg"),
    ("ResourceApplyCenteredRMSProp", Rule::CenteredRmsProp, "vvvvssssg"),
    ("ResourceApplyAddSign", Rule::AddSign, "vvssssg"),
    ("ResourceApplyPowerSign", Rule::PowerSign, "vvssssg"),
    ("ResourceSparseApplyProximalGradientDescent", Rule::ProximalGradientDescent, "vsssgi"),
    ("ResourceSparseApplyMomentum", Rule::Momentum, "vvsgis"),
    ("ResourceSparseApplyKerasMomentum", Rule::KerasMomentum, "vvsgis"),
    ("ResourceSparseApplyAdagrad", Rule::Adagrad, "vvsgi"),
    ("ResourceSparseApplyAdagradV2", Rule::AdagradV2, "vvssgi"),
    ("ResourceSparseApplyAdagradDA", Rule::DualAveraging, "vvvgissst"),
    ("ResourceSparseApplyProximalAdagrad", Rule::ProximalAdagrad, "vvsssgi"),
    ("ResourceSparseApplyAdadelta", Rule::Adadelta, "vvvsssgi"),
    ("ResourceSparseApplyFtrl", Rule::Ftrl, "vvvgissss"),
    ("ResourceSparseApplyFtrlV2", Rule::FtrlV2, "vvvgisssss"),
    ("ResourceSparseApplyRMSProp", Rule::RmsProp, "vvvssssgi"),
    ("ResourceSparseApplyCenteredRMSProp", Rule::CenteredRmsProp, "vvvvssssgi"),
];

pub fn register(ops: &mut Registry) {
    for (name, rule, layout) in OPS {
        ops.add(name, layout.len(), move |setup| {
            let option =
                rule.option().map_or(Ok(false), |(name, default)| setup.get_or(name, default))?;
            kernel_with_outputs(move |args, cx| {
                let step = OptimizerStep { rule, option, layout, args };
                match step.gradient().dtype() {
                    DType::F32 => step.apply::<f32>(cx),
                    DType::F64 => step.apply::<f64>(cx),
                    DType::F16 => step.apply::<f16>(cx),
                    DType::BF16 => step.apply::<bf16>(cx),
                    other => bail!(Unimplemented, "dtype {other} is not supported"),
                }
                .map(|()| Outputs::new())
            })
        })
        .hints(&["use_locking"])
        .outputs(&[])
        .writes_variables(layout.matches('v').count())
        .writes_sparsely(layout.contains('i'));
    }
}

struct OptimizerStep<'a> {
    rule: Rule,
    option: bool,
    layout: &'static str,
    args: &'a Args<'a>,
}

impl OptimizerStep<'_> {
    fn inputs(&self, kind: char) -> impl Iterator<Item = &Tensor> {
        self.layout.match_indices(kind).map(|(at, _)| &self.args[at])
    }

    fn gradient(&self) -> &Tensor {
        self.inputs('g').next().expect("every layout has a gradient")
    }

    fn scalars<T: Element + Float>(&self) -> Result<Vec<T>> {
        let scalar = |tensor: &Tensor| {
            ensure!(tensor.rank() == 0, "expected a scalar, got {}", tensor.summary());
            Ok(tensor.as_slice::<T>()?[0])
        };
        let mut scalars = self.inputs('s').map(scalar).collect::<Result<Vec<T>>>()?;
        for global_step in self.inputs('t') {
            ensure!(global_step.dtype() == DType::I64, "the global step must be int64");
            scalars.push(scalar(&global_step.cast(T::DTYPE)?)?);
        }
        if let (Rule::Ftrl | Rule::FtrlV2 | Rule::ProximalAdagrad, &[rate, ref rest @ ..]) =
            (self.rule, &scalars[..])
        {
            let (strengths, power) =
                rest.split_at(rest.len() - usize::from(self.rule != Rule::ProximalAdagrad));
            ensure!(
                rate > T::zero() || (self.option && rate.is_zero()),
                "the learning rate must be positive"
            );
            ensure!(
                strengths.iter().all(|&strength| strength >= T::zero()),
                "the regularization must not be negative"
            );
            ensure!(power.iter().all(|&power| power <= T::zero()), "lr_power must not be positive");
        }
        Ok(scalars)
    }

    fn apply<T: Element + Float>(&self, cx: &Context) -> Result<()> {
        let (scalars, gradient) = (self.scalars::<T>()?, self.gradient());
        let handles = Vec::from_iter(self.inputs('v'));
        let work = gradient.len() * handles.len();
        cx.spend(work)?;
        let check = |values: &[&Tensor]| {
            let is_alike =
                |value: &&Tensor| value.dtype() == T::DTYPE && value.shape() == values[0].shape();
            ensure!(
                values.iter().all(is_alike),
                "the variable, its slots and the gradient must be alike"
            );
            Ok(())
        };
        let Some(indices) = self.inputs('i').next() else {
            let prepare = |values: &[&Tensor]| {
                let shape = check(values).map(|()| values[0].shape())?;
                ensure!(shape == gradient.shape(), "the variable has shape {shape:?}");
                Ok((work, ()))
            };
            return update(cx, &handles, prepare, |(), values| {
                self.step(&scalars, values.iter_mut().map(|value| &mut **value), &[0]);
                Ok(())
            });
        };
        let find = &mut |values: &[&Tensor]| {
            check(values)?;
            ensure!(indices.rank() == 1, "the indices must be a vector");
            let rows = rows(cx, values[0], indices, gradient)?;
            Ok(Places { width: gradient.len() / rows.len().max(1), rows })
        };
        update_rows(cx, &handles, find, &|mut copies, places| {
            self.step(&scalars, copies.iter_mut(), places);
            Ok(copies)
        })
    }

    /// Applies each equal part of the gradient to the row of the values that its place names.
    fn step<'v, T: Element + Float>(
        &self,
        scalars: &[T],
        values: impl Iterator<Item = &'v mut Tensor>,
        places: &[i64],
    ) {
        let gradient = self.gradient();
        let len = (gradient.len() / places.len()).max(1);
        let mut whole = Vec::from_iter(values.map(|value| value.words_mut::<T>()));
        for (&row, gradient) in places.iter().zip(gradient.words().chunks(len)) {
            let mut slots =
                Vec::from_iter(whole.iter_mut().map(|slot| &mut slot[row as usize * len..][..len]));
            self.rule.step(self.option, scalars, &mut slots, gradient);
        }
    }
}
