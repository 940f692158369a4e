"""A baseline as plain data and named arrays, and back. What it writes must be read for good."""

import hashlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from xcheck.baselines.data import PROBE_ROW, Baseline, Kept, Measured, Recording, Trained
from xcheck.baselines.moves import Move
from xcheck.engine.sketches import SUMS
from xcheck.errors import XcheckError
from xcheck.tape.data import Array, Node, Role, Tape, Weight
from xcheck.tape.protocol import About, Inputs
from xcheck.tape.training import StepTape, Turned

FORMAT = 2
"""Format 1 is the same without the keys that are read with a default."""

# A field that a class gains later is no part of the format until it is listed here.
_FIELDS: Mapping[type, str] = {
    About: "framework version device gradients training channels_first input_shapes precision emulated flags",
    Node: "op kind inputs outputs args roles path lines built complete outside",
    Role: "operand name axes flipped part unit after recurrent",
    Move: "sources shape start strides places",
    Weight: "parameter trainable gates",
    Measured: "output inputs rounding exact wrt",
    Inputs: "args kwargs",
}


class Writer:
    def __init__(self, folder: Path) -> None:
        """Source lines are written relative to `folder`."""
        self.arrays: dict[str, Array] = {}
        self._folder, self._side = folder, ""
        self._known: dict[object, str] = {}

    def baseline(self, baseline: Baseline) -> dict[str, Any]:
        sides = {name: self._recording(name, recording) for name, recording in baseline.sides.items()}
        return {"format": FORMAT, "case": baseline.case, "raising": baseline.raising, "sides": sides}

    def _recording(self, name: str, recording: Recording) -> dict[str, Any]:
        self._side, tape = name, recording.kept.tape
        kept = self._kept(recording.kept, "")
        return {
            "label": recording.label,
            "about": self._plain(recording.about),
            "versions": recording.versions,
            "layout": recording.layout,
            "varied": recording.varied,
            "widened": recording.widened,
            "rounding": {k: float(f"{recording.kept.rounding[t]:.1e}") for k, t in tape.outputs.items()},
            "inputs": self._plain(recording.inputs),
            "weights": {name: self._plain(weight) for name, weight in recording.weights.items()},
            "untouched": self._plain(recording.untouched),
            "unvaried": self._plain(recording.unvaried),
            "repeated": recording.repeated,
            "backward": {
                "wrt": list(recording.backward),
                "sketches": self._array(np.array([*recording.backward.values()], np.float32), "backward"),
            },
            "tape": kept,
            "training": recording.trained and self._trained(recording.trained, recording.weights),
        }

    def _trained(self, trained: Trained, weights: Mapping[str, Weight]) -> dict[str, Any]:
        tapes = [
            {
                "state": step.state,
                "updates": list(map(self._line, step.updates)),
                "crossings": list(map(self._line, step.crossings)),
                "tape": self._kept(kept, f"step{at}/"),
            }
            for at, (step, kept) in enumerate(trained.tapes)
        ]
        return {
            "steps": trained.steps,
            "inputs": trained.inputs,
            "batches": self._plain(trained.batches),
            "tapes": {str(at): tape for at, tape in enumerate(tapes)},
            "real": self._log(trained.real, weights, "real", ("weights", "gradients")),
            "probe": self._log(trained.probe, weights, "probe", ("weights",)),
            "made_up": self._array(trained.made_up, "made_up"),
        }

    def _log(
        self, turns: Sequence[Turned], weights: Mapping[str, Weight], name: str, parts: Sequence[str]
    ) -> dict[str, Any]:
        """A row for each step, with all weights end to end."""

        def row(arrays: Mapping[str, Array]) -> Array:
            return np.concatenate([np.ravel(arrays.get(n, 0 * w.value)) for n, w in weights.items()])

        steps = [
            {"loss": t.loss, "crossings": t.crossings, "carried": t.carried}
            | {"ungraded": tuple(at for at, name in enumerate(weights) if name not in t.gradients)}
            for t in turns
        ]
        rows = {part: np.array([row(getattr(turned, part)) for turned in turns]) for part in parts}
        return {"steps": self._plain(tuple(steps))} | {p: self._array(rows[p], f"{name}/{p}") for p in parts}

    def _kept(self, kept: Kept, prefix: str) -> dict[str, Any]:
        tape = kept.tape
        names = {
            t: f"{part}/{name}" for part in ("inputs", "weights") for name, t in getattr(tape, part).items()
        }
        values = (
            self._plain(kept.moves[at])
            if at in kept.moves
            else self._array(value, f"{prefix}{names.get(at, at)}")
            for at, value in enumerate(tape.values)
        )
        sketches = np.concatenate([np.zeros((0, 2, SUMS), np.float32), *(s.sketches for s in kept.segments)])
        probes = [(at, *row) for at, segment in enumerate(kept.segments) for row in segment.probes]
        return {
            "inputs": tape.inputs,
            "weights": tape.weights,
            "outputs": tape.outputs,
            "values": list(values),
            "narrow": list(tape.narrow.items()),
            "nodes": list(map(self._node, tape.nodes)),
            "escapes": [(count, tensor, self._line(line)) for count, tensor, line in tape.escapes],
            "unseen": [words.replace(f"{self._folder}{os.sep}", "") for words in tape.unseen],
            "segments": self._plain(kept.segments),
            "sketches": self._array(sketches, f"{prefix}sketches"),
            "probes": self._array(np.array(probes, np.float32).reshape(-1, 1 + PROBE_ROW), f"{prefix}probes"),
            "rounding": self._array(kept.rounding, f"{prefix}rounding"),
            "optimised": self._plain(tuple(kept.optimised.items())),
            "averages": self._plain(tuple(kept.averages.items())),
        }

    def _node(self, node: Node) -> dict[str, Any]:
        written: dict[str, Any] = self._plain(node)
        if node.lines:
            written["lines"] = list(map(self._line, node.lines))
        if node.built:
            written["built"] = self._line(node.built)
        return written

    def _line(self, line: str) -> str:
        """Of a file elsewhere, only the last parts are kept."""
        path = Path(line)
        if path.is_relative_to(self._folder):
            return path.relative_to(self._folder).as_posix()
        return f".../{path.parent.name}/{path.name}" if path.is_absolute() else line

    def _array(self, array: Array, name: str) -> str:
        """Equal arrays are stored once."""
        if array.dtype.kind not in "biufc":
            raise XcheckError(f"a baseline cannot hold {array.dtype} values, which the {self._side} has")
        array = np.asarray(array, order="C")  # safetensors would save a strided array wrongly.
        key = array.dtype.str, array.shape, hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()
        if key not in self._known:
            self._known[key] = f"{self._side}/{name or f'extra/{len(self.arrays)}'}"
            self.arrays[self._known[key]] = array
        return self._known[key]

    def _plain(self, value: Any) -> Any:
        """A JSON array is a tuple. What else JSON lacks is an object with one key, which starts with `$`."""
        if isinstance(value, np.ndarray):
            return {"$array": self._array(value, "")}
        if isinstance(value, np.generic):
            return self._plain(value.item())
        if type(value) in _FIELDS:
            given = (
                (f, getattr(value, f.name)) for f in fields(value) if f.name in _FIELDS[type(value)].split()
            )
            defaults = {
                f.name: f.default_factory() for f in fields(value) if f.default_factory is not MISSING
            }
            return {
                f.name: self._plain(x)
                for f, x in given
                if isinstance(x, np.ndarray) or type(value) is About or x != defaults.get(f.name, f.default)
            }
        if isinstance(value, Mapping):
            if all(isinstance(key, str) and not key.startswith("$") for key in value):
                return {key: self._plain(child) for key, child in value.items()}
            return {"$dict": self._plain(tuple(value.items()))}
        if isinstance(value, tuple | list):
            children = list(map(self._plain, value))
            return children if isinstance(value, tuple) else {"$list": children}
        if isinstance(value, slice):
            return {"$slice": self._plain((value.start, value.stop, value.step))}
        if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
            return {f"${type(value).__name__}": str(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        raise XcheckError(
            f"a baseline holds arrays and plain values, and the {self._side} has a {type(value).__name__}"
        )


class Reader:
    def __init__(self, arrays: Mapping[str, Array], folder: Path) -> None:
        self._arrays, self._folder = arrays, folder

    def baseline(self, document: Mapping[str, Any]) -> Baseline:
        sides = {name: self._recording(written) for name, written in document["sides"].items()}
        return Baseline(document["case"], sides, document["raising"])

    def _recording(self, written: Mapping[str, Any]) -> Recording:
        kept, own = self._kept(written["tape"]), written.get("backward")
        values = {name: kept.tape.values[tensor] for name, tensor in kept.tape.weights.items()}
        return Recording(
            written["label"],
            About(**self._plain(written["about"])),
            written["versions"],
            written["layout"],
            Inputs(**self._plain(written["inputs"])),
            {name: Weight(values[name], **rest) for name, rest in written["weights"].items()},
            kept,
            self._plain(written["untouched"]),
            written["varied"],
            written["widened"],
            written["training"] and self._trained(written["training"], values, list(written["weights"])),
            self._plain(written.get("unvaried", {})),
            self._plain(written.get("repeated")),
            dict(zip(own["wrt"], self._arrays[own["sketches"]], strict=True)) if own else {},
        )

    def _trained(self, written: Mapping[str, Any], values: Mapping[str, Array], names: list[str]) -> Trained:
        def taped(step: Mapping[str, Any]) -> tuple[StepTape, Kept]:
            kept, lines = self._kept(step["tape"]), (step["updates"], step["crossings"])
            return StepTape(kept.tape, step["state"], *(tuple(map(self._line, x)) for x in lines)), kept

        like = {name: values[name] for name in names}
        return Trained(
            tuple(Inputs(**batch) for batch in self._plain(written["batches"])),
            written["inputs"],
            written["steps"],
            tuple(map(taped, written["tapes"].values())),
            tuple(self._log(written["real"], like)),
            tuple(self._log(written["probe"], like)),
            self._arrays[written["made_up"]],
        )

    def _log(self, written: Mapping[str, Any], like: Mapping[str, Array]) -> Iterator[Turned]:
        ends = np.cumsum([value.size for value in like.values()], dtype=int)

        def split(row: Array) -> dict[str, Array]:
            parts = zip(like.items(), np.split(row, ends), strict=False)
            return {
                name: x.reshape(value.shape).astype(value.dtype, copy=False) for (name, value), x in parts
            }

        for at, step in enumerate(self._plain(written["steps"])):
            weights = self._arrays[written["weights"]][at]
            own = self._arrays[written["gradients"]][at] if "gradients" in written else np.zeros_like(weights)
            gradients = {n: x for i, (n, x) in enumerate(split(own).items()) if i not in step["ungraded"]}
            yield Turned(step["loss"], gradients, split(weights), step["crossings"], step["carried"])

    def _kept(self, written: Mapping[str, Any]) -> Kept:
        moves = {at: Move(**self._plain(x)) for at, x in enumerate(written["values"]) if isinstance(x, dict)}
        nodes = tuple(map(self._node, written["nodes"]))
        values = {at: self._arrays[key] for at, key in enumerate(written["values"]) if at not in moves}
        for tensor in (tensor for node in nodes for tensor in node.outputs if tensor in moves):
            values[tensor] = moves[tensor].apply([values[source] for source in moves[tensor].sources])
        tape = Tape(
            nodes,
            tuple(values[at] for at in range(len(values))),
            dict(written["narrow"]),
            written["inputs"],
            written["weights"],
            written["outputs"],
            escapes=tuple((count, tensor, self._line(line)) for count, tensor, line in written["escapes"]),
            unseen=tuple(written["unseen"]),
        )
        segments = self._segments(self._plain(written["segments"]), self._arrays[written["sketches"]])
        if (probes := self._arrays.get(written.get("probes", ""))) is not None:
            segments = tuple(
                replace(x, probes=probes[probes[:, 0] == at, 1:]) for at, x in enumerate(segments)
            )
        optimised, averages = (dict(self._plain(written[key])) for key in ("optimised", "averages"))
        return Kept(tape, moves, segments, self._arrays[written["rounding"]], optimised, averages)

    @staticmethod
    def _segments(written: Sequence[dict[str, Any]], sketches: Array) -> tuple[Measured, ...]:
        parts = np.split(sketches, np.cumsum([len(each["wrt"]) for each in written], dtype=int))
        return tuple(Measured(**each, sketches=part) for each, part in zip(written, parts, strict=False))

    def _node(self, written: Mapping[str, Any]) -> Node:
        found = self._plain(written)
        found["roles"] = tuple(Role(**role) for role in found.get("roles", ()))
        found["lines"] = tuple(map(self._line, found.get("lines", ())))
        found["built"] = found.get("built") and self._line(found["built"])
        return Node(**found)

    def _line(self, line: str) -> str:
        return line if line.startswith(("<", ".../")) else str(self._folder / line)

    def _plain(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self._plain, value))
        if not isinstance(value, dict):
            return value
        found = {key: self._plain(child) for key, child in value.items()}
        makers: dict[str, Any] = {"$list": list, "$dict": dict, "$float": float, "$complex": complex}
        makers |= {"$array": self._arrays.__getitem__, "$slice": lambda parts: slice(*parts)}
        return next((makers[key](child) for key, child in found.items() if key in makers), found)
