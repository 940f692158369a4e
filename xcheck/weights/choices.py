"""What steers a pairing where shapes do not settle it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from xcheck.weights import names
from xcheck.weights.uses import Use


@dataclass(frozen=True)
class Choice:
    """Option 0 is the likeliest."""

    key: str
    kind: str
    """Equal for the same choice in every block."""
    options: int
    node: int
    """The first of the port's nodes that it affects."""


@dataclass(frozen=True)
class Rules:
    pinned: Mapping[str, str]
    """The user's own pairs of weights or modules, port first."""
    by_value: bool
    """The port has loaded the reference's weights itself, so equal values belong together."""

    def pins(self, name: str) -> list[str]:
        return self._pins(name)

    def allows(self, ours: str, theirs: str) -> bool:
        if sources := self.pins(ours):
            return any(names.is_within(theirs, source) for source in sources)
        return not any(names.is_within(theirs, source) for source in self.pinned.values())

    @cached_property
    def _pins(self) -> Callable[[str], list[str]]:
        """Cached, since a baseline pins every weight, and each is asked about for every candidate."""
        return cache(lambda name: [x for target, x in self.pinned.items() if names.is_within(name, target)])


class Chooser:
    """`picks` holds an option for a choice's key, or for its kind."""

    def __init__(self, picks: Mapping[str, int]) -> None:
        self.picks = picks
        self.choices: list[Choice] = []

    def choose(self, use: Use, topic: str, options: int) -> int:
        kind = f"{topic} of {names.family(use.name)} in {options}"
        choice = Choice(f"{topic} of {use.name} at {use.node}", kind, options, use.node)
        if options > 1:
            self.choices.append(choice)
        return self.picked(choice)

    def picked(self, choice: Choice) -> int:
        return self.picks.get(choice.key, self.picks.get(choice.kind, 0)) % choice.options
