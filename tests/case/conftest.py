import textwrap

import pytest

from xcheck.case.load import load_case
from xcheck.errors import XcheckError


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads text or bytes as case.yaml, in a folder of its own that is also the working one."""
    monkeypatch.chdir(tmp_path)

    def load(text):
        (tmp_path / "case.yaml").write_bytes(
            textwrap.dedent(text).encode() if isinstance(text, str) else text
        )
        return load_case("case.yaml")

    return load


@pytest.fixture
def refusal(load):
    def refusal(text):
        with pytest.raises(XcheckError) as caught:
            load(text)
        return str(caught.value)

    return refusal
