"""The same norm with other settings."""

from dataclasses import replace
from typing import Any

import numpy as np

from xcheck.causes.evidence import Evidence, View
from xcheck.causes.fits.common import from_first_input, number
from xcheck.causes.fits.norms import Fit, Norms, fit_norms, reductions
from xcheck.causes.registry import Diagnosis, also, cause
from xcheck.causes.training import switch_mode
from xcheck.engine.graph import Graph

_DIVIDES_BY = {
    "inside": "sqrt(variance + {})",
    "outside": "sqrt(variance) + {}",
    "floor inside": "sqrt(max(variance, {}))",
    "floor outside": "max(sqrt(variance), {})",
}
_BY_N = {"torch": "`correction=0`", "jax": "`ddof=0`", "numpy": "`ddof=0`"}


@cause("norm-epsilon")
def other_epsilon(seen: Evidence) -> Diagnosis | None:
    """A norm has another epsilon, or has it on the other side of the root.

    PyTorch and ONNX default to 1e-5, and Keras to 1e-3. Flax has 1e-6, but 1e-5 in batch norm. RMS norm has
    1e-6 in Flax and Keras, and 1.2e-7 in PyTorch. Code that divides by `std + eps` differs from every stock
    layer. The error is about half the difference in epsilon over the variance: 5e-4 between Keras and
    PyTorch on inputs near 1, and 0.7 on inputs near 0.01.

    State the value: `eps` in PyTorch, and `epsilon` in Flax, Keras and ONNX.
    """
    seen = seen.once(from_first_input)
    found = _comparable(seen)
    if found is None or not _matters(seen, found, epsilon=found.port.epsilon):
        return None
    theirs, ours = found.reference.epsilon, found.port.epsilon
    node = _holder(seen.port, ours.value)
    if theirs.form == ours.form or not theirs.value or not ours.value:
        summary = f"the port's epsilon is {number(ours.value)}, and the reference's is {number(theirs.value)}"
    else:
        summary = (
            f"the port divides by {_divisor(found.port)}, and the reference by {_divisor(found.reference)}"
        )
    fix = f"divide by {_divisor(found.reference)}"
    if theirs.form == ours.form and ours.value:
        fix = f"{'eps' if seen.port.framework in ('torch', 'numpy') else 'epsilon'}={number(theirs.value)}"
    return _diagnosis(seen, found, summary, fix, node)


@cause("norm-variance")
def other_variance(seen: Evidence) -> Diagnosis | None:
    """One side divides the variance by n - 1 where the other divides by n.

    Every stock norm divides by n, as `var` and `std` do in NumPy, JAX, Keras and TensorFlow; `torch.var` and
    `torch.std` divide by n - 1. Normalised values shrink by about 1 / (2n), so narrow layers show it most:
    8e-3 for 64 features.

    For n, pass `correction=0` in PyTorch; for n - 1, pass `ddof=1` in JAX and NumPy.
    """
    seen = seen.once(from_first_input)
    found = seen.once(fit_norms)
    if found is None or found.reference.stored or found.port.stored:
        return None
    theirs, ours = found.reference.divisor, found.port.divisor
    if not _matters(seen, found, divisor=ours):
        return None
    node = reductions(seen.port)[-1]
    if "1" in (theirs, ours):
        takes = ("mean", "sum") if theirs == "1" else ("sum", "mean")
        summary = f"the port takes the {takes[0]} of the squares, and the reference their {takes[1]}"
        return Diagnosis(summary=summary, fix=f"take their {takes[1]}", confirmed=False, node=node)
    fix = f"divide the sum of squares by {theirs}"
    if _is_stock(seen.port.graph, node):
        fix = f"write the norm out, and {fix}: no stock layer does"
    elif argument := _BY_N.get(seen.port.framework):
        fix += f": {argument if theirs == 'n' else argument.replace('0', '1')} in `var` and `std`"
    return _diagnosis(
        seen, found, f"the port divides the variance by {ours}, and the reference by {theirs}", fix, node
    )


