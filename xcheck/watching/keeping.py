"""Workers that report what their sides read, and keep a reference from one check to the next."""

import json
import os
import tempfile
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from xcheck.case.data import Case, Source
from xcheck.errors import XcheckError
from xcheck.tape.protocol import Inputs
from xcheck.watching.memory import Memory
from xcheck.watching.patches import patches_library
from xcheck.watching.stamps import Reads
from xcheck.watching.tracker import PROCESS
from xcheck.workers.pool import Pool, Worker
from xcheck.workers.proxy import Proxy, TrainerProxy
from xcheck.workers.scopes import is_editable

_MOST_KEPT = 4
"""References in one worker."""


@dataclass
class _Kept:
    keys: list[int]
    """The side's, then its trainer's."""
    memory: Memory


class KeepingWorker(Worker):
    def __init__(self, pool: "KeepingPool", *args: Any) -> None:
        super().__init__(*args)
        self._pool, self.holds_all = pool, pool.holds_all
        self.reads = {PROCESS: Reads()}
        self.checks, self.is_sound, self.has_raised = 0, True, False
        self._opened: list[int] = []
        self._kept: dict[object, _Kept] = {}
        self._inputs: dict[Source, tuple[int, Inputs]] = {}
        self._journal = Path(pool.folder.name, uuid4().hex)
        self._journal.touch()
        self._post("track", str(self._journal), self.holds_all)

    def ask(self, method: str, *args: Any) -> Any:
        try:
            return super().ask(method, *args)
        except XcheckError:
            self.has_raised = True
            raise

    def open(self, who: str, source: Source | tuple[str, str]) -> Proxy:
        case = self._pool.case
        assert case
        if not (who == "the reference" if isinstance(source, Source) else case.port):
            key = self._open(who, source)
            return Proxy(partial(self._call, key), partial(self._train, key))
        identity = case.reference, source
        kept = self._kept.pop(identity, None)
        if kept is None or self.reads[kept.keys[0]].changed():
            key = self._open(who, source)
            kept = _Kept([key], Memory(partial(self._call, key)))
        self._kept[identity] = kept
        self._opened.append(kept.keys[0])
        kept.memory.is_bypassed |= case.path in self._pool.erratic
        kept.memory.restart()
        return Proxy(partial(kept.memory.call, 0), partial(self._kept_trainer, kept))

    def _kept_trainer(self, kept: _Kept, step: object) -> TrainerProxy:
        if not kept.keys[1:]:
            self.ask("train", key := next(self._keys), kept.keys[0], step)
            kept.keys.append(key)
            kept.memory.add(partial(self._call, key))
        return TrainerProxy(partial(kept.memory.call, 1))

    def _open(self, who: str, source: object) -> int:
        self._opened.append(key := next(self._keys))
        self.reads[key] = Reads()
        self.ask("open", key, who, source)
        return key

    def _call(self, key: int, method: str, *args: Any) -> Any:
        if method == "export":
            staged = args[1]  # Its files are then moved one folder up.
            self._pool.exported |= {str(staged.parent), os.path.abspath(staged.parents[1] / staged.name)}
        return self.ask("call", key, method, *args)

    def inputs(self, source: Source) -> Inputs:
        """Kept too, since inputs that are drawn without a seed would make every answer new."""
        known = self._inputs.pop(source, None)
        if known is None or self.reads[known[0]].changed():
            self._opened.append(key := next(self._keys))
            self.reads[key] = Reads()
            known = key, self.ask("inputs", key, source)
        self._inputs[source] = known
        self._opened.append(known[0])
        return known[1]

    def clear(self, kept: Collection[int] = ()) -> None:
        self.is_sound = all(each.memory.is_sound for each in self._kept.values())
        self._kept = dict([item for item in self._kept.items() if item[1].memory.is_sound][-_MOST_KEPT:])
        self._inputs = dict(list(self._inputs.items())[-2 * _MOST_KEPT :])
        super().clear([key for each in self._kept.values() for key in each.keys])

    def finish(self, wrote: Callable[[str], None]) -> list[Reads]:
        """What the sides of the last check depend on."""
        lines = self._journal.read_text().split("\n")[:-1]  # A crash may cut the last short.
        self._journal.write_text("")
        for line in lines:
            owner, how, path, stamps = json.loads(line)
            reads = self.reads[owner]
            if how == "wrote":
                wrote(path)
                continue
            reads.trees.update([path] if how == "tree" else [])
            for file, stamp in stamps.items():
                reads.files.setdefault(file, tuple(stamp))
        used = [self.reads[key] for key in {PROCESS, *self._opened}]
        kept = {*(each.keys[0] for each in self._kept.values()), *(key for key, _ in self._inputs.values())}
        self.reads = {key: self.reads[key] for key in {PROCESS, *kept}}
        self._opened, self.checks, self.has_raised = [], self.checks + 1, False
        return used


@dataclass(frozen=True)
class Traces:
    """Of one check."""

    reads: list[Reads]
    written: set[str]
    is_sound: bool
    suspects: list[KeepingWorker]
    """The workers in which the user's code raised, perhaps only because it was imported twice."""


class KeepingPool(Pool):
    def __init__(self, timeout: float) -> None:
        super().__init__(timeout)
        self.folder = tempfile.TemporaryDirectory(prefix="xcheck-")
        self.case: Case | None = None
        self.holds_all = True
        """Without it, a worker imports an editable package only once, and so serves only one check."""
        self.erratic: set[str] = set()
        """The cases whose reference does not repeat itself."""
        self.exported: set[str] = set()
        self._active: dict[KeepingWorker, tuple[Any, ...]] = {}
        self._last: dict[KeepingWorker, tuple[Any, ...]] = {}

    def worker(self, frameworks: tuple[str, ...], device: str = "cpu", python: Path | None = None) -> Worker:
        worker = super().worker(frameworks, device, python)
        assert isinstance(worker, KeepingWorker)
        self._active[worker] = frameworks, device, python
        return worker

    def _start(self, frameworks: tuple[str, ...], device: str, python: Path | None) -> Worker:
        return KeepingWorker(self, frameworks, device, self._timeout, python)

    def _keeping(self) -> Iterable[KeepingWorker]:
        return (w for w in self._workers.values() if isinstance(w, KeepingWorker) and not w.failure)

    def begin(self) -> None:
        for worker in self._keeping():
            if worker.reads[PROCESS].changed():
                worker.retire()

    def finish(self) -> Traces:
        self._last, self._active = self._active, {}
        written: set[str] = set()
        reads, suspects = [], [worker for worker in self._last if worker.has_raised and worker.holds_all]
        for worker in self._last:
            reads += (own := worker.finish(written.add))
            code = {f for r in own for f, s in r.files.items() if s and f.endswith(".py") and is_editable(f)}
            names = {part for file in code for part in Path(file).with_suffix("").parts[-3:]}
            if not worker.holds_all or any(patches_library(file, names) for file in code):
                worker.retire()
        return Traces(reads, written, all(worker.is_sound for worker in self._last), suspects)

    def warm_up(self) -> None:
        """Replace the workers that the last check has lost, while the user edits."""
        for worker, settings in self._last.items():
            if worker.failure and not worker.is_starting:
                super().worker(*settings)

    def accept(self, paths: Collection[str]) -> None:
        for worker in self._keeping():
            for reads in worker.reads.values():
                reads.accept(paths)

    def __exit__(self, *details: object) -> None:
        super().__exit__(*details)
        self.folder.cleanup()
