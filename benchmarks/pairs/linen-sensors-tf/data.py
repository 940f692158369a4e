"""Three windows of eight readings from four sensors, and the reference's checkpoint."""

import numpy as np


def inputs():
    return (np.random.default_rng(21).standard_normal((3, 8, 4), dtype=np.float32),)


def checkpoint():
    """Flax's parameters, by path."""
    biased = {"bank/narrow": (2, 4, 3), "bank/wide": (5, 4, 3), "bank/pooled": (1, 4, 3)}
    biased |= {"score": (10, 2), "classes": (20, 5), "gru/hn": (10, 10)}
    biased |= {f"gru/i{gate}": (12, 10) for gate in "rzn"}
    biased |= {f"{cell}/h{gate}": (6, 6) for cell in ("ahead", "behind") for gate in "ifgo"}
    plain = {f"{cell}/i{gate}": (13, 6) for cell in ("ahead", "behind") for gate in "ifgo"}
    plain |= {"gru/hr": (10, 10), "gru/hz": (10, 10)}

    rng, arrays = np.random.default_rng(0), {}
    for name, shape in (biased | plain).items():
        arrays[f"{name}/kernel"] = rng.normal(0, 1.5 / np.sqrt(np.prod(shape[:-1])), shape)
        if name in biased:
            arrays[f"{name}/bias"] = rng.normal(0, 0.2, shape[-1])
    del arrays["score/bias"]
    return {name: array.astype(np.float32) for name, array in arrays.items()}
