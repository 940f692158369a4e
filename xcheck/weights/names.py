"""What the names of parameters say. They give the first guess, and values decide."""

import re
from functools import lru_cache

_WORDS = {
    "query": ("q", "query", "queries", "wq"),
    "key": ("k", "key", "keys", "wk"),
    "value": ("v", "value", "values", "wv"),
    "gate": ("gate", "w1", "wg"),
    "up": ("up", "w3", "wu"),
}
_LABELS = {word: label for label, words in _WORDS.items() for word in words}
_RANKS = {label: rank for rank, label in enumerate(_WORDS)}
_ATTENTION = ("query", "key", "value")


@lru_cache(maxsize=4096)
def label(name: str) -> str | None:
    """Which of several parallel projections a weight says that it is."""
    near = "_".join(re.split(r"[./]", name)[-2:])
    words = re.findall(r"[a-z]+\d*", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", near).lower())
    found = {_LABELS[word] for word in words if word in _LABELS}
    return found.pop() if len(found) == 1 else None


def rank(name: str) -> int | None:
    return _RANKS.get(label(name) or "")


def owner(name: str) -> str:
    """The module that holds the projection which a weight's name labels."""
    parts = name.split(".")
    return ".".join(parts[: -1 if label(parts[-1]) else -2])


def synonym(word: str) -> str:
    """Only q, k and v mean the same to everyone."""
    return _LABELS[word] if _LABELS.get(word) in _ATTENTION else word


def family(name: str) -> str:
    """The same for the same weight of every block."""
    return re.sub(r"[._]?\d+", "", name)


def is_within(name: str, module: str) -> bool:
    return name == module or name.startswith((f"{module}.", f"{module}/"))
