//! Applies a function of matrices to each member of a batch.

use parking_lot::Mutex;

use super::matrix::Matrix;
use crate::error::{Result, bail, ensure};
use crate::kernels::base::{Context, Outputs, Progress, Walk, broadcast_shape, same_dtype};
use crate::kernels::simd::Simd;
use crate::tensor::{DType, Shape, Tensor};

/// How many copies of its inputs and results a function may hold at once.
const COPIES: usize = 6;

/// One matrix of this much work has its loops shared among the threads.
const MIN_SHARED_WORK: usize = 1 << 22;

type Function<'a, const N: usize> = dyn Fn([Matrix; N], Loops) -> Result<Vec<Matrix>> + Sync + 'a;
type Task<'a> = dyn Fn(usize) + Sync + 'a;
type Share<'a> = dyn Fn(usize, usize, &Task) -> Result<()> + 'a;

/// What the loops of a function of matrices run with.
#[derive(Clone, Copy)]
pub struct Loops<'a> {
    pub simd: Simd,
    pub progress: &'a Progress<'a>,
    /// [`Context::for_each`], unless the threads have other matrices.
    pub share: Option<&'a Share<'a>>,
}

impl Loops<'_> {
    /// Runs a loop of that much arithmetic, compiled for the instruction set.
    #[inline(always)]
    pub fn run(self, arithmetic: usize, body: impl FnOnce()) -> Result<()> {
        self.progress.advance(arithmetic / 4 + 20)?;
        self.simd.vectorize::<f32>(body);
        Ok(())
    }

    /// Like [`Context::for_each`].
    pub fn for_each(self, count: usize, work: usize, task: &Task) -> Result<()> {
        match self.share {
            Some(share) => share(count, work, task),
            None => (0..count).try_for_each(|index| {
                self.progress.advance(work / count + 20).map(|()| task(index))
            }),
        }
    }
}

/// The batch shape, and the rows and columns.
pub fn matrices(x: &Tensor) -> Result<(&[usize], [usize; 2])> {
    match x.shape().split_last_chunk() {
        Some((batch, &size)) => Ok((batch, size)),
        None => bail!(InvalidArgument, "expected matrices, got {}", x.summary()),
    }
}

/// The number of rows and columns of square matrices.
pub fn side(x: &Tensor) -> Result<usize> {
    let (_, [rows, columns]) = matrices(x)?;
    ensure!(rows == columns, "expected square matrices, got {}", x.summary());
    Ok(rows)
}

/// Computes in `f64`, and broadcasts the batches. `f` gives the elements of each of `shapes`, and
/// passes over its inputs and results about `passes` times, reporting its progress if that is many.
pub fn for_each_matrix<const N: usize>(
    cx: &Context,
    inputs: [&Tensor; N],
    shapes: &[&[usize]],
    passes: usize,
    f: &Function<N>,
) -> Result<Outputs> {
    let dtype = inputs[0].dtype();
    ensure!(dtype.is_float(), Unimplemented, "dtype {dtype} is not supported by this op");
    let (mut batch, mut layouts) = (Shape::new(), [(&[][..], [0; 2]); N]);
    for (input, layout) in inputs.iter().zip(&mut layouts) {
        same_dtype(inputs[0], input)?;
        *layout = matrices(input)?;
        batch = broadcast_shape(&batch, layout.0)?;
    }
    let allocate = |shape: &&[usize]| cx.allocate(DType::F64, &[&batch[..], shape].concat());
    let mut outputs = shapes.iter().map(allocate).collect::<Result<Outputs>>()?;
    if outputs.iter().any(|output| !output.is_empty()) {
        let count: usize = batch.iter().product();
        let all = layouts.iter().map(|(_, size)| &size[..]).chain(shapes.iter().copied());
        let elements: usize = all.map(|shape| shape.iter().product::<usize>()).sum();
        let work =
            count.saturating_mul(elements.saturating_mul(passes + COPIES).saturating_add(200));
        let chunks = if cx.has_room_to_spare() { cx.chunks_for(work).min(count) } else { 1 };
        let at_once = chunks.min(cx.threads() + 1) * COPIES;
        let _scratch = cx.reserve(elements.saturating_mul(at_once * size_of::<f64>()))?;
        let doubles = inputs.map(|input| cx.cast(input.clone(), DType::F64));
        let doubles = doubles.into_iter().collect::<Result<Vec<_>>>()?;
        let walk = Walk::broadcast(&batch, layouts.map(|(batch, _)| batch));
        let operands = |index: usize| {
            let mut members = [0; N];
            walk.for_each_run(index, 1, |offsets, _| members = offsets);
            std::array::from_fn(|input| {
                let [rows, columns] = layouts[input].1;
                let values = &doubles[input].words()[members[input] as usize * rows * columns..];
                Matrix { rows, columns, values: values[..rows * columns].into() }
            })
        };

        // Each chunk has its members, its share of every output, and how it ended.
        let mut rests =
            Vec::from_iter(outputs.iter_mut().map(|it| (it.len() / count, it.words_mut::<f64>())));
        let chunks = Vec::from_iter((0..chunks).map(|chunk| {
            let members = chunk * count / chunks..(chunk + 1) * count / chunks;
            let shares =
                rests.iter_mut().flat_map(|(len, rest)| rest.split_off_mut(..*len * members.len()));
            Mutex::new((Vec::from_iter(shares), members, Ok(())))
        }));
        let (cancellation, simd) = (&cx.cancellation, cx.simd);
        let run = |chunk: usize, share: Option<&Share>| {
            let ((shares, members, outcome), progress) =
                (&mut *chunks[chunk].lock(), &cancellation.progress());
            *outcome = members.try_for_each(|index| {
                progress.advance(elements * COPIES + 200)?;
                let results = f(operands(index), Loops { simd, progress, share })?;
                for (share, Matrix { values, .. }) in shares.iter_mut().zip(results) {
                    share.split_off_mut(..values.len()).expect("it fits").copy_from_slice(&values);
                }
                Ok(())
            });
        };
        if count == 1 && work >= MIN_SHARED_WORK && !cx.is_dry_run() {
            cx.spend(work)?;
            run(0, Some(&|count, work, task| cx.for_each(count, work, task)));
        } else {
            cx.for_each(chunks.len(), work, &|chunk| run(chunk, None))?;
        }
        chunks.into_iter().try_for_each(|chunk| chunk.into_inner().2)?;
    }
    outputs.into_iter().map(|output| cx.cast(output, dtype)).collect()
}
