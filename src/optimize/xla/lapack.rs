//! The custom calls in which JAX asks for LAPACK's routines on the CPU.
//!
//! A name such as `lapack_spotrf_ffi` has a letter for the dtype and then the routine. Without `_ffi`
//! it is the older form, in which scalars before the matrices give the options and the sizes.

use super::Translator;
use super::array::Array;
use super::custom::dictionary;
use super::instruction::Instruction;
use super::matrices::{TriangularSystem, ensure_matrices};
use crate::error::{Result, ensure, error};
use crate::tensor::DType;

/// A call's options, each of which is a letter in the newer form and a number in the older.
struct Options {
    letters: crate::stablehlo::Attrs,
    numbers: Option<Vec<Option<f64>>>,
}

impl Options {
    /// Returns the position of the option among `choices`, which is its number in the older form.
    fn choice(&self, name: &str, position: usize, choices: &str) -> Result<usize> {
        let choice = match &self.numbers {
            Some(numbers) => numbers.get(position).copied().flatten().map(|number| number as usize),
            None => {
                let letter = self.letters.int(name)?;
                choices.bytes().position(|choice| i64::from(choice) == letter)
            }
        };
        choice.ok_or_else(|| error!(Unimplemented, "a call of LAPACK with an unusual {name}"))
    }

    fn is_lower(&self, position: usize) -> Result<bool> {
        Ok(self.choice("uplo", position, "UL")? == 1)
    }
}

