"""Trying the rules on ever wider regions."""

import warnings
from collections.abc import Iterable

import numpy as np

from xcheck.causes.evidence import Evidence
from xcheck.causes.registry import Diagnosis, Rule, Stage, rules
from xcheck.engine.judge import Outcome
from xcheck.engine.pair import Pair
from xcheck.engine.segments import Segment
from xcheck.errors import RuleWarning, XcheckError


def diagnose(pair: Pair, regions: Iterable[Segment], outcome: Outcome) -> list[tuple[str, Diagnosis]]:
    """The causes that are confirmed in the narrowest region that has any; else the first guess, if any."""
    guesses: list[tuple[str, Diagnosis]] = []
    stages: list[Stage] = ["gradient"] if outcome.is_gradient else ["structure", "formula"]
    for region in regions:
        seen = Evidence(pair, region, outcome)
        for stage in stages:
            with np.errstate(all="ignore"):
                found = [
                    (id, diagnosis) for id, rule in rules(stage) if (diagnosis := _tried(id, rule, seen))
                ]
            if confirmed := [(id, diagnosis) for id, diagnosis in found if diagnosis.confirmed]:
                return confirmed if stage == "formula" else confirmed[:1]
            guesses += found
    return guesses[:1]


def _tried(id: str, rule: Rule, seen: Evidence) -> Diagnosis | None:
    """A finding keeps its place even if a rule cannot cope with the region."""
    try:
        return rule(seen)
    except XcheckError:
        raise
    except Exception as error:
        warnings.warn(RuleWarning(f"the rule for {id} failed, and was left out: {error!r}"), stacklevel=1)
        return None
