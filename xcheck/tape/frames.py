"""Telling the user's source lines from those of the frameworks."""

import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from xcheck.tape.data import Failure

_LIBRARIES = frozenset(
    {"torch", "jax", "jaxlib", "flax", "optax", "tensorflow", "keras", "tf_keras", "numpy", "scipy"}
    | {"onnx", "onnxruntime", "einops", "opt_einsum", "_pytest", "pluggy", "click"}
)
_INSTALLED = ("site-packages", "dist-packages")
_STANDARD = Path(sysconfig.get_path("stdlib"))
_OWN = Path(__file__).parents[1]


@cache
def is_users(filename: str) -> bool:
    """Model code counts as the user's wherever it is installed, as `transformers` does."""
    path = Path(filename)
    if filename.startswith("<frozen") or path.is_relative_to(_OWN) or path.parent.name.startswith("xcheck_"):
        return False
    for index, part in enumerate(path.parts[:-1]):
        if part in _INSTALLED:
            return path.parts[index + 1] not in _LIBRARIES or "applications" in path.parts[index:]
    return not path.is_relative_to(_STANDARD)


def users_lines(frames: Iterable[tuple[str, int]]) -> tuple[str, ...]:
    return tuple(f"{filename}:{line}" for filename, line in frames if is_users(filename))


def calling_lines() -> tuple[str, ...]:
    """The user's frames on the stack, innermost first, as far out as xcheck's own call of the model."""
    frames: list[tuple[str, int]] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not call_users.__code__:
        frames.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return users_lines(frames)


def call_users(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the user's code. Frames outside this call are no part of their model."""
    return function(*args, **kwargs)


def is_out_of_memory(error: BaseException) -> bool:
    """The frameworks have no common exception for it."""
    words = f"{type(error).__name__} {error}"
    return bool(
        re.search(r"(?i)MemoryError|out.?of.?memory|resource.?exhausted|bad_alloc|(t|to) allocate", words)
    )


def failure_of(error: BaseException, path: str = "") -> Failure:
    """Running out of memory says nothing of what the code computes, so that error is raised again."""
    if is_out_of_memory(error):
        raise error
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    message = "".join(traceback.format_exception_only(error)).strip()
    return Failure(message, users_lines(reversed(frames)), path)
