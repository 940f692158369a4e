"""A case, validated. Paths are absolute."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from xcheck.tape.data import Array
from xcheck.tape.precision import PrecisionMode

if TYPE_CHECKING:  # It brings the catalogue of layers, which the command line's start-up can do without.
    from xcheck.spec.batches import Batches
    from xcheck.spec.plan import Plan

WeightsMode: TypeAlias = Literal["copy", "keep"]
Device: TypeAlias = Literal["cpu", "cuda"]
ChannelLayout: TypeAlias = Literal["channels_first", "channels_last"]


@dataclass(frozen=True)
class Source:
    """`FILE.py:NAME`, `package.module:NAME`, or a file or folder of data."""

    folder: Path
    """Importable while the source is loaded."""
    file: Path | None = None
    module: str | None = None
    name: str | None = None
    """A dotted attribute of the file or module; None for a data file."""


@dataclass(frozen=True)
class SideSource:
    model: Source
    layout: ChannelLayout | None = None
    step: Source | str | None = None
    """Its `make_step`, or `xcheck.tape.training.COMPILED`."""
    python: Path | None = None
    """Another environment's interpreter."""
    device: Device = "cpu"
    precision: tuple[PrecisionMode, ...] = ()


@dataclass(frozen=True)
class Expect:
    """The first finding."""

    diverges: str | None = None
    cause: str | None = None


@dataclass(frozen=True)
class Spec:
    plan: "Plan"
    inputs: Mapping[str, Array]
    """Drawn or read; floats are float32. With training, the first batch."""
    seed: int = 0
    frameworks: tuple[str, ...] | None = None
    """None for all that are installed."""
    literal: Mapping[str, Mapping[str, Mapping[str, Any]]] = field(default_factory=dict)
    """Framework, then the name of a layer or a part of the training, then native arguments."""
    batches: "Batches | None" = None
    """Present if the plan has training."""
    device: Device = "cpu"
    precision: tuple[PrecisionMode, ...] = ()


@dataclass(frozen=True)
class Case:
    """A spec or a reference with its inputs, and perhaps a port."""

    path: str
    """As given."""
    spec: Spec | None = None
    reference: SideSource | None = None
    port: SideSource | None = None
    inputs: Source | None = None
    further_inputs: tuple[Source, ...] = ()
    """Their arguments follow those of `inputs`."""
    targets: Source | None = None
    steps: int = 0
    """Of the sides' own training steps, each on the same batch."""
    weights: WeightsMode = "keep"
    weight_map: Mapping[str, str] = field(default_factory=dict)
    """A port's weight or module, and the reference's that it comes from, where pairing is ambiguous."""
    expect: Expect | None = None
    description: str = ""
