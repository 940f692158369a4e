"""Whether an array was loaded from a file. Checkpoints of every framework hold their numbers as they are."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from xcheck.case.data import Source
from xcheck.outputs.kinds import content_of
from xcheck.tape.data import Array
from xcheck.workers.signs import code_files, parsed

_LARGEST = 1 << 26
"""Bytes. Statistics tell a larger checkpoint from an initialiser, and faster."""
_MOST_IN_FOLDER = 64
_NEEDLE = 32


def named_in(*sources: Source | None) -> list[Path]:
    """The files of data whose name or folder is a string in this code."""
    files = {file for source in sources if source and source.name for file in code_files(source)}
    found: set[Path] = set()
    for file, text in ((code, text) for code in files for text in _strings(code)):
        for path in (folder / text for folder in (file.parent, Path.cwd())):
            with suppress(OSError, ValueError):  # Most strings are no paths.
                is_folder = path.is_dir() and not file.is_relative_to(path.resolve())
                inside = islice(path.iterdir(), _MOST_IN_FOLDER) if is_folder else [path]
                found |= {x.resolve() for x in inside if x.is_file() and 0 < x.stat().st_size <= _LARGEST}
    return sorted(found - files)


def holder_of(array: Array, files: list[Path]) -> Path | None:
    """Transposed too, as a converter may have loaded it."""
    needles = {x.flat[:_NEEDLE].tobytes() for x in (array, array.T)}
    needles = {needle for needle in needles if len(set(needle)) >= 12}  # Others may occur by chance.
    for file in files:
        with suppress(OSError), content_of(file) as content:
            if any(content.find(needle) >= 0 for needle in needles):
                return file
    return None


def _strings(file: Path) -> Iterator[str]:
    with suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(parsed(file)):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
