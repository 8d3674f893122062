//! What is known of a value for every number of rows.

use std::rc::Rc;
use std::sync::Arc;

use crate::error::Result;
use crate::tensor::{DType, Tensor};

/// Larger values are not sizes or axes, so only their shapes are kept.
const MAX_KNOWN: usize = 1024;
/// In [`Form::Sizes`], this power or a higher one marks a size that all the rows decide together,
/// such as the length of the longest. No rule takes such a size.
pub const MIXED_POWER: i64 = 1 << 10;

/// A set of entries of which each row has a number that depends on that row alone, such as the words
/// of some sentences. The entries are in the order of their rows. The default is the rows themselves.
///
/// An op that keeps rows apart also keeps entries apart, so the rules treat an entry as a row.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Space {
    pub id: usize,
    /// The entries are the result of `Unique`, so rows share them, and may only read from them.
    pub is_deduplicated: bool,
}

/// A value as it is for one row with one entry, and how it follows from that for any other numbers.
#[derive(Clone)]
pub struct Fact {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub value: Option<Tensor>,
    pub form: Form,
    /// The entries that the form speaks of.
    pub space: Space,
    /// For row lengths, the space whose entries they count.
    pub counts: Option<Space>,
}

#[derive(Clone)]
pub enum Form {
    /// The value is the same whatever the rows.
    Shared,
    /// The value is those that the entries give by themselves, joined in order along this axis.
    Rows(usize),
    /// Each integer is its value for one entry, times the number of entries to the power in this
    /// tensor.
    Sizes(Tensor),
    /// The one integer is the number of entries plus one, which is the length of row splits.
    CountPlusOne,
    /// The first axis is this many blocks that each have the rows, as inside a dilated convolution.
    Blocks(usize),
    /// The scalar is true if it is true for each row by itself.
    Conjunction,
    /// The scalar is the largest of the rows' own scalars.
    Largest,
    /// The scalar is the smallest of the rows' own scalars.
    Smallest,
    /// Each entry has the position in `target` of an entry of its own row. In a matrix of
    /// coordinates that is the first column, and the others are plain data.
    Indices { target: Space, names_every_entry: bool },
    /// The value is row splits: where each entry's share of the target starts, and then the end.
    Splits(RowPartition),
    /// The value is row splits times this number, for values that have so many elements per entry.
    ScaledSplits(RowPartition, usize),
    /// The value is row splits that divide each entry's share of the target into this many parts.
    FinerSplits(RowPartition, usize),
    /// The booleans compare two row splits, and are all true if they are for each row by itself.
    Agreement,
    /// Each entry has a position in `target` that moves with the entries of its own row.
    Bounds(Bounds),
    /// The value is a tensor list, with the items that have been set.
    List(Vec<Option<Rc<Fact>>>),
    /// The value is a tensor list with one item for each entry, as in `map_fn`.
    EntryList(Filling),
}

/// One way to divide the entries of `target` among those of another space.
#[derive(Clone, Copy, PartialEq)]
pub struct RowPartition {
    pub id: usize,
    pub target: Space,
}

