from pathlib import Path

import pytest

from xcheck.case.load import load_case
from xcheck.checks import Wishes, check

CASES = sorted((Path(__file__).parents[2] / "cases").glob("*.yaml"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_it_comes_out_as_it_says(path, pool):
    case = load_case(str(path))
    report = check(case, pool, Wishes())
    assert report.exit_status == 0, report
    assert not (report.doubts or report.warnings), report
    assert path.read_text(encoding="utf-8").startswith("# ")
    if case.spec and case.spec.literal:
        assert case.expect.diverges and case.expect.cause
        assert all(finding.confirmed and finding.fix for finding in report.findings), report
