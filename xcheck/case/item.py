"""A value of a case file that knows where it was written."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from xcheck.case.hints import did_you_mean, one_of
from xcheck.case.place import Place
from xcheck.errors import XcheckError

Word = TypeVar("Word", bound=str)


@dataclass(frozen=True)
class Item:
    """Each accessor returns the value in one type, or raises an error that points here."""

    value: "dict[str, Item] | list[Item] | str | float | bool | None"
    place: Place
    key: Place
    """Its key in a mapping; else the same as `place`."""
    label: str
    """What a message calls it."""
    written: str = ""
    """A scalar's text."""

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        return [item.plain() for item in self.value] if isinstance(self.value, list) else self.value

    def wrong(self, expected: str, help: str = "") -> XcheckError:
        if self.value is None:
            return self.key.error("missing-value", f"{self.label} has no value", expected, help)
        if isinstance(self.value, dict | list):
            kind = "mapping" if isinstance(self.value, dict) else "list"
            found = f"this {kind}" if self.value else f"an empty {kind}"
        else:
            found = ("the text " if isinstance(self.value, str) else "") + f"`{self.written[:60]}`"
        message = f"{self.label} cannot be {found}"
        return self.place.error("wrong-value", message, expected, help or self._respelling(expected))

    def _respelling(self, expected: str) -> str:
        word = self.written.lower()
        if "true or false" in expected and word in ("yes", "on", "1", "true", "no", "off", "0", "false"):
            return f"write `{str(word in ('yes', 'on', '1', 'true')).lower()}`"
        if "number" in expected and isinstance(self.value, bool):
            return "write a number: true is not 1, and false is not 0"
        if word.startswith("("):
            return "write a list in square brackets, as in `[3, 3]`"
        if "number" in expected and self.place.text[self.place.start : self.place.end][:1] in ("'", '"'):
            return "a number goes without quotes"
        return ""

    def text(self, expected: str = "a name") -> str:
        """Any scalar as it was written, so that `1` or `2024-01-01` can be a name."""
        if self.value is None or not self.written.strip():
            raise self.wrong(expected)
        return self.written

    def choice(self, options: Collection[Word]) -> Word:
        for option in options:
            if option == self.value:
                return option
        raise self.wrong(one_of(options), did_you_mean(self.written, options))

    def integer(self, least: int | None = None, most: int | None = None) -> int:
        value = self.value
        if type(value) is int and (least is None or value >= least) and (most is None or value <= most):
            return value
        bounds = (
            "" if least is None else f" of at least {least}" if most is None else f" from {least} to {most}"
        )
        raise self.wrong(f"a whole number{bounds}")

    def number(self) -> float:
        if isinstance(self.value, bool) or not isinstance(self.value, int | float):
            raise self.wrong("a number")
        if not math.isfinite(self.value):
            raise self.wrong("a finite number")
        return self.value

    def items(self, expected: str) -> "list[Item]":
        """The entries of a list that has some."""
        if not isinstance(self.value, list) or not self.value:
            raise self.wrong(expected)
        return self.value

    def one_or_more(self, expected: str) -> "list[Item]":
        return self.items(expected) if isinstance(self.value, list) else [self]

    def entries(self, expected: str) -> "dict[str, Item]":
        """A mapping. A key with nothing after it holds an empty one."""
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self.wrong(expected)
        return self.value

    def fields(
        self, known: Collection[str], *, noun: str = "key", advice: Mapping[str, str] | None = None
    ) -> "dict[str, Item]":
        """A mapping that has only `known` keys. `advice` is the help for some others."""
        entries = self.entries(f"a mapping with {', '.join(known)}")
        for key, item in entries.items():
            if key not in known:
                help = (advice or {}).get(key) or item._rewording(key, known)
                message = f"{self.label} has no {noun} `{key}`"
                raise item.key.error(f"unknown-{noun}", message, one_of(known, 20), help)
        return entries

    def _rewording(self, key: str, known: Collection[str]) -> str:
        for sign in ":=":
            name, found, value = key.partition(sign)
            if found and self.value is None:
                return f"write `{name.strip()}: {value.strip()}`, with a colon and a space"
        return did_you_mean(key, known) or f"remove `{key}`"

    def required(self, key: str, example: str) -> "Item":
        if item := self.entries("a mapping").get(key):
            return item
        message = f"{self.label} needs `{key}`"
        raise self.key.error("missing-key", message, f"`{key}`", f"add it, as in `{key}: {example}`")

    @contextmanager
    def blamed(self, code: str) -> Iterator[None]:
        """Point here for an error that knows nothing of the case file."""
        try:
            yield
        except XcheckError as error:
            message, _, help = str(error).partition("\nhelp: ")
            raise self.place.error(code, message, help=help) from None
