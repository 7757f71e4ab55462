"""Torch's names for autograd nodes, sorted by what curvext needs to know of them.

The engine takes these tables for true, so tests check each name and each claim against torch. An operation that is in
none of them is probed.
"""


def _named(names: str) -> frozenset[str]:
    """Expand `Add` to `AddBackward0` and `Add:1` to `AddBackward1`."""
    pairs = (name.partition(":") for name in names.split())
    return frozenset(f"{name}Backward{overload or 0}" for name, _, overload in pairs)


LEAF = "AccumulateGrad"
ADD, SUB, MUL, DIV = "AddBackward0", "SubBackward0", "MulBackward0", "DivBackward0"
MUL_BY_NUMBER, DIV_BY_NUMBER, MEAN = "MulBackward1", "DivBackward1", "MeanBackward1"
LOGISTIC_LOSS = "BinaryCrossEntropyWithLogitsBackward0"
POWER, RELU, CAST = "PowBackward0", "ReluBackward0", "ToCopyBackward0"
MM, ADDMM, BMM, MV = "MmBackward0", "AddmmBackward0", "BmmBackward0", "MvBackward0"
DOT, VIEW_AS_REAL, VIEW_AS_COMPLEX = "DotBackward0", "ViewAsRealBackward0", "ViewAsComplexBackward0"
CONVOLUTION, EMBEDDING, INDEX = "ConvolutionBackward0", "EmbeddingBackward0", "IndexBackward0"
EXPAND, REPEAT, STACK = "ExpandBackward0", "RepeatBackward0", "StackBackward0"
T, TRANSPOSE, PERMUTE = "TBackward0", "TransposeBackward0", "PermuteBackward0"
LAYER_NORM, GROUP_NORM, RMS_NORM = "NativeLayerNormBackward0", "NativeGroupNormBackward0", "FusedRmsNormBackward0"
WEIGHT_NORM, LOG_SOFTMAX = "WeightNormInterfaceBackward0", "LogSoftmaxBackward0"
BADDBMM, MAX_POOL_2D = "BaddbmmBackward0", "MaxPool2DWithIndicesBackward0"
LINEAR, TRILINEAR, GROUPED_MM = "LinearBackward0", "TrilinearBackward0", "GroupedMmBackward0"  # The first on MPS.
EMBEDDING_BAG, SELECT, SLICE, UNBIND = "EmbeddingBagBackward0", "SelectBackward0", "SliceBackward0", "UnbindBackward0"
IN_PLACE_ON_VIEW, AS_STRIDED = "CopySlices", "AsStridedBackward0"
BATCH_NORM = _named("NativeBatchNorm CudnnBatchNorm MiopenBatchNorm")
NEGATIVE_LOG_LIKELIHOOD = _named("NllLoss NllLoss2D")
ELEMENTWISE_LOSS = _named("MseLoss BinaryCrossEntropyWithLogits")
# Each term reads the elements at one place, or one row. The terms may be added up.
LOSSES_BY_ELEMENT = ELEMENTWISE_LOSS | _named("BinaryCrossEntropy SmoothL1Loss HuberLoss SoftMarginLoss")
LOSSES_BY_ROW = _named("MultiMarginLoss MultilabelMarginLoss")
CTC = _named("CtcLoss CtcLoss:1 CudnnCtcLoss CudnnCtcLoss:1")
JOINS = _named("Cat Stack")
MASKS = _named("Softmax SafeSoftmax MaskedFill Where")  # How attention leaves keys out.
SWITCHES = _named("MaskedFill Where Mul")  # How a loss leaves terms out.
EXTREMES = _named("Max Min Max:1 Min:1 Amax Amin Sort Sort:1 Topk Median Median:1 Kthvalue")  # Values pick elements.
GATES = _named("Softmax Sigmoid Div")  # How a router makes shares of its logits.
NO_DERIVATIVE = frozenset({"Error", "NotImplemented"})

# The output holds the same elements in the same order.
RESHAPE = _named(
    "View UnsafeView ReshapeAlias Alias Clone Unsqueeze Unsqueeze:1 Squeeze Squeeze:1 Squeeze:2 Squeeze:3 Squeeze:4"
)
REORDER = frozenset({T, TRANSPOSE, PERMUTE})

# The output's shape, type and device follow from those of the one input.
LIKE_INPUT = REORDER | _named("Neg Rsqrt Silu Gelu Relu Tanh Sigmoid Clone")

