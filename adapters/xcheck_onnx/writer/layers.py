"""ONNX's operators, other than those that slide over images."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xcheck.ops import (
    GRU,
    Activation,
    Attention,
    Concat,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    Norm,
    Rotary,
    Softmax,
)
from xcheck.ops.norms import complement
from xcheck.ops.recurrent import Recurrent
from xcheck.spec import written
from xcheck.spec.code import Implied, call, quote, unless
from xcheck.spec.draft import Draft, Inexpressible
from xcheck_onnx.writer.words import initializer, present, weight

_BOOL, _DOUBLE = 9, 11
"""ONNX's numbers for these types."""
_NORMS = {"layer_norm": "Layer", "rms_norm": "RMS", "batch_norm": "Batch", "group_norm": "Group"}


def _project(d: Draft, x: str, prefix: str = "") -> str:
    return " + ".join(present(call("g.MatMul", x, weight(d, f"{prefix}kernel")), weight(d, f"{prefix}bias")))


def dense(d: Draft, op: Dense) -> str:
    if d.rank > 2:
        return _project(d, d.x)
    kernel = weight(d, "kernel", np.transpose) if d.native.get("transB") else weight(d, "kernel")
    return d.namesake("g.Gemm", *present(d.x, kernel, weight(d, "bias")))


def embedding(d: Draft, op: Embedding) -> str:
    return d.namesake("g.Gather", weight(d, "table"), d.x)


def activation(d: Draft, op: Activation) -> str:
    if op.function == "relu" and op.cap is not None:
        return d.namesake("g.Clip", d.x, 0.0, op.cap)
    if op.function == "hard_tanh":
        return d.namesake("g.Clip", d.x, -1.0, 1.0)
    if op.function != "hard_sigmoid" and (code := written.activation(d, op)):
        return code
    if op.function == "swish":
        return f"{d.x} * g.Sigmoid({d.x})"
    options: dict[str, dict[str, Any]] = {
        "gelu": {"approximate": d.given("approximate", "tanh" if op.form == "tanh" else "none")},
        "leaky_relu": {"alpha": d.given("slope", op.slope)},
        "elu": {"alpha": unless(op.alpha, 1)},
        "hard_sigmoid": {"alpha": d.given("slope", op.ramp)},
    }
    return d.namesake(f"g.{op.function.title().replace('_', '')}", d.x, **options.get(op.function, {}))


def softmax(d: Draft, op: Softmax) -> str:
    return d.namesake("g.LogSoftmax" if op.log else "g.Softmax", d.x, axis=op.axis)


def norm(d: Draft, op: Norm) -> str:
    family = written.family(d, op)
    if family is None or (family == "batch_norm" and not op.stored):
        return written.norm(d, op)
    shape, on_last = tuple(d.shape[axis] for axis in op.weight_axes), family in ("layer_norm", "rms_norm")

    def filled(value: float) -> str:
        return call("g.Expand", value, list(shape))

    operands = present(
        weight(d, "scale") or filled(1.0),
        weight(d, "bias") or (None if on_last else filled(0.0)),
        weight(d, "mean"),
        weight(d, "variance"),
    )
    options: dict[str, Any] = {"epsilon": d.given("eps", op.eps)}
    if on_last:
        options["axis"] = unless(-len(op.axes), -1)
    elif family == "batch_norm":
        options["momentum"] = d.given(
            "momentum", d.states("momentum") if d.literal else complement(op.update_rate), 0.9
        )
    elif family == "group_norm":
        options |= {"num_groups": op.groups, "stash_type": Implied() if d.literal else d.extra(_DOUBLE)}
        if not d.literal:
            d.note("statistics in float64: ONNX Runtime's E[x^2] - E[x]^2 loses a small variance")

    def inner(x: str) -> str:
        return d.namesake(f"g.{_NORMS.get(family, 'Instance')}Normalization", x, *operands, **options)

    return written.on_last_axes(d, op, inner) if on_last else d.in_own_layout(op.weight_axes[0], inner)


def flatten(d: Draft, op: Flatten) -> str:
    return d.namesake("g.Flatten", d.writer.transpose(d.x, op.order))


