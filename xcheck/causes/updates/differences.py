"""The fewest settings in which two fits must differ."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product

import numpy as np

from xcheck.causes.updates import forms
from xcheck.causes.updates.fitting import refined
from xcheck.causes.updates.readings import CLOSE, Fit, Readings
from xcheck.tape.data import Array

_STEPS = 12
_SETTINGS = {
    "clip": ("clip", "clip_at"),
    "decay_form": ("decay_form", "decay_first"),
    "nesterov": ("nesterov", "momentum_decay"),
    "amsgrad": ("amsgrad", "peak_corrected"),
    **{
        name: (name,)
        for name in (
            *("corrected", "momentum", "squares", "dampening", "rate_inside", "centered", "start"),
            *("eps_place", "eps", "decay"),
        )
    },
}


@dataclass(frozen=True)
class Fitted:
    names: Sequence[str]
    readings: Readings
    fit: Fit

    def is_predicted_by(self, fit: Fit) -> bool:
        return self.readings.score(fit) <= CLOSE


@dataclass(frozen=True)
class Differences:
    reference: Fit
    """Its `factors` and `decayed` are for the port's tensors."""
    port: Fit
    names: Sequence[str]
    """Of the port's tensors."""
    settings: list[str]
    """Fields of `Update` and of `Fit`. With these from the port's, the reference's fit predicts the port."""


def differences(reference: Fitted, port: Fitted, sources: Mapping[str, Sequence[str]]) -> Differences:
    found = _between(reference, port, sources)
    if {"rates", "decay", "kind"}.isdisjoint(found.settings):
        return found
    # A missing bias correction is also a schedule; if the rates are then equal, that is no coincidence.
    pairs = [*product([reference], _restated(port)), *product(_restated(reference), [port])]
    others = [_between(a, b, sources) for a, b in pairs if not _is_far_fetched(a.fit, b.fit)]
    if "kind" in found.settings:
        others = [other for other in others if "rates" not in other.settings]
    return min(
        [found, *others], key=lambda d: (len({"rates", "decay", "kind"} & {*d.settings}), len(d.settings))
    )


def _is_far_fetched(first: Fit, second: Fit) -> bool:
    """At a constant rate, only the same number on both sides shows that a decay lacks the rate."""
    is_unscaled = any(
        fit.update.decay_form == "unscaled" and forms.is_constant(fit) for fit in (first, second)
    )
    return is_unscaled and not _is_near("decay", first.update.decay, second.update.decay)


def _restated(side: Fitted) -> Iterator[Fitted]:
    """Other formulas that do just the same."""
    update, others = side.fit.update, [side.fit]
    if update.kind == "adam":
        others += [side.readings.solved(side.fit.but(**settings)) for settings in forms.corrections(update)]
    if update.kind == "rmsprop" and not update.momentum:
        others.append(side.readings.solved(side.fit.but(kind="adam", eps_place="early")))
    if update.kind == "sgd" and update.rate_inside and (rates := side.fit.rates) is not None and rates[0]:
        # PyTorch dampens every gradient but the first, which is like a rate that drops after one step.
        dampening = float(f"{1 - rates[-1] / rates[0]:.4g}")
        others += [side.readings.solved(side.fit.but(rate_inside=False, dampening=dampening))] * (
            0 < dampening < 1
        )
    reformed = [other.but(**settings) for other in others for settings in forms.decay_forms(other)]
    if update.kind == "sgd" and update.momentum:  # Faint decay looks alike in any form, at another rate.
        reformed = [refined(side.readings.part(_STEPS), other) for other in reformed]
    for fit in (*others[1:], *map(side.readings.solved, reformed)):
        if side.is_predicted_by(fit):
            yield replace(side, fit=fit)


