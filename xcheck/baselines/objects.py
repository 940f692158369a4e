"""Baselines of live objects, in this process: what pytest's fixture does."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from xcheck.baselines import files, identity
from xcheck.baselines.cases import report_on
from xcheck.baselines.changes import Maker
from xcheck.baselines.checkpoints import files_for
from xcheck.baselines.comparing import Origin, verify_side
from xcheck.baselines.data import Baseline
from xcheck.baselines.models import record_model
from xcheck.case.data import Source
from xcheck.engine.tally import Tally, listed
from xcheck.errors import XcheckError
from xcheck.outputs import kinds
from xcheck.outputs.writing import Output
from xcheck.report.data import Report
from xcheck.sides import Given, Opened
from xcheck.tape.trees import map_inputs
from xcheck.training.course import STEPS, Course
from xcheck.workers.opening import inputs_of, targets_of
from xcheck.workers.proxy import open_here

_SIDE = "model"


def check_object(
    file: Path,
    folder: Path,
    model: object,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    step: object = None,
    targets: Any = None,
    steps: int = STEPS,
    update: bool = False,
    source: Source | None = None,
) -> Report:
    """With `update`, the model is recorded first. Source lines are stored relative to `folder`.

    `source` is the code that made the model.
    """
    if step is None and targets is not None:
        raise XcheckError("`targets` needs `step`, the function that makes a training step")
    arguments = inputs_of(*inputs, **(kwargs or {}))
    labels = targets_of(targets)
    course = None if step is None else Course.repeating(arguments, labels, steps)
    given = Given(arguments, course=course)
    # Only their forms, since the test may draw new values every time.
    forms = (map_inputs(given, lambda _, x: f"{x.dtype} {x.shape}") for given in (arguments, labels))
    parts = dict(
        zip(("inputs", "targets", "steps"), (*map(repr, forms), 0 if step is None else steps), strict=True)
    )
    digests = {key: identity.digest(part) for key, part in parts.items()}
    if not update and not file.exists():
        raise XcheckError(f"the baseline {file} is missing\nhelp: make it with `pytest --xcheck-update`")
    if update and file.is_file():
        Output(file, kinds.BASELINE).require_replaceable(file)
    side = open_here("the model", model)
    opened = Opened(side, "the model", trainer=None if step is None else side.trainer(step))
    if update:
        recording = record_model(_SIDE, opened, given, varies=False, is_remote=False)
        files.write(file, Baseline(digests, {_SIDE: recording}), folder, update=True)
    baseline = files.read(file, folder)
    if changed := identity.changes(baseline.case, digests):
        raise XcheckError(
            f"the test has changed since its baseline {file} was recorded: the {listed(changed)}\n"
            "help: undo the change, or run `pytest --xcheck-update` in the environment that you trust"
        )
    origin: Origin = "fixed" if isinstance(model, str | os.PathLike) else "code"
    maker = Maker(baseline.sides[_SIDE], files=partial(files_for, source))
    verified = verify_side(_SIDE, maker, opened, origin, given, is_remote=False)
    return report_on("", [verified], {}, Tally(), rounding=False)