def concat(d: Draft, op: Concat) -> str:
    return d.namesake("g.Concat", *d.operands, axis=op.axis)


def dropout(d: Draft, op: Dropout) -> str:
    operands = (d.x, written.dropout_rate(d, op), *[True] * op.active)
    return written.masked_dropout(d, op, "ratio") or d.namesake("g.Dropout", *operands)


def recurrent(d: Draft, op: Recurrent) -> str:
    gates, second = (
        "zrn" if isinstance(op, GRU) else "iofg",
        written.zero_filled("recurrent_bias", like="bias"),
    )
    kernels = [
        weight(d, slot, lambda w: op.reorder(w, gates).T[None]) for slot in ("kernel", "recurrent_kernel")
    ]
    bias = initializer(
        d, "bias", lambda slots: op.reorder(np.stack([slots["bias"], second(slots)]), gates).reshape(1, -1)
    )
    options = (
        {"linear_before_reset": d.given("reset_after", int(op.reset_after))} if isinstance(op, GRU) else {}
    )
    d.note("time first: ONNX Runtime has no other layout")
    steps = d.namesake(
        f"g.{type(op).__name__}",
        d.writer.permute(d.x, (1, 0, 2)),
        *kernels,
        bias,
        hidden_size=op.features,
        **options,
    )
    return d.writer.permute(call("g.Squeeze", steps, [1]), (1, 0, 2))


def _turn(d: Draft, op: Rotary, heads: int, width: int) -> Callable[[str], str]:
    """Rotary positions on (batch, time, heads * width)."""
    batch, time = d.shape[:2]
    times = call("g.Range", float(op.offset), float(op.offset + time), 1.0)
    speeds = call("g.Pow", op.base, f"{call('g.Range', 0.0, float(-width), -2.0)} / {width}")
    d.let("angles", call("g.Expand", f"g.Unsqueeze({times}, [1]) * {speeds}", [batch, time, width // 2]))
    options = {"num_heads": heads, "interleaved": unless(int(op.interleaved), 0)}
    write = d.namesake if isinstance(d.op, Rotary) else call
    return lambda x: write("g.RotaryEmbedding", x, "g.Cos(angles)", "g.Sin(angles)", **options)


def rotary(d: Draft, op: Rotary) -> str:
    if op.time_axis != 1:
        raise Inexpressible("rotary positions are written only for time on axis 1")
    turn = _turn(d, op, math.prod(d.shape[2:-1]), d.shape[-1])
    return (
        turn(d.x)
        if d.rank == 3
        else call("g.Reshape", turn(call("g.Reshape", d.x, [0, 0, -1])), list(d.shape))
    )


def attention(d: Draft, op: Attention) -> str:
    batch, time, width = d.shape
    turn = _turn(d, op.rotary, op.heads, width // op.heads) if op.rotary else None
    for part in ("query", "key", "value"):
        projected = _project(d, d.x, f"{part}_")
        d.let(part[0], turn(projected) if turn and part != "value" else projected)
    operands = ["q", "k", "v"]
    if len(d.operands) > 1:
        d.let("real", call("g.Cast", d.operands[1], to=_BOOL))
        operands.append(call("g.Expand", "g.Unsqueeze(real, [1, 2])", [batch, 1, time, time]))
    heads = {"q_num_heads": op.heads, "kv_num_heads": op.heads}
    options = {"is_causal": unless(int(op.causal), 0), "scale": d.given("scale", op.scale)}
    d.let("mixed", d.namesake("g.Attention", *operands, **heads, **options))
    if len(d.operands) > 1 and op.masked_rows != "zeros" and not d.literal:
        d.note("fully masked rows are overwritten: ONNX gives zeros")
        ones = "g.Where(real, 1, 0)"
        seen = call("g.CumSum", ones, 1) if op.causal else call("g.ReduceSum", ones, [1])
        fill = d.writer.mean("v", (1,)) if op.masked_rows == "mean" else quote(math.nan)
        d.let("mixed", call("g.Where", f"g.Greater(g.Unsqueeze({seen}, [2]), 0)", "mixed", fill))
    return _project(d, "mixed", "out_")
