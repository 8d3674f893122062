//! The ops that can work on the integers that carry a [coded type](crate::graph::CodedType).

use super::base::{Carries, Registry};

/// These only move elements, or fill with zero bits.
const MOVERS: &str = "Bitcast BroadcastTo Concat ConcatV2 Const DepthToSpace EmptyTensorList \
    EnsureShape ExpandDims Fill Gather GatherNd GatherV2 MirrorPad Pack Pad PadV2 Rank Reshape \
    ReverseV2 Select SelectV2 Shape ShapeN Size Slice SpaceToDepth Split SplitV Squeeze StridedSlice \
    TensorListFromTensor TensorListGather TensorListGetItem TensorListPushBack TensorListReserve \
    TensorListSetItem TensorListStack Tile Transpose Unpack ZerosLike";

/// These give the same for a quantized number as for an integer. A caller can read variables, and
/// would misread the bits of a float.
const NUMERIC: &str = "ArgMax ArgMin AssignVariableOp Cast Equal Max Min NotEqual ReadVariableOp \
    ResourceGather ResourceGatherNd VarHandleOp";

pub fn register(ops: &mut Registry) {
    for (names, carries) in [(MOVERS, Carries::All), (NUMERIC, Carries::Quantized)] {
        names.split(' ').for_each(|name| ops.registered(name).carries = carries);
    }
}
