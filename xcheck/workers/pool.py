"""Workers: a process for each side of the user's code, forked from a parent that has done its imports."""

import itertools
import tempfile
import threading
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

from xcheck.case.data import Source
from xcheck.errors import Raised, XcheckError
from xcheck.frameworks import adapters, require
from xcheck.tape.protocol import Inputs
from xcheck.workers.loading import folders_of
from xcheck.workers.process import Process, Settings
from xcheck.workers.proxy import Proxy, TrainerProxy
from xcheck.workers.signs import Imports, leading_imports

TIMEOUT = 600.0
PARENTS = -1
"""The key of what the parents have loaded, beside those of the sides."""
_MOST_PARENTS = 6


class Worker:
    """The processes of one framework and environment, with a temporary folder; `close` removes them all.

    The root imports the framework and runs nothing. A side whose file begins by importing other installed
    libraries is forked from a child of the root that has run just those statements:

        root: torch ─┬─ a side
                     ├─ the sides of all specs, which are xcheck's own code
                     └─ `from timm import create_model` ─┬─ a side that begins so
                                                         └─ another
    """

    def __init__(self, frameworks: tuple[str, ...], device: str, timeout: float, python: Path | None) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="xcheck-", ignore_cleanup_errors=True)
        self._settings = Settings(frameworks, device, python, timeout, self._folder.name)
        try:
            self._root = Process(self._settings)
        except XcheckError:
            self._folder.cleanup()
            raise
        self._lock, self._keys = threading.Lock(), itertools.count()
        self._sides: dict[int, Process] = {}
        self._specs: Process | None = None
        self._parents: dict[tuple[Process, Imports], Process] = {}
        """By their own parent and what they add to it; the last used comes last."""
        self._slow: set[str] = set()
        """Those of the adapters' `slow_imports` that some side has needed."""

    @property
    def failure(self) -> XcheckError | None:
        return self._root.failure

    def ready(self) -> None:
        """Raises if the framework cannot be started."""
        self._place(next(self._keys), None).ask("ready")

    def open(self, who: str, source: Source | tuple[str, str]) -> Proxy:
        key = self._open(who, source)
        return Proxy(partial(self._call, key), partial(self._train, key))

    def _open(self, who: str, source: Source | tuple[str, str]) -> int:
        key = next(self._keys)
        self._place(key, source).ask("open", key, who, source)
        return key

    def _train(self, side: int, step: object) -> TrainerProxy:
        return TrainerProxy(partial(self._call, self._open_trainer(side, step)))

    def _open_trainer(self, side: int, step: object) -> int:
        key = next(self._keys)
        self._sides[key] = self._sides[side]
        self._sides[key].ask("train", key, side, step)
        return key

    def _call(self, key: int, method: str, *args: Any) -> Any:
        return self._sides[key].ask("call", key, method, *args)

    def inputs(self, source: Source) -> Inputs:
        return self._inputs(next(self._keys), source)

    def _inputs(self, key: int, source: Source) -> Inputs:
        process = self._place(key, source)
        try:
            return cast(Inputs, process.ask("inputs", source))
        finally:
            self._dismiss(process)

    def _place(self, key: int, source: Source | tuple[str, str] | None) -> Process:
        with self._lock:
            if isinstance(source, tuple):
                if not self._specs or self._specs.failure:
                    self._specs = self._child(self._root)
                process = self._specs
            else:
                process = self._process_for(source)
                self._prepare(process, key)
            self._sides[key] = process
            return process

    def _prepare(self, process: Process, key: int) -> None:
        """Before a process runs anything of the user's."""

    def _child(self, parent: Process) -> Process:
        """A new interpreter stands in for a fork that is not safe."""
        child = Process(self._settings, parent if parent.can_fork else None)
        child.post("start")
        return child

    def _process_for(self, source: Source | None) -> Process:
        """A library may take the GPU as it is imported, so for `cuda` each side imports its own."""
        parent = self._root
        if not (source and source.name and self._settings.device == "cpu" and parent.can_fork):
            return self._child(parent)
        own = leading_imports(source)
        packages = {module.partition(".")[0] for module, _ in own}.union(self._settings.frameworks)
        slow = tuple((module, ()) for module in sorted(self._slow) if module.partition(".")[0] in packages)
        known = self._parents.get((parent, parent.ask("missing", own)))
        if known and not known.failure and not known.ask("missing", slow):
            slow = ()  # Its own imports have brought them.
        for imports in filter(None, (slow, own)):
            if not (imports := parent.ask("missing", imports)):
                continue
            warm = self._warmed(parent, imports)
            if warm.failure or warm.ask("hides", folders_of(source)):
                break
            if not warm.can_fork:  # It has done what this side would do first, and so serves once.
                return self._parents.pop((parent, imports))
            parent = warm
        return self._child(parent)

    def _warmed(self, parent: Process, imports: Imports) -> Process:
        warm = self._parents.pop((parent, imports), None)
        if warm and not warm.failure:
            self._parents[parent, imports] = warm
            return warm
        warm = self._parents[parent, imports] = self._child(parent)
        self._prepare(warm, PARENTS)
        try:
            warm.ask("import_all", imports)
        except Raised:  # The side will raise it again, at the user's own line.
            warm.close()
        return warm

    def _dismiss(self, process: Process) -> None:
        slow = [module for adapter in adapters().values() for module in adapter.slow_imports]
        with suppress(XcheckError):
            self._slow.update(process.ask("imported", slow))
        process.kill()

    def clear(self, kept: Collection[int] = ()) -> None:
        """End every side but those with these keys."""
        sides, self._sides = self._sides, {key: self._sides[key] for key in kept}
        needed = {self._specs, *self._sides.values()}
        for process in set(sides.values()) - needed:
            self._dismiss(process)
        if self._specs in sides.values() and self._specs:
            with suppress(XcheckError):
                self._specs.ask("clear", kept)
        for key in list(self._parents)[:-_MOST_PARENTS]:
            if not self._parents[key].children:
                self._parents.pop(key).close()
        for process in {*sides.values(), *self._parents.values()}:
            if process.failure:
                process.close()

    def close(self) -> None:
        ends = [*self._sides.values(), *filter(None, [self._specs])]
        for process in ends:
            process.kill()
        for process in (*ends, self._root):
            process.close()
        self._folder.cleanup()


class Pool:
    """One worker for each framework and environment, started on first use and replaced if it dies."""

    def __init__(self, timeout: float = TIMEOUT) -> None:
        self._timeout = timeout
        self._workers: dict[object, Worker] = {}
        self._used: set[Worker] = set()
        self._lock = threading.Lock()

    def worker(self, frameworks: tuple[str, ...], device: str = "cpu", python: Path | None = None) -> Worker:
        """Returns at once; the imports go on in the background."""
        frameworks = frameworks or ("numpy",)
        key = frameworks, device, python
        with self._lock:
            if key not in self._workers or self._workers[key].failure:
                for name in () if python else frameworks:
                    require(name)
                if key in self._workers:
                    self._workers[key].close()
                self._workers[key] = self._start(frameworks, device, python)
            self._used.add(self._workers[key])
            return self._workers[key]

    def _start(self, frameworks: tuple[str, ...], device: str, python: Path | None) -> Worker:
        return Worker(frameworks, device, self._timeout, python)

    def clear(self) -> None:
        """End the last case's sides."""
        while self._used:
            self._used.pop().clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers.values():
            worker.close()
