//! A value in a module, with StableHLO's ops as its methods. Methods that take two arrays broadcast
//! as numpy does. Every method expects shapes that fit.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use super::module::{Module, integers};
use crate::pjrt::ffi::Type;
use crate::tensor::{DType, Shape};

#[derive(Clone, Copy)]
pub struct Array<'m> {
    pub module: &'m Module,
    pub number: usize,
}

/// An array, or a number that takes the dtype of the other operand.
pub trait Operand<'m>: Copy {
    fn beside(self, other: Array<'m>) -> Array<'m>;
}

impl<'m> Operand<'m> for Array<'m> {
    fn beside(self, _: Self) -> Self {
        self
    }
}

impl<'m> Operand<'m> for f64 {
    fn beside(self, other: Array<'m>) -> Array<'m> {
        other.module.scalar(other.dtype(), self)
    }
}

fn broadcast_all<'m, const N: usize>(arrays: [Array<'m>; N]) -> [Array<'m>; N] {
    let shapes = arrays.map(Array::shape);
    let mut shape = Shape::from_elem(1, shapes.iter().map(Shape::len).max().unwrap_or(0));
    for own in &shapes {
        let pairs = shape.iter_mut().rev().zip(own.iter().rev());
        pairs.filter(|(_, own)| **own != 1).for_each(|(size, own)| *size = *own);
    }
    arrays.map(|array| array.broadcast(&shape))
}

impl<'m> Array<'m> {
    pub fn array_type(self) -> Type {
        self.module.type_of(self.number)
    }

    pub fn dtype(self) -> DType {
        self.array_type().dtype
    }

    pub fn shape(self) -> Shape {
        self.array_type().shape
    }

    pub fn rank(self) -> usize {
        self.shape().len()
    }

    pub fn count(self) -> usize {
        self.shape().iter().product()
    }

    pub fn like(self, value: f64) -> Self {
        value.beside(self)
    }

    /// Emits an op on this array and others, whose result has this array's dtype.
    pub fn derive(self, op: &str, others: &[Self], attributes: &str, shape: &[usize]) -> Self {
        self.module.op(op, &[&[self], others].concat(), attributes, Type::new(self.dtype(), shape))
    }

    pub fn unary(self, op: &str) -> Self {
        self.derive(op, &[], "", &self.shape())
    }

    pub fn binary(self, op: &str, other: impl Operand<'m>) -> Self {
        let [left, right] = broadcast_all([self, other.beside(self)]);
        left.derive(op, &[right], "", &left.shape())
    }

    pub fn max(self, other: impl Operand<'m>) -> Self {
        self.binary("maximum", other)
    }

    pub fn min(self, other: impl Operand<'m>) -> Self {
        self.binary("minimum", other)
    }

    /// Compares elements in a `direction`, which is `EQ`, `NE`, `LT`, `LE`, `GT` or `GE`.
    pub fn compare(self, direction: &str, other: impl Operand<'m>) -> Self {
        let pair = broadcast_all([self, other.beside(self)]);
        // Without the type, XLA folds constants as if they were unsigned.
        let kind = match self.dtype() {
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => "SIGNED",
            dtype if dtype.is_float() => "FLOAT",
            _ => "UNSIGNED",
        };
        let attribute = format!(
            "comparison_direction = #stablehlo<comparison_direction {direction}>, \
             compare_type = #stablehlo<comparison_type {kind}>"
        );
        self.module.op("compare", &pair, &attribute, Type::new(DType::Bool, &pair[0].shape()))
    }

    pub fn is_nan(self) -> Self {
        self.compare("NE", self)
    }

    /// Chooses between two values by this array, which must hold booleans.
    pub fn select(self, then: Self, otherwise: impl Operand<'m>) -> Self {
        let all = broadcast_all([self, then, otherwise.beside(then)]);
        self.module.op("select", &all, "", all[1].array_type())
    }

    pub fn convert(self, dtype: DType) -> Self {
        match self.dtype() {
            own if own == dtype => self,
            _ if dtype == DType::Bool => self.compare("NE", 0.0),
            _ => self.module.op("convert", &[self], "", Type::new(dtype, &self.shape())),
        }
    }

    /// As on the CPU, 16-bit floats are computed in 32 bits and rounded after each op.
    pub fn widen(self) -> Self {
        if matches!(self.dtype(), DType::F16 | DType::BF16) {
            self.convert(DType::F32)
        } else {
            self
        }
    }

    pub fn reshape(self, shape: &[usize]) -> Self {
        if self.shape()[..] == *shape { self } else { self.derive("reshape", &[], "", shape) }
    }

    pub fn broadcast(self, shape: &[usize]) -> Self {
        if self.shape()[..] == *shape {
            return self;
        }
        self.spread(shape, shape.len() - self.rank()..shape.len())
    }

    /// Broadcasts the array into a shape, in which the array's own axes become `axes`.
    pub fn spread(self, shape: &[usize], axes: impl IntoIterator<Item = usize>) -> Self {
        self.derive(
            "broadcast_in_dim",
            &[],
            &format!("broadcast_dimensions = {}", integers(axes)),
            shape,
        )
    }

