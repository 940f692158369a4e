"""Workers that report what their sides read, and keep a reference from one check to the next."""

import json
import os
import tempfile
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from xcheck.case.data import Case, Source
from xcheck.tape.protocol import Inputs
from xcheck.watching.memory import Memory
from xcheck.watching.stamps import Reads
from xcheck.workers.pool import PARENTS, Pool, Worker
from xcheck.workers.process import Process
from xcheck.workers.proxy import Proxy, TrainerProxy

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
        self._pool = pool
        self.reads = {PARENTS: Reads()}
        self.is_sound = True
        self._opened: list[int] = []
        self._kept: dict[object, _Kept] = {}
        self._kept_inputs: dict[Source, tuple[int, Inputs]] = {}
        self._journal = Path(pool.folder.name, uuid4().hex)
        self._journal.touch()

    def _prepare(self, process: Process, key: int) -> None:
        process.post("track", str(self._journal), key)
        if key != PARENTS:
            self._opened.append(key)
            self.reads[key] = Reads()
            for path in self._pool.paths:
                self.reads[key].add_named(path)

    def open(self, who: str, source: Source | tuple[str, str]) -> Proxy:
        case = self._pool.case
        assert case
        if not (who == "the reference" if isinstance(source, Source) else case.port):
            return super().open(who, source)
        identity = case.reference, source
        kept = self._kept.pop(identity, None)
        if kept is None or self.reads[kept.keys[0]].changed():
            key = self._open(who, source)
            self.reads.setdefault(key, Reads())  # Generated code reads nothing.
            kept = _Kept([key], Memory(partial(self._call, key)))
        self._kept[identity] = kept
        self._opened.append(kept.keys[0])
        kept.memory.is_bypassed |= case.path in self._pool.erratic
        kept.memory.restart()
        return Proxy(partial(kept.memory.call, 0), partial(self._kept_trainer, kept))

    def _kept_trainer(self, kept: _Kept, step: object) -> TrainerProxy:
        if not kept.keys[1:]:
            kept.keys.append(key := self._open_trainer(kept.keys[0], step))
            kept.memory.add(partial(self._call, key))
        return TrainerProxy(partial(kept.memory.call, 1))

    def _call(self, key: int, method: str, *args: Any) -> Any:
        if method == "export":
            staged = args[1]  # Its files are then moved one folder up.
            self._pool.exported |= {str(staged.parent), os.path.abspath(staged.parents[1] / staged.name)}
        return super()._call(key, method, *args)

    def inputs(self, source: Source) -> Inputs:
        """Kept too, since inputs that are drawn without a seed would make every answer new."""
        known = self._kept_inputs.pop(source, None)
        if known is None or self.reads[known[0]].changed():
            known = (key := next(self._keys)), self._inputs(key, source)
        self._kept_inputs[source] = known
        self._opened.append(known[0])
        return known[1]

    def clear(self, kept: Collection[int] = ()) -> None:
        self.is_sound = all(each.memory.is_sound for each in self._kept.values())
        fit = [
            (n, k) for n, k in self._kept.items() if k.memory.is_sound and not self._sides[k.keys[0]].failure
        ]
        self._kept = dict(fit[-_MOST_KEPT:])
        self._kept_inputs = dict(list(self._kept_inputs.items())[-2 * _MOST_KEPT :])
        super().clear([key for each in self._kept.values() for key in each.keys])

    def finish(self, written: set[str]) -> list[Reads]:
        """What the sides of the last check depend on. The files that they wrote are added to `written`."""
        lines = self._journal.read_text().split("\n")[:-1]  # A crash may cut the last short.
        self._journal.write_text("")
        for line in lines:
            owner, how, trees, stamps = json.loads(line)
            if how == "wrote":
                written.update(stamps)
                continue
            self.reads[owner].trees.update(trees)
            for file, stamp in stamps.items():
                self.reads[owner].files.setdefault(file, tuple(stamp))
        used = [self.reads[key] for key in {PARENTS, *self._opened}]
        kept = {
            *(each.keys[0] for each in self._kept.values()),
            *(key for key, _ in self._kept_inputs.values()),
        }
        self.reads, self._opened = {key: self.reads[key] for key in {PARENTS, *kept}}, []
        return used


@dataclass(frozen=True)
class Traces:
    """Of one check."""

    reads: list[Reads]
    written: set[str]
    is_sound: bool


class KeepingPool(Pool):
    def __init__(self, timeout: float, paths: Iterable[Path] = ()) -> None:
        """Every side is taken to read `paths`."""
        super().__init__(timeout)
        self.paths = list(map(os.path.abspath, paths))
        self.folder = tempfile.TemporaryDirectory(prefix="xcheck-")
        self.case: Case | None = None
        self.erratic: set[str] = set()
        """The cases whose reference does not repeat itself."""
        self.exported: set[str] = set()
        self._active: set[KeepingWorker] = set()

    def worker(self, frameworks: tuple[str, ...], device: str = "cpu", python: Path | None = None) -> Worker:
        worker = super().worker(frameworks, device, python)
        assert isinstance(worker, KeepingWorker)
        self._active.add(worker)
        return worker

    def _start(self, frameworks: tuple[str, ...], device: str, python: Path | None) -> Worker:
        return KeepingWorker(self, frameworks, device, self._timeout, python)

    def _keeping(self) -> Iterable[KeepingWorker]:
        return (w for w in self._workers.values() if isinstance(w, KeepingWorker) and not w.failure)

    def begin(self) -> None:
        for worker in self._keeping():
            if worker.reads[PARENTS].changed():  # An installed library.
                worker.close()

    def finish(self) -> Traces:
        workers, self._active = self._active, set()
        written: set[str] = set()
        reads = [each for worker in workers for each in worker.finish(written)]
        return Traces(reads, written, all(worker.is_sound for worker in workers))

    def accept(self, paths: Collection[str]) -> None:
        for worker in self._keeping():
            for reads in worker.reads.values():
                reads.accept(paths)

    def __exit__(self, *details: object) -> None:
        super().__exit__(*details)
        self.folder.cleanup()
