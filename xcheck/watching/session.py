"""Checking cases again, each when a file has changed that it depends on."""

import linecache
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from xcheck.batch import Checker, Loader, Loaders, check_one, show, summarise
from xcheck.case.data import Case
from xcheck.case.document import read_document
from xcheck.case.item import Item
from xcheck.errors import XcheckError
from xcheck.report.data import Report
from xcheck.report.paths import shortened
from xcheck.report.terminal import plain
from xcheck.watching.keeping import KeepingPool
from xcheck.watching.stamps import Reads, files_below, is_data, stamp

_MOST_ATTEMPTS = 3
_SAVE = 0.02
_SOURCES = (".py", ".yaml", ".yml")


@dataclass
class _Result:
    report: Report
    reads: list[Reads]


class Session:
    def __init__(
        self, pool: KeepingPool, loaders: Callable[[], Loaders], checker: Checker, outputs: set[str]
    ) -> None:
        """`outputs` are the real paths of the files that xcheck writes."""
        self._pool, self._loaders, self._checker = pool, loaders, checker
        self._results: dict[str, _Result] = {}
        self._outputs = outputs
        self._rewritten: set[str] = set()
        """Files that compiled code writes during each check. Only a change between checks counts."""

    def reports(self) -> list[Report]:
        return [result.report for result in self._results.values()]

    def changed(self) -> set[str]:
        cases = {path for path, _ in self._loaders()} ^ self._results.keys()
        return cases.union(*map(self._changed, self._results.values()))

    def folders(self) -> set[str]:
        """Those in which a change may matter. Folders, since an editor may replace a file."""
        every = [reads for result in self._results.values() for reads in result.reads]
        places = {os.path.dirname(file) for reads in every for file in reads.files}
        return set(filter(os.path.isdir, places.union(*(reads.trees for reads in every))))

    def _changed(self, result: _Result) -> set[str]:
        changed = {path for reads in result.reads for path in reads.changed()}
        exported = tuple(self._pool.exported)
        own = {f for f in changed if os.path.realpath(f) in self._outputs or _is_under(f, exported)}
        self._accept(own)
        return changed - own

    def _accept(self, paths: set[str]) -> None:
        self._pool.accept(paths)
        for result in self._results.values():
            for reads in result.reads:
                reads.accept(paths)

    def refresh(self) -> None:
        """Check and print each case that is new or affected."""
        loaders, shown = dict(self._loaders()), 0
        for path, load in loaders.items():
            if path not in self._results or self._changed(self._results[path]):
                show(self._settled(path, load), is_first=not shown)
                shown += 1
        self._results = {path: self._results[path] for path in loaders}
        summarise(self.reports())

    def _settled(self, path: str, load: Loader) -> Report:
        """A check during which a file changed is made again, and never shown."""
        restless: Counter[str] = Counter()
        while True:
            result = self._check(path, load)
            changed = self._changed(result) - self._rewritten
            restless = Counter({file: restless[file] + 1 for file in changed if not file.endswith(_SOURCES)})
            for file in (file for file, count in restless.items() if count == _MOST_ATTEMPTS):
                self._rewritten.add(file)
                say(f"note: {shortened(file)} changes during every check, and is taken to be written by it")
            self._accept(self._rewritten)
            if not (stale := self._changed(result)):
                return result.report
            say(f"{shortened(min(stale))} changed during the check; checking again")
            # A file that keeps still for long between checks, and never during one, is the check's.
            await_quiet(changed, 1.0 if 2 in restless.values() else _SAVE)

    def _check(self, path: str, load: Loader) -> _Result:
        pool, last, named = self._pool, self._results.get(path), _named_by(path)
        # What may mend an error: anything nearby, and whatever the case needed before.
        nearby = Reads(trees={folder := os.path.dirname(os.path.abspath(path or "case"))})
        nearby.add(file for file in files_below(folder) if file.endswith(_SOURCES) or is_data(file))
        nearby.add(file for reads in (last.reads if last else ()) for file in reads.files)

        def announcing(path: str) -> Case:
            pool.case = load(path)
            return pool.case

        while True:
            linecache.clearcache()
            pool.begin()
            report = check_one(path, announcing, self._checker, pool)
            traces = pool.finish()
            if traces.is_sound:
                break
            pool.erratic.add(path)
        self._results[path] = _Result(report, [named, *traces.reads, *([nearby] if report.error else [])])
        self._accept(traces.written)
        return self._results[path]


def _named_by(path: str) -> Reads:
    """The case file and every file that it names, be it there or not. `compare` has only its arguments."""
    reads, texts = Reads(), [word.rpartition("=")[2] for word in sys.argv[1:]]
    if path:
        reads.add([os.path.abspath(path)])
        try:
            texts = list(_texts(read_document(path)))
        except XcheckError:
            texts = []
    folder = Path(path).parent.resolve()
    names = (name.strip() for text in texts for name in (text, text.rpartition(":")[0]))
    reads.add(os.path.join(folder, os.path.expanduser(name)) for name in names if "." in name or "/" in name)
    return reads


def _texts(item: Item) -> Iterator[str]:
    if isinstance(item.value, str):
        yield item.value
    elif isinstance(item.value, dict | list):
        for child in item.value.values() if isinstance(item.value, dict) else item.value:
            yield from _texts(child)


def _is_under(file: str, names: tuple[str, ...]) -> bool:
    """A checkpoint may be several files that start with its name."""
    return file.startswith(names) and not file.endswith(_SOURCES)


def await_quiet(paths: Iterable[str], seconds: float = _SAVE) -> None:
    """A save may take several writes."""
    paths, before = list(paths), None
    while before != (before := [stamp(path)[:4] for path in paths]):
        time.sleep(seconds)


def say(words: str) -> None:
    print(plain(words), file=sys.stderr, flush=True)
