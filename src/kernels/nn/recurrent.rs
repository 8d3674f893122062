//! The recurrent cells that TensorFlow has as single ops.

use crate::error::{Result, ensure};
use crate::graph::{RowRule, SizeInputs};
use crate::kernels::array::{concat, split, zeros};
use crate::kernels::base::{
    Args, Context, Kernel, Outputs, Registry, Setup, dims, kernel_with_outputs, same_dtype, size,
};
use crate::kernels::linalg::{Epilogue, MatMul, Packed};
use crate::kernels::math::{ADD, MUL, SUB, Sigmoid, Tanh, VectorFunction, map_rows};
use crate::kernels::simd::Simd;
use crate::tensor::{DType, Tensor};

const PRODUCT: MatMul = MatMul { batched: false, transpose_left: false, transpose_right: false };
const LSTM_OUTPUTS: [&str; 7] = ["i", "cs", "f", "o", "ci", "co", "h"];
/// The work of the gates, for each unit.
const GATE_WORK: usize = 30;

pub fn register(ops: &mut Registry) {
    ops.add("LSTMBlockCell", 8, |setup| {
        let lstm = Lstm::parse(setup, false)?;
        kernel_with_outputs(move |args, cx| {
            let [batch, _] = dims(&args[0])?;
            lstm.run(cx, args, 0, &[batch], 1)
        })
    })
    .outputs(&LSTM_OUTPUTS)
    .keeps_rows_apart(RowRule::batch_of(3))
    .heavy();
    for (name, is_v2) in [("BlockLSTM", false), ("BlockLSTMV2", true)] {
        ops.add(name, 9, move |setup| block_lstm(setup, is_v2))
            .outputs(&LSTM_OUTPUTS)
            .keeps_rows_apart(RowRule::BlockLstm)
            .takes_sizes(SizeInputs::At(0))
            .heavy();
    }
    ops.add("GRUBlockCell", 6, |_| kernel_with_outputs(|args, cx| gru(args, cx)))
        .outputs(&["r", "u", "c", "h"])
        .keeps_rows_apart(RowRule::batch_of(2))
        .heavy();
}

fn block_lstm(setup: &Setup, is_v2: bool) -> Result<Kernel> {
    let lstm = Lstm::parse(setup, is_v2)?;
    kernel_with_outputs(move |args, cx| {
        let ([time, batch, _], steps) = (dims(&args[1])?, size(&args[0])?);
        ensure!(steps <= time, "seq_len_max is {steps}, but there are only {time} steps");
        lstm.run(cx, args, 1, &[time, batch], steps)
    })
}

fn ensure_shape(name: &str, x: &Tensor, shape: &[usize]) -> Result<()> {
    ensure!(x.shape() == shape, "{name} must have shape {shape:?}, not {:?}", x.shape());
    Ok(())
}

#[derive(Clone, Copy)]
struct Lstm {
    forget_bias: f32,
    /// The cell's state is clipped only if this is positive.
    clip: f32,
    has_peepholes: bool,
    /// The weights have the gates in the order input, forget, candidate, output. In the first version
    /// the middle two change places.
    is_v2: bool,
}

impl Lstm {
    fn parse(setup: &Setup, is_v2: bool) -> Result<Self> {
        Ok(Self {
            forget_bias: if is_v2 { 0.0 } else { setup.get_or("forget_bias", 1.0)? },
            clip: setup.get_or("cell_clip", if is_v2 { 0.0 } else { 3.0 })?,
            has_peepholes: setup.get_or("use_peephole", false)?,
            is_v2,
        })
    }

