//! Which ops keep rows apart, given that their results' shapes show the rows on one axis.

use std::rc::Rc;

use super::fact::{Fact, Form};
use crate::graph::Node;
use crate::tensor::DType;

const ELEMENTWISE: &str = "Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual AsString Asin Asinh \
    Atan Atan2 Atanh BesselI0 BesselI0e BesselI1 BesselI1e Betainc BiasAdd BiasAddV1 \
    BitwiseAnd BitwiseOr BitwiseXor \
    Bucketize Cast Ceil CheckNumerics ClipByValue Complex ComplexAbs Conj Cos Cosh DeepCopy Digamma \
    Div DivNoNan Elu Equal Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs Floor FloorDiv FloorMod \
    Greater GreaterEqual Igamma Igammac Imag Inv Invert IsFinite IsInf IsNan LeakyRelu LeftShift Less \
    LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod Mul MulNoNan Ndtri \
    Neg NotEqual OnesLike Pow Real RealDiv Reciprocal Relu Relu6 RightShift Rint Round Rsqrt Select \
    SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square SquaredDifference \
    StaticRegexFullMatch StaticRegexReplace StringJoin StringLength StringLower StringStrip \
    StringToHashBucket StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper Sub \
    Tan Tanh TruncateDiv TruncateMod Xdivy Xlog1py Xlogy ZerosLike Zeta";
/// Whatever these do across the rows shows in the shape of the result.
const PRODUCTS_AND_JOINS: &str = "BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum MatMul Pack";
const REDUCTIONS_AND_MOVES: &str = "All Any ArgMax ArgMin ConjugateTranspose EnsureShape \
    EuclideanNorm ExpandDims Max Mean Min MirrorPad OneHot Pad PadV2 Prod SplitV Squeeze Sum Transpose \
    Unpack";
/// These keep their first axis apart.
const ON_IMAGES: &str = "AvgPool AvgPool3D Conv2D Conv3D DepthToSpace DepthwiseConv2dNative \
    FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 LRN MaxPool MaxPool3D MaxPoolV2 ResizeArea \
    ResizeBicubic ResizeBilinear ResizeNearestNeighbor SpaceToDepth";
/// These move or multiply sizes, which keeps each a constant times a power of the number of rows.
const ON_SIZES: &str = "Cast ConcatV2 ExpandDims GatherV2 Mul Pack Prod Reshape Slice Squeeze \
    StridedSlice Unpack";

pub fn is_among(op: &str, ops: &str) -> bool {
    ops.split_whitespace().any(|known| known == op)
}

/// What an op may take for one of its inputs.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Data,
    /// Any value that has nothing to do with the rows.
    Weight,
    /// A known one.
    Setting,
    /// A setting, or sizes of which one is a multiple of the number of rows.
    Sizes,
}

/// `None` if the op has no rule.
fn role(op: &str, index: usize, inputs: usize) -> Option<Role> {
    use Role::*;
    // The last stands for any further inputs.
    let roles: &[Role] = match op {
        "ConcatV2" if index + 1 == inputs => &[Setting],
        "ConcatV2" => &[Data],
        "GatherV2" => &[Data, Data, Setting],
        "Split" => &[Setting, Data],
        "Fill" => &[Sizes, Weight],
        "BroadcastTo" | "Reshape" | "Tile" => &[Data, Sizes],
        "Slice" => &[Data, Setting, Sizes],
        "LookupTableFindV2" => &[Setting, Data, Weight],
        "Conv2DBackpropInput" => &[Sizes, Weight, Data],
        "BatchToSpaceND" | "Cumprod" | "Cumsum" | "LogSoftmax" | "MaxPoolV2" | "ReverseV2"
        | "Softmax" | "SpaceToBatchND" | "StridedSlice" | "TopKV2" => &[Data, Setting],
        _ if op.starts_with("Resize") && is_among(op, ON_IMAGES) => &[Data, Setting],
        _ if is_among(op, ON_IMAGES) => &[Data, Weight],
        _ if is_among(op, REDUCTIONS_AND_MOVES) => &[Data, Setting],
        _ if is_among(op, ELEMENTWISE) || is_among(op, PRODUCTS_AND_JOINS) => &[Data],
        _ => return None,
    };
    Some(roles[index.min(roles.len() - 1)])
}

/// Why a node cannot be followed with these inputs, if it cannot.
pub fn objection(node: &Node, inputs: &[Rc<Fact>]) -> Option<&'static str> {
    let (op, all_known) = (node.op.as_str(), inputs.iter().all(|input| input.values.is_some()));
    let keeps_sizes = is_among(op, ON_SIZES)
        && matches!(node.attrs.get("DstT"), Ok(DType::I32 | DType::I64) | Err(_));
    inputs.iter().enumerate().find_map(|(index, input)| {
        let Some(role) = role(op, index, inputs.len()) else {
            return Some("is not known to treat each row by itself");
        };
        if input.counts_rows() {
            let is_index = op == "GatherV2" && index == 1;
            let is_fine = match role {
                Role::Data => all_known && keeps_sizes && !is_index,
                // A part of a constant must not be chosen by the number of rows.
                Role::Sizes => {
                    input.scaled_size().is_some() && (op != "Slice" || inputs[0].axis().is_some())
                }
                Role::Weight | Role::Setting => false,
            };
            return (!is_fine).then_some("depends on the number of rows");
        }
        let is_fine = match (role, &input.form) {
            (Role::Data, Form::Tensor) => true,
            (Role::Data, Form::Blocks(_)) => {
                is_among(op, "BatchToSpaceND Conv2D Conv3D DepthwiseConv2dNative")
            }
            (Role::Weight, _) => input.is_shared(),
            _ => input.constant().is_some(),
        };
        (!is_fine).then_some("has an input that may differ from call to call")
    })
}

