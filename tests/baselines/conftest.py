from pathlib import Path

import pytest

from xcheck.baselines import jobs
from xcheck.case.load import load_case


class Bench:
    """A folder with a case and its baselines."""

    def __init__(self, write, pool, folder):
        self.write, self.pool, self.folder = write, pool, folder
        self.baselines = folder / "baselines"
        self.file = self.baselines / "case.json"

    def load(self, text=None):
        return load_case(str(self.write("case.yaml", text) if text else self.folder / "case.yaml"))

    def try_record(self, text=None, **options):
        return jobs.record(self.load(text), self.pool, self.baselines, **{"update": False, **options})

    def record(self, text=None, **options):
        report = self.try_record(text, **options)
        assert report.error is None, report.error
        return report

    def verify(self, text=None):
        return jobs.verify(self.load(text), self.pool, self.baselines, rounding=True)

    def edit(self, name, old, new):
        path = Path(self.folder, name)
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def contents(self):
        return {path.name: path.read_bytes() for path in self.baselines.iterdir()}


@pytest.fixture
def bench(write, pool, tmp_path):
    return Bench(write, pool, tmp_path)
