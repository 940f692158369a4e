"""Importing the user's files, in a process that belongs to one side."""

import sys
from functools import cache, reduce
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType

from xcheck.case.data import Source
from xcheck.errors import XcheckError
from xcheck.tape.frames import call_users, is_users


@cache
def is_editable(file: str) -> bool:
    """The user's, and no part of an installed copy of a package."""
    return is_users(file) and {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def folders_of(source: Source) -> list[Path]:
    """Where the source's imports are sought first."""
    return list(dict.fromkeys([source.file.parent, source.folder] if source.file else [source.folder]))


def find(source: Source) -> object:
    assert source.name
    sys.path[:0] = map(str, folders_of(source))
    invalidate_caches()  # The parent may have listed a folder long ago.
    if source.file is None:
        module = call_users(import_module, source.module)
    elif (source.file.parent / "__init__.py").exists():
        module = _from_package(source.file)
    else:
        module = _from_file(source.file)
    try:
        return reduce(getattr, source.name.split("."), module)
    except AttributeError:
        own = [n for n, v in vars(module).items() if getattr(v, "__module__", None) == module.__name__]
        found = f"\nhelp: it defines {', '.join(own)}" if own else ""
        raise XcheckError(f"{source.file or source.module} has no `{source.name}`{found}") from None


@cache
def _from_file(file: Path) -> ModuleType:
    # A file named like a library must not replace it.
    module = ModuleType(f"_{file.stem}" if file.stem in sys.modules else file.stem)
    sys.modules[module.__name__] = module
    return _run(file.read_bytes(), str(file), module)


def _from_package(file: Path) -> ModuleType:
    """Relative imports need the file to be imported under its package's name."""
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    sys.path.append(str(root))
    name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    call_users(import_module, name)
    return sys.modules[name]


def executed(filename: str, code: str) -> ModuleType:
    return _run(code, filename, ModuleType("spec"))


def _run(code: str | bytes, filename: str, module: ModuleType) -> ModuleType:
    """No bytecode is cached, so an edit is never missed."""
    module.__file__ = filename
    call_users(exec, compile(code, filename, "exec", dont_inherit=True), module.__dict__)
    return module
