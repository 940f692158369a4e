"""The kind of a call, and what it does with each operand."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from xcheck.tape.data import Kind, Role
from xcheck.tape.roles import einsum_roles, matmul_roles
from xcheck_torch.calls import Slot
from xcheck_torch.catalogue import KINDS

_Named = dict[str, Any]


def kind_of(op: str, named: _Named) -> Kind:
    kind = KINDS.get(op, "other")
    if kind == "dropout" and not (named.get("training", named.get("train")) and named.get("p")):
        return "move"
    fills = op == "setitem" and not isinstance(named["value"], Slot)
    no_operand = kind == "cast" and not isinstance(named.get("input"), Slot)
    reinterprets = op == "view" and any(
        isinstance(x, torch.dtype) for x in named.get("shape", [named.get("dtype")])
    )
    return "other" if fills or no_operand or reinterprets or named.get("rounding_mode") else kind


def roles_of(op: str, kind: Kind, named: _Named) -> tuple[Role, ...]:
    return tuple(
        replace(role, operand=slot.operand)
        for slot, role in _roles(op, kind, named)
        if isinstance(slot, Slot)
    )


def _roles(op: str, kind: Kind, named: _Named) -> Iterator[tuple[Any, Role]]:
    if kind == "matmul":
        yield from _contraction(op, named)
    elif kind == "conv":
        transposed = "transpose" in op or bool(named.get("transposed"))
        axes = ("io" if transposed else "oi") + "k" * (named["weight"].rank - 2)
        yield named["weight"], Role(0, "kernel", axes, flipped=transposed)
        yield named.get("bias"), Role(0, "bias")
    elif kind == "norm" or op == "prelu":
        yield named.get("weight"), Role(0, "scale")
        yield named.get("bias"), Role(0, "bias")
        yield named.get("running_mean"), Role(0, "mean")
        yield named.get("running_var"), Role(0, "variance")
    elif op == "addcmul":
        yield named.get("input"), Role(0, "bias")
        yield from ((named.get(factor), Role(0, "scale")) for factor in ("tensor1", "tensor2"))
    elif kind == "rnn":
        yield from _recurrent(named)
    elif op in ("embedding", "embedding_bag"):
        yield named.get("weight"), Role(0, "table")
    elif _gathers_rows(op, named):
        yield named.get("input"), Role(0, "table")


def _gathers_rows(op: str, named: _Named) -> bool:
    index = named.get("index")
    if op == "getitem":
        first = index[0] if isinstance(index, tuple) and index else index
        return isinstance(first, Slot) and first.dtype != torch.bool
    return op == "index_select" and named.get("dim") == 0


def _contraction(op: str, named: _Named) -> Iterator[tuple[Any, Role]]:
    if op == "einsum":
        if isinstance(named["equation"], str):
            slots = named["operands"]
            yield from zip(slots, einsum_roles(named["equation"], tuple(s.rank for s in slots)), strict=True)
    elif op == "tensordot":
        yield from _tensordot(named)
    elif op == "bilinear":
        yield named["weight"], Role(0, "kernel", "oii")
    else:
        if op in ("addmm", "baddbmm", "addmv"):
            yield named["input"], Role(0, "bias")
        slots = [slot for name, slot in named.items() if isinstance(slot, Slot) and name != "bias"][-2:]
        if op == "linear":
            slots = [named["input"], named["weight"]]
        left, right = reversed(slots) if op == "rmatmul" else slots
        roles = matmul_roles(left.rank, right.rank, (False, op in ("linear", "inner")))
        yield from zip((left, right), roles, strict=True)
    yield named.get("bias"), Role(0, "bias")


def _tensordot(named: _Named) -> Iterator[tuple[Any, Role]]:
    dims = named.get("dims", 2)
    if not isinstance(dims, Slot):
        summed = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
        for slot, axes in zip((named["a"], named["b"]), summed, strict=True):
            inner = {axis % slot.rank for axis in axes}
            yield slot, Role(0, "kernel", "".join("i" if n in inner else "o" for n in range(slot.rank)))


def _recurrent(named: _Named) -> Iterator[tuple[Any, Role]]:
    flat = named.get("params") or [named.get(name) for name in ("w_ih", "w_hh", "b_ih", "b_hh")]
    layers, directions = named.get("num_layers", 1), 1 + named.get("bidirectional", False)
    size = len(flat) // (layers * directions)
    unit = 0
    below: tuple[int, ...] = ()
    for layer in range(layers):
        first = unit
        for cell in range(layer * directions, (layer + 1) * directions):
            weights = flat[cell * size : (cell + 1) * size]
            yield weights[0], Role(0, "kernel", "oi", unit=unit, after=below)
            yield weights[1], Role(0, "kernel", "oi", unit=unit + 1, after=(unit,), recurrent=True)
            if size >= 4:
                yield weights[2], Role(0, "bias", unit=unit)
                yield weights[3], Role(0, "bias", unit=unit + 1)
            if size % 2:  # An LSTM with a projection.
                yield weights[-1], Role(0, "kernel", "oi", unit=unit + 2, after=(unit, unit + 1))
            unit += 2 + size % 2
        below = tuple(range(first, unit))
