import textwrap

import pytest

from xcheck.case.load import load_case
from xcheck.checks import Wishes, check
from xcheck.workers.pool import Pool


@pytest.fixture(scope="session")
def pool():
    """One set of workers for every test in this process."""
    with Pool() as shared:
        yield shared


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    return write


@pytest.fixture
def run_case(pool, write):
    def run_case(text, **wishes):
        return check(load_case(str(write("case.yaml", text))), pool, Wishes(**wishes))

    return run_case
