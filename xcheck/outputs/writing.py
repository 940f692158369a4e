"""Writing a file whole or not at all, and never over something that the user would miss."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from xcheck.errors import XcheckError
from xcheck.outputs.kinds import Kind, content_of


@dataclass(frozen=True)
class Output:
    path: Path
    kind: Kind
    force: bool = False
    reads: Callable[[], Iterable[Path]] = tuple
    """The files that the case reads."""

    def require(self, suffixes: Iterable[str] = ("",)) -> None:
        """Raises `XcheckError` unless the path, with each of the suffixes appended, may be written."""
        for file in (Path(f"{self.path}{suffix}") for suffix in suffixes):
            with _writing(file):
                if _stream(file) is not None:
                    if self.kind.is_checkpoint:
                        raise XcheckError(f"{str(file)!r} is a stream, and a checkpoint needs a file")
                    continue
                if not (folder := _target(file).parent).is_dir():
                    raise XcheckError(f"the folder of {str(file)!r} does not exist")
                if not all(os.access(each, os.W_OK) for each in (folder, file) if each.exists()):
                    raise XcheckError(f"cannot write {str(file)!r}: it or its folder is read-only")
                if file.is_file():
                    self.require_replaceable(file)
                elif file.exists():
                    raise XcheckError(f"{str(file)!r} is not a regular file\nhelp: choose another name")

    def require_replaceable(self, file: Path) -> None:
        """For a regular file that exists."""
        is_empty = not file.stat().st_size
        if not is_empty:
            with content_of(file) as content:
                is_own = self.kind.recognises(content)
            if is_own and not self.kind.is_checkpoint:
                return
        from xcheck.outputs.reads import mentions

        reads, other = [each for each in self.reads() if each.exists()], "help: choose another name"
        if any(map(file.samefile, reads)):
            raise XcheckError(f"{str(file)!r} is never replaced, since the case reads it\n{other}")
        if is_empty or is_own:
            return
        if not self.force:
            raise XcheckError(
                f"{str(file)!r} exists, and is no earlier {self.kind.noun} of xcheck's\n"
                f"{other}, delete the file, or give --force (`force=True` to `xcheck.compare`)"
            )
        names = {self.path.name, file.name, _target(file).name}
        if reader := next((each for each in reads for name in names if mentions(each, name)), None):
            raise XcheckError(f"{str(file)!r} is never replaced, since {reader.name} names it\n{other}")

    def write(self, text: str) -> None:
        self.require()  # Again, since a check takes time, and `--watch` goes on for hours.
        with _writing(self.path):
            if (stream := _stream(self.path)) is not None:
                with open(stream, "wb", closefd=not isinstance(stream, int)) as opened:
                    opened.write(text.encode())
                return
            with _replacing(self.path) as new:
                new.write_bytes(text.encode())

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A path of the same name in a new folder. The files left there are moved up, unless it raises."""
        with _writing(self.path), _folder_beside(self.path.absolute()) as folder:
            yield folder / self.path.name
            written = {file.name.removeprefix(self.path.name): file for file in sorted(folder.iterdir())}
            self.require(written)
            for suffix, file in written.items():
                with _replacing(Path(f"{self.path}{suffix}")) as new:
                    shutil.move(file, new)


def _target(file: Path) -> Path:
    """A symbolic link stays, and what it points at is replaced."""
    return Path(os.path.realpath(file))


def _stream(file: Path) -> int | Path | None:
    """What to open, if the file is a pipe, a device, or where xcheck's own printing goes."""
    if not file.exists():
        return None
    for descriptor in (1, 2):
        with suppress(OSError):  # It may be closed.
            if os.path.samestat(file.stat(), os.fstat(descriptor)):
                return descriptor
    return file if file.is_fifo() or file.is_char_device() else None


@contextmanager
def _replacing(file: Path) -> Iterator[Path]:
    """What is written to the yielded path takes the file's place in one step, with its permissions."""
    target = _target(file)
    with _folder_beside(target) as folder:
        yield (new := folder / target.name)
        with new.open("rb") as stream:
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, new)
        new.replace(target)


@contextmanager
def _folder_beside(file: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=".xcheck-", dir=file.parent) as folder:
        yield Path(folder)


@contextmanager
def _writing(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise XcheckError(f"cannot write {str(file)!r}: {error.strerror}") from None
