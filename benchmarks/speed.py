"""xcheck's speed, each figure beside what it is held against: speed.py [--portbench DIR] [PART...]."""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from timing import peak_mebibytes, run, side_by_side

ROOT = Path(__file__).resolve().parents[1]
PYTHON, XCHECK = sys.executable, Path(sys.executable).with_name("xcheck")
GELU = ROOT / "cases" / "gelu.yaml"


def ratio(results, name, against, most):
    mine, theirs = results[name].seconds, results[against].seconds
    mark = "met" if mine <= most * theirs else "MISSED"
    times = f"{name}: {mine:.2f} s, {against}: {theirs:.2f} s"
    print(f"{times}, ratio {mine / theirs:.2f}, target {most:.2f} {mark}")


def cold(*arguments, **options):
    """With an empty compilation cache, as on first use."""
    with tempfile.TemporaryDirectory() as cache:
        return run([[XCHECK, *arguments]], env={**os.environ, "XDG_CACHE_HOME": cache}, **options)


def start(folder, arguments):
    (bad := folder / "bad.yaml").write_text(GELU.read_text().replace("features: 32", "features: many"))
    imports = "import torch, jax, flax.nnx, tensorflow, keras, onnx, onnxruntime"
    work = {
        "cold run": partial(cold, "run", GELU),
        "importing the frameworks": partial(run, [[PYTHON, "-c", imports]]),
        "--help": partial(run, [[XCHECK, "--help"]]),
        "a schema error": partial(run, [[XCHECK, "run", bad]]),
        "importing NumPy": partial(run, [[PYTHON, "-c", "import numpy"]]),
    }
    results = side_by_side(work, arguments.rounds)
    assert "gelu-approximation (confirmed)" in results["cold run"].output
    ratio(results, "cold run", "importing the frameworks", 1.2)
    ratio(results, "--help", "importing NumPy", 5)
    ratio(results, "a schema error", "importing NumPy", 5)


def batch(folder, arguments, count=20):
    cases = [folder / f"{seed}.yaml" for seed in range(count + 1)]
    for seed, case in enumerate(cases):
        case.write_text(f"{GELU.read_text()}seed: {seed}\n")
    work = {"one": partial(cold, "run", cases[0]), "all": partial(cold, "run", *cases)}
    results = side_by_side(work, arguments.rounds)
    assert f"{count + 1} as expected" in results["all"].output
    first, further = results["one"].seconds, (results["all"].seconds - results["one"].seconds) / count
    print(f"first case: {first:.2f} s, each further: {further:.3f} s, {further / first:.1%}, target 3%")


def onnx(folder, arguments):
    """Needs Polygraphy, as the peer."""
    from real import resnet

    node = resnet.export(folder)
    peer = [PYTHON, "-c", "import sys; from polygraphy.tools._main import main; sys.exit(main())", "run"]
    everything = ["--onnxrt", "--onnx-outputs", "mark", "all"]

    def polygraphy(port):
        saving, loading = (
            [f"--{how}-inputs", "x.json", f"--{how}-outputs", "y.json"] for how in ("save", "load")
        )
        return [[*peer, "plain.onnx", *everything, *saving], [*peer, port, *everything, *loading]]

    def xcheck(port):
        return [[XCHECK, "compare", "plain.onnx", port]]

    tools = {"xcheck": xcheck("changed.onnx"), "Polygraphy": polygraphy("changed.onnx")}
    results = side_by_side({name: partial(run, c, cwd=folder) for name, c in tools.items()}, arguments.rounds)
    print(f"changed {node}:\n{results['xcheck'].output}")
    ratio(results, "xcheck", "Polygraphy", 1 / 3)
    print(*(f"{name}: {peak_mebibytes(c, cwd=folder):.0f} MiB" for name, c in tools.items()), sep=", ")
    print("folded:", run(xcheck("folded.onnx"), cwd=folder).output.splitlines()[0])
    failed = run(polygraphy("folded.onnx"), cwd=folder).output.count("FAILED | Output")
    print(f"folded: Polygraphy fails {failed} tensors")


def pairs(folder, arguments):
    """Each pair without a training step against its own truth.py, both from a new process."""
    if not arguments.portbench:
        return print("skipped: give --portbench")
    for case in sorted(arguments.portbench.glob("pairs/*/case.yaml")):
        if "step" not in case.read_text():
            truth = [[PYTHON, "-B", "-c", "import port, truth; truth.observe(port)"]]
            work = {
                case.parent.name: partial(cold, "run", case),
                "truth.py": partial(run, truth, cwd=case.parent),
            }
            results = side_by_side(work, arguments.rounds)
            assert results[case.parent.name].output.startswith("equivalent")
            ratio(results, case.parent.name, "truth.py", 2)
    return None


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, batch, onnx, pairs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; default: all")
    parser.add_argument("--portbench", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    for name in given.parts or parts:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch), given)
