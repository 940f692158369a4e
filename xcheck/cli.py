"""The command line. Each command imports what it needs, so that help and errors come at once."""

import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import click

from xcheck.errors import XcheckError

if TYPE_CHECKING:
    from xcheck.case.data import Case

_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
_OPTIONS = (
    click.option("--json", "json_file", type=_FILE, help="Also write the report to this file."),
    click.option(
        "--show-map", is_flag=True, help="Print which weight of the reference each of the port's is."
    ),
    click.option("--export", type=_FILE, help="Write the reference's weights as a checkpoint for the port."),
    click.option(
        "--timeout",
        type=click.FloatRange(0, 1e6, min_open=True),
        default=600.0,
        show_default=True,
        help="Seconds after which a silent worker counts as hung.",
    ),
)


def _shared(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="xcheck-ml", prog_name="xcheck")
def main() -> None:
    """Find where two implementations of a model first differ, why, and the fix.

    Exit status: 0, as expected; 1, diverged; 2, bad input or an error; 3, inconclusive.
    """


@main.command()
@click.argument("cases", nargs=-1, required=True, metavar="CASE_OR_FOLDER...")
@click.option("--literal", is_flag=True, help="Translate nothing in a spec, as a line-by-line port would.")
@click.option("--show-code", is_flag=True, help="Print the code that each framework ran for a spec.")
@_shared
def run(cases: Sequence[str], **options: Any) -> None:
    """Check case files. A folder stands for every .yaml and .yml file below it."""
    from xcheck.case.load import load_case

    def load(path: str) -> "Case":
        if Path(path).is_dir():
            raise XcheckError("this folder holds no .yaml or .yml file")
        return load_case(path)

    paths = [path for given in cases for path in _expanded(given)]
    if options["export"] and len(paths) > 1:
        raise click.UsageError("--export takes one case")
    _check([(path, load) for path in paths], **options)


@main.command()
@click.argument("reference")
@click.argument("port")
@click.option("--inputs", metavar="SOURCE", help="A .npy, .npz or .safetensors file, or FILE.py:NAME.")
@click.option(
    "--weights",
    type=click.Choice(["copy", "keep"]),
    default="keep",
    show_default=True,
    help="Copy the reference's weights into the port, or test the port's own.",
)
@_shared
def compare(
    reference: str, port: str, inputs: str | None, weights: Literal["copy", "keep"], **options: Any
) -> None:
    """Compare two models. Each is FILE.py:NAME, package.module:NAME, or a model file."""
    from xcheck.case.data import Case, SideSource
    from xcheck.case.sources import inputs_source, model_source

    def load(path: str) -> Case:
        theirs, ours = (SideSource(model_source(text, Path.cwd())) for text in (reference, port))
        source = inputs_source(inputs, Path.cwd()) if inputs else None
        return Case(path, reference=theirs, port=ours, inputs=source, weights=weights)

    _check([("", load)], **options)


@main.command()
@click.argument("cause", required=False)
def explain(cause: str | None) -> None:
    """Say what a cause means and how to fix it. Without one, list them all."""
    from xcheck.case.hints import did_you_mean
    from xcheck.causes.registry import causes

    known = causes()
    if cause is None:
        width = max(map(len, known))
        click.echo("\n".join(f"{id:<{width}}  {it.explanation.splitlines()[0]}" for id, it in known.items()))
    elif cause in known:
        click.echo(f"{cause}\n\n{known[cause].explanation}")
    else:
        hint = did_you_mean(cause, list(known)) or "`xcheck explain` lists the causes"
        raise click.UsageError(f"there is no cause {cause!r}; {hint}")


def _expanded(given: str) -> list[str]:
    if not (folder := Path(given)).is_dir():
        return [given]
    files = (path for path in sorted(folder.rglob("*")) if path.suffix in (".yaml", ".yml"))
    visible = [str(p) for p in files if not any(part.startswith(".") for part in p.relative_to(folder).parts)]
    return visible or [given]


def _check(
    loaders: Sequence[tuple[str, Callable[[str], "Case"]]],
    json_file: Path | None,
    timeout: float,
    **asked: Any,
) -> NoReturn:
    from xcheck.batch import check_all
    from xcheck.checks import Wishes
    from xcheck.report.data import exit_status
    from xcheck.report.jsonfile import to_json

    for file in (json_file, asked["export"]):
        if file and not file.absolute().parent.is_dir():
            raise click.UsageError(f"the folder of {str(file)!r} does not exist")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # Not under nohup.
            signal.signal(number, signal.default_int_handler)
    reports, is_interrupted = check_all(loaders, Wishes(**asked, rounding=bool(json_file)), timeout)
    if json_file:
        try:
            json_file.write_text(to_json(reports), encoding="utf-8")
        except OSError as error:
            raise click.UsageError(f"cannot write {str(json_file)!r}: {error.strerror}") from None
    sys.exit(130 if is_interrupted else exit_status(reports))
