"""A side whose calls go to a function: to a worker, or straight to the user's objects."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from xcheck.case.sources import model_source
from xcheck.errors import XcheckError
from xcheck.frameworks import runtime
from xcheck.tape.data import Array, Tape, Weight
from xcheck.tape.protocol import About, Inputs, Replay, Replayed, Side
from xcheck.workers.opening import blaming, side_of
from xcheck.workers.signs import frameworks_of


class Proxy:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def about(self) -> About:
        return cast(About, self._call("about"))

    def weights(self) -> dict[str, Weight]:
        return cast(dict[str, Weight], self._call("weights"))

    def run(self, inputs: Inputs, weights: Mapping[str, Array]) -> dict[str, Array]:
        return cast(dict[str, Array], self._call("run", inputs, weights))

    def record(self, inputs: Inputs, weights: Mapping[str, Array]) -> Tape:
        return cast(Tape, self._call("record", inputs, weights))

    def replay(self, replays: Sequence[Replay]) -> list[Replayed]:
        return cast(list[Replayed], self._call("replay", replays))

    def export(self, weights: Mapping[str, Array], path: Path) -> str:
        return cast(str, self._call("export", weights, path))


def open_here(who: str, model: object) -> Side:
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

    def call(method: str, *args: Any) -> Any:
        with blaming(who):
            return getattr(side, method)(*args)

    return Proxy(call)
