"""What the engine asks of a side, and what an adapter provides. Adapters decide nothing."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from xcheck.errors import XcheckError
from xcheck.tape.data import Array, Failure, Tape, Weight
from xcheck.tape.precision import Precision

if TYPE_CHECKING:
    from xcheck.tape.training import Trainer

EXPORT_MARK = "xcheck-export-sha256:" + "0" * 64
"""Each file of an export holds this once, where its readers ignore it. The digits are filled in later."""


@dataclass(frozen=True)
class Inputs:
    """The model's arguments: NumPy arrays and plain values, perhaps in tuples, lists and dicts."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def followed_by(self, other: "Inputs") -> "Inputs":
        if twice := sorted(self.kwargs.keys() & other.kwargs.keys()):
            raise XcheckError(f"the input `{twice[0]}` is given twice")
        return Inputs((*self.args, *other.args), {**self.kwargs, **other.kwargs})


@dataclass(frozen=True)
class About:
    framework: str
    version: str
    """Of the imported framework; several packages are named, as in `0.10.2 (flax 0.12.8)`."""
    device: str = "cpu"
    gradients: bool = True
    training: bool = False
    """Some dropout or batch norm layer is in training mode."""
    channels_first: bool | None = None
    """How the side takes images, or None if it takes them as they are given."""
    input_shapes: tuple[tuple[int | None, ...], ...] = ()
    """The shapes that the model declares for its inputs, if it does."""
    precision: str = "float32"
    """The mode in force. For `own` and `shipped`, the one that the model's weights and policies amount to."""
    emulated: bool = False
    """This runtime or device lacks the mode, so its rounding is imitated."""
    flags: Mapping[str, str] = field(default_factory=dict)
    """Every setting that bears on precision, in the framework's own words, with its value in force."""
    stored: bool = False
    """A baseline. It knows its gradients and its results for the probes only as sketches."""


@dataclass(frozen=True)
class Replay:
    """A part of the last recorded tape, run again."""

    nodes: tuple[int, ...]
    """Positions in the tape, ascending."""
    feeds: Mapping[int, Array]
    """Values that replace tensors, even a node's output. Any other tensor keeps its recorded value."""
    outputs: tuple[int, ...]
    wide: bool = False
    """Run the float64 twin: every float32 tensor, constant and cast is widened."""
    unrounded: bool = False
    """With `wide`, widen 16-bit floats too. Otherwise a cast to 16 bits still rounds."""
    cotangents: tuple[Array, ...] = ()
    """One for each output, when `wrt` is given."""
    wrt: tuple[int, ...] = ()
    attached: bool = False
    """Let gradients through the `detach` nodes."""
    offsets: Mapping[int, Array] = field(default_factory=dict)
    """Added to these tensors before anything reads them. Not together with `wrt`."""
    optimised: bool = False
    """The nodes lead from the model's inputs to one output: run them as `run` would, if the side can."""


@dataclass(frozen=True)
class Replayed:
    values: tuple[Array, ...] = ()
    gradients: tuple[Array, ...] | None = None
    """One for each of `wrt`, zeros where none flows. None if not asked for, or an op has no gradient."""
    exact: bool = True
    """False if some op of a wide run had to compute in float32."""
    error: str | None = None
    is_refused: bool = True
    """The `error` is an op's answer to these values, and not a lack of memory."""
    is_sketch: bool = False
    """A baseline's answer to a probe."""
    rounding: tuple[float, ...] = ()
    """A baseline has no twin, and gives float32 values with the relative error that was measured for each."""


@dataclass(frozen=True)
class Backward:
    """A gradient to take through a side's untouched call."""

    cotangents: Mapping[str, Array]
    """By the name of the output."""
    inputs: tuple[str, ...]
    weights: tuple[str, ...]


@dataclass(frozen=True)
class Gradients:
    values: tuple[Array, ...] = ()
    """For the inputs and then the weights that were asked for. Empty if the call is for inference only."""
    failure: Failure | None = None
    """The call ran with gradients on, and its backward pass raised."""


@dataclass(frozen=True)
class Exported:
    code: str
    """It loads the checkpoint."""
    loaded: Mapping[str, Array]
    """The model's weights after running that code."""


class Side(Protocol):
    """One implementation. No method changes the user's model, its gradients or any global state."""

    def about(self) -> About: ...

    def weights(self) -> dict[str, Weight]:
        """Every real or complex parameter and buffer by its dotted name; a tied one once."""

    def run(self, inputs: Inputs, weights: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs of an untouched call, compiled and optimised as the user would run it.

        `weights` replace the model's own for this call; the rest keep their values.
        """

    def backward(self, inputs: Inputs, weights: Mapping[str, Array], asked: Backward) -> Gradients | None:
        """The framework's own backward pass through the call of `run`, with all its hooks and compilers.

        None from a side that has no such pass.
        """

    def record(self, inputs: Inputs, weights: Mapping[str, Array]) -> Tape:
        """Record one call, with `weights` as in `run`."""

    def replay(self, replays: Sequence[Replay]) -> list[Replayed]: ...

    def impose(self, values: Mapping[int, Array]) -> Tape:
        """The last tape with these tensors as constants, and all that follows from them computed again."""

    def use(self, precision: Precision) -> None:
        """Hold for every later call, also of its trainer. Raises `XcheckError` for a mode that it lacks.

        Weights and inputs are still given and returned at 32 bits, under the same names.
        """

    def export(self, weights: Mapping[str, Array], path: Path) -> Exported:
        """Write a checkpoint with `weights` in place, and try loading it. File names start with `path`."""


class Runtime(Protocol):
    """The module of an adapter that imports its framework."""

    def start(self, device: str) -> None:
        """Set up a side's process for `cpu` or `cuda`. Never called in the user's own process."""

    def watch(self) -> AbstractContextManager[None]:
        """Entered while the user's code is imported and builds, to see where layers are constructed."""

    def owns(self, model: object) -> bool:
        """Whether this is one of the framework's models or compiled functions."""

    def load(self, path: Path) -> object:
        """Read a model file, without running code stored in it."""

    def side(self, model: object) -> Side:
        """Wrap what `owns` accepts or `load` returns, or a plain function of the framework's tensors."""

    def trainer(self, side: Side, make_step: object) -> "Trainer":
        """For one of this runtime's sides. Raises `XcheckError` if the framework cannot train."""


@dataclass(frozen=True)
class Adapter:
    """The target of an `xcheck.adapters` entry point. Loading it imports no framework."""

    name: str
    requires: tuple[str, ...]
    """Top-level modules that must be installed."""
    signs: tuple[str, ...]
    """Top-level modules whose use marks code as written for this framework."""
    runtime: str
    """The module that implements `Runtime`."""
    writer: str
    """The module that writes a spec's layers as this framework's code; it imports no framework."""
    files: tuple[str, ...] = ()
    """Suffixes of the model files that it loads, or the name of a file that marks a model's folder."""
    builds_with: tuple[str, ...] = ()
    """Further modules that a spec's code imports."""
    exports: tuple[str, ...] = ("",)
    """What an export may append to the given path, for each of its files."""
    preloads: tuple[str, ...] = ()
    """Modules to import, or `module:function`s to call, in the parent that the sides are forked from.
    They must start no thread and touch no device."""
    slow_imports: tuple[str, ...] = ()
    """Modules that a package loads late and slowly, and that change no result. Once a side has needed one,
    a parent imports it for the later sides that use that package."""
    reseed: str | None = None
    """The `module:function` that gives a forked process a random stream of its own."""
