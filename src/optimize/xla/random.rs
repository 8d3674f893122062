//! Random numbers. Those that follow from a state are the ones that XLA gives on a CPU.

use super::Translator;
use super::array::{Array, sizes};
use super::emit::type_attr;
use super::instruction::{Instruction, ensure_rank, first_of_one_rank};
use super::size::Size;
use crate::error::{Result, bail, ensure};
use crate::optimize::writer::Value;
use crate::tensor::DType::{self, I32, I64, U32, U64};

/// TensorFlow's number for the algorithm.
const PHILOX: i64 = 1;

/// The constants of Threefry-2x32, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
const PARITY: i64 = 0x1bd1_1bda;
const ROTATIONS: [[i64; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];

impl Translator<'_> {
    /// These numbers differ at each call.
    pub fn rng_op(&mut self, it: &Instruction) -> Result<Array> {
        let ([a, b, shape], (dtype, _)) = (it.operands()?, it.result()?);
        ensure!(
            [a, b].iter().all(|x| x.rank() == 0 && x.dtype == dtype),
            "its bounds must be scalars of {dtype}"
        );
        let dims = self.read_sizes(shape)?;
        let (op, scale) = match it.op.attrs.text("rng_distribution")? {
            "NORMAL" if dtype.is_float() => ("RandomStandardNormal", b.clone()),
            "UNIFORM" if dtype.is_float() => ("RandomUniform", self.map("Sub", &[b, a])),
            "UNIFORM" if dtype.is_integer() && dtype != U64 => {
                let bounds = [a, b].map(|x| self.convert(x, I64)).map(|x| self.tensor(&x));
                let drawn = self.draw("RandomUniformInt", ("Tout", I64), &dims, &bounds);
                return Ok(self.convert(&drawn, dtype));
            }
            name => bail!(Unimplemented, "rng of {dtype} with the distribution {name}"),
        };
        let drawn = self.draw(op, ("dtype", dtype), &dims, &[]);
        let scaled = self.map("Mul", &[&drawn, &scale]);
        Ok(self.map("AddV2", &[&scaled, a]))
    }

    fn draw(
        &mut self,
        op: &str,
        (attr, dtype): (&str, DType),
        dims: &[Size],
        bounds: &[Value],
    ) -> Array {
        let (mut node, shape) = (self.named_node(op), self.vector(dims));
        node.attrs.set("T", type_attr(I32));
        node.attrs.set(attr, type_attr(dtype));
        Array::plain(self.add(node, &[&[shape], bounds].concat()).1[0], dtype, dims.into())
    }

    /// The state is a key and then a counter. The dynamic form has the shape as a second operand.
    pub fn rng_bits_op(&mut self, it: &Instruction) -> Result<Vec<Array>> {
        let (([state], rest), &[_, (dtype, shape)]) = (it.split_operands()?, &it.results[..])
        else {
            bail!(InvalidArgument, "it must have 2 results")
        };
        let dims = match rest.first() {
            Some(given) => self.read_sizes(given)?,
            None => self.custom_result_dims(it, 1)?,
        };
        ensure!(dims.len() == shape.len(), "its shape has the wrong rank");
        ensure_rank(state, 1)?;
        let (algorithm, length) =
            (it.op.attrs.text("rng_algorithm")?, state.dims[0].known().unwrap_or(0));
        let is_threefry = algorithm == "THREE_FRY";
        ensure!(
            state.dtype == U64
                && (length == 2 || (length == 3 && !is_threefry))
                && dtype.is_integer(),
            Unimplemented,
            "rng_bit_generator of {dtype} by {algorithm} from a state of {length} {}",
            state.dtype
        );
        let mut state = Vec::from_iter((0..length).map(|at| self.pick(state, 0, &at.into())));
        // Narrow integers are the low bits of 32.
        let word = if dtype.footprint() == 8 { U64 } else { U32 };
        let (bits, blocks) = if is_threefry {
            self.threefry_bits(&state, word, &dims)?
        } else {
            self.philox_bits(&state, word, &dims)
        };

        let blocks = self.evaluate(&blocks, U64);
        state[1] = self.map("AddV2", &[&state[1], &blocks]);
        if let [_, low, high] = &mut state[..] {
            let has_wrapped = self.test("Less", &[low, &blocks]);
            let carry = self.convert(&has_wrapped, U64);
            *high = self.map("AddV2", &[high, &carry]);
        }
        Ok(vec![self.stack(&state), self.convert(&bits, dtype)])
    }

    fn stack(&mut self, scalars: &[Array]) -> Array {
        self.concatenate(&Vec::from_iter(scalars.iter().map(|x| x.with_axis(0, 1.into()))), 0)
    }

    /// Returns the bits, and how far they move the counter.
    fn philox_bits(&mut self, state: &[Array], word: DType, dims: &[Size]) -> (Array, Size) {
        // In a short state the key is also the high half of the counter.
        let counter = self.stack(&[state[1].clone(), state.get(2).unwrap_or(&state[0]).clone()]);
        let key = self.stack(&state[..1]);
        let inputs = [
            self.vector(dims),
            self.tensor(&key),
            self.tensor(&counter),
            self.int(I32, PHILOX).value,
        ];
        let value = self.emit(
            "StatelessRandomUniformFullIntV2",
            word,
            &inputs,
            &[("dtype", type_attr(word))],
        );
        let (count, per_block) = (self.product(dims), 16 / word.footprint() as i64);
        (
            Array::plain(value, word, dims.into()),
            self.quotient(&(&count + (per_block - 1)), per_block),
        )
    }

    /// Returns the bits, and how far they move the counter. A block is one wide word, or two narrow
    /// ones that are neighbours along one axis.
    fn threefry_bits(
        &mut self,
        state: &[Array],
        word: DType,
        dims: &[Size],
    ) -> Result<(Array, Size)> {
        if word == U64 {
            let count = self.product(dims);
            let [low, high] =
                self.threefry_blocks(state, &count).map(|half| self.convert(&half, U64));
            let high = self.with_int("LeftShift", &high, 32);
            let bits = self.map("BitwiseOr", &[&low, &high]);
            return Ok((self.reshape(&bits, dims), count));
        }
        let [outer, length, inner] = self.around_paired_axis(dims)?;
        let pairs = self.quotient(&(&length + 1), 2);
        let shape = [outer.clone(), pairs.clone(), 1.into(), inner.clone()];
        let count = self.product(&shape);
        let halves = self.threefry_blocks(state, &count).map(|half| self.reshape(&half, &shape));
        let bits = self.concatenate(&halves, 2);
        let bits = self.reshape(&bits, &[outer, &pairs * 2, inner]);
        let bits = self.slice_axis(&bits, 1, 0.into(), length, 1);
        Ok((self.reshape(&bits, dims), count))
    }

    /// The sizes before, of and after the first axis of even size, or else the first of the longest.
    fn around_paired_axis(&mut self, dims: &[Size]) -> Result<[Size; 3]> {
        let (mut best, mut chosen) = (self.int(I32, -1), sizes(&[1, 1, 1]));
        for (axis, size) in dims.iter().enumerate() {
            let size = self.evaluate(size, I32);
            let parity = self.with_int("BitwiseAnd", &size, 1);
            let is_odd = self.test_int("Equal", &parity, 1);
            let score = self.or_int(&is_odd, &size, i32::MAX.into());
            let is_better = self.test("Greater", &[&score, &best]);
            best = self.map("Maximum", &[&score, &best]);
            let parts =
                [self.product(&dims[..axis]), dims[axis].clone(), self.product(&dims[axis + 1..])];
            for (chosen, part) in chosen.iter_mut().zip(parts) {
                let [part, earlier] = [&part, chosen].map(|it| self.evaluate(it, I32));
                let better = self.select(&is_better, &part, &earlier);
                *chosen = self.read_sizes(&better)?.remove(0);
            }
        }
        Ok(std::array::from_fn(|at| chosen[at].clone()))
    }

    fn threefry_blocks(&mut self, state: &[Array], count: &Size) -> [Array; 2] {
        let steps = self.iota(U64, std::slice::from_ref(count), 0);
        let counters = self.map("AddV2", &[&steps, &state[1]]);
        let [key, counters] = [&state[0], &counters].map(|wide| {
            let high = self.with_int("RightShift", wide, 32);
            [wide, &high].map(|half| self.convert(half, U32))
        });
        self.threefry(key, counters)
    }

    /// The call that JAX once made on a GPU, with two halves of a key and then two of a counter.
    pub fn threefry_call(&mut self, it: &Instruction) -> Result<Vec<Array>> {
        let (words, _) = it.split_operands::<4>()?;
        first_of_one_rank(words)?;
        ensure!(words.iter().all(|x| x.dtype == U32), "it takes uint32");
        let [a, b, c, d] = words.clone();
        Ok(self.threefry([a, b], [c, d]).into())
    }

    fn threefry(&mut self, [low, high]: [Array; 2], [mut x, mut y]: [Array; 2]) -> [Array; 2] {
        let parity = self.map("BitwiseXor", &[&low, &high]);
        let keys = [low, high, self.with_int("BitwiseXor", &parity, PARITY)];
        for group in 0..=5 {
            for &distance in if group == 0 { &[][..] } else { &ROTATIONS[(group - 1) % 2] } {
                x = self.map("AddV2", &[&x, &y]);
                let (left, right) = (
                    self.with_int("LeftShift", &y, distance),
                    self.with_int("RightShift", &y, 32 - distance),
                );
                let rotated = self.map("BitwiseOr", &[&left, &right]);
                y = self.map("BitwiseXor", &[&rotated, &x]);
            }
            let second = self.with_int("AddV2", &keys[(group + 1) % 3], group as i64);
            (x, y) =
                (self.map("AddV2", &[&x, &keys[group % 3]]), self.map("AddV2", &[&y, &second]));
        }
        [x, y]
    }
}
