//! The ways in which ops keep the rows of a batch apart. `rows/` has what follows from each.

/// How an op treats the axes of its inputs. A rule is named after an op that has it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RowRule {
    /// The op is elementwise, with NumPy's broadcasting.
    Elementwise,
    /// The op is elementwise, and each input is a scalar or has the result's shape.
    SameShape,
    /// Each element of the first input gives an element or a block of each output. The other inputs
    /// are single values.
    EachElement,
    /// The op works within the last `axes` axes of its first `inputs` inputs, which have one rank.
    InnerAxes {
        inputs: u8,
        axes: u8,
    },
    /// The first axis of the first `inputs` inputs, and of every output, is the batch, if the first
    /// input has at least `min_rank` axes. `u8::MAX` stands for all the inputs.
    FirstAxis {
        inputs: u8,
        min_rank: u8,
    },
    /// The op works along the axes that this input names, and keeps the other axes.
    AlongAxes {
        input: u8,
    },
    /// The op reduces the axes that its second input names.
    Reduce,
    Select,
    BiasAdd,
    MatMul,
    Einsum,
    Pack,
    Unpack,
    Concat {
        is_axis_first: bool,
    },
    Split,
    Transpose,
    EnsureShape,
    ExpandDims,
    Squeeze,
    Reshape,
    ReverseSequence,
    Pad,
    Slice,
    StridedSlice,
    /// The second input replaces a box of the first, which starts where the third says.
    UpdateSlice,
    Gather,
    GatherNd,
    MatrixDiag,
    OneHot,
    Lookup,
    Fill,
    BroadcastTo,
    Tile,
    Convolution,
    TransposedConvolution,
    /// The same as a batch of images, for the first output and outside training.
    BatchNorm,
    MaxPoolWithArgmax,
    /// The op quantizes by one range, or by one for each index along `axis`. The ranges must be its
    /// inputs, as they are by default if `are_given`.
    Ranges {
        are_given: bool,
    },
    ApproxTopK,
    BlockLstm,
    SpaceToBatch,
    BatchToSpace,
    Shape,
    Size,
    Rank,
    Assert,
    /// The op passes its first inputs on, and no caller sees the rest.
    Print,
    List(ListRule),
    Ragged(RaggedRule),
}

impl RowRule {
    /// The first input is a batch along its first axis, and the others are the same for every row.
    pub const BATCH: Self = Self::batch_of(1);
    pub const LAST_AXIS: Self = Self::InnerAxes { inputs: 1, axes: 1 };
    /// The first input is any number of matrices.
    pub const MATRICES: Self = Self::InnerAxes { inputs: 1, axes: 2 };

    /// This many of the first inputs are batches along their first axes.
    pub const fn batch_of(inputs: u8) -> Self {
        Self::FirstAxis { inputs, min_rank: 1 }
    }
}

/// The ops on tensor lists that recurrent layers and `map_fn` use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ListRule {
    Reserve,
    FromTensor,
    GetItem,
    SetItem,
    Stack,
}

/// The ops that give or take any number of entries for each row, as in ragged and sparse tensors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RaggedRule {
    /// The op makes a sparse tensor of a vector.
    SplitToSparse,
    /// The op gives row splits for its input's elements, and then vectors of values.
    SplitToRagged,
    /// The op takes values and row splits, and gives new values and row splits.
    MapRows,
    /// The op takes values and row splits, and gives one element for each row.
    JoinRows,
    #[cfg_attr(not(feature = "text"), allow(dead_code))]
    Text(TextRule),
    ParseExample,
    Where,
    Unique,
    Range,
    RaggedRange,
    RaggedToDense,
    RaggedToSparse,
    SparseToDense,
    SparseReshape,
    SparseReorder,
    SparseSlice,
    SparseFillEmptyRows,
    RaggedFillEmptyRows,
    SparseMatMul,
    /// The op reduces some axes of a sparse tensor, and gives a dense one.
    SparseReduce,
    /// The op takes data, segment ids and perhaps the number of segments.
    Segments,
    /// The op takes a table, indices into it, segment ids and perhaps the number of segments.
    SparseSegments,
    DenseBincount,
    RaggedBincount,
    SparseBincount,
    /// The op takes three matrices of features, the three parts of a ragged tensor of sets, and a
    /// forest. A kind of feature that the forest lacks is an empty constant.
    Forest,
}

/// The ops of tensorflow-text. Inputs that a rule does not mention are the same for every row.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(feature = "text"), allow(dead_code))]
pub enum TextRule {
    /// The op takes a vector of strings, and gives vectors with an element for each token. The output
    /// at this position is their row splits, or their row lengths.
    Tokenize {
        partition: u8,
    },
    /// The second input has a row for each string, and the second output is the row splits.
    TokenizeByRow,
    /// After the strings come ragged values and their row splits. The second output is row splits.
    TokenizeAsMarked,
    /// The op gives a string for each string, and then ragged offsets and their row splits.
    MapWithOffsets,
    /// The op takes a map for each row and ragged offsets, and gives as many offsets.
    SourceOffsets,
    /// The op divides each ragged row into runs, and gives their values, their row splits, their
    /// starts and ends, and the row splits of the runs.
    GroupValues,
    Ngrams,
    /// The op takes a matrix of scores and a length for each row, and gives ragged states.
    Tag,
    /// The op takes a length, the values of some segments and then their row splits. It gives those
    /// again, or a mask for each segment's values.
    Trim,
    /// After a model come strings. The outputs are as for `Tokenize`, with the row splits second.
    ToPieces,
    /// After a model come ragged pieces and their row splits. The op gives a string for each row.
    FromPieces,
    /// The op gives an element for each element of its second input.
    EachPiece,
}
