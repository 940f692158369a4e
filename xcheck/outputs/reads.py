"""Which files a case reads, as far as that can be told without running it."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from xcheck.case.document import read_document
from xcheck.case.sources import parse_source
from xcheck.errors import XcheckError
from xcheck.outputs.kinds import content_of
from xcheck.workers.signs import code_files


def files_of_case(case: str) -> Iterator[Path]:
    """The case, and all that any text in it names, so that a case with a mistake keeps its files too."""
    yield Path(case)
    with suppress(XcheckError):
        yield from files_of_sources(_texts(read_document(case).plain()), Path(case).parent)


def files_of_sources(texts: Iterable[str], folder: Path) -> Iterator[Path]:
    """Files of data, the files of a model's folder, and code with the local modules that it imports."""
    for text in texts:
        with suppress(XcheckError):
            source = parse_source(text, folder)
            if source.name:
                yield from code_files(source)
            elif source.file:
                yield from source.file.rglob("*") if source.file.is_dir() else [source.file]


def mentions(reader: Path, name: str) -> bool:
    """Whether a file's name occurs in another, as a checkpoint's does in code or a data file's in a model."""
    if not reader.is_file() or not reader.stat().st_size:
        return False
    word = re.escape(os.fsencode(name))
    with content_of(reader) as content:  # The name comes first, which makes the search fast.
        return bool(re.search(rb"%b(?<![\w.-]%b)(?![\w.-])" % (word, word), content))


def _texts(part: object) -> Iterator[str]:
    if isinstance(part, str):
        yield part
    elif isinstance(part, dict | list):
        for child in part.values() if isinstance(part, dict) else part:
            yield from _texts(child)
