"""Errors that are reported as a message, never as a traceback of xcheck's own."""

import errno
import linecache
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def reporting_memory() -> Iterator[None]:
    """Running out of memory in xcheck's own process becomes an `XcheckError`."""
    try:
        yield
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise XcheckError(
            f"xcheck ran out of memory{f': {error}' if str(error) else ''}\n"
            "help: give smaller inputs, such as a batch of 2, or compare a part of the model"
        ) from None


class RuleWarning(RuntimeWarning):
    """A cause's rule raised. That is a bug in xcheck; it can cost a finding its cause, and nothing else."""
