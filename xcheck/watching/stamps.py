"""Telling whether a file is still what it was when it was read."""

import os
import stat
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeAlias
from zlib import crc32

Stamp: TypeAlias = tuple[int, ...]
"""Empty if there is no such file."""

COARSEST_CLOCK = 3e9
"""Nanoseconds within which two saves may get the same time."""
_MOST_HASHED = 1 << 22
_MOST_ENTRIES = 2000
_TEXT = (".py", ".pyc", ".pyi", ".ipynb", ".md", ".rst", ".txt", ".log", ".out", ".html", ".json", ".yaml")
_SCRATCH = (".yml", ".toml", ".tmp", ".bak", ".orig", "~", "#", "___")


def stamp(path: str, like: Stamp | None = None) -> Stamp:
    """With a checksum while the file is so new that another save could get the same times."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return (0,)
        found = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        is_new = time.time_ns() - status.st_ctime_ns < COARSEST_CLOCK if like is None else len(like) > 4
        if not is_new or status.st_size > _MOST_HASHED:
            return found
        with open(path, "rb") as file:
            return *found, crc32(file.read())
    except (OSError, ValueError):
        return ()


def files_below(folder: str) -> Iterator[str]:
    """The nearest first, up to a limit; none that is hidden, cached or in an environment."""

    def entries() -> Iterator[os.DirEntry[str]]:
        pending = deque([folder])
        while pending:
            with suppress(OSError):
                for entry in sorted(os.scandir(pending.popleft()), key=lambda entry: entry.name):
                    if entry.name.startswith((".", "__pycache__", "xcheck-", "node_modules")):
                        continue
                    if entry.is_dir() and not os.path.exists(os.path.join(entry, "pyvenv.cfg")):
                        pending.append(entry.path)
                    yield entry

    return (entry.path for entry in islice(entries(), _MOST_ENTRIES) if not entry.is_dir())


def is_data(path: str) -> bool:
    """What compiled code might read without being given its name. Logs and editors' files are not."""
    if os.path.splitext(path)[1]:
        return not path.endswith(_TEXT + _SCRATCH)
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return b"\0" in file.read(4096)
    return False


@dataclass
class Reads:
    """What a result depends on."""

    files: dict[str, Stamp] = field(default_factory=dict)
    trees: set[str] = field(default_factory=set)
    """Folders in which a new data file counts as a change."""

    def add(self, paths: Iterable[str]) -> None:
        self.files |= {path: stamp(path) for path in paths if path not in self.files}

    def add_named(self, path: str) -> None:
        """A file, or the data files below a folder."""
        if os.path.isdir(path):
            self.trees.add(path)
            self.add(filter(is_data, files_below(path)))
        else:
            self.add([path, f"{path}.index"])  # TensorFlow names a checkpoint by a prefix.

    def changed(self) -> set[str]:
        new = (path for tree in self.trees for path in files_below(tree) if path not in self.files)
        return {*filter(is_data, new), *(p for p, old in self.files.items() if stamp(p, old) != old)}

    def accept(self, paths: Iterable[str]) -> None:
        """These were written by the check itself."""
        for path in paths:
            if path in self.files or path.startswith(tuple(self.trees)):
                self.files[path] = stamp(path)
