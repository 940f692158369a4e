"""Weights that are not the reference's."""

from itertools import permutations

import numpy as np

from xcheck.causes.registry import Diagnosis, described
from xcheck.engine.measure import relative
from xcheck.tape.data import Array

LAYOUT = described(
    "weight-layout",
    """The port loaded the right values in the wrong order.

    PyTorch stores a dense kernel as (out, in), Keras and Flax as (in, out), so a square one loads
    untransposed without complaint. Gates differ too: a GRU's are r, z, n in PyTorch and Flax, and z, r, n
    in Keras and ONNX; an LSTM's are i, o, f, g in ONNX and i, f, g, o elsewhere. Flax's transposed
    convolution wants its kernel flipped.
    """,
)
VALUE = described(
    "weight-value",
    """The port holds a weight that no reordering of the reference's gives.

    It was never loaded (a misspelt key under `strict=False`), comes from another layer, or was combined
    wrongly: PyTorch adds an LSTM's two biases, so one of them must be zero, and a GRU's two cannot be summed.
    """,
)
NOT_LOADED = described(
    "weights-not-loaded",
    """None of the port's weights are the reference's.

    By default the port keeps the weights that it loaded itself, so that a broken converter never passes.
    xcheck then copies the reference's weights and goes on, so the other findings are about the code. To
    check only the code, give `--weights copy`, or `weights: copy` in a case.
    """,
)
MISSING = described(
    "missing-weight",
    """One side uses a parameter that the other does not have, or has in another shape.

    A bias that is on by default in one framework and off in the other is the usual one; a different width,
    kernel size or number of groups shows this way too. If xcheck has merely failed to pair two weights,
    name them under `map` in the case.
    """,
)
_SAME = 1e-6


def wrong_weight(wanted: Array, held: Array, sources: list[str], confirmed: bool) -> tuple[str, Diagnosis]:
    """`wanted` is what the reference's weights give, in the port's layout."""
    if is_reordering(wanted, held):
        how, fix = _reordering(wanted, held)
        return LAYOUT, Diagnosis(summary=f"holds the reference's values {how}", fix=fix, confirmed=confirmed)
    summary = "is not the reference's weight in any order"
    if not wanted.any():
        summary = "should be zero, as the reference's one bias is already loaded elsewhere"
    elif not held.any():
        summary = "is all zeros, unlike the reference's"
    elif relative(held, (factor := float(np.vdot(wanted, held) / np.vdot(wanted, wanted))) * wanted) < _SAME:
        summary = f"is {factor:.4g} times the reference's"
    fix = f"load it from {' + '.join(sources)}" if sources else "set it to zero"
    return VALUE, Diagnosis(summary=summary, fix=fix, confirmed=confirmed)


def is_reordering(wanted: Array, held: Array) -> bool:
    return relative(np.sort(wanted, axis=None), np.sort(held, axis=None)) < _SAME


def _reordering(wanted: Array, held: Array) -> tuple[str, str]:
    for order in permutations(range(held.ndim)):
        if relative(wanted, held.transpose(order)) < _SAME:
            return "transposed", f"transpose it to the axes {order} in the converter"
    for axis, size in enumerate(held.shape):
        for count in (count for count in (2, 3, 4) if size % count == 0):
            parts = np.split(held, count, axis)
            for order in permutations(range(count)):
                if relative(wanted, np.concatenate([parts[at] for at in order], axis)) < _SAME:
                    fix = f"in the converter, split axis {axis} in {count} and join the parts as {order}"
                    return f"with its {count} gates or parts in another order", fix
    for axes in (tuple(range(2, held.ndim)), tuple(range(held.ndim - 2))):
        if axes and relative(wanted, np.flip(held, axes)) < _SAME:
            return "flipped", f"flip it along the axes {axes} in the converter"
    return (
        "in another order",
        "check the converter's reshapes and transposes; --show-map prints the right ones",
    )
