"""In a worker: noting each file that a side depends on, before the side reads it.

Python reports each file that it opens to an audit hook. Compiled code does not, so its files are sought in
the side's folders, and where the strings in the user's files point. The notes go to a journal at once, so
that they outlive a crash.
"""

import json
import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import source_from_cache
from pathlib import PurePath
from types import CodeType
from typing import Any

from xcheck.case.data import Source
from xcheck.tape.frames import is_users
from xcheck.watching.stamps import COARSEST_CLOCK, Reads
from xcheck.workers.loading import folders_of, is_editable

_LONGEST_PATH = 1024
_MOST_GUESSES = 5000


class Tracker:
    def __init__(self, journal: str) -> None:
        self._journal = open(journal, "a", buffering=1)  # noqa: SIM115
        self._is_reading = False
        self._busy = threading.local()
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        ignored = tempfile.gettempdir(), os.path.join(caches, "xcheck"), "/proc", "/sys", "/dev"
        self._ignored = tuple(folder + os.sep for folder in ignored)
        sys.addaudithook(self._audit)
        sys.meta_path.insert(0, self)

    def own(self, owner: int) -> None:
        """Later notes are under this key. A forked process has inherited its parent's tracker."""
        self._owner, self._noted = owner, set[str]()

    @contextmanager
    def reading(self, source: object) -> Iterator[None]:
        if isinstance(source, Source):
            for place in filter(None, (source.file, *folders_of(source))):
                self._note("named", str(place))
        self._is_reading = True
        try:
            yield
        finally:
            self._is_reading = False
            for text in _global_strings() if source else ():
                self._guess(text, "")

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        """Finds nothing. A file that appears where a module was sought changes what is imported."""
        for folder in path or sys.path:
            if self._is_reading and isinstance(folder, str) and is_editable(folder):
                stem = os.path.join(folder, name.rpartition(".")[2])
                for file in (f"{stem}.py", os.path.join(stem, "__init__.py")):
                    self._note("read", file)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in ("open", "import", "exec") or not self._is_reading:
            return
        if event == "exec":
            if isinstance(code := args[0], CodeType) and _is_users_module(code.co_filename):
                for text in _strings(code):
                    self._guess(text, os.path.dirname(code.co_filename))
        elif event == "import":
            if args[1] and is_users(args[1]):  # A compiled module.
                self._note("read", args[1])
        elif isinstance(args[0], str | bytes | os.PathLike):
            self._opened(
                os.fsdecode(args[0]), is_written=bool(args[2] & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND))
            )

    def _opened(self, file: str, *, is_written: bool) -> None:
        cached = None
        if file.endswith(".pyc"):
            with suppress(ValueError):
                cached, file = file, source_from_cache(file)
        if "__pycache__" in file or not is_users(file):
            return
        self._note("wrote" if is_written else "read", file)
        # Python trusts bytecode by its source's size and whole second, which two saves may share.
        if (
            cached
            and is_editable(file)
            and os.stat(cached).st_ctime_ns < os.stat(file).st_ctime_ns + COARSEST_CLOCK
        ):
            raise FileNotFoundError(cached)

    def _guess(self, text: str, folder: str) -> None:
        """A string that may be a path, from the working directory or from the folder of its file."""
        if len(text) < _LONGEST_PATH and text.strip("./") and text.isprintable():
            may_appear = " " not in text and ("." in text or "/" in text) and len(self._noted) < _MOST_GUESSES
            for path in (os.path.join(start, os.path.expanduser(text)) for start in ("", folder)):
                if may_appear or os.path.exists(path):
                    self._note("named", path)

    def _note(self, how: str, path: str) -> None:
        if (
            getattr(self._busy, "is_set", False)
            or (entry := how + (path := os.path.abspath(path))) in self._noted
        ):
            return
        self._noted.add(entry)
        if (path + os.sep).startswith(self._ignored) or (how == "named" and not is_editable(path)):
            return
        self._busy.is_set = True  # Stamping opens files.
        try:
            reads = Reads()
            if how == "named":
                reads.add_named(path)
            else:
                reads.add([path])
            self._journal.write(json.dumps([self._owner, how, list(reads.trees), reads.files]) + "\n")
        finally:
            self._busy.is_set = False


def _is_users_module(file: object) -> bool:
    # The cheap test first: there are thousands of modules.
    return isinstance(file, str) and "-packages" not in file and os.path.isabs(file) and is_editable(file)


def _strings(constant: object) -> Iterator[str]:
    """The literals in some code, and in the functions that it defines."""
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple):
        for each in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _strings(each)


def _global_strings() -> Iterator[str]:
    """Those of the user's modules, such as `WEIGHTS = HERE.parent / "weights"`."""
    for module in list(sys.modules.values()):
        if _is_users_module((names := getattr(module, "__dict__", {})).get("__file__")):
            texts = (v for name, v in list(names.items()) if not name.startswith("__"))
            yield from (str(text) for text in texts if issubclass(type(text), str | PurePath))
