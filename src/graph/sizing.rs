//! How the shapes of ops' results depend on values, for devices that compile for each shape.

use super::{Graph, Node};

impl Node {
    pub fn reads_only_shapes(&self) -> bool {
        matches!(&self.op[..], "Shape" | "ShapeN" | "Size" | "Rank")
    }

    /// Whether its results are as large as its inputs' elements make them.
    pub fn sizes_by_data(&self) -> bool {
        const PREFIXES: [&str; 17] = [
            "Where",
            "Unique",
            "ListDiff",
            "DynamicPartition",
            "NonMaxSuppression",
            "StringSplit",
            "StringNGrams",
            "UnicodeDecode",
            "Decode",
            "Ragged",
            "Sparse",
            "ParseSequence",
            "CTC",
            "DenseToDense",
            "DenseToSparse",
            "TensorListPushBack",
            "LookupTableExport",
        ];
        PREFIXES.iter().any(|prefix| self.op.starts_with(prefix)) && !self.ends_variation()
    }

    /// Whether it usually makes one shape of many, as a sum by rows or a resized image has.
    pub fn ends_variation(&self) -> bool {
        const PARTS: [&str; 10] = [
            "Segment",
            "SparseToDense",
            "RaggedTensorToTensor",
            "Bincount",
            "Scatter",
            "Stitch",
            "Resize",
            "SparseTensorDense",
            "CrossEntropy",
            "ScaleAndTranslate",
        ];
        PARTS.iter().any(|part| self.op.contains(part))
    }
}

impl Graph {
    /// The inputs of a node whose values are its sizes or axes. Only ops that a compiler takes are
    /// listed.
    pub fn sizing_inputs(&self, node: &Node) -> std::ops::Range<usize> {
        let count = node.inputs.len();
        let inputs = match &node.op[..] {
            "Fill" | "Concat" | "Split" | "Conv2DBackpropInput" | "Conv3DBackpropInputV2" => 0..1,
            "Range" | "TensorListReserve" => 0..count,
            "Reshape"
            | "ExpandDims"
            | "BroadcastTo"
            | "Transpose"
            | "ReverseV2"
            | "Tile"
            | "Pad"
            | "PadV2"
            | "MirrorPad"
            | "OneHot"
            | "Sum"
            | "Prod"
            | "Max"
            | "Min"
            | "All"
            | "Any"
            | "Mean"
            | "ArgMax"
            | "ArgMin"
            | "Cumsum"
            | "Cumprod"
            | "TopKV2"
            | "ResizeBilinear"
            | "ResizeNearestNeighbor" => 1..2,
            "SplitV" | "SpaceToBatchND" | "BatchToSpaceND" | "MatrixBandPart" => 1..count,
            "ConcatV2" | "GatherV2" | "Slice" => count.saturating_sub(1)..count,
            "StridedSlice" if self.only_indexes(node) => 3..count,
            "StridedSlice" => 1..count,
            _ => 0..0,
        };
        inputs.start.min(count)..inputs.end.min(count)
    }

    /// Whether each term of a strided slice is one index or has no bounds, as in `x[:, i]`.
    fn only_indexes(&self, node: &Node) -> bool {
        let mask = |name| node.attrs.get::<i64>(name).unwrap_or(0);
        let unbounded = mask("begin_mask") & mask("end_mask");
        let free =
            unbounded | mask("shrink_axis_mask") | mask("ellipsis_mask") | mask("new_axis_mask");
        let steps = node.inputs.get(3).and_then(|&steps| self.constant(steps));
        steps.is_some_and(|steps| free.trailing_ones() as usize >= steps.len())
    }
}
