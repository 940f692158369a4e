"""Position signals that differ: rotations of queries and keys, and tables that are added."""

import numpy as np

from xcheck.causes.evidence import Evidence
from xcheck.causes.positions.frequencies import unlike
from xcheck.causes.positions.rotations import explained
from xcheck.causes.positions.tables import tables
from xcheck.causes.registry import Diagnosis, also, cause
from xcheck.causes.surgery import Twins, error_after


@cause("position-encoding")
def rotated_otherwise(seen: Evidence) -> Diagnosis | None:
    """The sides tell the model about positions in different ways.

    No framework has a default here, so each model's code decides:

    - Rotary positions turn pairs of features: (j, j + d/2) in GPT-NeoX and most PyTorch code, (2j, 2j + 1)
      in GPT-J and wherever complex numbers are used. The base is often 10000, but 500000 or more in recent
      models. They apply to queries and keys, not values, and sometimes to only part of each head.
    - A learned table may start at another row (2 in RoBERTa and BART), or leave out a class token.
    - Sinusoids have their sines and cosines interleaved or in two halves, and divide the exponent by d/2 or
      by d/2 - 1. They are added before or after the embedding is scaled.
    - Relative and ALiBi biases differ in the sign of the distance and in each head's slope.

    The output typically moves by 0.1 to 1, and often not at all at the first position. Use the reference's
    setting. For the other rotary pairing you can instead permute each head's columns of the query and key
    weights in the converter. In ONNX, `RotaryEmbedding` has the attribute `interleaved`.
    """
    found = seen.once(explained)
    if found.rotations is None:
        return None
    theirs, ours = found.rotations
    node = (
        next((at for at in reversed(ours[0].nodes) if seen.port.graph.computes(at)), None) if ours else None
    )
    summary = "the port's rotary positions turn other tensors, or by other angles, than the reference's"
    fix = "rotate the same tensors as the reference, at the same step and with the same positions"
    if not ours:
        summary = "the reference applies rotary positions here, and the port does not"
        fix = "rotate it too, with " + " and ".join(
            words for name, words in theirs[0].settings.items() if name in ("pairs", "base")
        )
    elif not theirs:
        summary, fix = (
            "the port applies rotary positions here, and the reference does not",
            "do not rotate this tensor",
        )
    elif len(theirs) != len(ours):
        summary = (
            f"the port applies rotary positions to {len(ours)} tensors, and the reference to {len(theirs)}"
        )
    for first, second in zip(theirs, ours, strict=False) if len(theirs) == len(ours) else ():
        if words := unlike(first.settings, second.settings):
            summary = f"the port's rotary positions use {words[1]}, and the reference's {words[0]}"
            fix, node = f"use {words[0]}", max(filter(seen.port.graph.computes, second.nodes), default=None)
            if first.settings["pairs"] == words[0]:
                fix += ", or permute each head's columns of the query and key weights in the converter"
            break
    return Diagnosis(summary=summary, fix=fix, fixed_error=found.fixed_error, node=node)


@also("position-encoding")
def added_otherwise(seen: Evidence) -> Diagnosis | None:
    """Learned and sinusoidal tables: to blame if the sides agree without them."""
    theirs, ours = both = [tables(seen, view) for view in seen.sides]

    def without(twins: Twins) -> Twins:
        first, second = (
            twin.fed({table.tensor: np.zeros(twin.view.graph.values[table.tensor].shape) for table in own})
            for twin, own in zip(twins, both, strict=True)
        )
        return first, second

    if not any(both) or (error := error_after(seen, without)) is None:
        return None
    summary = "the port adds other position values than the reference, or adds them at another step"
    fix = "add the reference's table to the same tensor, at the same positions"
    if not ours:
        summary, fix = "the reference adds a table of positions here, and the port does not", "add it here"
    elif not theirs:
        summary, fix = (
            "the port adds a table of positions here, and the reference does not",
            "do not add it here",
        )
    elif words := unlike(theirs[0].settings, ours[0].settings):
        summary, fix = (
            f"the port's table of positions has {words[1]}, and the reference's {words[0]}",
            f"use {words[0]}",
        )
    return Diagnosis(summary=summary, fix=fix, fixed_error=error, node=ours[0].node if ours else None)
