"""Which framework some code is written for, and what it imports, found without importing anything."""

import ast
import dis
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType
from typing import TypeAlias

from xcheck.case.data import Source
from xcheck.frameworks import adapters, loader_of
from xcheck.parsing import parse
from xcheck.workers.loading import folders_of

Import: TypeAlias = tuple[str, tuple[str, ...]]
"""An import statement: the module, and the names that are taken from it."""
Imports: TypeAlias = tuple[Import, ...]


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


def leading_imports(source: Source) -> Imports:
    """The imports of libraries that a source runs before any code of its own, which could bear on them.

    They end at the first other statement. A local module's leading imports follow, and are the last.
    """
    folders, seen = folders_of(source), set[Path]()
    loaded = sys.stdlib_module_names.union(*(each.requires + each.signs for each in adapters().values()))

    def of_files(files: Iterable[Path]) -> Iterator[Import]:
        """Of the first that is not empty: a package runs before its modules."""
        for file in files:
            if file in seen:
                return
            seen.add(file)
            if body := _parsed_or_empty(file).body:
                yield from of_statements(_leading(body))
                return

    def of_statements(statements: Iterable[Import]) -> Iterator[Import]:
        for module, names in statements:
            parts = module.split(".")
            if any((folder / name).exists() for folder in folders for name in (parts[0], f"{parts[0]}.py")):
                chain = (_local(".".join(parts[: end + 1]), folders)[:1] for end in range(len(parts)))
                yield from () if parts[0] in loaded else of_files(itertools.chain(*chain))
                return
            if parts[0] not in sys.stdlib_module_names:
                yield module, names

    if source.file is None:
        return tuple(of_statements([(source.module or "", ())]))
    packages = itertools.takewhile(Path.exists, (folder / "__init__.py" for folder in source.file.parents))
    return tuple(of_files([*reversed(list(packages)), source.file]))


def _leading(body: list[ast.stmt]) -> Iterator[Import]:
    for node in body:
        if isinstance(node, ast.Import):
            yield from ((alias.name, ()) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module, tuple(alias.name for alias in node.names if alias.name != "*")
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            return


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
    return parse(file.read_bytes())


def _parsed_or_empty(file: Path) -> ast.Module:
    try:
        return parsed(file)
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])  # Importing the file reports it.


def _imports(file: Path) -> Iterator[str]:
    for node in ast.walk(_parsed_or_empty(file)):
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