/// The form of a result that has the rows on `axis`, or `None` if the node mixes them.
pub fn form_of(node: &Node, inputs: &[Rc<Fact>], result: &Fact, axis: usize) -> Option<Form> {
    let op = node.op.as_str();
    let with_rows = Vec::from_iter(inputs.iter().filter_map(|it| Some((it, it.axis()?))));
    let setting = |index: usize| inputs[index].values.as_ref()?[0].integers().ok();
    let Some(&(input, from)) = with_rows.first() else {
        // Each row gets a copy of the same thing.
        let copies = match op {
            "Fill" | "BroadcastTo" => true,
            "Tile" => inputs[0].shapes[0][axis] == 1,
            _ => false,
        };
        return copies.then_some(Form::Tensor);
    };
    let (before, after) = (input.shapes[0][from], result.shapes[0][axis]);
    let avoids = |index| {
        let is_ours = |&it: &i64| it.rem_euclid(input.rank() as i64) as usize == from;
        Some(!setting(index)?.iter().any(is_ours))
    };
    let keeps_apart = match op {
        "Reshape" => {
            let outer = |shape: &[usize]| shape.iter().product::<usize>();
            let is_aligned = outer(&input.shapes[0][..from]) == outer(&result.shapes[0][..axis]);
            return is_aligned.then_some(Form::Tensor);
        }
        "SpaceToBatchND" => return (from == 0).then_some(Form::Blocks(after / before)),
        "BatchToSpaceND" => {
            let matches = matches!(input.form, Form::Blocks(blocks) if before == blocks * after);
            return matches.then_some(Form::Tensor);
        }
        "LogSoftmax" | "Softmax" | "TopKV2" => from + 1 < input.rank(),
        "Cumprod" | "Cumsum" | "ReverseV2" => avoids(1)?,
        "Slice" => setting(2)?[from] == -1 || inputs[2].scaled_size() == Some(from),
        "StridedSlice" => takes_all(node, input.rank(), from, &setting(1)?, &setting(3)?)?,
        "GatherV2" if with_rows.len() == 2 => {
            let paired = node.attrs.get::<usize>("batch_dims").unwrap_or(0);
            with_rows.iter().all(|&(_, axis)| axis == from && axis < paired)
        }
        "Einsum" => keeps_labels(node.attrs.get("equation").ok()?, inputs)?,
        "Conv2DBackpropInput" => from == 0,
        _ if is_among(op, ON_IMAGES) => {
            let is_training = node.attrs.get("is_training").unwrap_or(true);
            from == 0 && !(op.starts_with("FusedBatchNorm") && is_training)
        }
        _ => true,
    };
    let is_same_size = with_rows.iter().all(|(it, axis)| it.shapes[0][*axis] == after);
    (keeps_apart && is_same_size).then(|| input.form.clone())
}

/// Whether a strided slice takes the whole of an axis, in order.
fn takes_all(node: &Node, rank: usize, axis: usize, begin: &[i64], steps: &[i64]) -> Option<bool> {
    let has = |mask: &str, entry: usize| {
        entry < 64 && node.attrs.get::<i64>(mask).unwrap_or(0) >> entry & 1 == 1
    };
    let is_plain = |entry: &usize| !has("new_axis_mask", *entry) && !has("ellipsis_mask", *entry);
    let mut next = 0;
    for entry in 0..begin.len() {
        if has("ellipsis_mask", entry) {
            next = rank.checked_sub((entry + 1..begin.len()).filter(is_plain).count())?;
        } else if is_plain(&entry) {
            if next == axis {
                let is_from_start = has("begin_mask", entry) || begin[entry] == 0;
                return Some(is_from_start && has("end_mask", entry) && steps[entry] == 1);
            }
            next += 1;
        }
    }
    Some(true)
}

/// Whether every operand's rows have a label that the result keeps.
fn keeps_labels(equation: &str, inputs: &[Rc<Fact>]) -> Option<bool> {
    let equation = equation.replace("...", ".");
    let (operands, result) = equation.split_once("->")?;
    let mut all_kept = true;
    for (labels, input) in operands.split(',').zip(inputs) {
        let dots = (input.rank() + 1).saturating_sub(labels.len());
        if let Some(axis) = input.axis() {
            all_kept &= result.contains(labels.replace('.', &".".repeat(dots)).chars().nth(axis)?);
        }
    }
    Some(all_kept)
}