def _between(reference: Fitted, port: Fitted, sources: Mapping[str, Sequence[str]]) -> Differences:
    """A setting is the same if either side is still predicted with the other's, as under a constant rate."""
    theirs, ours = reference.fit, port.fit
    if theirs.update.kind != ours.update.kind:
        return Differences(theirs, ours, port.names, ["kind"])
    numbers = {name: getattr(theirs.update, name) for name in forms.numbers(theirs.update)}
    near = {name: x for name, x in numbers.items() if _is_near(name, x, getattr(ours.update, name))}
    ours = _adopted(port, ours, near) or ours
    # Two settings may make up for each other, as momentum and its form do under an exponential schedule.
    for group in (*combinations(_SETTINGS, 1), *combinations(_SETTINGS, 2)):
        if not set(group) <= set(_differing(theirs, ours)):
            continue
        keys = [key for name in group for key in _SETTINGS[name]]
        wanted, actual = ({key: getattr(fit.update, key) for key in keys} for fit in (theirs, ours))
        if fit := _adopted(port, ours, wanted):
            ours = fit
        elif fit := _adopted(reference, theirs, actual):
            theirs = fit
    settings = _differing(theirs, ours)

    places = {name: at for at, name in enumerate(reference.names)}
    origins = [[places[s] for s in sources.get(name, ()) if s in places] for name in port.names]
    factors, decayed = (
        _moved(theirs.factors, ours.factors, origins),
        _moved(theirs.decayed, ours.decayed, origins),
    )
    assert theirs.rates is not None and ours.rates is not None
    # Each side's factors are relative to its own commonest rate.
    ratios = (ours.factors / factors)[(ours.factors > 0) & (factors > 0)]
    scale = min(ratios.tolist(), default=1.0, key=lambda ratio: _gap(theirs.rates, ours.rates, ratio))
    ours = replace(ours, factors=ours.factors / scale, rates=(rates := ours.rates * scale))

    # A tensor that both values predict does not differ.
    def settled(other: Fit) -> Array:
        return np.asarray(port.readings.scores(other, len(origins))[0] <= CLOSE)

    factors = np.where(settled(replace(ours, factors=factors)), ours.factors, factors)
    is_frozen = (factors == 0) | (ours.factors == 0)
    if reference.fit.update.decay and port.fit.update.decay:
        is_moot = is_frozen | settled(replace(ours, decayed=decayed))
    else:
        settings = [name for name in settings if name not in ("decay", "decay_form")]
        is_moot = is_frozen | _is_unseen(reference, port) | _is_unseen(port, reference)
    decayed = np.where(is_moot, ours.decayed, decayed)
    settings += ["decayed"] * bool((decayed != ours.decayed).any())
    settings += ["factors"] * bool((factors != ours.factors).any())
    if not (
        port.is_predicted_by(replace(ours, rates=_over(theirs.rates, rates)))
        or reference.is_predicted_by(replace(theirs, rates=_over(rates, theirs.rates)))
    ):
        settings.append("rates")
    return Differences(replace(theirs, factors=factors, decayed=decayed), ours, port.names, settings)


def _differing(first: Fit, second: Fit) -> list[str]:
    return [
        name
        for name, keys in _SETTINGS.items()
        if any(getattr(first.update, key) != getattr(second.update, key) for key in keys)
    ]


def _adopted(side: Fitted, fit: Fit, settings: forms.Settings) -> Fit | None:
    other = replace(fit, update=replace(fit.update, **settings))
    pairs = [(key, getattr(fit.update, key), value) for key, value in settings.items()]
    if all(old == new or _is_near(key, old, new) for key, old, new in pairs):
        # The rates may have made up for a small error in a fitted number.
        return next(filter(side.is_predicted_by, (other, side.readings.solved(other))), None)
    # The allowance for a slow second beta's rounding is as large as its effect, so it cannot be used here.
    if "squares" in settings and side.readings.loss(other.but()) > side.readings.loss(fit.but()) + 1:
        return None
    return other if side.is_predicted_by(other) else None


def _is_near(name: str, old: object, new: object) -> bool:
    if not (isinstance(old, float) and isinstance(new, float) and old and new):
        return False
    return abs(forms.to_line(name, old) - forms.to_line(name, new)) < 0.02


def _is_unseen(side: Fitted, other: Fitted) -> bool:
    """Whether a side that shows no decay could have the other's, lost in rounding at its lower rates."""
    if side.fit.update.decay:
        return False
    update = replace(side.fit.update, decay=other.fit.update.decay, decay_form=other.fit.update.decay_form)
    return side.is_predicted_by(replace(side.fit, update=update, decayed=np.ones_like(side.fit.decayed)))


def _moved(values: Array, own: Array, origins: list[list[int]]) -> Array:
    """The reference's value for each of the port's tensors; NaN where its parts disagree."""
    found = [np.unique(values[at]) if at else own[tensor : tensor + 1] for tensor, at in enumerate(origins)]
    return np.array([each[0] if len(each) == 1 else np.nan for each in found])


def _gap(theirs: Array | None, ours: Array | None, scale: float) -> float:
    assert theirs is not None and ours is not None
    return abs(float(_over(theirs, ours * scale).sum() - ours.sum() * scale))


def _over(new: Array, old: Array) -> Array:
    """`new`, for as many steps as `old` has."""
    return np.concatenate([new[: len(old)], old[len(new) :]])