#[derive(Clone, Copy)]
pub struct Bounds {
    pub target: Space,
    /// No position lies before the first entry of its row.
    pub is_above_start: bool,
    /// No position lies after the end of its row.
    pub is_below_limit: bool,
    /// The partition whose starts or limits these are, if they are exactly that.
    pub edge: Option<(Edge, RowPartition)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Edge {
    Starts,
    Limits,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Filling {
    Unset,
    /// Each item comes from its own entry.
    ByEntry,
}

impl Fact {
    pub fn is_small(tensor: &Tensor) -> bool {
        tensor.len() <= MAX_KNOWN
    }

    /// A vector of bytes may be a tokenizer's model, without which its kernel cannot run.
    pub fn is_kept(tensor: &Tensor) -> bool {
        Self::is_small(tensor) || (tensor.dtype() == DType::U8 && tensor.rank() == 1)
    }

    pub fn new(dtype: DType, shape: &[usize], form: Form, space: Space) -> Rc<Self> {
        Rc::new(Self { dtype, shape: shape.to_vec(), value: None, form, space, counts: None })
    }

    pub fn shared(dtype: DType, shape: &[usize]) -> Rc<Self> {
        Self::new(dtype, shape, Form::Shared, Space::default())
    }

    /// A fact whose value for one entry is known.
    pub fn with_value(value: Tensor, form: Form, space: Space) -> Rc<Self> {
        let (dtype, shape) = (value.dtype(), value.shape().to_vec());
        let value = Some(value).filter(Self::is_kept);
        Rc::new(Self { dtype, shape, value, form, space, counts: None })
    }

    pub fn known(tensor: Tensor) -> Rc<Self> {
        Self::with_value(tensor, Form::Shared, Space::default())
    }

    /// Integers with their powers of the number of entries. `None` if they are too many or too large
    /// to follow.
    pub fn sizes(value: Tensor, powers: Tensor, space: Space) -> Option<Rc<Self>> {
        match powers.integers().ok()?.into_iter().max().unwrap_or(0) {
            0 => Some(Self::known(value)),
            1..0x10_0000 if Self::is_small(&value) => {
                Some(Self::with_value(value, Form::Sizes(powers), space))
            }
            _ => None,
        }
    }

    /// The number of entries of a space, in a tensor with one element.
    pub fn count(dtype: DType, shape: &[usize], space: Space) -> Option<Rc<Self>> {
        let one = Tensor::scalar(1).cast(dtype).ok()?.reshape(shape).ok()?;
        Self::sizes(one.clone(), one, space)
    }

    pub fn splits(dtype: DType, partition: RowPartition, space: Space) -> Option<Rc<Self>> {
        let value = Tensor::from(vec![0, 1]).cast(dtype).ok()?;
        Some(Self::with_value(value, Form::Splits(partition), space))
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.form, Form::Shared)
    }

    /// The axis with the rows, if the value is plain data.
    pub fn axis(&self) -> Option<usize> {
        if let Form::Rows(axis) = self.form { Some(axis) } else { None }
    }

    /// The axis that grows with the entries, also if the value is positions.
    pub fn growing_axis(&self) -> Option<usize> {
        matches!(self.form, Form::Indices { .. } | Form::Bounds(_)).then_some(0).or(self.axis())
    }

    /// Whether the value has the rows on an axis, or has nothing to do with them.
    pub fn is_data(&self) -> bool {
        matches!(self.form, Form::Shared | Form::Rows(_))
    }

    /// The space, if the value is plain data whose first axis has one element for each entry.
    pub fn entries(&self) -> Option<Space> {
        (self.axis() == Some(0) && self.shape[0] == 1).then_some(self.space)
    }

    /// The value, if that is known and has nothing to do with the rows.
    pub fn constant(&self) -> Option<&Tensor> {
        self.value.as_ref().filter(|_| self.is_shared())
    }

    /// The only element of a constant, if that is an integer.
    pub fn integer(&self) -> Option<i64> {
        self.constant()?.integers().ok().filter(|all| all.len() == 1).map(|all| all[0])
    }

    /// For a list of sizes, the only one that grows with the rows, if it grows in step with them.
    pub fn scaled_size(&self) -> Option<usize> {
        let Form::Sizes(powers) = &self.form else { return None };
        let (powers, sizes) = (powers.integers().ok()?, self.value.as_ref()?.integers().ok()?);
        let at = powers.iter().position(|&power| power != 0)?;
        (powers[at] == 1 && sizes[at] > 0 && powers[at + 1..].iter().all(|&it| it == 0))
            .then_some(at)
    }

    /// The space, if the first of these sizes is the number of its entries.
    pub fn leading_count(&self) -> Option<Space> {
        let Form::Sizes(powers) = &self.form else { return None };
        let is_one = |tensor: &Tensor| tensor.integers().is_ok_and(|all| all.first() == Some(&1));
        (is_one(powers) && is_one(self.value.as_ref()?) && !self.space.is_deduplicated)
            .then_some(self.space)
    }

    /// The space, if the value is the number of its entries.
    pub fn as_count(&self) -> Option<Space> {
        self.leading_count().filter(|_| self.len() == 1)
    }

    /// What a kernel is given for the value. An unknown string is "0", which parses as any number.
    pub fn stand_in(&self) -> Result<Tensor> {
        if let Some(value) = &self.value {
            return Ok(value.clone());
        }
        if self.dtype == DType::Variant {
            let nothing = Tensor::from_opaque(DType::Variant, Arc::new(()));
            return Tensor::from_variants(&self.shape, vec![nothing; self.len()]);
        }
        let mut zeros = Tensor::stand_in(self.dtype, &self.shape)?;
        if self.dtype == DType::String {
            zeros.words_mut().fill(b"0".to_vec());
        }
        Ok(zeros)
    }

    /// For unknown matrices of floats, the same fact with identity matrices as its stand-in.
    pub fn identities(&self) -> Option<Rc<Self>> {
        let &[.., rows, columns] = &self.shape[..] else { return None };
        (self.value.is_none() && self.dtype.real().is_float()).then_some(())?;
        let is_diagonal = |at: usize| f32::from(at / columns % rows == at % columns);
        let ones = Tensor::from_vec(&self.shape, (0..self.len()).map(is_diagonal).collect());
        Some(Rc::new(Self { value: Some(ones.ok()?.cast(self.dtype).ok()?), ..self.clone() }))
    }
}

/// The space of all the inputs that are not shared, if they have the same one.
pub fn common_space(inputs: &[Rc<Fact>]) -> Option<Space> {
    let mut spaces = inputs.iter().filter(|input| !input.is_shared()).map(|input| input.space);
    let first = spaces.next().unwrap_or_default();
    spaces.all(|space| space == first).then_some(first)
}
