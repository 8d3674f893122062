//! Batches of matrices, and their triangular factors and systems.
//!
//! A row, a column or one number of each matrix keeps the batch's rank, so that it broadcasts.

use super::Translator;
use super::array::Array;
use super::emit::NamedAttrs;
use super::instruction::Instruction;
use super::size::Size;
use crate::error::{Result, ensure};
use crate::graph::Attr;
use crate::tensor::DType;

/// Which of the systems with a triangular matrix to solve.
pub struct TriangularSystem {
    pub is_left: bool,
    pub is_lower: bool,
    pub has_unit_diagonal: bool,
    pub transposes: bool,
    pub conjugates: bool,
}

pub fn ensure_matrices(all: &[&Array]) -> Result<()> {
    let (rank, dtype) = (all[0].rank(), all[0].dtype);
    let agree = all.iter().all(|x| x.rank() == rank && x.dtype == dtype);
    ensure!(agree && rank >= 2, "it takes matrices of one rank and dtype");
    ensure!(dtype.is_float() || dtype.is_complex(), "it takes no matrices of {dtype}");
    Ok(())
}

impl Array {
    pub fn batch(&self) -> &[Size] {
        &self.dims[..self.rank() - 2]
    }

    pub fn rows(&self) -> &Size {
        &self.dims[self.rank() - 2]
    }

    pub fn columns(&self) -> &Size {
        &self.dims[self.rank() - 1]
    }

    /// The shape of as many matrices of another size.
    pub fn resized(&self, rows: &Size, columns: &Size) -> Vec<Size> {
        [self.batch(), &[rows.clone(), columns.clone()]].concat()
    }

    pub fn matrix_transpose(&self) -> Self {
        let rank = self.rank();
        self.transposed(&Vec::from_iter((0..rank - 2).chain([rank - 1, rank - 2])))
    }

    /// Makes a vector of each row.
    pub fn as_vectors(&self) -> Self {
        self.without_axes(&[self.rank() - 2])
    }

    /// Makes a row of each vector.
    pub fn as_rows(&self) -> Self {
        self.with_axis(self.rank() - 1, 1.into())
    }
}

