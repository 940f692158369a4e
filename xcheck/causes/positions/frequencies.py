"""The settings behind a table of angles, which rotary and sinusoidal positions share."""

from collections.abc import Mapping

import numpy as np

from xcheck.ops import Rotary
from xcheck.tape.data import Array


def settings_of(turns: Array) -> dict[str, str]:
    """For exp(i * angle) of shape (time, frequencies): its base, first position and step, if it has such."""
    time, count = turns.shape
    if time < 2:
        return {}
    rates = np.angle((turns[1:] * turns[:-1].conj()).sum(axis=0))
    if not (rates * rates[0] > 0).all():
        return {}
    base = (
        float(np.exp(-count * np.polyfit(np.arange(count), np.log(abs(rates)), 1)[0])) if count > 1 else 1.0
    )
    offset = float(np.angle(turns[0, -1]) / rates[-1])
    for digits in range(1, 8):
        rounded, step, start = (
            float(f"{base:.{digits}g}"),
            float(f"{rates[0]:.{digits}g}"),
            round(offset, digits - 1) + 0.0,
        )
        unit = np.tile([1.0, 0.0], (2, count))
        second = Rotary(base=rounded, interleaved=True, time_axis=0).apply((unit,), {})[1]
        angles = np.outer((start + np.arange(time)) * step, np.arctan2(second[1::2], second[0::2]))
        # Tables are computed in float32, so their error grows with the angle.
        if (abs(turns - np.exp(1j * angles)) <= 1e-6 * (abs(angles) + 0.3)).all():
            found = {"base": f"base {rounded:.10g}"} if count > 1 else {}
            return found | {"offset": f"positions from {start:g}", "step": f"a step of {step:g} a position"}
    return {}


def unlike(theirs: Mapping[str, str], ours: Mapping[str, str]) -> tuple[str, str] | None:
    """The settings that both have and that differ: the reference's, then the port's."""
    names = [name for name in theirs if name in ours and theirs[name] != ours[name]]
    wanted, actual = (" and ".join(side[name] for name in names) for side in (theirs, ours))
    return (wanted, actual) if names else None
