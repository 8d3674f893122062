//! The decompositions that need Householder's reflections: QR in LAPACK's form, which keeps the
//! reflections, and those of complex matrices, which the reflections make real.

use super::Translator;
use super::array::Array;
use super::size::Size;
use crate::error::Result;
use crate::graph::Attr;
use crate::tensor::DType;

/// The matrix `I - scale * normal * adjoint(normal)`.
struct Reflection {
    normal: Array,
    scale: Array,
}

impl Translator<'_> {
    /// Returns the reflection whose adjoint clears a column below one row, and the real number that
    /// it leaves in that row. The signs are LAPACK's.
    fn clearing(&mut self, column: &Array, row: &Size) -> (Reflection, Array) {
        let (dtype, at, [rows, _]) =
            (column.dtype, self.evaluate(row, DType::I32), self.positions(column));
        let [is_head, is_tail, is_part] =
            ["Equal", "Greater", "GreaterEqual"].map(|op| self.test(op, &[&rows, &at]));
        let [head, tail, part] =
            [&is_head, &is_tail, &is_part].map(|it| self.or_int(it, column, 0));
        let (head, length) = (self.down_columns("Sum", &head), self.length(&part));
        let real = if dtype.is_complex() {
            self.map_to("Real", dtype.real(), &[&head])
        } else {
            head.clone()
        };
        let (is_negative, negated) = (self.test_int("Less", &real, 0), self.map("Neg", &[&length]));
        let image = self.select(&is_negative, &length, &negated);

        // A column that is clear and real already is left as it is.
        let [real, image] = [&real, &image].map(|it| self.convert(it, dtype));
        let is_zero = self.test_int("Equal", &tail, 0);
        let (is_clear, is_real) =
            (self.down_columns("All", &is_zero), self.test("Equal", &[&head, &real]));
        let is_done = self.test("LogicalAnd", &[&is_clear, &is_real]);
        let image = self.select(&is_done, &head, &image);

        let (gap, one) = (self.map("Sub", &[&head, &image]), self.int(dtype, 1));
        let [normal, scale] =
            [[&tail, &gap], [&gap, &image]].map(|pair| self.map("DivNoNan", &pair));
        (
            Reflection {
                normal: self.select(&is_head, &one, &normal),
                scale: self.map("Neg", &[&scale]),
            },
            image,
        )
    }

    /// The length of a column, whose elements are scaled so that their squares stay in range.
    fn length(&mut self, column: &Array) -> Array {
        let op = if column.dtype.is_complex() { "ComplexAbs" } else { "Abs" };
        let sizes = self.map_to(op, column.dtype.real(), &[column]);
        let largest = self.down_columns("Max", &sizes);
        let scaled = self.map("DivNoNan", &[&sizes, &largest]);
        let squares = self.map("Square", &[&scaled]);
        let sum = self.down_columns("Sum", &squares);
        let root = self.map("Sqrt", &[&sum]);
        self.map("Mul", &[&root, &largest])
    }

    fn reflect(&mut self, Reflection { normal, scale }: &Reflection, a: &Array) -> Result<Array> {
        let adjoint = self.adjoint(normal);
        let (along, scaled) = (self.times(&adjoint, a)?, self.map("Mul", &[normal, scale]));
        let change = self.map("Mul", &[&scaled, &along]);
        Ok(self.map("Sub", &[a, &change]))
    }

    fn inverse(&mut self, Reflection { normal, scale }: &Reflection) -> Reflection {
        Reflection { normal: normal.clone(), scale: self.conjugate(scale) }
    }

    fn times(&mut self, a: &Array, b: &Array) -> Result<Array> {
        let (rank, b) = (a.rank(), self.convert(b, a.dtype));
        let batch = Vec::from_iter(0..rank - 2);
        self.dot(a, &b, &[batch.clone(), batch], &[vec![rank - 1], vec![rank - 2]])
    }

    /// Returns R with each reflection's normal below the diagonal, and the reflections' scales.
    pub fn qr(&mut self, a: &Array) -> Result<Vec<Array>> {
        let steps = self.smaller(a.rows(), a.columns());
        let scales = self.zeros(a.dtype, &a.resized(&1.into(), &steps));
        let results = self.count_up(&steps, vec![a.clone(), scales], &mut |this, at, values| {
            let (a, step) = (&values[0], this.evaluate(at, DType::I32));
            let ([rows, columns], [_, steps]) = (this.positions(a), this.positions(&values[1]));
            let column = this.column(a, at);
            let (reflection, image) = this.clearing(&column, at);
            let inverse = this.inverse(&reflection);
            let reflected = this.reflect(&inverse, a)?;
            let column = this.splice(&rows, &step, [&column, &image, &reflection.normal]);
            let is_current = this.test("Equal", &[&steps, &step]);
            Ok(vec![
                this.splice(&columns, &step, [a, &column, &reflected]),
                this.select(&is_current, &reflection.scale, &values[1]),
            ])
        })?;
        Ok(vec![results[0].clone(), results[1].as_vectors()])
    }

    /// Chooses among three arrays by whether a position is before a step, at it or after it.
    fn splice(
        &mut self,
        positions: &Array,
        step: &Array,
        [before, at, after]: [&Array; 3],
    ) -> Array {
        let [is_before, is_at] = ["Less", "Equal"].map(|op| self.test(op, &[positions, step]));
        let rest = self.select(&is_at, at, after);
        self.select(&is_before, before, &rest)
    }

    /// The first columns of the product of the reflections that [`Self::qr`] gives.
    pub fn product_of_reflections(
        &mut self,
        normals: &Array,
        scales: &Array,
    ) -> Result<Vec<Array>> {
        let identity = self.identity(normals.dtype, &normals.dims);
        self.count_up(scales.columns(), vec![identity], &mut |this, done, product| {
            let at = &(scales.columns() - done) + -1;
            let (step, [rows, _]) = (this.evaluate(&at, DType::I32), this.positions(normals));
            let ([zero, one], column) =
                ([0, 1].map(|it| this.int(normals.dtype, it)), this.column(normals, &at));
            let normal = this.splice(&rows, &step, [&zero, &one, &column]);
            let scale = this.column(scales, &at);
            Ok(vec![this.reflect(&Reflection { normal, scale }, &product[0])?])
        })
    }

    /// Returns the reflection that clears a column of `a` below a row.
    fn clearing_of(&mut self, a: &Array, column: &Size, row: &Size) -> Reflection {
        let column = self.column(a, column);
        let (reflection, _) = self.clearing(&column, row);
        self.inverse(&reflection)
    }

    /// Returns the eigenvectors and the ascending eigenvalues of finite Hermitian matrices.
    pub fn eigenvectors(&mut self, a: &Array) -> Result<[Array; 2]> {
        if !a.dtype.is_complex() {
            let shapes = [a.dims[..a.rank() - 1].into(), a.dims.clone()];
            let [values, vectors] = self.matrix_op("SelfAdjointEigV2", &[a], &[], shapes);
            return Ok([vectors, values]);
        }
        // The reflections leave a real tridiagonal matrix with the same eigenvalues.
        let identity = self.identity(a.dtype, &a.dims);
        let reduced =
            self.count_up(a.rows(), vec![a.clone(), identity], &mut |this, at, values| {
                let reflection = this.clearing_of(&values[0], at, &(at + 1));
                let half = this.reflect(&reflection, &values[0])?;
                let half = this.adjoint(&half);
                [&half, &values[1]].into_iter().map(|x| this.reflect(&reflection, x)).collect()
            })?;
        let ([real, _], basis) = (self.parts(&reduced[0]), self.adjoint(&reduced[1]));
        let [vectors, values] = self.eigenvectors(&real)?;
        Ok([self.times(&basis, &vectors)?, values])
    }

    pub fn singular_values(&mut self, a: &Array) -> Result<Array> {
        let real = if a.dtype.is_complex() {
            self.bidiagonal(a, Vec::new())?.remove(0)
        } else {
            a.clone()
        };
        let shapes =
            [[a.batch(), &[self.smaller(a.rows(), a.columns())]].concat(), Vec::new(), Vec::new()];
        let [values, ..] =
            self.matrix_op("Svd", &[&real], &[("compute_uv", Attr::Bool(false))], shapes);
        Ok(values)
    }

    /// Returns the singular values, the left vectors, and the adjoint of the right vectors.
    pub fn singular_vectors(&mut self, a: &Array, is_full: bool) -> Result<[Array; 3]> {
        if !a.dtype.is_complex() {
            let count = self.smaller(a.rows(), a.columns());
            let [left, right] = [a.rows(), a.columns()]
                .map(|len| a.resized(len, if is_full { len } else { &count }));
            let shapes = [[a.batch(), &[count]].concat(), left, right];
            let [values, left, right] =
                self.matrix_op("Svd", &[a], &[("full_matrices", Attr::Bool(is_full))], shapes);
            return Ok([values, left, right.matrix_transpose()]);
        }
        let bases = [a.rows(), a.columns()].map(|len| self.identity(a.dtype, &a.resized(len, len)));
        let reduced = self.bidiagonal(a, bases.into())?;
        let [values, left, right] = self.singular_vectors(&reduced[0], is_full)?;
        let (basis, right) = (self.adjoint(&reduced[1]), self.convert(&right, a.dtype));
        Ok([values, self.times(&basis, &left)?, self.times(&right, &reduced[2])?])
    }

    /// Reflects complex matrices from the left and from the right until they are real and bidiagonal.
    /// Any `bases` follow them in the result, each with the reflections of one side applied.
    fn bidiagonal(&mut self, a: &Array, mut bases: Vec<Array>) -> Result<Vec<Array>> {
        let steps = self.smaller(a.rows(), a.columns());
        bases.insert(0, a.clone());
        let mut results = self.count_up(&steps, bases, &mut |this, at, mut values| {
            for side in 0..2 {
                let reflection = this.clearing_of(&values[0], at, &(at + side as i64));
                let reflected = this.reflect(&reflection, &values[0])?;
                values[0] = this.adjoint(&reflected);
                if let Some(basis) = values.get_mut(1 + side) {
                    *basis = this.reflect(&reflection, basis)?;
                }
            }
            Ok(values)
        })?;
        results[0] = self.map_to("Real", a.dtype.real(), &[&results[0]]);
        Ok(results)
    }
}
