//! The ops of tf.data. They are rewritten into loops as a graph is imported, and have no kernels.

/// How a dataset gets its elements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Tensors,
    Slices,
    Range,
    Map,
    Filter,
    TakeWhile,
    Scan,
    FlatMap,
    Unbatch,
    Batch,
    PaddedBatch,
    Zip,
    Concatenate,
    Take,
    Skip,
    Shard,
    Repeat,
    Window,
    /// One component of a window, which no op makes by itself.
    Listed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PipelineOp {
    Dataset(Stage),
    /// The op changes only how fast its input's elements come.
    Tuning,
    Cache,
    Reduce,
    SingleElement,
    Cardinality,
    InitializeTable,
    NewIterator,
    MakeIterator,
    Next,
    NextAsOptional,
    /// The op makes or frees a resource that the loops do not need.
    Housekeeping,
}

use PipelineOp::*;

impl PipelineOp {
    pub const ALL: &[(&str, Self)] = &[
        ("TensorDataset", Dataset(Stage::Tensors)),
        ("TensorSliceDataset", Dataset(Stage::Slices)),
        ("RangeDataset", Dataset(Stage::Range)),
        ("MapDataset", Dataset(Stage::Map)),
        ("ParallelMapDataset", Dataset(Stage::Map)),
        ("ParallelMapDatasetV2", Dataset(Stage::Map)),
        ("FilterDataset", Dataset(Stage::Filter)),
        ("TakeWhileDataset", Dataset(Stage::TakeWhile)),
        ("ScanDataset", Dataset(Stage::Scan)),
        ("FlatMapDataset", Dataset(Stage::FlatMap)),
        ("UnbatchDataset", Dataset(Stage::Unbatch)),
        ("BatchDataset", Dataset(Stage::Batch)),
        ("BatchDatasetV2", Dataset(Stage::Batch)),
        ("ParallelBatchDataset", Dataset(Stage::Batch)),
        ("PaddedBatchDataset", Dataset(Stage::PaddedBatch)),
        ("PaddedBatchDatasetV2", Dataset(Stage::PaddedBatch)),
        ("ZipDataset", Dataset(Stage::Zip)),
        ("ConcatenateDataset", Dataset(Stage::Concatenate)),
        ("TakeDataset", Dataset(Stage::Take)),
        ("SkipDataset", Dataset(Stage::Skip)),
        ("ShardDataset", Dataset(Stage::Shard)),
        ("RepeatDataset", Dataset(Stage::Repeat)),
        ("WindowDataset", Dataset(Stage::Window)),
        ("PrefetchDataset", Tuning),
        ("OptionsDataset", Tuning),
        ("RewriteDataset", Tuning),
        ("ModelDataset", Tuning),
        ("MaxIntraOpParallelismDataset", Tuning),
        ("PrivateThreadPoolDataset", Tuning),
        ("CacheDataset", Cache),
        ("CacheDatasetV2", Cache),
        ("ReduceDataset", Reduce),
        ("DatasetToSingleElement", SingleElement),
        ("DatasetCardinality", Cardinality),
        ("InitializeTableFromDataset", InitializeTable),
        ("IteratorV2", NewIterator),
        ("AnonymousIteratorV2", NewIterator),
        ("AnonymousIteratorV3", NewIterator),
        ("MakeIterator", MakeIterator),
        ("IteratorGetNext", Next),
        ("IteratorGetNextSync", Next),
        ("IteratorGetNextAsOptional", NextAsOptional),
        ("DeleteIterator", Housekeeping),
        ("DummyMemoryCache", Housekeeping),
    ];

    /// The attribute that names the op's function, if it has one.
    pub fn function(self) -> Option<&'static str> {
        match self {
            Dataset(Stage::Map | Stage::Scan | Stage::FlatMap) | Reduce => Some("f"),
            Dataset(Stage::Filter | Stage::TakeWhile) => Some("predicate"),
            _ => None,
        }
    }
}
