//! Typed forms of constants, variables and the commonest ops.

use super::FunctionBuilder;
use super::op::StateOrder;
use super::value::{Value, Variable};
use crate::tensor::{Element, Tensor};

macro_rules! binary_ops {
    ($($(#[$doc:meta])+ $name:ident $op:literal -> $result:ty;)+) => {$(
        $(#[$doc])+
        pub fn $name<T: Element>(&mut self, x: Value<T>, y: Value<T>) -> Value<$result> {
            self.op($op, (x, y)).attr("T", T::DTYPE).output()
        }
    )+};
}

impl FunctionBuilder {
    /// Adds a constant, whose elements must be of type `T`.
    pub fn constant<T: Element>(&mut self, value: Tensor) -> Value<T> {
        self.or_default(value.as_slice::<T>().map(drop));
        self.op("Const", ()).attr("dtype", T::DTYPE).attr("value", value).output()
    }

    /// Adds a constant of rank 0.
    pub fn scalar<T: Element>(&mut self, value: T) -> Value<T> {
        self.constant(Tensor::scalar(value))
    }

    binary_ops! {
        /// `x + y`, with broadcasting.
        add "AddV2" -> T;
        /// `x - y`, with broadcasting.
        sub "Sub" -> T;
        /// `x * y`, with broadcasting.
        mul "Mul" -> T;
        /// The matrix multiplication of `x` by `y`.
        matmul "MatMul" -> T;
        /// `x < y`, with broadcasting.
        less "Less" -> bool;
        /// `x == y`, with broadcasting.
        equal "Equal" -> bool;
    }

    /// Converts the elements.
    pub fn cast<T: Element, U: Element>(&mut self, x: Value<T>) -> Value<U> {
        self.op("Cast", x).attr("SrcT", T::DTYPE).attr("DstT", U::DTYPE).output()
    }

    /// Declares the library's variable `name`, which starts as `initial`. Every function that gives
    /// the variable an initial value must give the same value.
    pub fn variable<T: Element>(&mut self, name: &str, initial: Tensor) -> Variable<T> {
        self.or_default(initial.as_slice::<T>().map(drop));
        self.definition.variables.push((name.to_owned(), initial));
        self.existing_variable(name)
    }

    /// Declares a variable that gets its value elsewhere: from another function, from the model
    /// that the library came from, or from its first assignment.
    pub fn existing_variable<T: Element>(&mut self, name: &str) -> Variable<T> {
        if name.is_empty() {
            self.refuse("a variable needs a name");
        }
        let handle = self.op("VarHandleOp", ()).attr("dtype", T::DTYPE).attr("shared_name", name);
        Variable::new(handle.finish().0)
    }

    /// Reads the variable's value at this point. Later writes do not change the value that was
    /// read.
    pub fn read<T: Element>(&mut self, variable: Variable<T>) -> Value<T> {
        let mut read = self.op("ReadVariableOp", variable).attr("dtype", T::DTYPE);
        read.order = StateOrder::Read;
        read.output()
    }

    /// Replaces the variable's value.
    pub fn assign<T: Element>(&mut self, variable: Variable<T>, value: Value<T>) {
        self.op("AssignVariableOp", (variable, value)).attr("dtype", T::DTYPE).finish();
    }

    /// Adds to the variable in one step, so that concurrent calls lose nothing.
    pub fn assign_add<T: Element>(&mut self, variable: Variable<T>, value: Value<T>) {
        self.op("AssignAddVariableOp", (variable, value)).attr("dtype", T::DTYPE).finish();
    }
}
