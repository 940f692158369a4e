"""Recognising xcheck's own earlier outputs by their content."""

import hashlib
import mmap
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from xcheck.tape.protocol import EXPORT_MARK

_DIGITS = 64
_LABEL = EXPORT_MARK[:-_DIGITS].encode()


@dataclass(frozen=True)
class Kind:
    noun: str
    recognises: Callable[[mmap.mmap], object]
    is_checkpoint: bool = False
    """It cannot be sent to a stream, and a case may read it."""


@contextmanager
def content_of(file: Path, access: int = mmap.ACCESS_READ) -> Iterator[mmap.mmap]:
    """Of a file that is not empty. It may be larger than the memory."""
    with (
        file.open("r+b" if access == mmap.ACCESS_WRITE else "rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=access) as content,
    ):
        yield content


def seal(file: Path) -> None:
    """Fill the mark of an export with the file's digest, so that it stops counting as one once edited."""
    with content_of(file, mmap.ACCESS_WRITE) as content:
        if (at := content.find(EXPORT_MARK.encode())) >= 0:
            start = at + len(_LABEL)
            content[start : start + _DIGITS] = _digest(content, start)


def _is_sealed(content: mmap.mmap) -> bool:
    start = content.find(_LABEL) + len(_LABEL)
    return start >= len(_LABEL) and content[start : start + _DIGITS] == _digest(content, start)


def _digest(content: mmap.mmap, start: int) -> bytes:
    """Of all but the digest's own place."""
    with memoryview(content) as view:
        digest = hashlib.sha256(view[:start])
        digest.update(view[start + _DIGITS :])
    return digest.hexdigest().encode()


def _starting(pattern: str) -> Callable[[mmap.mmap], object]:
    """A space in the pattern stands for any white space, or none."""
    return partial(_starts, pattern.replace(" ", r"\s*").encode())


def _starts(pattern: bytes, content: mmap.mmap) -> bool:
    return bool(re.match(pattern, content))


_FORMAT = r' \{ "format" : \d+ , '
_FIRST_CASE = _FORMAT + r'"cases" : \[ \{ "path" : "(\\.|[^"])*" , '

REPORT = Kind("JSON report", _starting(_FIRST_CASE + '"verdict"'))
LEDGER = Kind("ledger", _starting(_FIRST_CASE + '"reference"'))
PAGE = Kind("HTML report", _starting(r" <!doctype html> <html[^>]*> <head>( <meta[^>]*>)* <title>xcheck:"))
BASELINE = Kind("baseline", _starting(_FORMAT + '"case" :'))
EXPORT = Kind("export", _is_sealed, is_checkpoint=True)
