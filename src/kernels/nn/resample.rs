//! Sparse linear maps along one axis, of which resizing and the gradients of averages are made.

use num_traits::AsPrimitive;

use crate::error::{Result, bail};
use crate::kernels::base::{Context, Number, around_axis, sort_by};
use crate::tensor::{DType, Reservation, Shape, Tensor};

type Terms<'a> = dyn Fn(usize, &mut Vec<(usize, f64)>) + 'a;

struct Link {
    input: usize,
    output: usize,
    weight: f64,
}

/// Each output is a weighted sum of some inputs.
pub struct Resampling {
    inputs: usize,
    outputs: usize,
    /// The links are in the order of their outputs.
    links: Vec<Link>,
    _memory: Reservation,
}

impl Resampling {
    /// `terms` lists at most `span` inputs of an output, with their weights.
    pub fn new(
        cx: &Context,
        (inputs, outputs): (usize, usize),
        span: usize,
        terms: &Terms,
    ) -> Result<Self> {
        let most = outputs.saturating_mul(span.max(1));
        cx.spend(most.saturating_mul(32))?;
        let _memory = cx.reserve(most.saturating_mul(size_of::<Link>()))?;
        let (mut links, mut listed) = (Vec::new(), Vec::new());
        if links.try_reserve_exact(most).is_err() {
            bail!(ResourceExhausted, "there is no memory for {most} weights");
        }
        let progress = cx.progress();
        for output in 0..outputs {
            progress.advance(32 * span.max(1))?;
            terms(output, &mut listed);
            links.extend(listed.drain(..).map(|(input, weight)| Link { input, output, weight }));
        }
        Ok(Self { inputs, outputs, links, _memory })
    }

    /// The map that carries gradients back through this one.
    pub fn transposed(mut self, cx: &Context) -> Result<Self> {
        self.links.iter_mut().for_each(|link| std::mem::swap(&mut link.input, &mut link.output));
        let key = |link: &Link| (link.output, link.input);
        sort_by(&cx.progress(), &mut self.links, &|a, b| key(a).cmp(&key(b)))?;
        Ok(Self { inputs: self.outputs, outputs: self.inputs, ..self })
    }

    /// `x` has an element along `axis` for each input.
    pub fn apply(&self, cx: &Context, x: Tensor, axis: usize) -> Result<Tensor> {
        let mut shape = Shape::from_slice(x.shape());
        shape[axis] = self.outputs;
        let (mut out, (_, _, inner)) = (cx.allocate(x.dtype(), &shape)?, around_axis(&shape, axis));
        match x.dtype() {
            DType::F32 => self.add_up::<f32>(cx, x.words(), inner, out.words_mut())?,
            DType::F64 => self.add_up::<f64>(cx, x.words(), inner, out.words_mut())?,
            _ => bail!(InvalidArgument, "expected floats, got {}", x.summary()),
        }
        cx.release(x);
        Ok(out)
    }

    fn add_up<T: Number>(&self, cx: &Context, x: &[T], inner: usize, out: &mut [T]) -> Result<()>
    where
        f64: AsPrimitive<T>,
    {
        cx.fill(out, inner, 1 + self.links.len() / self.outputs.max(1), &|start, out| {
            let (mut slab, mut output) =
                (start / inner / self.outputs, start / inner % self.outputs);
            let mut next = self.links.partition_point(|link| link.output < output);
            out.fill(T::ZERO);
            for sums in out.chunks_mut(inner) {
                while let Some(link) = self.links.get(next).filter(|link| link.output == output) {
                    let (values, weight) =
                        (&x[(slab * self.inputs + link.input) * inner..], link.weight.as_());
                    for (sum, value) in sums.iter_mut().zip(values) {
                        *sum = sum.plus(value.times(weight));
                    }
                    next += 1;
                }
                output += 1;
                if output == self.outputs {
                    (slab, output, next) = (slab + 1, 0, 0);
                }
            }
        })
    }
}
