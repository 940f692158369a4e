"""What is known of ONNX's ops by name. An op that is not here is still recorded and replayed."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from xcheck.tape.data import Kind, Role, Shape
from xcheck.tape.roles import einsum_roles, matmul_roles

_T = TypeVar("_T")


def _table(rows: dict[str, _T]) -> dict[str, _T]:
    return {name: value for names, value in rows.items() for name in names.split()}


_KINDS: dict[str, Kind] = {
    "Identity Reshape Transpose Flatten Squeeze Unsqueeze Slice Split Concat Gather GatherElements GatherND "
    "Expand Tile DepthToSpace SpaceToDepth Dropout SplitToSequence SequenceAt SequenceConstruct "
    "SequenceInsert SequenceErase ConcatFromSequence ReverseSequence Compress": "move",
    "Cast CastLike": "cast",
    "Pad": "pad",
    "Add Sum": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Div Reciprocal": "div",
    "Neg": "neg",
    "Sqrt Pow": "root",
    "ReduceSum ReduceMean": "sum",
    "MatMul Gemm Einsum FusedMatMul FusedGemm": "matmul",
    "Conv ConvTranspose FusedConv": "conv",
    "MaxPool AveragePool LpPool GlobalMaxPool GlobalAveragePool GlobalLpPool": "pool",
    "Resize Upsample": "resize",
    "BatchNormalization LayerNormalization InstanceNormalization GroupNormalization RMSNormalization "
    "SimplifiedLayerNormalization": "norm",
    "Softmax LogSoftmax": "softmax",
    "Attention MultiHeadAttention": "attention",
    "LSTM GRU RNN": "rnn",
    "RandomNormal RandomUniform RandomNormalLike RandomUniformLike Bernoulli Multinomial": "random",
    "If Loop Scan SequenceMap": "opaque",
}
KINDS = _table(_KINDS)

GATES = {"LSTM": "iofg", "GRU": "zrn"}

SETTINGS = _table(
    {
        "Resize Upsample Pad Clip Dropout OneHot Pow QuantizeLinear DequantizeLinear": (1, 2),
        "Range": (0, 1, 2),
        "NonMaxSuppression": (3, 4),
    }
)
"""Operands that configure an op. They are never weights, whatever their size."""

NOT_LEARNED = _table({"BatchNormalization": (3, 4), "RotaryEmbedding Where": (1, 2), "Attention": (3,)})
"""Operands that hold statistics, tables or masks."""

_NORM_ROLES = (Role(1, "scale"), Role(2, "bias"), Role(3, "mean"), Role(4, "variance"))


def is_weight_operand(op: str, operand: int) -> bool:
    kind = KINDS.get(op)
    if kind == "rnn":
        return operand in (1, 2, 3)
    return kind == "matmul" or (operand > 0 and (kind in ("conv", "norm") or op == "PRelu"))


def roles_of(op: str, args: Mapping[str, Any], shapes: Mapping[int, Shape]) -> Iterator[Role]:
    """`shapes` and the roles' operands go by position in the node, counting omitted inputs."""
    kind = KINDS.get(op)
    if op == "Einsum":
        yield from einsum_roles(args["equation"], tuple(map(len, shapes.values())))
    elif kind == "matmul":
        transposed = (bool(args.get("transA")), bool(args.get("transB")))
        yield from matmul_roles(len(shapes[0]), len(shapes[1]), transposed)
        yield Role(2, "bias")
    elif kind == "conv":
        flipped = op == "ConvTranspose"
        yield Role(1, "kernel", ("io" if flipped else "oi") + "k" * (len(shapes[1]) - 2), flipped)
        yield Role(2, "bias")
    elif kind == "norm" or op == "PRelu":
        yield from _NORM_ROLES
    elif kind == "rnn":
        directions, width, _ = shapes[1]
        for direction in range(directions):
            own, unit = slice(direction, direction + 1), 2 * direction
            yield Role(1, "kernel", "ooi", part=(own,), unit=unit)
            yield Role(2, "kernel", "ooi", part=(own,), unit=unit + 1, after=(unit,), recurrent=True)
            yield Role(3, "bias", part=(own, slice(0, width)), unit=unit)
            yield Role(3, "bias", part=(own, slice(width, 2 * width)), unit=unit + 1)
    elif op == "Gather" and args["axis"] in (0, -len(shapes[0])) and shapes[1]:
        yield Role(0, "table")
