"""A span of a case file, and the error that points at it."""

from dataclasses import dataclass
from unicodedata import combining, east_asian_width

from xcheck.errors import XcheckError

_MARGIN = 80  # Characters shown on each side of the caret's start, and the longest caret.


@dataclass(frozen=True)
class Place:
    path: str
    text: str
    """The whole file, with `\\n` between lines."""
    start: int = 0
    end: int = 0

    @property
    def line(self) -> int:
        return self.text.count("\n", 0, self.start) + 1

    def error(self, code: str, message: str, expected: str = "", help: str = "") -> XcheckError:
        before = self.text[: self.start].rpartition("\n")[2]
        after = self.text[self.start :].partition("\n")[0]
        left = _printable(before if len(before) <= _MARGIN else "..." + before[-_MARGIN:])
        right = _printable(after if len(after) <= _MARGIN else after[:_MARGIN] + "...")
        marked = _printable(self.text[self.start : self.end].partition("\n")[0][:_MARGIN].rstrip())
        caret = " " * _columns(left) + "^" * max(_columns(marked), 1)
        gutter = " " * len(str(self.line))
        lines = [
            f"error[{code}]: {message}",
            f"{gutter}--> {self.path}:{self.line}:{len(before) + 1}",
            f"{gutter} |",
            f"{self.line} | {left}{right}".rstrip(),
            f"{gutter} | {caret}" + (f" expected {expected}" if expected else ""),
            *([f"help: {help}"] if help else []),
        ]
        return XcheckError("\n".join(map(_printable, lines)))


def _printable(text: str) -> str:
    """Escape what a terminal would obey or hide."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _columns(text: str) -> int:
    return sum(2 if east_asian_width(c) in "WF" else 1 for c in text if not combining(c))
