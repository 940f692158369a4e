"""xcheck's end of one worker process: asking it, and ending it."""

import errno
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, cast
from uuid import uuid4

from xcheck.errors import XcheckError
from xcheck.frameworks import package_folders, targets
from xcheck.workers.channel import Channel
from xcheck.workers.opening import out_of_memory

_LOG_TAIL = 12
_BOOT = Path(__file__).with_name("boot.py")
_INTERPRETER = "help: `python` is the interpreter of an environment, such as old-env/bin/python"


@dataclass(frozen=True)
class Settings:
    frameworks: tuple[str, ...]
    device: str
    python: Path | None
    timeout: float
    folder: str
    """For temporary files."""


class Process:
    """It leads a process group, so that `close` also ends whatever the user's code has started."""

    def __init__(self, settings: Settings, parent: "Process | None" = None) -> None:
        """A fork of `parent`, or else a new interpreter, whose imports go on in the background."""
        self.failure: XcheckError | None = None
        self.parent, self.children = parent, set[Process]()
        self._settings, self._name = settings, f"the {' and '.join(settings.frameworks)} worker"
        self._log = Path(settings.folder, f"output-{uuid4().hex}")
        self._lock, self._unanswered = threading.Lock(), 0
        self._status: int | None = None
        ours, theirs = Pipe()
        self._channel = Channel(ours, settings.folder)
        with theirs:
            if parent:
                self._unanswered += 1
                self._pid: int = parent.ask("fork", str(self._log), enclosed=theirs)
                parent.children.add(self)
            else:
                self.post("preload")
                self._popen = self._spawn(theirs.fileno())
                self._pid = self._popen.pid

    def _spawn(self, descriptor: int) -> "subprocess.Popen[bytes]":
        python, folder = self._settings.python, self._settings.folder
        given = {name: getattr(self._settings, name) for name in ("folder", "device", "frameworks")}
        given |= {"descriptor": descriptor, "packages": package_folders(), "adapters": targets()}
        try:
            with self._log.open("wb") as log:
                return subprocess.Popen(
                    [python or sys.executable, _BOOT, json.dumps(given)],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    pass_fds=[descriptor],
                    # Threads that spin while they wait would take the cores from the other workers.
                    env={"OMP_WAIT_POLICY": "PASSIVE", **os.environ, "TMPDIR": folder},
                    start_new_session=True,
                )
        except OSError as error:
            raise XcheckError(f"{python} cannot be run: {error.strerror}\n{_INTERPRETER}") from None

    @cached_property
    def can_fork(self) -> bool:
        return cast(bool, self.ask("can_fork"))

    def post(self, method: str, *args: Any) -> None:
        """A part of the start, whose answer the first `ask` waits for."""
        with suppress(ConnectionError):  # That `ask` reports the crash.
            self._channel.send((method, args))
        self._unanswered += 1

    def ask(self, method: str, *args: Any, enclosed: Connection | None = None) -> Any:
        with self._lock:
            if self.failure:
                raise self.failure
            try:
                while self._unanswered:
                    if error := self._answer()[1]:
                        python = self._settings.python
                        raise self._fail(XcheckError(f"in {python}: {error}") if python else error)
                    self._unanswered -= 1
                self._channel.send((method, args))
                if enclosed:
                    send_handle(self._channel.connection, enclosed.fileno(), self._pid)
                result, error = self._answer()
            except (EOFError, ConnectionError):
                raise self._fail(self.failure or self._crash()) from None
            except BaseException:
                self.kill()  # The answer that is still to come would be taken for the next one's.
                raise
        if error:
            raise error
        return result

    def kill(self) -> None:
        """Returns at once. `close` must follow."""
        self.failure = self.failure or XcheckError(f"{self._name} was ended")
        if self._status is None:  # Once it has been waited for, its id may be another's.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)

    def close(self) -> None:
        for child in list(self.children):
            child.close()
        self.kill()
        self._wait()
        if self.parent:
            self.parent.children.discard(self)
        elif self._popen.stdin:
            self._popen.stdin.close()
        self._log.unlink(missing_ok=True)

    def _wait(self) -> int:
        if self._status is None and not self.parent:
            self._status = self._popen.wait()
        elif self._status is None and self.parent:
            self._status = -signal.SIGKILL  # If the parent is gone, and cannot tell.
            with suppress(XcheckError):
                self._status = self.parent.ask("wait", self._pid)
        return cast(int, self._status)

    def _answer(self) -> tuple[Any, XcheckError | None]:
        if not self._channel.connection.poll(timeout := self._settings.timeout):
            hung = f"{self._name} gave no answer in {timeout:g} s and was stopped"
            raise self._fail(XcheckError(f"{hung}\nhelp: if the model is that slow, raise --timeout"))
        return cast(tuple[Any, XcheckError | None], self._channel.receive())

    def _crash(self) -> XcheckError:
        status = self._wait()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)  # What it has started.
        if status == errno.ENOMEM:
            return out_of_memory(self._name)
        if status == -signal.SIGKILL:
            return out_of_memory(f"{self._name} was killed, most likely because the machine")
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        output = self._log.read_text(errors="replace") if self._log.exists() else ""
        last_words = output.splitlines()[-_LOG_TAIL:]
        if (python := self._settings.python) and self._unanswered:
            words = "\n  ".join([f"{python} did not start as a worker ({how})", *last_words])
            return XcheckError(f"{words}\n{_INTERPRETER}")
        return XcheckError("\n  ".join([f"{self._name} crashed ({how})", *last_words]))

    def _fail(self, error: XcheckError) -> XcheckError:
        self.failure = error
        self.kill()
        return error
