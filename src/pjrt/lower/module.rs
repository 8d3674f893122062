//! A StableHLO module as it is written, in MLIR's generic syntax, which changes least.

use std::cell::RefCell;
use std::fmt::{Display, Write};

use super::array::Array;
use crate::error::{Result, bail};
use crate::pjrt::ffi::Type;
use crate::tensor::{DType, Tensor};

#[derive(Default)]
pub struct Module {
    /// The ops of the region that is being written.
    text: RefCell<String>,
    /// The type of every value, indexed by the value's number.
    types: RefCell<Vec<Type>>,
    parameters: RefCell<Vec<usize>>,
}

pub struct Region {
    text: String,
    pub results: Vec<Type>,
}

/// Returns StableHLO's name for a dtype, if we lower ops on that dtype.
pub fn element_name(dtype: DType) -> Option<&'static str> {
    use DType::*;
    const NAMES: [(DType, &str); 13] = [
        (Bool, "i1"),
        (I8, "i8"),
        (I16, "i16"),
        (I32, "i32"),
        (I64, "i64"),
        (U8, "ui8"),
        (U16, "ui16"),
        (U32, "ui32"),
        (U64, "ui64"),
        (F16, "f16"),
        (BF16, "bf16"),
        (F32, "f32"),
        (F64, "f64"),
    ];
    NAMES.iter().find(|(known, _)| *known == dtype).map(|&(_, name)| name)
}

pub fn ensure_numeric(dtype: DType) -> Result<()> {
    if element_name(dtype).is_none() {
        bail!(Unimplemented, "{dtype} is not lowered");
    }
    Ok(())
}

pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}

/// Formats an attribute that is a list of integers.
pub fn integers<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    match list(items) {
        text if text.is_empty() => "array<i64>".to_owned(),
        text => format!("array<i64: {text}>"),
    }
}

fn spell(Type { dtype, shape }: &Type) -> String {
    let sizes = String::from_iter(shape.iter().map(|size| format!("{size}x")));
    format!("tensor<{sizes}{}>", element_name(*dtype).unwrap_or("none"))
}

impl Module {
    pub fn type_of(&self, value: usize) -> Type {
        self.types.borrow()[value].clone()
    }

    fn value(&self, array_type: Type) -> Array<'_> {
        let mut types = self.types.borrow_mut();
        types.push(array_type);
        Array { module: self, number: types.len() - 1 }
    }

    pub fn parameter(&self, array_type: Type) -> Array<'_> {
        let value = self.value(array_type);
        self.parameters.borrow_mut().push(value.number);
        value
    }

    /// Writes an op. An op name without a dialect is StableHLO's.
    pub fn emit(
        &self,
        op: &str,
        inputs: &[Array],
        regions: &[Region],
        attributes: &str,
        results: &[Type],
    ) -> Vec<Array<'_>> {
        let outputs = Vec::from_iter(results.iter().map(|result| self.value(result.clone())));
        let names =
            |values: &[Array]| list(values.iter().map(|value| format!("%{}", value.number)));
        let mut line = if outputs.is_empty() { String::new() } else { names(&outputs) + " = " };
        let dialect = if op.contains('.') { "" } else { "stablehlo." };
        let _ = write!(line, "\"{dialect}{op}\"({})", names(inputs));
        if !regions.is_empty() {
            let _ = write!(line, " ({})", list(regions.iter().map(|region| &region.text)));
        }
        if !attributes.is_empty() {
            let _ = write!(line, " {{{attributes}}}");
        }
        let from = list(inputs.iter().map(|input| spell(&input.array_type())));
        let _ = writeln!(
            self.text.borrow_mut(),
            "{line} : ({from}) -> ({})",
            list(results.iter().map(spell))
        );
        outputs
    }

    pub fn op(&self, op: &str, inputs: &[Array], attributes: &str, result: Type) -> Array<'_> {
        self.emit(op, inputs, &[], attributes, &[result])[0]
    }

    pub fn constant(&self, value: &Tensor) -> Result<Array<'_>> {
        ensure_numeric(value.dtype())?;
        // The bytes of booleans are packed in some versions of MLIR and not in others.
        let stored = if value.dtype() == DType::Bool { DType::U8 } else { value.dtype() };
        let (array_type, mut digits) = (Type::new(stored, value.shape()), String::new());
        for byte in value.raw()? {
            let _ = write!(digits, "{byte:02X}");
        }
        let elements = if digits.is_empty() { digits } else { format!("\"0x{digits}\"") };
        let attribute = format!("value = dense<{elements}> : {}", spell(&array_type));
        Ok(self.op("constant", &[], &attribute, array_type).convert(value.dtype()))
    }

    /// Emits a scalar constant. A number that the dtype cannot hold is rounded, or saturates.
    pub fn scalar(&self, dtype: DType, value: f64) -> Array<'_> {
        let constant = Tensor::scalar(value).cast(dtype).and_then(|value| self.constant(&value));
        constant.expect("an array's dtype is numeric")
    }

    /// Emits an array in which each element is its own position along an axis.
    pub fn iota(&self, dtype: DType, shape: &[usize], axis: usize) -> Array<'_> {
        self.op("iota", &[], &format!("iota_dimension = {axis} : i64"), Type::new(dtype, shape))
    }

    /// Writes a region, which may use the values around it.
    pub fn region<'m>(
        &'m self,
        parameters: &[Type],
        body: impl FnOnce(&[Array<'m>]) -> Result<Vec<Array<'m>>>,
    ) -> Result<Region> {
        let parameters = Vec::from_iter(parameters.iter().map(|it| self.value(it.clone())));
        let header = self.declare(parameters.iter().map(|parameter| parameter.number));
        let around = self.text.replace(format!("{{\n^bb0({header}):\n"));
        let results =
            body(&parameters).inspect(|results| drop(self.emit("return", results, &[], "", &[])));
        let text = self.text.replace(around) + "}";
        Ok(Region { text, results: results?.iter().map(|result| result.array_type()).collect() })
    }

    /// Writes the region of a reduction: one op on two scalars.
    pub fn combiner(&self, op: &str, dtype: DType) -> Region {
        let scalars = [Type::new(dtype, &[]), Type::new(dtype, &[])];
        let region = self.region(&scalars, |pair| Ok(vec![pair[0].binary(op, pair[1])]));
        region.expect("its body cannot fail")
    }

    fn declare(&self, values: impl Iterator<Item = usize>) -> String {
        list(values.map(|value| format!("%{value}: {}", spell(&self.type_of(value)))))
    }

    pub fn finish(&self, results: &[Array]) -> (String, Vec<Type>) {
        self.emit("func.return", results, &[], "", &[]);
        let types = Vec::from_iter(results.iter().map(|result| result.array_type()));
        let (from, to) =
            (self.declare(self.parameters.take().into_iter()), list(types.iter().map(spell)));
        (
            format!(
                "module @tensorcast {{\nfunc.func @main({from}) -> ({to}) {{\n{}}}\n}}\n",
                self.text.take()
            ),
            types,
        )
    }
}
