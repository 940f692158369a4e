"""Find where two implementations of a model first differ, why, and the fix."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from xcheck.errors import XcheckError

if TYPE_CHECKING:
    from xcheck.api import assert_equivalent, compare, run
    from xcheck.report.data import Finding, Report

__all__ = ["Finding", "Report", "XcheckError", "assert_equivalent", "compare", "run"]


def __getattr__(name: str) -> Any:
    """Workers and `xcheck --help` import this package, and need none of the engine."""
    if name not in __all__:
        raise AttributeError(f"module 'xcheck' has no attribute {name!r}")
    return getattr(import_module("xcheck.report.data" if name[0].isupper() else "xcheck.api"), name)
