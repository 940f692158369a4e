"""A baseline's two files. The JSON names its tensors by their digest, so replacing it replaces both."""

import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.numpy

from xcheck.baselines.data import Baseline
from xcheck.baselines.encoding import FORMAT, Reader, Writer
from xcheck.errors import XcheckError

_WIDTH = 100
_PARTIAL = "xcheck-partial"
_TENSORS = r"\.[0-9a-f]{12}\.safetensors"
_RESTORE = "help: restore it from version control, or record it again on purpose"


class Exists(XcheckError):
    def __init__(self, file: Path) -> None:
        super().__init__(f"the baseline {file} exists already\nhelp: give --update to replace it")


def write(file: Path, baseline: Baseline, folder: Path, *, update: bool) -> int:
    """Returns the number of bytes. `folder` is the case's."""
    writer = Writer(folder)
    document = writer.baseline(baseline)
    tensors = safetensors.numpy.save(writer.arrays)
    document["tensors"] = {"bytes": len(tensors), "sha256": hashlib.sha256(tensors).hexdigest()}
    text = (_laid_out(json.loads(json.dumps(document | {"checksum": _checksum(document)}))) + "\n").encode()
    own = re.compile(rf"{re.escape(file.stem)}({_TENSORS}|\.{_PARTIAL})")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with _locked(file.parent, fcntl.LOCK_EX) as directory:
            if file.exists() and not update:
                raise Exists(file)
            beside = _tensors_of(file, document)
            is_new = not beside.exists()
            try:
                for target, content in ((beside, tensors), (file, text)):
                    _replace(target, content, file.with_suffix(f".{_PARTIAL}"))
                    os.fsync(directory)
            except OSError:
                if is_new and not (file.is_file() and file.read_bytes() == text):
                    beside.unlink(missing_ok=True)
                raise
            for stale in file.parent.iterdir():
                if stale != beside and own.fullmatch(stale.name):
                    stale.unlink()
    except OSError as error:
        raise XcheckError(f"the baseline {file} cannot be written: {error.strerror}") from None
    return len(tensors) + len(text)


def read(file: Path, folder: Path) -> Baseline:
    try:
        with _locked(file.parent, fcntl.LOCK_SH):
            document = read_document(file)
            beside = _tensors_of(file, document)
            if not beside.exists():
                raise XcheckError(
                    f"the tensors of the baseline {file} are missing: {beside.name}\n{_RESTORE}"
                )
            tensors = beside.read_bytes()
        stated = document["tensors"]
        if len(tensors) < stated["bytes"]:
            raise XcheckError(f"{beside} is truncated: {len(tensors)} of {stated['bytes']} bytes\n{_RESTORE}")
        if hashlib.sha256(tensors).hexdigest() != stated["sha256"]:
            raise XcheckError(f"{beside} was edited or is corrupt: its checksum does not match\n{_RESTORE}")
        return Reader(safetensors.numpy.load(tensors), folder).baseline(document)
    except OSError as error:
        raise XcheckError(f"the baseline {file} cannot be read: {error.strerror}") from None
    except (LookupError, TypeError, ValueError, AttributeError, safetensors.SafetensorError) as error:
        raise XcheckError(f"the baseline {file} is malformed: {error!r}\n{_RESTORE}") from None


def is_tensors(file: Path) -> bool:
    return bool(re.search(f"{_TENSORS}$", file.name))


def files_below(folder: Path) -> Iterator[Path]:
    """Both files of each baseline."""
    for tensors in filter(is_tensors, folder.rglob("*.safetensors")):
        yield from (tensors, tensors.with_suffix("").with_suffix(".json"))


def read_document(file: Path) -> dict[str, Any]:
    """Line endings and layout may change; nothing else."""
    content = file.read_bytes()
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        is_cut = not content.endswith((b"\n}", b"\n}\n", b"\n}\r\n"))
        what = "is truncated" if is_cut else "was edited"
        raise XcheckError(f"the baseline {file} {what}, and is no valid JSON: {error}\n{_RESTORE}") from None
    number = document.get("format") if isinstance(document, dict) else None
    if isinstance(number, int) and number > FORMAT:
        raise XcheckError(
            f"the baseline {file} has the newer format {number}; this xcheck reads up to format {FORMAT}\n"
            "help: upgrade xcheck"
        )
    if number not in range(1, FORMAT + 1):
        raise XcheckError(f"{file} is no baseline, or was edited: it has no valid `format`\n{_RESTORE}")
    if document.pop("checksum", None) != _checksum(document):
        raise XcheckError(f"the baseline {file} was edited: its checksum does not match\n{_RESTORE}")
    return dict(document)


def _checksum(document: Mapping[str, Any]) -> str:
    """The order of keys counts, since it is the order of the weights and the outputs."""
    return hashlib.sha256(json.dumps(document, separators=(",", ":")).encode()).hexdigest()


def _tensors_of(file: Path, document: Mapping[str, Any]) -> Path:
    return file.with_name(f"{file.stem}.{document['tensors']['sha256'][:12]}.safetensors")


def _replace(target: Path, content: bytes, partial: Path) -> None:
    try:
        partial.unlink(missing_ok=True)
        with partial.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[int]:
    """The folder itself is locked, so no lock file is left, however the process ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield descriptor
    finally:
        os.close(descriptor)


def _laid_out(value: Any, indent: str = "") -> str:
    """One line for each op and each short value, so that a diff shows what changed."""
    line = json.dumps(value, allow_nan=False)
    if len(line) <= _WIDTH or not isinstance(value, dict | list):
        return line
    inner = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{indent}]"
    rows = (f"{inner}{json.dumps(key)}: {_laid_out(child, inner)}" for key, child in value.items())
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"
