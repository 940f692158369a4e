"""A side whose calls go to a function: to a worker, or straight to the user's objects."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from xcheck.case.sources import model_source
from xcheck.errors import XcheckError
from xcheck.frameworks import runtime, versions
from xcheck.tape.data import Array, Tape, Weight
from xcheck.tape.precision import Precision
from xcheck.tape.protocol import About, Backward, Exported, Gradients, Inputs, Replay, Replayed
from xcheck.tape.training import StepTape, Turn, Turned
from xcheck.workers.opening import blaming, side_of, trainer_of
from xcheck.workers.signs import frameworks_of


class _Replaying:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def replay(self, replays: Sequence[Replay]) -> list[Replayed]:
        return cast(list[Replayed], self._call("replay", replays))

    def impose(self, values: Mapping[int, Array]) -> Tape:
        return cast(Tape, self._call("impose", values))


class TrainerProxy(_Replaying):
    def begin(self, weights: Mapping[str, Array]) -> None:
        self._call("begin", weights)

    def turn(self, turn: Turn) -> Turned:
        return cast(Turned, self._call("turn", turn))

    def record(self, batch: Inputs, weights: Mapping[str, Array], scale: float) -> StepTape:
        return cast(StepTape, self._call("record", batch, weights, scale))

    def end(self) -> None:
        self._call("end")


class Proxy(_Replaying):
    def __init__(self, call: Callable[..., Any], trainer: Callable[[object], TrainerProxy]) -> None:
        """`trainer` takes a `make_step`, or for a side in a worker, its source."""
        super().__init__(call)
        self.trainer = trainer

    def about(self) -> About:
        return cast(About, self._call("about"))

    def versions(self, framework: str) -> dict[str, str]:
        """Of the libraries in the process that holds the side."""
        return cast(dict[str, str], self._call("versions", framework))

    def weights(self) -> dict[str, Weight]:
        return cast(dict[str, Weight], self._call("weights"))

    def run(self, inputs: Inputs, weights: Mapping[str, Array]) -> dict[str, Array]:
        return cast(dict[str, Array], self._call("run", inputs, weights))

    def backward(self, inputs: Inputs, weights: Mapping[str, Array], asked: Backward) -> Gradients | None:
        return cast(Gradients | None, self._call("backward", inputs, weights, asked))

    def record(self, inputs: Inputs, weights: Mapping[str, Array]) -> Tape:
        return cast(Tape, self._call("record", inputs, weights))

    def use(self, precision: Precision) -> None:
        self._call("use", precision)

    def export(self, weights: Mapping[str, Array], path: Path) -> Exported:
        return cast(Exported, self._call("export", weights, path))


def open_here(who: str, model: object) -> Proxy:
    """A live object or a model file, in this process."""
    with blaming(who):
        if isinstance(model, str | os.PathLike):
            source = model_source(os.fspath(model), Path.cwd())
            if source.name or source.file is None:
                raise XcheckError(f"{model!r} is text\nhelp: import it, and pass the object itself")
            loader = runtime(frameworks_of(source)[0])
            side = loader.side(loader.load(source.file))
        else:
            side = side_of(model)

    def call(target: object, method: str, *args: Any) -> Any:
        with blaming(who):
            return (versions if method == "versions" else getattr(target, method))(*args)

    def trainer(make_step: object) -> TrainerProxy:
        with blaming(who):
            return TrainerProxy(partial(call, trainer_of(side, make_step)))

    return Proxy(partial(call, side), trainer)
