"""The list of causes."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

if TYPE_CHECKING:
    from xcheck.causes.evidence import Evidence


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    summary: str
    """What differs, in a sentence without measured figures, so that it is the same in every block."""
    fix: str | None
    confirmed: bool = True
    """Each side matched one setting of a formula to within rounding, on the probes too."""
    fixed_error: float | None = None
    node: int | None = None
    """The port's node to point at, if not the last one of the narrowest region."""


Rule: TypeAlias = Callable[["Evidence"], Diagnosis | None]
Stage: TypeAlias = Literal["structure", "formula", "gradient"]
"""A `structure` rule that fires ends the search; every `formula` rule that fires gives a finding."""


@dataclass(frozen=True)
class Cause:
    id: str
    explanation: str


_CAUSES: dict[str, Cause] = {}
_RULES: list[tuple[str, Stage, Rule]] = []


def cause(id: str, stage: Stage = "formula") -> Callable[[Rule], Rule]:
    """Register a rule. Its docstring is what `xcheck explain` prints."""

    def register(rule: Rule) -> Rule:
        _CAUSES[id] = Cause(id, inspect.getdoc(rule) or "")
        return also(id, stage)(rule)

    return register


def also(id: str, stage: Stage = "formula") -> Callable[[Rule], Rule]:
    """Register a further rule for a cause that is explained elsewhere."""

    def register(rule: Rule) -> Rule:
        _RULES.append((id, stage, rule))
        return rule

    return register


def described(id: str, explanation: str) -> str:
    """Register a cause that the engine establishes itself."""
    _CAUSES[id] = Cause(id, inspect.cleandoc(explanation))
    return id


@cache
def causes() -> dict[str, Cause]:
    for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
        import_module(module.name)
    return dict(sorted(_CAUSES.items()))


@cache
def rules(stage: Stage) -> list[tuple[str, Rule]]:
    """With their causes, in an order that does not depend on which module was imported first."""
    causes()
    found = [(id, rule) for id, known, rule in _RULES if known == stage]
    return sorted(found, key=lambda entry: (entry[0], entry[1].__module__))
