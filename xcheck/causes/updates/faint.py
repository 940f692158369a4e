"""A decay of a few float32 units a step, as in fine-tuning. No one change shows it; their mean does."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

from xcheck.causes.registry import Diagnosis
from xcheck.causes.updates import ids
from xcheck.engine.measure import UNIT
from xcheck.engine.tally import listed
from xcheck.tape.data import Array
from xcheck.training.traces import Trace

_ROUNDED, _ONE_UNIT, _FEW = 1.1e-7, 1.25e-7, 8
"""How far apart two ways to round the same decay can put the mean share, over many elements and over few."""
_FAINT = 1e-5
_EXACT_UNITS = 16
"""Up to this many units, the last digits of a rate hardly ever decide how a decay is rounded."""


def other_decay(
    reference: Trace, port: Trace, sources: Mapping[str, Sequence[str]]
) -> tuple[str, Diagnosis, int, list[str]] | None:
    """From a probe's traces. Returns the cause, the first step and the port's tensors."""
    theirs, ours = _shares(reference), _shares(port)
    # From a power of two, every way to compute a decay rounds alike.
    is_exact = all(np.isin(np.frexp(abs(trace.weights))[0], (0, 0.5)).all() for trace in (reference, port))
    pairs = {n: (theirs[s[0]], x) for n, x in ours.items() if len(s := sources[n]) == 1 and s[0] in theirs}
    for moves in product((True, False), repeat=2):
        names = [name for name, pair in pairs.items() if tuple(bool(x.any()) for x in pair) == moves]
        for group in [[name] for name in names] if is_exact else [names] * bool(names):
            wanted, actual = (np.concatenate([pairs[name][side] for name in group], 1) for side in (0, 1))
            is_few = min(wanted.shape[1], actual.shape[1]) < _FEW
            wanted, actual = wanted.mean(1), actual.mean(1)
            gaps, sizes = abs(wanted - actual), np.maximum(abs(wanted), abs(actual))
            differs = gaps > (_ONE_UNIT * (1 + all(moves)) if is_few and not is_exact else _ROUNDED)
            # A rising rate may pass a tie between two roundings, but not twice.
            if is_exact and (slight := (gaps > UNIT / 2) & (sizes <= _EXACT_UNITS * UNIT)).sum() > 1:
                differs |= slight
            if (differs := differs & (sizes < _FAINT)).any():
                step = int(differs.argmax())
                same = [n for n in names if not is_exact or _is_alike(pairs[n], step, wanted, actual)]
                last = int(np.flatnonzero(differs)[-1])
                return *_worded(same, float(wanted[last]), float(actual[last])), step, same
    return None


def _is_alike(pair: tuple[Array, Array], step: int, wanted: Array, actual: Array) -> bool:
    return bool(pair[0][step].mean() == wanted[step] and pair[1][step].mean() == actual[step])


def _shares(probe: Trace) -> dict[str, Array]:
    """For each tensor, what its weights without a gradient lose, as (steps, elements)."""
    is_idle = ~probe.gradients.any(0) & (probe.weights[0] != 0)
    chosen = {name: is_idle & (probe.owners == at) for at, name in enumerate(probe.shapes)}
    return {n: -probe.changes[:, at] / probe.weights[:, at] for n, at in chosen.items() if at.any()}


def _worded(names: list[str], wanted: float, actual: float) -> tuple[str, Diagnosis]:
    theirs, ours = (
        f"about {share:.0e}" if share else "nothing that float32 shows" for share in (wanted, actual)
    )
    summary = f"a step's decay takes {ours} of {listed(names)} in the port, and {theirs} in the reference"
    fix = "give these tensors the reference's weight decay; the defaults differ between frameworks"
    return ids.DECAY_RATE if wanted and actual else ids.SCOPE, Diagnosis(summary=summary, fix=fix)
