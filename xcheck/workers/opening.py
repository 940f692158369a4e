"""From the user's objects to sides and inputs, in whichever process holds them."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from xcheck.errors import Raised, XcheckError
from xcheck.frameworks import runtime
from xcheck.tape.data import Array
from xcheck.tape.frames import call_users, failure_of, is_out_of_memory
from xcheck.tape.protocol import Inputs, Side
from xcheck.tape.training import COMPILED, Trainer
from xcheck.workers.signs import framework_of, imported_frameworks

_EXOTIC_FLOAT = re.compile(r"bfloat16|float\d_")


@contextmanager
def blaming(who: str) -> Iterator[None]:
    try:
        yield
    except XcheckError as error:
        raise XcheckError(f"{who}: {error}") from error
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            raise out_of_memory(who, error) from error
        raise Raised(who, failure_of(error)) from error


def out_of_memory(who: str, error: BaseException | None = None) -> XcheckError:
    words = str(error or "").strip().partition("\n")[0]
    detail = f" ({words})" if words else ""
    return XcheckError(f"{who} ran out of memory{detail}\nhelp: give a smaller batch or a shorter sequence")


def side_of(model: Any, default: str = "numpy") -> Side:
    """`model` is a model, a plain function of tensors, or a function without arguments that returns one."""
    if _owner(model) is None and _is_factory(model):
        model = call_users(model)
    name = _owner(model)
    if name is None and not callable(model):
        raise XcheckError(f"expected a model or a function of tensors, and got a {type(model).__name__}")
    return runtime(name or framework_of(model) or default).side(model)


def trainer_of(side: Side, make_step: object) -> Trainer:
    if make_step != COMPILED and not callable(make_step):
        raise XcheckError(f"expected a function that makes a step, and got a {type(make_step).__name__}")
    return runtime(side.about().framework).trainer(side, make_step)


def inputs_of(*args: Any, **kwargs: Any) -> Inputs:
    """Any framework's tensors become NumPy arrays."""
    return Inputs(_arrays(args), _arrays(kwargs))


def targets_of(targets: Any) -> Inputs:
    """None, one target, or a tuple of several."""
    return (
        Inputs() if targets is None else inputs_of(*(targets if isinstance(targets, tuple) else (targets,)))
    )


def _arrays(tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: _arrays(child) for key, child in tree.items()}
    if isinstance(tree, tuple | list):
        children = map(_arrays, tree)
        return list(children) if isinstance(tree, list) else tuple(children)
    if not hasattr(tree, "__array__"):
        return tree
    try:
        return _array(tree)
    except (TypeError, ValueError, RuntimeError) as error:
        raise XcheckError(f"an input cannot be made a NumPy array: {error}") from error


def _array(tensor: Any) -> Array:
    """NumPy lacks bfloat16 and the 8-bit floats, and float32 holds them exactly."""
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        tensor = tensor.float() if _EXOTIC_FLOAT.search(str(tensor.dtype)) else tensor
    array = np.asarray(tensor)
    return array.astype(np.float32) if _EXOTIC_FLOAT.search(array.dtype.name) else array


def _owner(model: object) -> str | None:
    if isinstance(model, type):
        return None
    return next((name for name in (*imported_frameworks(), "numpy") if runtime(name).owns(model)), None)


def _is_factory(model: Any) -> bool:
    if not callable(model):
        return False
    try:
        parameters = inspect.signature(model).parameters.values()
    except ValueError:  # A built-in function of tensors, without a signature.
        return False
    takes_any = any(p.kind == p.VAR_POSITIONAL for p in parameters) and not isinstance(model, type)
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return not takes_any and all(p.default is not p.empty for p in named)