    /// Runs `steps` steps on the inputs from `first` on. The results have the shape `outer` and then
    /// the units, and are zero after those steps.
    fn run(
        self,
        cx: &Context,
        args: &Args,
        first: usize,
        outer: &[usize],
        steps: usize,
    ) -> Result<Outputs> {
        let dtype = args[first].dtype();
        ensure!(matches!(dtype, DType::F32 | DType::F16), "expected float32 or float16");
        let widen =
            |x: &Tensor| same_dtype(&args[first], x).and_then(|()| cx.widen_owned(x.clone()));
        let inputs = args.iter().skip(first).map(widen).collect::<Result<Vec<_>>>()?;
        let (x, weights, peepholes, bias) = (&inputs[0], &inputs[3], &inputs[4..7], &inputs[7]);
        let (mut cell, mut hidden) = (cx.copy(&inputs[1])?, inputs[2].clone());
        let ([_, units], batch, width) =
            (dims(&cell)?, outer[outer.len() - 1], x.shape()[outer.len()]);
        ensure_shape("cs_prev", &cell, &[batch, units])?;
        ensure_shape("h_prev", &hidden, &[batch, units])?;
        ensure_shape("b", bias, &[units.saturating_mul(4)])?;
        ensure_shape("w", weights, &[width.saturating_add(units), 4 * units])?;
        for peephole in peepholes.iter().filter(|_| self.has_peepholes) {
            ensure_shape("a peephole's weights", peephole, &[units])?;
        }
        let shape = [outer, &[units]].concat();
        let outputs = LSTM_OUTPUTS.iter().map(|_| zeros(cx, DType::F32, &shape));
        let mut outputs = outputs.collect::<Result<Vec<_>>>()?;
        if !cell.is_empty() {
            // The inputs' share of the gates is one product for all the steps.
            let from_inputs = weights.view(0, &[width, 4 * units])?;
            let x = x.view(0, &[steps * batch, width])?;
            let driven = ADD.apply(cx, &PRODUCT.apply(cx, &x, &from_inputs)?, bias)?;
            let recurrent = weights.view(from_inputs.len(), &[units, 4 * units])?;
            let packed: Packed = PRODUCT.pack(cx, &recurrent)?;
            for step in 0..steps {
                let sums = PRODUCT.apply_packed(
                    cx,
                    &hidden,
                    recurrent.shape(),
                    &packed,
                    Epilogue::default(),
                )?;
                cx.spend(GATE_WORK * cell.len())?;
                let driven = driven.words::<f32>()[step * sums.len()..].chunks(4 * units);
                let rows = sums.words::<f32>().chunks(4 * units).zip(driven);
                for (row, ((sums, driven), cell)) in
                    rows.zip(cell.words_mut().chunks_mut(units)).enumerate()
                {
                    let (start, mut outputs) = ((step * batch + row) * units, outputs.iter_mut());
                    let results = std::array::from_fn(|_| {
                        outputs
                            .next()
                            .map_or(&mut [][..], |it| &mut it.words_mut()[start..][..units])
                    });
                    self.gates(cx.simd, [sums, driven], peepholes, cell, results);
                }
                cx.release(sums);
                let latest = outputs[6].words::<f32>()[step * cell.len()..].iter().copied();
                cx.release(std::mem::replace(&mut hidden, cx.collect(cell.shape(), latest)?));
            }
        }
        outputs.into_iter().map(|output| cx.cast(output, dtype)).collect()
    }

    /// Computes one row of each output, and updates `cell`.
    fn gates(
        self,
        simd: Simd,
        [sums, driven]: [&[f32]; 2],
        peepholes: &[Tensor],
        cell: &mut [f32],
        [input, state, forget, output, candidate, squashed, hidden]: [&mut [f32]; 7],
    ) {
        let units = cell.len();
        let sum = |gate: &mut [f32], position: usize, bias: f32| {
            let terms = sums[position * units..].iter().zip(&driven[position * units..]);
            gate.iter_mut().zip(terms).for_each(|(to, (a, b))| *to = a + b + bias);
        };
        let open = |gate: &mut [f32], peephole: &Tensor, cell: &[f32]| {
            if self.has_peepholes {
                let terms = cell.iter().zip(peephole.words::<f32>());
                gate.iter_mut().zip(terms).for_each(|(to, (cell, weight))| *to += cell * weight);
            }
            Sigmoid::apply(simd, gate);
        };
        sum(input, 0, 0.0);
        sum(forget, if self.is_v2 { 1 } else { 2 }, self.forget_bias);
        sum(candidate, if self.is_v2 { 2 } else { 1 }, 0.0);
        sum(output, 3, 0.0);
        open(input, &peepholes[0], cell);
        open(forget, &peepholes[1], cell);
        Tanh::apply(simd, candidate);
        let limit = if self.clip > 0.0 { self.clip } else { f32::INFINITY };
        for at in 0..units {
            cell[at] = (input[at] * candidate[at] + forget[at] * cell[at]).clamp(-limit, limit);
        }
        state.copy_from_slice(cell);
        squashed.copy_from_slice(cell);
        Tanh::apply(simd, squashed);
        open(output, &peepholes[2], cell);
        hidden.iter_mut().zip(output.iter().zip(squashed)).for_each(|(to, (a, b))| *to = a * *b);
    }
}

fn gru(args: &Args, cx: &Context) -> Result<Outputs> {
    let (x, hidden, simd) = (&args[0], &args[1], cx.simd);
    let ([batch, width], [_, units]) = (dims(x)?, dims(hidden)?);
    x.as_slice::<f32>()?;
    ensure_shape("h_prev", hidden, &[batch, units])?;
    let layer =
        |state: &Tensor, gates: usize, inputs: [usize; 2], activate: fn(Simd, &mut [f32])| {
            let ([weights, bias], columns) =
                (inputs.map(|input| &args[input]), units.saturating_mul(gates));
            ensure_shape("the weights", weights, &[width.saturating_add(units), columns])?;
            ensure_shape("the bias", bias, &[columns])?;
            let sums =
                ADD.apply(cx, &PRODUCT.apply(cx, &concat(cx, &[x, state], 1)?, weights)?, bias)?;
            map_rows(cx, sums, 16, 4, &|values: &mut [f32]| activate(simd, values))
        };
    let mut outputs =
        split(cx, &layer(hidden, 2, [2, 4], Sigmoid::apply)?, 1, [units; 2].into_iter())?;
    let candidate = layer(&MUL.apply(cx, hidden, &outputs[0])?, 1, [3, 5], Tanh::apply)?;
    let kept = MUL.apply(cx, &outputs[1], &SUB.apply(cx, hidden, &candidate)?)?;
    let next = ADD.apply(cx, &kept, &candidate)?;
    outputs.extend([candidate, next]);
    Ok(outputs)
}
