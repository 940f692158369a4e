"""Which framework some code is written for, found without importing any."""

import ast
import dis
import inspect
import sys
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType

from xcheck.case.data import Source
from xcheck.frameworks import adapters, loader_of

_parsing = threading.Lock()
"""In Python 3.11, `ast.parse` can fail if two threads run it."""


def frameworks_of(source: Source) -> tuple[str, ...]:
    """The frameworks that a source names, its own imports before those of the local files it imports."""
    if source.name is None and source.file and (loader := loader_of(source.file)):
        return (loader,)
    top = (source.module or "").partition(".")[0]
    files = [source.file] if source.file else _local(source.module or "", [source.folder])
    modules = [top]
    for file in files:  # Grows as it goes.
        for module in _imports(file):
            modules.append(module.lstrip(".").partition(".")[0])
            if not _signed(modules):
                files += [f for f in _local(module, [file.parent, source.folder]) if f not in files]
    return _signed(modules)


def code_files(source: Source) -> list[Path]:
    """The file of a source, and the local files that it imports, directly or not."""
    files = [source.file] if source.file else _local(source.module or "", [source.folder])
    for file in files:  # Grows as it goes.
        for module in _imports(file):
            files += [f for f in _local(module, [file.parent, source.folder]) if f not in files]
    return files


def framework_of(function: object) -> str | None:
    """The framework whose modules or objects a plain function refers to."""
    return next(iter(_signed(_referred(function, set()))), None)


def imported_frameworks() -> tuple[str, ...]:
    """Not one that is still being imported: half of it is missing."""
    modules = {name: sys.modules.get(adapter.requires[0]) for name, adapter in adapters().items()}
    return tuple(name for name, module in modules.items() if module and not _is_initialising(module))


def _is_initialising(module: ModuleType) -> bool:
    return getattr(module.__spec__, "_initializing", False)


def _signed(modules: Iterable[str]) -> tuple[str, ...]:
    found = (name for module in modules for name, adapter in adapters().items() if module in adapter.signs)
    return tuple(dict.fromkeys(found))


def _local(module: str, folders: list[Path]) -> list[Path]:
    stems = [folder.joinpath(*module.lstrip(".").split(".")) for folder in folders]
    return [f for stem in stems for f in (Path(f"{stem}.py"), stem / "__init__.py") if f.is_file()]


def parsed(file: Path) -> ast.Module:
    with _parsing:
        return ast.parse(file.read_bytes())


def _imports(file: Path) -> Iterator[str]:
    try:
        tree = parsed(file)
    except (OSError, SyntaxError, ValueError):
        return  # Importing the file reports it.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module or ""
            yield from (f"{node.module or ''}.{alias.name}" for alias in node.names)


def _referred(value: object, seen: set[int]) -> Iterator[str]:
    """The top-level modules behind everything that a callable names, depth first."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, ModuleType):
        yield value.__name__.partition(".")[0]
        return
    for owner in (value, *type(value).__mro__):
        yield str(getattr(owner, "__module__", "")).partition(".")[0]
    if isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value):
        parts = [value.__self__, value.__func__]
    elif inspect.isfunction(value) and "-packages" not in value.__code__.co_filename:
        yield from (name.partition(".")[0] for name in _names(value.__code__, "IMPORT_NAME"))
        parts = [value.__globals__.get(name) for name in _names(value.__code__, "LOAD_GLOBAL")]
        parts += inspect.getclosurevars(value).nonlocals.values()
    elif callable(value) and not isinstance(value, type):
        parts = [type(value).__call__]
    else:
        parts = []
    for part in parts:
        yield from _referred(part, seen)


def _names(code: CodeType, operation: str) -> Iterator[str]:
    """Not `co_names`, which would take the `nn` of `tf.nn` for a global."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == operation)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant, operation)