impl Translator<'_> {
    pub fn conjugate(&mut self, x: &Array) -> Array {
        if x.dtype.is_complex() { self.map("Conj", &[x]) } else { x.clone() }
    }

    pub fn adjoint(&mut self, x: &Array) -> Array {
        self.conjugate(&x.matrix_transpose())
    }

    /// A column with the number of each row, and a row with the number of each column.
    pub fn positions(&mut self, x: &Array) -> [Array; 2] {
        [x.rank() - 2, x.rank() - 1].map(|axis| {
            let mut dims = vec![Size::from(1); x.rank()];
            dims[axis] = x.dims[axis].clone();
            self.iota(DType::I32, &dims, axis)
        })
    }

    /// Compares each element's row number with its column number.
    pub fn triangle(&mut self, op: &'static str, x: &Array) -> Array {
        let [rows, columns] = self.positions(x);
        self.test(op, &[&rows, &columns])
    }

    pub fn identity(&mut self, dtype: DType, dims: &[Size]) -> Array {
        let zeros = self.zeros(dtype, dims);
        let diagonal = self.triangle("Equal", &zeros);
        self.convert(&diagonal, dtype).broadcast(dims)
    }

    pub fn row(&mut self, x: &Array, at: &Size) -> Array {
        self.pick(x, x.rank() - 2, at).as_rows()
    }

    pub fn column(&mut self, x: &Array, at: &Size) -> Array {
        self.row(&x.matrix_transpose(), at).matrix_transpose()
    }

    /// Reduces each column to one number.
    pub fn down_columns(&mut self, op: &'static str, x: &Array) -> Array {
        self.reduce(op, x, &[x.rank() - 2]).as_rows()
    }

    pub fn or_int(&mut self, condition: &Array, then: &Array, otherwise: i64) -> Array {
        let otherwise = self.int(then.dtype, otherwise);
        self.select(condition, then, &otherwise)
    }

    /// Whether each matrix has only finite elements, in an array of the batch's shape.
    pub fn are_finite(&mut self, x: &Array) -> Array {
        let difference = self.map("Sub", &[x, x]);
        let is_finite = self.test_int("Equal", &difference, 0);
        self.reduce("All", &is_finite, &[x.rank() - 2, x.rank() - 1])
    }

    /// Applies one of TensorFlow's ops on matrices, whose results have these shapes.
    pub fn matrix_op<const N: usize>(
        &mut self,
        op: &'static str,
        inputs: &[&Array],
        attrs: NamedAttrs,
        shapes: [Vec<Size>; N],
    ) -> [Array; N] {
        let (dtype, inputs) =
            (inputs[0].dtype, Vec::from_iter(inputs.iter().map(|x| self.tensor(x))));
        let values = self.emit_all(op, dtype, &inputs, attrs, N);
        std::array::from_fn(|at| Array::plain(values[at], dtype, shapes[at].clone()))
    }

    /// The Hermitian matrices that have this lower triangle.
    pub fn hermitian(&mut self, lower: &Array) -> Array {
        let (upper, is_below) = (self.adjoint(lower), self.triangle("Greater", lower));
        let whole = self.select(&is_below, lower, &upper);
        if !lower.dtype.is_complex() {
            return whole;
        }
        let ([real, imaginary], is_off_diagonal) =
            (self.parts(&whole), self.triangle("NotEqual", lower));
        let imaginary = self.or_int(&is_off_diagonal, &imaginary, 0);
        self.join_parts(&real, &imaginary)
    }

    fn interleave_rows(&mut self, even: &Array, odd: &Array) -> Array {
        let axis = even.rank() - 1;
        let pairs = self.concatenate(&[even, odd].map(|x| x.with_axis(axis, 1.into())), axis);
        self.reshape(&pairs, &even.resized(&(even.rows() * 2), even.columns()))
    }

    /// Real matrices with a block `[[x, -y], [y, x]]` for each `x + iy`. They multiply as the complex
    /// ones do, and stay triangular if the diagonal is real.
    fn as_real_blocks(&mut self, z: &Array) -> Array {
        let [x, y] = self.parts(z);
        let negated = self.map("Neg", &[&y]);
        let [even, odd] = [[&x, &y], [&negated, &x]]
            .map(|[top, bottom]| self.interleave_rows(top, bottom).matrix_transpose());
        self.interleave_rows(&even, &odd).matrix_transpose()
    }

    /// Takes the real parts from the even rows, and the imaginary parts from the odd ones.
    fn join_rows(&mut self, x: &Array, dims: &[Size]) -> Array {
        let pairs =
            self.reshape(x, &[&dims[..dims.len() - 1], &[2.into(), x.columns().clone()]].concat());
        let [real, imaginary] = [0, 1].map(|part| self.pick(&pairs, dims.len() - 1, &part.into()));
        self.join_parts(&real, &imaginary)
    }

    pub fn cholesky_op(&mut self, it: &Instruction) -> Result<Array> {
        let [a] = it.operands()?;
        ensure_matrices(&[a])?;
        Ok(self.cholesky(a, it.op.attrs.flag("lower")?))
    }

    /// Reads one triangle. The factor of a matrix that is not positive definite is NaN.
    pub fn cholesky(&mut self, a: &Array, is_lower: bool) -> Array {
        if !is_lower {
            return self.cholesky(&a.matrix_transpose(), true).matrix_transpose();
        }
        if !a.dtype.is_complex() {
            let [factor] = self.matrix_op("Cholesky", &[a], &[], [a.dims.clone()]);
            return factor;
        }
        let whole = self.hermitian(a);
        let blocks = self.as_real_blocks(&whole);
        let factor = self.cholesky(&blocks, true);
        let even = self.slice_axis(&factor, a.rank() - 1, 0.into(), factor.columns().clone(), 2);
        self.join_rows(&even, &a.dims).broadcast(&a.dims)
    }

    pub fn triangular_solve_op(&mut self, it: &Instruction) -> Result<Array> {
        let ([a, b], attrs) = (it.operands()?, &it.op.attrs);
        let system = TriangularSystem {
            is_left: attrs.flag("left_side")?,
            is_lower: attrs.flag("lower")?,
            has_unit_diagonal: attrs.flag("unit_diagonal")?,
            transposes: attrs.text("transpose_a")? != "NO_TRANSPOSE",
            conjugates: attrs.text("transpose_a")? == "ADJOINT",
        };
        self.triangular_solve(a, b, &system)
    }

    pub fn triangular_solve(
        &mut self,
        a: &Array,
        b: &Array,
        system: &TriangularSystem,
    ) -> Result<Array> {
        ensure_matrices(&[a, b])?;
        let mut a = if system.conjugates { self.conjugate(a) } else { a.clone() };
        if system.has_unit_diagonal {
            let is_off_diagonal = self.triangle("NotEqual", &a);
            a = self.or_int(&is_off_diagonal, &a, 1);
        }
        // A system with the matrix on the right is the transpose of one with it on the left.
        let transposes = system.transposes == system.is_left;
        let a = if transposes { a.matrix_transpose() } else { a };
        let on_left = |x: &Array| if system.is_left { x.clone() } else { x.matrix_transpose() };
        Ok(on_left(&self.solve_from_left(&a, &on_left(b), system.is_lower != transposes)))
    }

    fn solve_from_left(&mut self, a: &Array, b: &Array, is_lower: bool) -> Array {
        if !a.dtype.is_complex() {
            let attrs = [("lower", Attr::Bool(is_lower))];
            let [x] = self.matrix_op("MatrixTriangularSolve", &[a, b], &attrs, [b.dims.clone()]);
            return x;
        }
        // Dividing each equation by its element of the diagonal makes the diagonal real.
        let [is_diagonal, is_off_diagonal] = ["Equal", "NotEqual"].map(|op| self.triangle(op, a));
        let diagonal = self.or_int(&is_diagonal, &a.matrix_transpose(), 0);
        let diagonal = self.down_columns("Sum", &diagonal).matrix_transpose();
        let [a, scaled] = [a, b].map(|x| self.map("RealDiv", &[x, &diagonal]));
        let (a, [real, imaginary]) = (self.or_int(&is_off_diagonal, &a, 1), self.parts(&scaled));
        let (blocks, pairs) = (self.as_real_blocks(&a), self.interleave_rows(&real, &imaginary));
        let x = self.solve_from_left(&blocks, &pairs, is_lower);
        self.join_rows(&x, &b.dims)
    }
}
