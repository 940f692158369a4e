"""Two latent vectors with their class labels, and the reference's state dict."""

import numpy as np


def inputs():
    return np.random.default_rng(31).standard_normal((2, 9), dtype=np.float32), np.array([3, 0])


def checkpoint():
    rng = np.random.default_rng(0)
    arrays = {"label.weight": rng.normal(0, 1, (4, 5))}
    kernels = {"main.0": (96, 14), "main.4": (16, 12, 4, 4), "main.7": (12, 8, 3, 3)}
    kernels |= {"main.12": (8, 8, 3, 3), "main.15": (12, 8, 3, 3)}
    for name, shape in kernels.items():
        arrays[f"{name}.weight"] = rng.normal(0, 0.2, shape)
    for name, width in [("main.0", 96), ("main.15", 12)]:
        arrays[f"{name}.bias"] = rng.normal(0, 0.1, width)
    arrays["main.15.weight"] /= 2
    for name, width in [("main.2", 16), ("main.5", 12), ("main.8", 8), ("main.13", 8)]:
        arrays |= {f"{name}.weight": rng.uniform(0.7, 1.3, width), f"{name}.bias": rng.normal(0, 0.2, width)}
        if name != "main.13":
            arrays[f"{name}.running_mean"] = rng.normal(0, 0.2, width)
            arrays[f"{name}.running_var"] = rng.uniform(0.5, 1.5, width)
    return {name: array.astype(np.float32) for name, array in arrays.items()}
