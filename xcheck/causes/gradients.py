"""Sides that agree forward and differ backward."""

import numpy as np

from xcheck.causes.evidence import Evidence
from xcheck.causes.registry import Diagnosis, cause
from xcheck.engine.measure import FAINT, relative
from xcheck.engine.trials import Request, Trials
from xcheck.tape.protocol import Replay

_STEP = 1e-6


@cause("stop-gradient", "gradient")
def stopped_gradient(seen: Evidence) -> Diagnosis | None:
    """One side stops a gradient that the other lets through.

    `detach()`, `.data`, `torch.no_grad()`, `jax.lax.stop_gradient` and `tf.stop_gradient` change no output,
    so the port infers correctly and trains differently. A tied weight that is read through `.data` learns
    from only one of its uses.
    """
    name, probe = seen.outcome.quantity, seen.outcome.probe
    plain, attached = seen.trials.run(*(Request(probe, gradients=True, attached=on) for on in (False, True)))
    if not all(name in result.gradients for result in (*plain, *attached)):
        return None
    before, after = ([result.gradients[name] for result in results] for results in (plain, attached))
    error = relative(*after)
    if error < FAINT / 10:
        stops = [relative(new, old) > FAINT / 10 for old, new in zip(before, after, strict=True)]
    else:
        stops = [not gradient.any() for gradient in before]
    if not any(stops):
        return None
    node = next((at for at, node in seen.port.nodes.items() if node.kind == "detach"), None)
    fixed = error if error < FAINT else None
    if all(stops):
        summary, fix = "the sides stop the gradient at different tensors", "stop it where the reference does"
    elif stops[1]:
        summary, fix = f"the port stops the gradient for {name}, and the reference does not", "let it through"
    else:
        summary, fix = (
            f"the reference stops the gradient for {name}, and the port does not",
            "stop it here too",
        )
    return Diagnosis(summary=summary, fix=fix, fixed_error=fixed, node=node)


def finite_differences(trials: Trials, name: str, request: Request) -> tuple[bool, bool] | None:
    """Whether each side's gradient is the slope of the output, which both share, in float64."""
    [results] = trials.run(request)
    if not all(name in result.gradients for result in results):
        return None
    run, inputs = trials.pair.reference, trials.inputs(request.probe)
    fed = {link.reference: x for link, x in zip(trials.segment.inputs, inputs, strict=True)}
    tensor = dict(zip(trials.input_names(), fed, strict=False)).get(
        name, run.graph.tape.weights.get(name, -1)
    )
    value = fed.get(tensor, run.graph.values[tensor]).astype(np.float64)
    # Along the difference of the two gradients, where they predict the most different slopes.
    direction = np.nan_to_num(results[1].gradients[name] - results[0].gradients[name])
    step = direction * (_STEP * (np.abs(value).max() or 1) / (np.abs(direction).max() or 1))
    output = (trials.segment.output.reference,)
    moved = [
        Replay(trials.segment.reference, {**fed, tensor: value + s}, output, wide=True) for s in (step, -step)
    ]
    up, down = run.side.replay(moved)
    if not (up.values and down.values and up.exact and step.any()):
        return None
    with np.errstate(invalid="ignore"):
        slope = np.nansum((up.values[0] - down.values[0]) * trials.cotangent) / 2
    first, second = (float(np.sum(result.gradients[name] * step)) for result in results)
    return abs(first - slope) < abs(first - second) / 20, abs(second - slope) < abs(first - second) / 20