impl Translator<'_> {
    /// Translates the call if we have its routine.
    pub fn lapack_call(&mut self, it: &Instruction, target: &str) -> Result<Option<Vec<Array>>> {
        let name = target.strip_prefix("lapack_").or(target.strip_prefix("blas_"));
        let Some(name) = name.and_then(|name| name.strip_prefix(['s', 'd', 'c', 'z'])) else {
            return Ok(None);
        };
        let routine = name.strip_suffix("_ffi").unwrap_or(name);
        let operands = it.data_operands()?;
        let (scalars, arrays) =
            operands.split_at(operands.iter().take_while(|x| x.rank() == 0).count());
        let numbers =
            (routine == name).then(|| scalars.iter().map(|x| self.number_of(x.value)).collect());
        let options = Options {
            letters: dictionary(it, &["mhlo.backend_config", "backend_config"]),
            numbers,
        };
        let Some(matrices) = arrays.iter().max_by_key(|x| x.rank()) else { return Ok(None) };
        ensure_matrices(&[matrices])?;

        let mut results = match (routine, arrays) {
            ("potrf", [a]) => self.potrf(a, options.is_lower(0)?),
            ("getrf", [a]) => self.lu(a)?,
            ("geqrf", [a]) => self.qr(a)?,
            ("orgqr" | "ungqr", [a, scales]) if scales.rank() > 0 => {
                ensure_matrices(&[a, &scales.as_rows()])?;
                self.product_of_reflections(a, &scales.as_rows())?
            }
            ("syevd" | "heevd", [a]) => self.syevd(a, options.is_lower(0)?)?,
            ("gesdd" | "gesvd", [a]) => self.gesdd(it, a, &options)?,
            ("trsm", [a, b, rest @ ..]) => {
                vec![self.trsm(a, b, rest.first().or(scalars.last()), &options)?]
            }
            ("gtsv", [below, main, above, b]) => self.gtsv([above, main, below], b)?,
            _ => return Ok(None),
        };
        // What is left is a status that is always zero, and room for LAPACK to work in.
        for index in results.len()..it.results.len() {
            results.push(self.blank_result(it, index)?);
        }
        Ok(Some(results))
    }

    fn blank_result(&mut self, it: &Instruction, index: usize) -> Result<Array> {
        let dims = self.custom_result_dims(it, index)?;
        Ok(self.zeros(it.results[index].0, &dims))
    }

    /// LAPACK's status also says where a routine failed, but JAX asks only whether it is zero.
    fn status(&mut self, has_succeeded: &Array) -> Array {
        let has_failed = self.test("LogicalNot", &[has_succeeded]);
        self.convert(&has_failed, DType::I32)
    }

    fn potrf(&mut self, a: &Array, is_lower: bool) -> Vec<Array> {
        let factor = self.cholesky(a, is_lower);
        let is_written = self.triangle(if is_lower { "GreaterEqual" } else { "LessEqual" }, a);
        let has_succeeded = self.are_finite(&factor);
        vec![self.select(&is_written, &factor, a), self.status(&has_succeeded)]
    }

    fn syevd(&mut self, a: &Array, is_lower: bool) -> Result<Vec<Array>> {
        let lower = if is_lower { a.clone() } else { self.adjoint(a) };
        let whole = self.hermitian(&lower);
        // The kernel would fail the whole call for one matrix that is not finite.
        let is_finite = self.are_finite(&whole);
        let whole = self.or_int(&is_finite.with_axis(a.rank() - 2, 1.into()).as_rows(), &whole, 0);
        let [vectors, values] = self.eigenvectors(&whole)?;
        Ok(vec![vectors, values, self.status(&is_finite)])
    }

    /// The first result is the operand, which LAPACK destroys.
    fn gesdd(&mut self, it: &Instruction, a: &Array, options: &Options) -> Result<Vec<Array>> {
        ensure!(it.results.len() >= 5, "it must have at least 5 results");
        let (has_vectors, is_full) = match options.numbers {
            Some(_) => (
                options.choice("compute_uv", 1, "")? == 1,
                options.choice("full_matrices", 0, "")? == 1,
            ),
            None => options.choice("mode", 0, "NSA").map(|mode| (mode > 0, mode == 2))?,
        };
        let [values, left, right] = match has_vectors {
            true => self.singular_vectors(a, is_full)?,
            false => {
                [self.singular_values(a)?, self.blank_result(it, 2)?, self.blank_result(it, 3)?]
            }
        };
        let is_finite = self.are_finite(a);
        Ok(vec![a.clone(), values, left, right, self.status(&is_finite)])
    }

    fn trsm(
        &mut self,
        a: &Array,
        b: &Array,
        factor: Option<&Array>,
        options: &Options,
    ) -> Result<Array> {
        let transposition = options.choice("trans_x", 2, "NTC")?;
        let system = TriangularSystem {
            is_left: options.choice("side", 0, "RL")? == 1,
            is_lower: options.is_lower(1)?,
            has_unit_diagonal: options.choice("diag", 3, "NU")? == 1,
            transposes: transposition > 0,
            conjugates: transposition == 2,
        };
        let x = self.triangular_solve(a, b, &system)?;
        let Some(factor) = factor else { return Ok(x) };
        ensure!(
            factor.rank() == 0 && factor.dtype == x.dtype,
            "its factor must be a scalar of {}",
            x.dtype
        );
        Ok(self.map("Mul", &[&x, factor]))
    }

    /// The first results are the diagonals, which LAPACK destroys.
    fn gtsv(
        &mut self,
        diagonals @ [above, main, below]: [&Array; 3],
        b: &Array,
    ) -> Result<Vec<Array>> {
        ensure!(diagonals.iter().all(|x| x.rank() > 0), "its diagonals must be vectors");
        let rows = diagonals.map(Array::as_rows);
        ensure_matrices(&[b, &rows[0], &rows[1], &rows[2]])?;
        ensure!(!b.dtype.is_complex(), Unimplemented, "tridiagonal_solve of {}", b.dtype);
        let bands = self.concatenate(&rows, b.rank() - 2);
        // The kernel gives NaN for a singular matrix, as JAX would for a status that is not zero.
        let [x] = self.matrix_op("TridiagonalSolve", &[&bands, b], &[], [b.dims.clone()]);
        Ok(vec![below.clone(), main.clone(), above.clone(), x])
    }

    pub fn pivots_to_permutation(&mut self, it: &Instruction) -> Result<Array> {
        let (([pivots], _), dims) = (it.split_operands()?, self.custom_result_dims(it, 0)?);
        ensure!(pivots.rank() > 0 && pivots.rank() == dims.len(), "it takes and gives vectors");
        self.permutation(pivots, &dims[dims.len() - 1])
    }
}
