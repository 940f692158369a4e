"""A JAX model as a function of named weights and inputs."""

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from xcheck.errors import XcheckError
from xcheck.tape.data import Tape, Weight
from xcheck.tape.frames import call_users
from xcheck.tape.protocol import Exported, Inputs
from xcheck_jax import compat
from xcheck_jax.generators import Generators
from xcheck_jax.precision import Dtypes, narrow_name
from xcheck_jax.replay import on_tape

Keys: TypeAlias = tuple[str, ...]
PathOf: TypeAlias = Callable[[BaseException], str]
"""The path of the module that raised an error."""


def keys_of(path: tuple[Any, ...]) -> Keys:
    """A leaf's keys, without the `.value` of the box around it."""
    boxed = jax.tree_util.GetAttrKey("value")
    return tuple(compat.key_name(key) for key in path if key != boxed)


def keyed(tree: Any) -> dict[Keys, Any]:
    return {keys_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def replaced(tree: Any, leaves: Mapping[Keys, Any]) -> Any:
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(keys_of(path), leaf), tree)


def copied(tree: Any) -> Any:
    """With new buffers, which may be donated."""

    def fresh(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return jax.device_put(leaf.copy())
        return compat.copy_of(leaf) if isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(fresh, tree)


class Model(ABC):
    compiles = True
    """Its users would put it under `jit` themselves."""
    training = False
    nnx_classes: frozenset[type] = frozenset()
    versions: str = jax.__version__
    layer_dtypes: Sequence[str | None] = ()
    """For each layer with a kernel, the 16-bit float that it computes in, if any."""
    dtypes: Dtypes | None = None
    """What it was cast to."""

    def __init__(self, state: Any) -> None:
        found, self._structure = jax.tree.flatten_with_path(state)
        self._leaves = [leaf for _, leaf in found]
        self.keys: dict[str, Keys] = {}
        self._positions: dict[str, int] = {}
        for at, (path, leaf) in enumerate(found):
            if isinstance(leaf, jax.ShapeDtypeStruct):
                raise XcheckError(
                    f"`{'.'.join(keys_of(path))}` has a shape but no value\nhelp: load the weights first"
                )
            if isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.inexact):
                name = self._name(keys_of(path))
                name = ".".join(keys_of(path)) if name in self.keys else name
                self.keys[name], self._positions[name] = keys_of(path), at
                self._leaves[at] = leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype), copy=False)

    def arrays(self, replaced: Mapping[str, Any]) -> dict[str, Any]:
        """All weights in the model's own dtypes, with `replaced` in place of its values."""
        arrays = {name: self._leaves[at] for name, at in self._positions.items()}
        for name, value in replaced.items():
            if name not in arrays:
                raise XcheckError(f"the JAX model has no weight `{name}`")
            if value.shape != arrays[name].shape:
                raise XcheckError(f"weight `{name}` has shape {arrays[name].shape}, not {value.shape}")
            arrays[name] = np.asarray(value, arrays[name].dtype)
        return arrays

    def weights(self) -> dict[str, Weight]:
        weights = {}
        for name, array in self.arrays({}).items():
            value, learned = on_tape(array).view(), self._is_parameter(self.keys[name])
            value.flags.writeable = False
            weights[name] = Weight(value, learned, learned, self._gates(self.keys[name]))
        return weights

    def precision(self) -> str:
        """The mode that its weights and its layers' settings amount to."""
        elements: Counter[str | None] = Counter()
        for name, array in self.arrays({}).items():
            elements[narrow_name(array.dtype)] += array.size * self._is_parameter(self.keys[name])
        for prefix, counts in (("", elements), ("mixed-", Counter(self.layer_dtypes))):
            for dtype, count in counts.items():
                if dtype and 2 * count > counts.total():
                    return prefix + dtype
        return "float32"

    def note(self, tape: Tape) -> None:  # noqa: B027
        """Learn from a recording what the model does not show by itself."""

    def cast(self, dtypes: Dtypes) -> Self:
        model = copy.copy(self)
        model.dtypes, model._leaves = dtypes, list(self._leaves)
        for name, at in self._positions.items():
            array = np.asarray(self._leaves[at])
            model._leaves[at] = dtypes.weight(array, parameter=self._is_parameter(self.keys[name]))
        return model

    def configured(self) -> AbstractContextManager[None]:
        """Holds what `cast` could not put into the model itself."""
        return nullcontext()

    @contextmanager
    def calling(self) -> Iterator[PathOf]:
        """Around a call: gives each module its scope, and undoes what the call does to other state."""
        with Generators().drawing():
            yield lambda error: ""

    def _state(self, arrays: Mapping[str, Any]) -> Any:
        placed = {self._positions[name]: array for name, array in arrays.items()}
        return self._structure.unflatten([placed.get(at, leaf) for at, leaf in enumerate(self._leaves)])

    def _name(self, keys: Keys) -> str:
        return ".".join(keys)

    def _is_parameter(self, keys: Keys) -> bool:
        return True

    def _gates(self, keys: Keys) -> str:
        return ""

    @abstractmethod
    def call(self, arrays: Mapping[str, Any], inputs: Inputs, *, located: bool) -> Any:
        """Call a copy with these weights. If `located`, NNX modules carry their paths."""

    @abstractmethod
    def export(self, arrays: Mapping[str, Any], path: Path) -> Exported: ...


class Function(Model):
    compiles = False

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise XcheckError(
                f"{type(function).__name__} is not a JAX model: give a Flax model or a function"
            )
        super().__init__(())
        self._function = function

    def cast(self, dtypes: Dtypes) -> Self:
        if dtypes.parameters != dtypes.layers:
            raise XcheckError(
                f"a plain JAX function has no layers to run in mixed-{dtypes.layers}\n"
                "help: give the Flax model itself, or cast inside the function"
            )
        return super().cast(dtypes)

    def call(self, arrays: Mapping[str, Any], inputs: Inputs, *, located: bool) -> Any:
        return call_users(self._function, *inputs.args, **inputs.kwargs)

    def export(self, arrays: Mapping[str, Any], path: Path) -> Exported:
        raise XcheckError("a plain JAX function has no weights to export")
