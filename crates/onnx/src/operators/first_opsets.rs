//! The opset that each of ONNX's own operators came with. We run one in any opset, but other runtimes do not.

/// Those that are not listed are in every opset that is supported.
#[rustfmt::skip]
const FIRST_OPSETS: &[(u32, &str)] = &[
    (8, "Expand Scan"),
    (9, "Acosh Asinh Atanh Compress ConstantOfShape Cosh Erf EyeLike IsNaN MaxUnpool \
        MeanVarianceNormalization NonZero OneHot Scatter Shrink Sign Sinh Where"),
    (10, "IsInf Mod NonMaxSuppression Resize ReverseSequence RoiAlign ThresholdedRelu"),
    (11, "BitShift ConcatFromSequence CumSum Det GatherElements GatherND Range Round ScatterElements ScatterND \
        SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength \
        SplitToSequence Unique"),
    (12, "Celu Einsum GreaterOrEqual LessOrEqual NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss"),
    (14, "HardSwish Trilu"),
    (15, "Bernoulli CastLike Optional OptionalGetElement OptionalHasElement"),
    (16, "GridSample"),
    (17, "BlackmanWindow DFT HammingWindow HannWindow LayerNormalization STFT SequenceMap"),
    (18, "BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im GroupNormalization Mish"),
    (19, "DeformConv"),
    (20, "AffineGrid Gelu"),
    (23, "Attention RMSNormalization RotaryEmbedding"),
    (24, "Swish TensorScatter"),
    (26, "CumProd"),
    (27, "CausalConvWithState"),
    (28, "SwiGLU"),
    (29, "Expm1 GeGLU GroupedMatMul Log1p LogCumSumExp"),
];

/// The oldest opset that has this operator of ONNX's own domain, if some supported opsets lack it.
pub fn first_opset(operator: &str) -> Option<u32> {
    FIRST_OPSETS.iter().find(|(_, names)| names.split(' ').any(|name| name == operator)).map(|&(opset, _)| opset)
}
