//! A forest that is ready for inference.

use super::features::{Batch, Layout};
use super::trees::Trees;
use crate::error::Result;
use crate::kernels::base::Context;
use crate::tensor::{DType, Tensor};

/// YDF keeps the exponent of a Poisson model within this bound.
const MAX_EXPONENT: f32 = 19.0;

/// What turns the sums of a row's leaves into its predictions.
#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    Identity,
    /// Each sum is a probability, apart from rounding.
    Clamp,
    Sigmoid,
    Softmax,
    Exp,
    /// An anomaly score, from the mean depth and the depth that an ordinary example has.
    Isolation(f32),
}

/// What each leaf adds to the sums.
pub struct Leaves {
    /// Where each leaf's terms start, and then the end.
    pub starts: Vec<u32>,
    /// A column of the predictions, and what is added to it.
    pub terms: Vec<(u32, f32)>,
    /// The number of each tree's first leaf.
    pub firsts: Vec<u32>,
}

pub struct Forest {
    pub(super) layout: Layout,
    pub(super) trees: Trees,
    pub(super) leaves: Leaves,
    /// The name of each column of the predictions.
    pub(super) columns: Vec<Vec<u8>>,
    pub(super) biases: Vec<f32>,
    pub(super) link: Link,
    /// The leaves give the second of two probabilities, and the first is what is left of 1.
    pub(super) is_binary: bool,
}

impl Forest {
    pub(super) fn predict(&self, batch: &Batch, cx: &Context) -> Result<Tensor> {
        let (width, Leaves { starts, terms, .. }) = (self.columns.len(), &self.leaves);
        let mut predictions = cx.allocate(DType::F32, &[batch.rows, width])?;
        let out = predictions.words_mut::<f32>();
        cx.fill(out, width, 1, &|_, sums| sums.fill(0.0))?;
        self.trees.walk((&self.layout, batch), cx, (out, width), |sums, _, leaf| {
            let [start, end] = [leaf, leaf + 1].map(|at| starts[at as usize] as usize);
            terms[start..end].iter().for_each(|&(column, term)| sums[column as usize] += term);
        })?;
        cx.fill(out, width, 10, &|_, rows| rows.chunks_mut(width).for_each(|it| self.finish(it)))?;
        Ok(predictions)
    }

    fn finish(&self, row: &mut [f32]) {
        row.iter_mut().zip(&self.biases).for_each(|(sum, bias)| *sum += bias);
        let mut map = |link: &dyn Fn(f32) -> f32| row.iter_mut().for_each(|x| *x = link(*x));
        match self.link {
            Link::Identity => {}
            Link::Clamp => map(&|x| x.clamp(0.0, 1.0)),
            Link::Sigmoid => map(&|x| 1.0 / (1.0 + (-x).exp())),
            Link::Exp => map(&|x| x.clamp(-MAX_EXPONENT, MAX_EXPONENT).exp()),
            Link::Isolation(0.0) => map(&|_| 0.0),
            Link::Isolation(ordinary) => map(&|depth| (-depth / ordinary).exp2()),
            Link::Softmax => {
                let largest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                row.iter_mut().for_each(|x| *x = (*x - largest).exp());
                let total: f32 = row.iter().sum();
                row.iter_mut().for_each(|x| *x /= total);
            }
        }
        if let (true, [first, second]) = (self.is_binary, row) {
            *second = second.clamp(0.0, 1.0);
            *first = 1.0 - *second;
        }
    }

    /// The leaf that each row reaches in each tree, counted within that tree.
    pub(super) fn find_leaves(&self, batch: &Batch, cx: &Context) -> Result<Tensor> {
        let firsts = &self.leaves.firsts;
        let mut leaves = cx.allocate(DType::I32, &[batch.rows, firsts.len()])?;
        let out = (leaves.words_mut::<i32>(), firsts.len());
        self.trees.walk((&self.layout, batch), cx, out, |row, tree, leaf| {
            row[tree] = (leaf - firsts[tree]) as i32;
        })?;
        Ok(leaves)
    }
}
