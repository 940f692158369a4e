"""In a worker: what a parent imports for its children, and whether it is still safe to fork."""

import gc
import os
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import iter_modules, resolve_name
from typing import Any

import numpy as np

from xcheck.frameworks import adapters, require
from xcheck.workers.loading import is_editable
from xcheck.workers.signs import Imports, imported_frameworks

_THREADS = Path("/proc/self/task")


@contextmanager
def uncollected() -> Iterator[None]:
    """Imports make millions of objects that live for good. Collecting among them wastes a tenth of the
    time, and in a child it would copy the pages that it shares with its parent."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def preload(framework: str) -> None:
    require(framework)
    for name in adapters()[framework].preloads:
        module, _, function = name.partition(":")
        imported = import_module(module)
        if function:
            getattr(imported, function)()


def missing(imports: Imports) -> Imports:
    """Those that have work to do, up to the first that is of no installed package."""
    found = []
    for module, names in imports:
        if module in sys.modules and vars(sys.modules[module]).keys() >= set(names):
            continue
        try:
            spec = find_spec(module.partition(".")[0])
        except ValueError:  # A module that was made without a spec.
            break
        if not (spec and spec.origin) or is_editable(spec.origin):
            break
        found.append((module, names))
    return tuple(found)


def import_all(imports: Imports) -> bool:
    """Whether they left the random streams unseeded, so that a child may seed them anew."""
    random.random(), np.random.random()  # Some hundred further draws now leave the key as it is.
    before = _keys()
    with uncollected():
        for module, names in imports:
            __import__(module, fromlist=names)
        # Each side would import these, to ask whether its model is that framework's.
        for adapter in (adapters()[name] for name in imported_frameworks()):
            if any(name.startswith(adapter.runtime) for name in adapter.preloads):
                import_module(adapter.runtime)
    return _keys() == before


def _keys() -> object:
    """The states of Python's and NumPy's Mersenne Twisters, without their positions."""
    numpys: Any = np.random.get_state(legacy=False)
    return random.getstate()[1][:-1], list(numpys["state"].get("key", ()))


def reseed() -> None:
    """After a fork: two unseeded models must not be twins. Python's `random` does this by itself."""
    np.random.seed()
    for name in imported_frameworks():
        if function := adapters()[name].reseed:
            resolve_name(function)()


def has_other_threads(own: int) -> bool:
    """A child would wait for ever on a thread that only its parent has. A started backend or GPU has some.

    A system that does not list threads is taken to have them.
    """
    if not (child := os.fork()):  # OpenBLAS stops its threads before a fork, and starts them when needed.
        os._exit(0)
    os.waitpid(child, 0)
    with suppress(OSError):
        names = [(thread / "comm").read_text().strip() for thread in _THREADS.iterdir()]
        return len(names) - names.count("jemalloc_bg_thd") > own  # That allocator prepares for a fork.
    return True


def modules_in(folders: Iterable[Path]) -> set[str]:
    return {module.name for module in iter_modules(list(map(str, folders)))}
