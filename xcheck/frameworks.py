"""The installed adapters. Nothing here imports a framework until `runtime` is called."""

import os
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from xcheck.errors import XcheckError
from xcheck.tape.protocol import Adapter, Runtime

_ORDER = ("torch", "jax", "tensorflow", "onnx", "numpy")


@cache
def adapters() -> dict[str, Adapter]:
    found = {point.name: point.load() for point in entry_points(group="xcheck.adapters")}
    return {name: found[name] for name in (*_ORDER, *sorted(found)) if name in found}


def is_installed(name: str) -> bool:
    return all(find_spec(module) for module in adapters()[name].requires)


def loader_of(path: Path) -> str | None:
    """The adapter that reads this model file or folder."""
    for name, adapter in adapters().items():
        if any(path.suffix == mark or os.path.isfile(path / mark) for mark in adapter.files):
            return name
    return None


def require(name: str) -> None:
    if missing := [module for module in adapters()[name].requires if not find_spec(module)]:
        raise XcheckError(
            f"{name} is needed here, and {' and '.join(missing)} cannot be imported\n"
            f"help: run `pip install {' '.join(missing)}`, or `pip install '.[{name}]'` in xcheck's checkout"
        )


def runtime(name: str) -> Runtime:
    require(name)
    return cast(Runtime, import_module(adapters()[name].runtime))
