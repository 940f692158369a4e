"""A worker process, which `boot.py` starts or another one forks."""

import ctypes
import errno
import os
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xcheck.case.data import Source
from xcheck.errors import XcheckError
from xcheck.frameworks import adopt, runtime, versions
from xcheck.tape.frames import call_users, is_out_of_memory
from xcheck.tape.protocol import Inputs
from xcheck.workers import warming
from xcheck.workers.channel import Channel
from xcheck.workers.loading import executed, find
from xcheck.workers.opening import blaming, inputs_of, out_of_memory, side_of, trainer_of
from xcheck.workers.signs import Imports

if TYPE_CHECKING:
    from xcheck.watching.tracker import Tracker

_LIBC = ctypes.CDLL(None)


class Host:
    """One process: a parent that only imports and forks, or the home of one side, or of the specs' sides.

    Each public method is a request.
    """

    def __init__(self, channel: Channel, frameworks: list[str], device: str) -> None:
        self._channel, self._frameworks, self._device = channel, frameworks, device
        self._importing = f"importing {' and '.join(frameworks)}"
        self._sides: dict[int, tuple[Any, str]] = {}
        """Trainers too."""
        self._tracker: Tracker | None = None
        self._preloaded: set[str] = set()
        self._is_started = self._is_seeded = False
        self._lifeline = os.dup(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._die_with_xcheck()

    def _die_with_xcheck(self) -> None:
        """xcheck holds the other end of the lifeline, which closes however it ends."""

        def wait() -> None:
            os.read(self._lifeline, 1)
            shutil.rmtree(self._channel.folder, ignore_errors=True)
            os.killpg(0, signal.SIGKILL)

        threading.Thread(target=wait, daemon=True).start()

    def preload(self) -> None:
        with warming.uncollected(), blaming(self._importing):
            for name in (*self._frameworks, "numpy"):  # Any side may turn out to be NumPy's.
                warming.preload(name)
        self._preloaded = set(sys.modules)

    def start(self) -> None:
        """This may take a GPU, so the first parent never does it."""
        if not self._is_started:
            with warming.uncollected(), blaming(self._importing):
                for name in self._frameworks:
                    runtime(name).start(self._device)
            self._is_started = True

    def ready(self) -> None:
        """Answered once all earlier requests are."""

    def missing(self, imports: Imports) -> Imports:
        return warming.missing(imports)

    def import_all(self, imports: Imports) -> None:
        with self._running("a library"):
            self._is_seeded |= not warming.import_all(imports)

    def imported(self, modules: Collection[str]) -> list[str]:
        return [module for module in modules if module in sys.modules]

    def hides(self, folders: list[Path]) -> bool:
        """Whether a library has imported a module whose name is also that of one in these folders."""
        return bool(self.imported(warming.modules_in(folders) - self._preloaded))

    def can_fork(self) -> bool:
        return not self._is_seeded and not warming.has_other_threads(own=2)  # This one and the lifeline's.

    def fork(self, log: str) -> int:
        """The child's connection follows the request. Each process answers on its own connection."""
        connection = Connection(recv_handle(self._channel.connection))
        os.set_inheritable(connection.fileno(), False)
        sys.stdout.flush()
        if child := os.fork():
            os.setpgid(child, child)
            connection.close()
            return child
        os.setpgid(0, 0)
        self._channel.connection.close()
        self._channel.connection = connection
        self._die_with_xcheck()
        with open(log, "ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        warming.reseed()
        return 0

    def wait(self, child: int) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def track(self, journal: str, owner: int) -> None:
        """From now on, note the files that this process reads."""
        from xcheck.watching.tracker import Tracker

        self._tracker = self._tracker or Tracker(journal)
        self._tracker.own(owner)

    @contextmanager
    def _running(self, who: str, source: object = None) -> Iterator[None]:
        reading: AbstractContextManager[None] = (
            self._tracker.reading(source) if self._tracker else nullcontext()
        )
        with reading, blaming(who):
            yield

    def open(self, key: int, who: str, source: Source | tuple[str, str]) -> None:
        """`source` may be generated code, as a file name and a text that defines `build`."""
        first = self._frameworks[0]
        with self._running(who, source), ExitStack() as watches:
            for name in self._frameworks:
                watches.enter_context(runtime(name).watch())
            if not isinstance(source, Source):
                side = side_of(executed(*source).build)
            elif source.name is None and source.file:
                side = runtime(first).side(runtime(first).load(source.file))
            else:
                side = side_of(find(source))
        self._sides[key] = side, who

    def train(self, key: int, side_key: int, step: Source | str | tuple[str, str]) -> None:
        """`step` may be generated code that defines `make_step`."""
        side, who = self._sides[side_key]
        with self._running(who, step):
            found = find(step) if isinstance(step, Source) else step
            make_step = executed(*step).make_step if isinstance(step, tuple) else found
            self._sides[key] = trainer_of(side, make_step), who

    def inputs(self, source: Source) -> Inputs:
        with self._running("the inputs", source):
            found = find(source)
            given = call_users(found) if callable(found) else found
            if isinstance(given, Mapping):
                return inputs_of(**given)
            return inputs_of(*given) if isinstance(given, tuple | list) else inputs_of(given)

    def call(self, key: int, method: str, *args: Any) -> Any:
        side, who = self._sides[key]
        if method == "replay":
            return side.replay(*args)
        if method == "versions":
            return versions(*args)
        with self._running(who):
            return getattr(side, method)(*args)

    def clear(self, kept: Collection[int]) -> None:
        self._sides = {key: entry for key, entry in self._sides.items() if key in kept}


def serve(descriptor: int, folder: str, device: str, frameworks: list[str], adapters: dict[str, str]) -> None:
    adopt(adapters)
    os.set_inheritable(descriptor, False)
    channel = Channel(Connection(descriptor), folder)
    host = Host(channel, frameworks, device)
    while True:
        try:
            method, args = channel.receive()
            _answer(channel, host, method, args)
        except (EOFError, ConnectionError):
            threading.Event().wait()  # The lifeline cleans up.
        except (MemoryError, OSError) as error:
            if is_out_of_memory(error):  # Half a message may be lost, so only the exit status can say it.
                os._exit(errno.ENOMEM)
            raise
        is_brief = method not in ("open", "train", "call") or args[1] in ("replay", "turn")
        if not is_brief and hasattr(_LIBC, "malloc_trim"):
            _LIBC.malloc_trim(0)  # Loading and optimising a model frees several times its size.


def _answer(channel: Channel, host: Host, method: str, args: tuple[Any, ...]) -> None:
    try:
        channel.send((getattr(host, method)(*args), None))
    except XcheckError as error:
        channel.send((None, error))
    except Exception as error:
        internal = XcheckError(f"internal error in a worker\n{traceback.format_exc()}")
        channel.send((None, out_of_memory("a worker", error) if is_out_of_memory(error) else internal))
