"""Whether an array was loaded from a file. Checkpoints of every framework hold their numbers as they are."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, islice
from pathlib import Path

from xcheck.baselines.files import is_tensors
from xcheck.case.data import Source
from xcheck.outputs.kinds import content_of
from xcheck.tape.data import Array
from xcheck.workers.signs import code_files, parsed

_BUDGET = 1 << 28
"""Bytes that are searched. Statistics tell a larger checkpoint from an initialiser, and faster."""
_MOST_IN_FOLDER = 64
_NEEDLE = 32


@dataclass(frozen=True)
class Files:
    named: Sequence[Path] = ()
    """Their name, or their folder's, is a string in the code."""
    nearby: Sequence[Path] = ()
    """Beside the code, or one folder down. It may open them under a name that it computes."""


def files_for(*sources: Source | None, but: Source | None = None) -> Files:
    """The files of data that this code may load. `but` is another side, whose file may be a copy."""
    code = {file for source in sources if source and source.name for file in code_files(source)}
    named: set[Path] = set()
    for file in code:
        for path in (folder / text for text in _strings(file) for folder in (file.parent, Path.cwd())):
            with suppress(OSError, ValueError):  # Most strings are no paths.
                if not file.is_relative_to(path := path.resolve()):
                    named.update(_inside(path))
    beside = (path for folder in {file.parent for file in code} for path in _inside(folder))
    nearby = {file for path in beside for file in _inside(path)} - named - {but and but.file}
    return Files(_affordable(named), _affordable(nearby))


def _inside(path: Path) -> list[Path]:
    """The first entries of a folder, or a file itself."""
    with suppress(OSError):
        entries = islice(path.iterdir(), _MOST_IN_FOLDER) if path.is_dir() else [path]
        return [entry for entry in entries if not entry.name.startswith(".")]
    return []


def _affordable(paths: Iterable[Path]) -> list[Path]:
    """The smallest first. A baseline holds the stored values without having been their source."""
    sized = []
    for file in (x for x in paths if x.suffix != ".py" and not is_tensors(x)):
        with suppress(OSError):
            sized += [(size, file)] if file.is_file() and (size := file.stat().st_size) else []
    sized.sort()
    totals = accumulate(size for size, _ in sized)
    return [file for (_, file), total in zip(sized, totals, strict=True) if total <= _BUDGET]


def holder_of(array: Array, files: Sequence[Path]) -> Path | None:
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