    pub fn transpose(self, axes: &[usize]) -> Self {
        if axes.is_sorted() {
            return self;
        }
        let from = self.shape();
        let shape: Shape = axes.iter().map(|&axis| from[axis]).collect();
        self.derive("transpose", &[], &format!("permutation = {}", integers(axes)), &shape)
    }

    pub fn reverse(self, axes: &[usize]) -> Self {
        if axes.is_empty() {
            return self;
        }
        self.derive("reverse", &[], &format!("dimensions = {}", integers(axes)), &self.shape())
    }

    /// Takes `count` elements that are `step` apart along an axis.
    pub fn stride(self, axis: usize, first: usize, count: usize, step: usize) -> Self {
        let (mut shape, mut limits) = (self.shape(), self.shape());
        if count == shape[axis] {
            return self;
        }
        let (mut starts, mut steps) = (vec![0; shape.len()], vec![1; shape.len()]);
        (starts[axis], steps[axis], shape[axis]) = (first, if count > 1 { step } else { 1 }, count);
        limits[axis] = first + count.saturating_sub(1) * step + count.min(1);
        let [starts, limits, steps] = [&starts[..], &limits, &steps].map(integers);
        let attributes =
            format!("start_indices = {starts}, limit_indices = {limits}, strides = {steps}");
        self.derive("slice", &[], &attributes, &shape)
    }

    pub fn slice(self, axis: usize, first: usize, count: usize) -> Self {
        self.stride(axis, first, count, 1)
    }

    /// Returns the start indices of a dynamic slice that begins at `first` along one axis, and at 0
    /// along the others.
    fn corner(self, axis: usize, first: Self) -> Vec<Self> {
        let mut corner = vec![first.like(0.0); self.rank()];
        corner[axis] = first;
        corner
    }

    pub fn slice_at(self, axis: usize, first: Self, count: usize) -> Self {
        let mut shape = self.shape();
        shape[axis] = count;
        let sizes = format!("slice_sizes = {}", integers(&shape));
        self.derive("dynamic_slice", &self.corner(axis, first), &sizes, &shape)
    }

    pub fn update_at(self, axis: usize, first: Self, part: Self) -> Self {
        let others = [vec![part], self.corner(axis, first)].concat();
        self.derive("dynamic_update_slice", &others, "", &self.shape())
    }

    pub fn concat(parts: &[Self], axis: usize) -> Self {
        let mut shape = parts[0].shape();
        shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
        parts[0].derive("concatenate", &parts[1..], &format!("dimension = {axis} : i64"), &shape)
    }

    pub fn pad(self, margins: &[[usize; 2]], value: Self) -> Self {
        let grown =
            self.shape().into_iter().zip(margins).map(|(size, [low, high])| size + low + high);
        let [low, high] = [0, 1].map(|side| integers(margins.iter().map(|margin| margin[side])));
        let attributes = format!(
            "edge_padding_low = {low}, edge_padding_high = {high}, interior_padding = {}",
            integers(margins.iter().map(|_| 0))
        );
        self.derive("pad", &[value], &attributes, &grown.collect::<Shape>())
    }

    /// Returns the identity element of `add`, `multiply`, `maximum`, `minimum`, `and` or `or`.
    pub fn neutral(self, op: &str) -> Self {
        self.like(match op {
            "multiply" | "and" => 1.0,
            "maximum" if self.dtype() != DType::Bool => f64::NEG_INFINITY,
            "minimum" => f64::INFINITY,
            _ => 0.0,
        })
    }

    /// Reduces the axes to size 1.
    pub fn reduce(self, op: &str, axes: &[usize]) -> Self {
        if axes.is_empty() {
            return self;
        }
        let (module, dtype, mut shape) = (self.module, self.dtype(), self.shape());
        let kept: Shape =
            (0..shape.len()).filter(|axis| !axes.contains(axis)).map(|axis| shape[axis]).collect();
        axes.iter().for_each(|&axis| shape[axis] = 1);
        let (inputs, combiner) = ([self, self.neutral(op)], [module.combiner(op, dtype)]);
        let attribute = format!("dimensions = {}", integers(axes));
        module.emit("reduce", &inputs, &combiner, &attribute, &[Type::new(dtype, &kept)])[0]
            .reshape(&shape)
    }

    /// Returns a scalar that says whether every element of an array of booleans is true.
    pub fn all(self) -> Self {
        self.reduce("and", &Vec::from_iter(0..self.rank())).reshape(&[])
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:literal),+) => {$(
        impl<'m, T: Operand<'m>> $trait<T> for Array<'m> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary($op, other)
            }
        }
    )+};
}

operators!(
    Add add "add", Sub sub "subtract", Mul mul "multiply", Div div "divide", BitAnd bitand "and",
    BitOr bitor "or"
);

impl Neg for Array<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary("negate")
    }
}

impl Not for Array<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary("not")
    }
}
