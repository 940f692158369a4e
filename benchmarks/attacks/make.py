"""Write the cases out as FOLDER/faulty/NAME and FOLDER/correct/NAME."""

import argparse
import importlib
import json
import sys
import warnings
from pathlib import Path

DOMAINS = [
    "audio", "vision", "detection", "graphs", "control", "generative", "recommenders", "science", "sequences",
    "losses", "training",
]  # fmt: skip


def cases():
    found = [case for domain in DOMAINS for case in importlib.import_module(domain).CASES]
    if len({case.name for case in found}) != len(found):
        raise ValueError("two cases share a name")
    return found


def write(case, root):
    for kind, verdict in ("faulty", "diverged"), ("correct", "equivalent"):
        folder = root / kind / case.name
        folder.mkdir(parents=True, exist_ok=True)
        label = {"verdict": verdict} | ({"or": "inconclusive"} if case.arguable and kind == "faulty" else {})
        for name, text in (case.files(kind == "faulty") | {"label.json": json.dumps(label) + "\n"}).items():
            (folder / name).write_text(text)
        if case.port.framework == "onnx":
            importlib.import_module("prove").export(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="only these cases")
    parser.add_argument("--verify", action="store_true", help="prove each label by running both sides")
    options = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    chosen = [case for case in cases() if not options.names or case.name in options.names]
    if unknown := set(options.names) - {case.name for case in chosen}:
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    failed = 0
    for case in chosen:
        try:
            write(case, options.folder)
            if not options.verify:
                continue
            proved, evidence = importlib.import_module("prove").prove(case, options.folder)
        except Exception as problem:
            proved, evidence = False, f"{type(problem).__name__}: {problem}"
        failed += not proved
        print(f"{'ok    ' if proved else 'FAILED'} {case.name:34} {evidence}", flush=True)
    print(f"{len(chosen) - failed} of {len(chosen)} pairs {'proved' if options.verify else 'written'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
