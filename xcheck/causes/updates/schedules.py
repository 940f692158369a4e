"""Two sequences of learning rates, in words."""

import numpy as np

from xcheck.causes.registry import Diagnosis
from xcheck.causes.updates.readings import Fit
from xcheck.tape.data import Array

_SAME = 5e-4
_SHOWN = 4
_COUNT = {
    "torch": "call `scheduler.step()` once, after `optimizer.step()`",
    "jax": "pass the schedule to the optimizer as it is",
    "tensorflow": "pass the schedule to the optimizer as it is",
}
_WARM_UP = {
    "torch": "use `LambdaLR`, which unlike `LinearLR` can start from 0",
    "jax": "`optax.warmup_cosine_decay_schedule` counts the warm-up in `decay_steps`",
    "tensorflow": "`CosineDecay` takes `warmup_target` and `warmup_steps`, which `decay_steps` leaves out",
}


def first_difference(reference: Fit, port: Fit) -> int:
    wanted, actual = _shared(reference, port)
    gaps = np.abs(wanted - actual) / np.maximum.accumulate(np.maximum(abs(wanted), abs(actual)) + 1e-30)
    return int(np.argmax(gaps >= min(_SAME, gaps.max())))


def constant_ratio(reference: Fit, port: Fit) -> float | None:
    wanted, actual = _shared(reference, port)
    ratio = float(actual.sum() / wanted.sum())
    return ratio if _is_same(ratio * wanted, actual) else None


def by_rates(reference: Fit, port: Fit, framework: str) -> Diagnosis:
    wanted, actual = _shared(reference, port)
    if _is_constant(wanted) and _is_constant(actual):
        ours, theirs = apart(actual[0], wanted[0])
        summary = f"the port's learning rate is {ours}, and the reference's {theirs}"
        return Diagnosis(summary=summary, fix=f"set the learning rate to {theirs}")
    first = first_difference(reference, port)
    shown = [apart(a, b) for a, b in zip(actual[first:][:_SHOWN], wanted[first:][:_SHOWN], strict=True)]
    ours, theirs = (", ".join(side) for side in zip(*shown, strict=True))
    look, fix = _look(wanted, actual, constant_ratio(reference, port), framework)
    return Diagnosis(summary=f"{look}: from step {first} it is {ours}, and the reference's {theirs}", fix=fix)


def by_ratios(ratios: Array) -> Diagnosis:
    first = int(np.argmax(np.abs(ratios - 1) > 10 * _SAME))
    if np.isinf(ratios[first]):
        summary = f"the reference's learning rate is 0 at step {first}, and the port's is not"
    else:
        shown = ", ".join(f"{ratio:.3g}" for ratio in ratios[first:][:_SHOWN] if np.isfinite(ratio))
        summary = f"from step {first}, the port's learning rate is {shown} times the reference's"
    return Diagnosis(summary=summary, fix="use the reference's learning rate at every step")


def by_factor(step: int, factor: float) -> Diagnosis:
    share = f"{abs(factor - 1):.2%} {'above' if factor > 1 else 'below'}"
    summary = f"the schedules begin alike, but at step {step} the port's rate is {share} the reference's"
    return Diagnosis(
        summary=summary, fix="use the reference's length of warm-up, its peak and what follows it"
    )


def apart(first: float, second: float) -> tuple[str, str]:
    """Two numbers, with enough digits to show that they differ."""
    digits = next((n for n in range(3, 6) if f"{first:.{n}g}" != f"{second:.{n}g}"), 3)
    digits = 3 if abs(first - second) < 1e-4 * abs(first) else digits
    return f"{first + 0.0:.{digits}g}", f"{second + 0.0:.{digits}g}"


def _look(wanted: Array, actual: Array, ratio: float | None, framework: str) -> tuple[str, str]:
    count = _COUNT.get(framework, "advance it once a step")
    for lead, (late, early) in {"ahead": (wanted, actual), "behind": (actual, wanted)}.items():
        if len(wanted) > 2 and not _is_constant(late[1:]) and _is_same(late[1:], early[:-1]):
            fix = f"give the first update the schedule's value at step 0: {count}"
            return f"the port's learning rate is one step {lead}", fix
    if ratio is not None:
        return f"the port's learning rate is {ratio:.3g} times the reference's", f"divide it by {ratio:.3g}"
    hint = f"; {_WARM_UP[framework]}" if framework in _WARM_UP else ""
    theirs, ours = (rates[1] > rates[0] * (1 + _SAME) for rates in (wanted, actual))
    if theirs and not ours:
        return "the port's learning rate has no warm-up", f"warm up from {wanted[0] + 0.0:.3g}{hint}"
    if ours and not theirs:
        return "only the port's learning rate warms up", f"start at {wanted[0]:.3g}, without a warm-up"
    if _is_constant(actual):
        return "the port's learning rate stays constant", f"use the reference's schedule, and {count}"
    fix = f"use the reference's schedule{hint if theirs else ''}"
    return "the port's learning rate follows another schedule", fix


def _shared(reference: Fit, port: Fit) -> tuple[Array, Array]:
    assert reference.rates is not None and port.rates is not None
    return reference.rates[: len(port.rates)], port.rates[: len(reference.rates)]


def _is_same(first: Array, second: Array) -> bool:
    return bool(np.abs(first - second).max() <= _SAME * np.abs(first).max())


def _is_constant(rates: Array) -> bool:
    return _is_same(rates, rates[:1])