# Each output element depends on the elements at the same place, after broadcasting.
POINTWISE = _named("""
    Abs Acos Add Add:1 Addcdiv Addcmul Asin Atan Atan2 Celu Celu:1 Clamp Clamp:1 ClampMax ClampMax:1 ClampMin
    ClampMin:1 Cos Cosh Div Div:1 Elu Elu:1 EluBackward Erf Exp Expm1 Gelu GeluBackward Hardshrink Hardsigmoid
    Hardswish Hardtanh LeakyRelu LeakyRelu:1 Lerp Lerp:1 Log Log1P LogSigmoid Logaddexp MaskedFill Maximum Minimum
    Mish Mul Mul:1 NativeDropout Neg Pow Pow:1 Pow:2 PreluKernel Reciprocal Relu Rsqrt Rsub Rsub:1 Sigmoid
    SigmoidBackward Silu Sin Sinh Softplus SoftplusBackward Softshrink Sqrt Sub Sub:1 Tan Tanh TanhBackward
    Threshold Threshold:1 ThresholdBackward ToCopy Where Xlogy
""")

# Only the axes named by `dim` take part. The first group may leave elements of those axes out.
PICKS_ALONG_DIM = _named("""
    Slice Select Split SplitWithSizes UnsafeSplit UnsafeSplitWithSizes Unbind Gather IndexSelect Cat Max Min Amax
    Amin Sort Sort:1 Topk Cumsum Glu
""")
MIXES_ALONG_DIM = _named("Sum:1 Mean:1 Var Std Logsumexp LinalgVectorNorm Softmax SafeSoftmax LogSoftmax")

# The first axis of the first input is a batch of items that do not meet.
MAX_POOL = _named("MaxPool2DWithIndices MaxPool3DWithIndices AdaptiveMaxPool2D AdaptiveMaxPool3D")
LINEAR_PER_ITEM = _named("""
    AvgPool2D AvgPool3D AdaptiveAvgPool2D AdaptiveAvgPool3D ReflectionPad1D ReflectionPad2D ReflectionPad3D
    ReplicationPad1D ReplicationPad2D ReplicationPad3D
""")
PER_ITEM = MAX_POOL | LINEAR_PER_ITEM | {CONVOLUTION, GROUP_NORM}
ATTENTION = _named("""
    ScaledDotProductFlashAttentionForCpu ScaledDotProductFlashAttention ScaledDotProductEfficientAttention
    ScaledDotProductCudnnAttention ScaledDotProductFusedAttentionOverrideable
""")

# These move or add up elements. So does every built-in operation that saves no tensor.
SELECTS = _named("""
    Index IndexSelect IndexAdd IndexPut IndexPutImpl IndexCopy Gather Scatter ScatterAdd MaskedFill MaskedSelect
    MaskedScatter Where Embedding PackPaddedSequence Take
""")
PICKS = PICKS_ALONG_DIM | _named("Index MaskedSelect Take PackPaddedSequence")
AFFINE = SELECTS | LINEAR_PER_ITEM | NEGATIVE_LOG_LIKELIHOOD | _named("NativeDropout")
PIECEWISE_AFFINE = MAX_POOL | _named("""
    Relu LeakyRelu LeakyRelu:1 Threshold Threshold:1 Hardtanh Hardshrink Softshrink Abs Clamp Clamp:1 ClampMax
    ClampMin Max Min Amax Amin Maximum Minimum Sort Sort:1 Topk
""")

# Our own nodes: behind a fused recurrent layer, and the two halves of `linear_cross_entropy`.
RECURRENCE, HEAD, HEAD_LOSS = OURS = "RecurrenceBackward", "HeadBackward", "HeadLossBackward"

# The inputs that multiply each other. The operation is linear in each one alone, unless `CURVED_IN` names it.
FACTORS = {
    **dict.fromkeys(_named("Mul Div Mm Bmm Mv Dot Convolution PreluKernel Linear GroupedMm EmbeddingBag"), (0, 1)),
    **dict.fromkeys({LAYER_NORM, GROUP_NORM, RMS_NORM, *BATCH_NORM}, (0, 1)),
    **dict.fromkeys(_named("Addmm Baddbmm Addmv Addcmul"), (1, 2)),
    TRILINEAR: (0, 1, 2),
    HEAD: (0, 1),
}
CURVED_IN = {DIV: (1,), **dict.fromkeys({LAYER_NORM, GROUP_NORM, RMS_NORM, *BATCH_NORM}, (0,))}


TAP = "RuleTapBackward"  # Ours, behind a layer with a registered rule.
# Functions written in Python whose output i is their input i.
PASS_THROUGH = frozenset(
    {"_DDPSinkBackward", "BackwardHookFunctionBackward", TAP, "RegisterPostBackwardFunctionBackward"}
)

# Functions written in Python that hide what they do to the parameters, each with the cause and the remedy.
OPAQUE = {
    "CheckpointFunctionBackward": (
        "Reentrant checkpointing hides its layers from the graph. Pass use_reentrant=False to checkpoint()."
    ),
    "CompiledFunctionBackward": (
        "torch.compile has fused the layers into one operation. Call the uncompiled model for this step, "
        'or run the step under torch.compiler.set_stance("force_eager").'
    ),
    "BroadcastBackward": "nn.DataParallel splits the samples among replicas. Use DistributedDataParallel.",
}