@cause("norm-axes")
def other_axes(seen: Evidence) -> Diagnosis | None:
    """A norm takes its statistics over other elements, or only one side subtracts the mean.

    PyTorch's `LayerNorm` takes the trailing sizes, where Keras and Flax take axes, by default the last, and
    so do other things to an image. `GroupNorm` takes the number of groups, not their size; Keras and Flax
    default to 32. Flax's `GroupNorm` includes all axes but the batch. RMS norm is layer norm without the
    mean. The error is typically 0.1 to 1, and falls as the sets of elements grow.

    Set `normalized_shape` or `num_groups` in PyTorch, `reduction_axes` or `num_groups` in Flax, and `axis`
    or `groups` in Keras.
    """
    seen = seen.once(from_first_input)
    found = _comparable(seen)
    if found is None or (found.reference.stored and found.port.stored):
        return None
    theirs, ours = found.reference, found.port
    said, fixes = [], []
    if _shared(theirs) != _shared(ours):
        order = _port_order(seen, found)
        whose = "its" if order else "the reference's"
        order = order or tuple(range(len(found.frame.shape)))
        shape = tuple(found.frame.shape[axis] for axis in order)
        wanted = _over(theirs, order)
        said.append(f"the port takes statistics over {_over(ours, order)}, and the reference over {wanted}")
        fixes.append(f"normalise over {wanted}, in {whose} shape {shape}")
    if not (theirs.stored or ours.stored) and _matters(seen, found, centred=ours.centred):
        who = "the reference" if theirs.centred else "the port"
        said.append(f"only {who} subtracts the mean")
        fixes.append(
            "subtract the mean, as layer norm does" if theirs.centred else "keep the mean, as RMS norm does"
        )
    if not said:
        return None
    node = next(iter(reductions(seen.port)), None)
    return _diagnosis(seen, found, "; ".join(said), "; ".join(fixes), node)


@also("train-mode")
def other_statistics(seen: Evidence) -> Diagnosis | None:
    """A batch norm that is training on one side only."""
    seen = seen.once(from_first_input)
    found = _comparable(seen)
    if found is None or found.reference.stored == found.port.stored:
        return None
    if _shared(found.reference) != _shared(found.port):
        return None
    uses = ["its stored ones", "the batch's statistics"]
    if found.port.stored:
        uses = ["the batch's", "its stored statistics"]
    summary = f"the port normalises by {uses[1]}, and the reference by {uses[0]}"
    return _diagnosis(seen, found, summary, switch_mode(seen, training=found.port.stored), None)


def _comparable(seen: Evidence) -> Norms | None:
    """An L2 norm and an RMS norm are two formulas, not two settings."""
    found = seen.once(fit_norms)
    return found if found and (found.reference.divisor == "1") == (found.port.divisor == "1") else None


def _matters(seen: Evidence, found: Norms, **setting: Any) -> bool:
    """Whether the reference would compute something else with this one of the port's settings."""
    changed = replace(found.reference, **setting)
    return changed != found.reference and not seen.matches(seen.reference, found.formula(changed))


def _diagnosis(seen: Evidence, found: Norms, summary: str, fix: str, node: int | None) -> Diagnosis:
    error = seen.error_with(found.formula(found.reference))
    return Diagnosis(summary=summary, fix=fix, fixed_error=error, node=node)


def _divisor(fit: Fit) -> str:
    text = _DIVIDES_BY[fit.epsilon.form].format(number(fit.epsilon.value))
    return text.replace(
        "variance", "sum(x^2)" if fit.divisor == "1" else "variance" if fit.centred else "mean(x^2)"
    )


def _is_stock(graph: Graph, at: int) -> bool:
    return graph.nodes[at].kind == "norm" or graph.nodes[at].built is not None


def _holder(view: View, epsilon: float) -> int | None:
    """The node that is given this number; else the fused norm, whose default it is."""
    values = view.graph.values
    for at, node in view.nodes.items():
        constants = [values[t] for t in node.inputs if t not in view.graph.data and values[t].size == 1]
        given = [
            value for value in (*node.args.values(), *constants) if isinstance(value, float | np.ndarray)
        ]
        is_used = node.kind not in ("move", "cast")
        if epsilon and is_used and any(np.allclose(value, epsilon, rtol=1e-3, atol=0) for value in given):
            return at
    return next(iter(view.of_kind("norm")), None)


def _shared(fit: Fit) -> list[tuple[int, int]]:
    """Count and step for each axis. Stored statistics were shared by all that has the same weight."""
    if fit.stored:
        return [(1 if axis in fit.weight_axes else size, 1) for axis, size in enumerate(fit.sharing.shape)]
    return list(zip(fit.sharing.counts, fit.sharing.steps, strict=True))


def _port_order(seen: Evidence, found: Norms) -> tuple[int, ...] | None:
    """The reference's axes in the order in which the port has them, if it has the same ones."""
    layout = (seen.region.output if found.frame.is_output else seen.region.inputs[0]).layout
    return (
        layout.order if layout.split == found.frame.shape and len(layout.port) == len(layout.order) else None
    )


def _over(fit: Fit, order: tuple[int, ...]) -> str:
    shared, shape = _shared(fit), fit.sharing.shape
    whole = [str(at) for at, axis in enumerate(order) if 1 < shared[axis][0] == shape[axis]]
    parts = [f"{'axis' if len(whole) == 1 else 'axes'} {', '.join(whole)}"] if whole else []
    for at, axis in enumerate(order):
        count, step = shared[axis]
        if 1 < count < shape[axis]:
            parts.append(f"each of {shape[axis] // count} {'interleaved ' * (step > 1)}groups on axis {at}")
    return " and ".join(parts)
