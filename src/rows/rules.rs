//! Which ops keep rows apart, and what each may take for its inputs.

use std::rc::Rc;

use super::fact::{Fact, Form};

/// A way in which ops treat the axes of their inputs. [`super::axes`] has what follows from each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// With NumPy's broadcasting.
    Elementwise,
    /// Elementwise, with each input a scalar or of the result's shape.
    SameShape,
    Select,
    BiasAdd,
    MatMul,
    Einsum,
    Pack,
    Unpack,
    Concat,
    Split,
    SplitV,
    Reduce,
    /// Works along the axes that its second input names, and keeps the shape.
    AlongAxes,
    /// Works along the last axis.
    AlongLast,
    Transpose,
    EnsureShape,
    ExpandDims,
    Squeeze,
    Reshape,
    Pad,
    Slice,
    StridedSlice,
    Gather,
    OneHot,
    Lookup,
    Fill,
    BroadcastTo,
    Tile,
    /// Treats each item of its first axis by itself. Its other inputs are sizes.
    Images,
    /// The same, with weights for its other inputs.
    Convolution,
    BatchNorm,
    TransposedConvolution,
    SpaceToBatch,
    BatchToSpace,
}

pub const OPS: &[(Rule, &str)] = &[
    (
        Rule::Elementwise,
        "Abs Acos Acosh Add AddV2 Angle AsString Asin Asinh Atan Atan2 Atanh BesselI0 BesselI0e \
         BesselI1 BesselI1e BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil CheckNumerics Complex \
         ComplexAbs Conj Cos Cosh DeepCopy Digamma Div DivNoNan Elu Equal Erf Erfc Erfinv Exp Expm1 \
         FakeQuantWithMinMaxArgs Floor FloorDiv FloorMod Greater GreaterEqual Igamma Igammac Imag Inv \
         Invert IsFinite IsInf IsNan LeakyRelu LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd \
         LogicalNot LogicalOr Maximum Minimum Mod Mul MulNoNan Ndtri Neg NotEqual OnesLike Pow Real \
         RealDiv Reciprocal Relu Relu6 RightShift Rint Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh \
         Softplus Softsign Sqrt Square SquaredDifference StaticRegexFullMatch StaticRegexReplace \
         StringLength StringLower StringStrip StringToHashBucket StringToHashBucketFast \
         StringToHashBucketStrong StringToNumber StringUpper Sub Tan Tanh TruncateDiv TruncateMod Xdivy \
         Xlog1py Xlogy ZerosLike Zeta",
    ),
    (Rule::SameShape, "AddN ApproximateEqual Betainc ClipByValue StringJoin"),
    (Rule::Select, "Select"),
    (Rule::BiasAdd, "BiasAdd BiasAddV1"),
    (Rule::MatMul, "BatchMatMul BatchMatMulV2 BatchMatMulV3 MatMul"),
    (Rule::Einsum, "Einsum"),
    (Rule::Pack, "Pack"),
    (Rule::Unpack, "Unpack"),
    (Rule::Concat, "ConcatV2"),
    (Rule::Split, "Split"),
    (Rule::SplitV, "SplitV"),
    (Rule::Reduce, "All Any ArgMax ArgMin EuclideanNorm Max Mean Min Prod Sum"),
    (Rule::AlongAxes, "Cumprod Cumsum ReverseV2"),
    (Rule::AlongLast, "LogSoftmax Softmax TopKV2"),
    (Rule::Transpose, "ConjugateTranspose Transpose"),
    (Rule::EnsureShape, "EnsureShape"),
    (Rule::ExpandDims, "ExpandDims"),
    (Rule::Squeeze, "Squeeze"),
    (Rule::Reshape, "Reshape"),
    (Rule::Pad, "MirrorPad Pad PadV2"),
    (Rule::Slice, "Slice"),
    (Rule::StridedSlice, "StridedSlice"),
    (Rule::Gather, "GatherV2"),
    (Rule::OneHot, "OneHot"),
    (Rule::Lookup, "LookupTableFindV2"),
    (Rule::Fill, "Fill"),
    (Rule::BroadcastTo, "BroadcastTo"),
    (Rule::Tile, "Tile"),
    (
        Rule::Images,
        "AvgPool AvgPool3D DepthToSpace LRN MaxPool MaxPool3D MaxPoolV2 ResizeArea ResizeBicubic \
         ResizeBilinear ResizeNearestNeighbor SpaceToDepth",
    ),
    (Rule::Convolution, "Conv2D Conv3D DepthwiseConv2dNative"),
    (Rule::BatchNorm, "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3"),
    (Rule::TransposedConvolution, "Conv2DBackpropInput"),
    (Rule::SpaceToBatch, "SpaceToBatchND"),
    (Rule::BatchToSpace, "BatchToSpaceND"),
];

pub fn is_among(op: &str, ops: &str) -> bool {
    ops.split_whitespace().any(|known| known == op)
}

/// What an op may take for one of its inputs.
#[derive(Clone, Copy)]
enum Role {
    Data,
    /// Any value that has nothing to do with the rows.
    Weight,
    /// A known one. All that a result's shape depends on must be known.
    Setting,
    /// A setting, or sizes of which one is a multiple of the number of rows.
    Sizes,
}

impl Rule {
    pub fn of(op: &str) -> Option<Self> {
        OPS.iter().find(|(_, ops)| is_among(op, ops)).map(|&(rule, _)| rule)
    }

    fn role(self, index: usize, inputs: usize) -> Role {
        use Role::*;
        // The last stands for any further inputs.
        let roles: &[Role] = match self {
            Self::Concat if index + 1 == inputs => &[Setting],
            Self::Elementwise | Self::SameShape | Self::Select | Self::Pack | Self::Concat => {
                &[Data]
            }
            Self::MatMul | Self::Einsum => &[Data],
            Self::BiasAdd | Self::Convolution | Self::BatchNorm => &[Data, Weight],
            Self::Pad | Self::OneHot => &[Data, Setting, Weight],
            Self::Gather => &[Data, Data, Setting],
            Self::Split => &[Setting, Data],
            Self::Fill => &[Sizes, Weight],
            Self::BroadcastTo | Self::Reshape | Self::Tile => &[Data, Sizes],
            Self::Slice => &[Data, Setting, Sizes],
            Self::Lookup => &[Setting, Data, Weight],
            Self::TransposedConvolution => &[Sizes, Weight, Data],
            _ => &[Data, Setting],
        };
        roles[index.min(roles.len() - 1)]
    }

    /// Why an op cannot be followed with these inputs, if it cannot.
    pub fn objection(self, inputs: &[Rc<Fact>]) -> Option<&'static str> {
        inputs.iter().enumerate().find_map(|(index, input)| {
            let is_fine = match (self.role(index, inputs.len()), &input.form) {
                (Role::Sizes, Form::Sizes(_)) if input.scaled_size().is_some() => true,
                (_, Form::Sizes(_)) => return Some("depends on the number of rows"),
                (Role::Data, Form::Blocks(_)) => {
                    matches!(self, Self::Convolution | Self::BatchToSpace)
                }
                (Role::Data, _) => input.is_data(),
                (Role::Weight, _) => input.is_shared(),
                (Role::Setting | Role::Sizes, _) => input.constant().is_some(),
            };
            (!is_fine).then_some("has an input that may differ from call to call")
        })
    }
}
