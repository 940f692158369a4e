"""Recording a user's model."""

from collections.abc import Callable
from dataclasses import replace

from xcheck.baselines.capturing import recording_of
from xcheck.baselines.data import Recording
from xcheck.engine.edges import Images, checked, in_float32
from xcheck.engine.runs import Run
from xcheck.engine.tally import Tally
from xcheck.errors import Raised
from xcheck.precision.modes import half_of
from xcheck.precision.widening import Shipped
from xcheck.sides import Given, Opened
from xcheck.tape.precision import Precision
from xcheck.training.course import Course
from xcheck.weights.choices import Rules
from xcheck.weights.pairing import Pairing
from xcheck.weights.perturbing import perturbed
from xcheck.weights.uses import Uses


def record_model(name: str, opened: Opened, given: Given, *, varies: bool, is_remote: bool) -> Recording:
    """With `varies`, constant weights are varied first, as they are before any copy into a port."""
    run = Run.of(
        name,
        opened.side,
        in_float32(inputs := checked(given.inputs, Tally())) or inputs,
        given.weights,
        is_remote,
    )
    wide = _in_float32(run) if half_of(run.about.precision) or Shipped.of(run).held else None
    run = wide or run
    if failure := run.graph.tape.failure:
        raise Raised(f"the {name}", failure)
    if varies and not given.weights:
        varied = perturbed(Pairing(Uses(run), Uses(run), Rules({}, by_value=True), {}))
        run = run.with_weights(varied) if varied else run
    recording = replace(recording_of(run, opened), varied=run.given is not given.weights, widened=bool(wide))
    if recording.varied:
        recording = replace(recording, unvaried={name: run.own[name].value for name in run.given})
    return _with_log(recording, run, opened, given.course)


def _in_float32(run: Run) -> Run:
    """In 16 bits, another kernel would move the results further than most faults do."""
    run.side.use(Precision("float32"))
    return Run.of(run.name, run.side, run.inputs, run.given, run.is_remote)


def _with_log(recording: Recording, run: Run, opened: Opened, course: Course | None) -> Recording:
    if not (opened.trainer and course):
        return recording
    from xcheck.baselines.training import log_of

    return replace(recording, trained=log_of(run, opened.trainer, course))


def record_port(opened: Opened, reference: Recording, course: Course | None) -> Recording:
    """With its own weights, on the reference's inputs in its own layout."""
    stated = reference.layout, opened.layout

    def record(images: Images) -> Recording:
        moved = course and replace(course, batch=lambda step: images.for_port(course.batch(step)))
        given = Given(images.for_port(reference.inputs), course=moved)
        return record_model("port", opened, given, varies=False, is_remote=True)

    images = Images.between((reference.about, opened.side.about()), stated, reference.inputs)
    try:
        return record(images)
    except Raised:
        # Some models take images as their framework usually does not.
        if (
            images == Images()
            or any(stated)
            or isinstance(plain := attempt(lambda: record(Images())), Raised)
        ):
            raise
        return plain


def attempt(record: Callable[[], Recording]) -> Recording | Raised:
    """A case may well expect a side to raise."""
    try:
        return record()
    except Raised as error:
        return error


def kind_of(error: Raised) -> str:
    """The rest of the message may hold paths and addresses."""
    return error.failure.message.partition(":")[0].partition("\n")[0]
