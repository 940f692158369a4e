"""What each raw op is, in the terms of a tape."""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from xcheck.tape.data import Kind, Role
from xcheck.tape.roles import einsum_roles, matmul_roles
from xcheck_tensorflow.internals import Op, definition, view
from xcheck_tensorflow.kernels import BATCH_NORMS, CONVOLUTIONS, POOLS, TRANSPOSED

_NAMES: dict[Kind, str] = {
    "move": """Identity IdentityN Snapshot DeepCopy EnsureShape CheckNumerics CheckNumericsV2 Reshape
        Squeeze ExpandDims Transpose Slice StridedSlice Split SplitV Unpack Pack Concat ConcatV2 Tile
        BroadcastTo Gather GatherV2 GatherNd ReverseV2 ReverseSequence Roll DepthToSpace SpaceToDepth
        BatchToSpace BatchToSpaceND""",
    "cast": "Cast",
    "detach": "StopGradient",
    "pad": "Pad PadV2 MirrorPad SpaceToBatch SpaceToBatchND",
    "add": "Add AddV2 AddN BiasAdd",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div RealDiv",
    "neg": "Neg",
    "root": "Sqrt Rsqrt Pow Square Reciprocal Inv",
    "sum": "Sum Mean",
    "matmul": "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum",
    "conv": " ".join(CONVOLUTIONS | TRANSPOSED | {"Conv"}),
    "pool": " ".join(POOLS | {"MaxPoolV2", "MaxPoolWithArgmax"}),
    "resize": "ResizeBilinear ResizeBicubic ResizeNearestNeighbor ResizeArea ScaleAndTranslate",
    "norm": " ".join(BATCH_NORMS | {"LRN"}),
    "softmax": "Softmax LogSoftmax",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_DRAWS = (
    "Random",
    "TruncatedNormal",
    "Multinomial",
    "StatelessShuffle",
    "StatefulUniform",
    "StatefulStandard",
)
_SETTINGS = frozenset(
    {"axis", "split_dim", "reduction_indices", "dim", "perm", "shape", "multiples", "begin", "end", "strides"}
    | {"size", "paddings", "crops", "block_shape", "input_sizes", "ksize", "shift"}
)
"""Inputs that are integer settings, and not data."""


def kind_of(op: Op, tensors: Sequence[Any]) -> Kind:
    if any(word in op.name for word in _DRAWS) and not op.name.startswith("StatelessRandomGet"):
        return "random"
    if op.name == "Einsum" and len(tensors) == 1:
        return "other"
    if op.name == "SpaceToBatchND" and not view(tensors[2]).any():
        return "move"
    return _KINDS.get(op.name, "other")


def roles_of(op: Op, tensors: Sequence[Any], kind: Kind) -> tuple[Role, ...]:
    if op.name == "Einsum" and kind == "matmul":
        return einsum_roles(op.text("equation"), tuple(tensor.ndim for tensor in tensors))
    if kind == "matmul":
        left, right = ("transpose_a", "transpose_b") if op.name == "MatMul" else ("adj_x", "adj_y")
        return matmul_roles(tensors[0].ndim, tensors[1].ndim, (op.attrs[left], op.attrs[right]))
    if kind == "conv":
        transposed = op.name in TRANSPOSED
        channels = "oo" if op.name.startswith("Depthwise") else "io"
        axes = "k" * (tensors[1].ndim - 2) + ("oi" if transposed else channels)
        return (Role(1, "kernel", axes, flipped=transposed),)
    if op.name in BATCH_NORMS:
        return Role(1, "scale"), Role(2, "bias"), Role(3, "mean"), Role(4, "variance")
    if op.name == "Gather" or (op.name == "GatherV2" and not op.attrs["batch_dims"] and _on_rows(tensors)):
        return (Role(0, "table"),)
    return ()


def _on_rows(tensors: Sequence[Any]) -> bool:
    return bool(view(tensors[2]).item() % tensors[0].ndim == 0)


def args_of(op: Op, tensors: Sequence[Any]) -> dict[str, Any]:
    args = {}
    for attr in definition(op.name).attr:
        if attr.name != "T" and (value := op.attrs.get(attr.name)) is not None:
            args[attr.name] = _plain(value, "type" in attr.type)
    for name, tensor in zip(_input_names(op), tensors, strict=True):
        if name in _SETTINGS and tensor.dtype.is_integer:
            args[name] = _plain(view(tensor).tolist())
    return args


def _input_names(op: Op) -> Iterator[str]:
    for arg in definition(op.name).input_arg:
        if arg.type_list_attr:
            yield from [arg.name] * len(op.attrs[arg.type_list_attr])
        else:
            yield from [arg.name] * op.attrs.get(arg.number_attr, 1)


def _plain(value: Any, is_dtype: bool = False) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_plain(each, is_dtype) for each in value)
    if is_dtype:
        return tf.as_dtype(value).name
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if value is None or isinstance(value, int | float | str) else str(value)
