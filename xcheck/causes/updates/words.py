"""The differences between two optimizers, as diagnoses."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from xcheck.causes.learning import FROZEN
from xcheck.causes.registry import Diagnosis
from xcheck.causes.updates import fixes, ids, schedules
from xcheck.causes.updates.differences import Differences
from xcheck.ops.updates import Update
from xcheck.tape.data import Array

_KINDS = {
    "sgd": "SGD",
    "adam": "Adam",
    "rmsprop": "RMSprop",
    "adagrad": "Adagrad",
    "adamax": "Adamax",
    "lion": "Lion",
}
_PLACES = {
    "outside": "to the root of the squared gradients",
    "early": "to the root before bias correction",
    "inside": "under the root",
}
_CORRECTED = {
    "both": "corrects both averages for bias",
    "mean": "corrects only the mean for bias",
    "squares": "corrects only the mean square for bias",
    "neither": "has no bias correction",
}
_DECAYS = {
    "l2": "adds the decay to the gradient (L2)",
    "decoupled": "takes the decay from the weight, times the learning rate (decoupled)",
    "unscaled": "takes the decay from the weight, without the learning rate",
}
_CLIPS = {"global": "the global norm", "tensor": "each tensor's norm", "value": "each element"}


def _epsilon(update: Update) -> str:
    if update.kind == "adagrad" and update.eps_place == "inside":
        return f"adds {update.eps:.3g} under the root (epsilon and the sum's first value together)"
    if update.kind == "adamax":
        return f"adds {update.eps:.3g} {'before' if update.eps_place == 'inside' else 'after'} the maximum"
    if update.kind == "adam" and update.eps_place == "outside":
        return f"adds {update.eps:.3g} to the root after bias correction"
    return f"adds {update.eps:.3g} {_PLACES[update.eps_place]}"


def _nesterov(update: Update) -> str:
    pace = f" with a momentum decay of {update.momentum_decay:g}" if update.momentum_decay else ""
    return f"uses Nesterov momentum{pace}" if update.nesterov else "does not look ahead"


def _amsgrad(update: Update) -> str:
    when = "after" if update.peak_corrected else "before"
    return f"keeps the largest mean square {when} bias correction" if update.amsgrad else "is not AMSGrad"


def _coupling(update: Update) -> str:
    when = f" {'before' if update.decay_first else 'after'} clipping"
    return _DECAYS[update.decay_form] + when * bool(update.clip and update.decay_form == "l2")


_SAID: dict[str, tuple[str, Callable[[Update], str]]] = {
    "kind": (ids.KIND, lambda u: f"uses {_KINDS[u.kind]}"),
    "decay_form": (ids.COUPLING, _coupling),
    "clip": (
        ids.CLIPPING,
        lambda u: f"clips {_CLIPS[u.clip]} at {u.clip_at:.3g}" if u.clip else "does not clip",
    ),
    "corrected": (ids.MOMENTUM, lambda u: _CORRECTED[u.corrected]),
    "momentum": (
        ids.MOMENTUM,
        lambda u: f"has a momentum of {u.momentum:.4g}" if u.momentum else "has no momentum",
    ),
    "squares": (
        ids.MOMENTUM,
        lambda u: f"has a {'decay' if u.kind == 'rmsprop' else 'second beta'} of {u.squares:.6g}",
    ),
    "nesterov": (ids.MOMENTUM, _nesterov),
    "dampening": (ids.MOMENTUM, lambda u: f"has a dampening of {u.dampening:.3g}"),
    "rate_inside": (
        ids.MOMENTUM,
        lambda u: f"applies the learning rate {'before' if u.rate_inside else 'after'} the momentum buffer",
    ),
    "amsgrad": (ids.MOMENTUM, _amsgrad),
    "centered": (
        ids.MOMENTUM,
        lambda u: "centres the squares" if u.centered else "does not centre the squares",
    ),
    "start": (ids.MOMENTUM, lambda u: f"starts the mean square at {u.start:.3g}"),
    "eps_place": (ids.EPSILON, _epsilon),
    "eps": (ids.EPSILON, _epsilon),
    "decay": (ids.DECAY_RATE, lambda u: f"has a weight decay of {u.decay:.3g}"),
}


def diagnoses(found: Differences, framework: str) -> Iterator[tuple[str, Diagnosis]]:
    theirs, ours = found.reference, found.port
    for id in dict.fromkeys(id for name, (id, _) in _SAID.items() if name in found.settings):
        names = [name for name, (known, _) in _SAID.items() if known == id and name in found.settings]
        actual, wanted = (
            " and ".join(dict.fromkeys(_SAID[name][1](fit.update) for name in names))
            for fit in (ours, theirs)
        )
        steps = (fixes.fix(name, theirs.update, ours.update, framework) for name in names)
        fix = "; ".join(dict.fromkeys(step for step in steps if step)) or None
        if (
            id == ids.MOMENTUM
            and ours.update.kind == "adam"
            and max(ours.update.momentum, ours.update.squares) < 1e-3
        ):
            actual, fix = (
                "keeps no state from step to step",
                "make the optimizer and its state once, outside the step",
            )
        yield id, Diagnosis(summary=f"the port {actual}; the reference {wanted}", fix=fix)
    if "decayed" in found.settings:
        yield ids.SCOPE, scope(found.names, theirs.decayed, ours.decayed, framework, theirs.update.decay)
    if "factors" in found.settings:
        yield _groups(found, framework)
    if "rates" in found.settings:
        yield _rates(found, framework)


def scope(names: Sequence[str], wanted: Array, actual: Array, framework: str, decay: float = 0) -> Diagnosis:
    extra, missing = (_listed(names, (actual == side) & (wanted != side)) for side in (1, 0))
    if not wanted.any():
        summary = f"the port decays {extra}, and the reference decays nothing"
        return Diagnosis(summary=summary, fix="set the weight decay to 0")
    if not actual.any():
        fix = f"decay them{f' at a rate of about {decay:.2g}' if decay else ''}, as the reference does"
        return Diagnosis(
            summary=f"the reference decays {missing}, and the port decays nothing that float32 shows", fix=fix
        )
    parts = [
        f"only the {who} decays {what}" for who, what in (("port", extra), ("reference", missing)) if what
    ]
    return Diagnosis(summary="; ".join(parts), fix=fixes.SCOPE.get(framework))


def unknown_clipping() -> Diagnosis:
    return Diagnosis(
        summary="the updates agree while the gradients are small, and differ once they are large",
        fix="clip as the reference does, between the backward pass and the update",
    )


def _groups(found: Differences, framework: str) -> tuple[str, Diagnosis]:
    wanted, actual = found.reference.factors, found.port.factors
    for who, other, own in (("port", "reference", actual), ("reference", "port", wanted)):
        if frozen := _listed(found.names, (own == 0) & (wanted != actual)):
            fix = "hand them to the optimizer" if who == "port" else "keep them from the optimizer"
            return FROZEN, Diagnosis(summary=f"the {other} updates {frozen}, and the {who} does not", fix=fix)
    ratios = actual / wanted
    ratio = ratios[np.argmax(wanted != actual)]
    if np.isfinite(ratio):
        listed = _listed(found.names, np.isclose(ratios, ratio, 1e-3))
        summary = f"for {listed}, the port's learning rate is {ratio:.3g} times the reference's"
    else:
        listed = _listed(found.names, np.isnan(wanted))
        summary = f"the reference has several learning rates for the parts of {listed}"
    return ids.SCHEDULE, Diagnosis(summary=summary, fix=fixes.GROUPS.get(framework))


def _rates(found: Differences, framework: str) -> tuple[str, Diagnosis]:
    """A momentum buffer that is a mean, and not a sum, is the same as a rate lower by 1 - momentum."""
    update, ratio = found.port.update, schedules.constant_ratio(found.reference, found.port)
    diagnosis = schedules.by_rates(found.reference, found.port, framework)
    if ratio and ratio < 0:
        summary = f"the port moves its weights in the opposite direction: {diagnosis.summary}"
        return ids.SCHEDULE, Diagnosis(
            summary=summary, fix="look at `maximize`, and at the sign of the update"
        )
    if ratio and update.kind == "sgd" and update.momentum:
        for who, share in (("port", ratio), ("reference", 1 / ratio)):
            if math.isclose(share, 1 - update.momentum, rel_tol=1e-3):
                summary = f"{diagnosis.summary}, or the {who}'s momentum buffer is a mean and not a sum"
                return ids.SCHEDULE, Diagnosis(summary=summary, fix=diagnosis.fix, confirmed=False)
    return ids.SCHEDULE, diagnosis


def _listed(names: Sequence[str], chosen: Array) -> str:
    found = [f"`{name}`" for name, is_chosen in zip(names, chosen, strict=True) if is_chosen]
    if len(found) == len(names) > 3:
        return "every tensor"
    return ", ".join(found[:3]) + (f" and {len(found) - 3} more" if len(found) > 3 else "")
