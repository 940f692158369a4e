"""Errors that are reported as a message, never as a traceback of xcheck's own."""

import linecache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xcheck.tape.data import Failure


class XcheckError(Exception):
    """Bad input, or a side that cannot be run. The text names the cause and is shown as it is."""


class Raised(XcheckError):
    """The user's code raised. Its frames are kept as data, since the exception may not pickle."""

    def __init__(self, who: str, failure: "Failure") -> None:
        super().__init__(who, failure)
        self.who, self.failure = who, failure

    def __str__(self) -> str:
        rows = [f"{self.who} raised {self.failure.message}"]
        for place in reversed(self.failure.lines):
            file, _, line = place.rpartition(":")
            rows.append(f"  {place}   {linecache.getline(file, int(line)).strip()}")
        return "\n".join(rows)


class RuleWarning(RuntimeWarning):
    """A cause's rule raised. That is a bug in xcheck; it can cost a finding its cause, and nothing else."""
