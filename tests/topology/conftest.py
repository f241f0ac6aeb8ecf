import pytest

from pdctl.errors import BadInputError
from pdctl.topology.load import load_topology


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads text or bytes as t.yaml, with any --set options."""
    monkeypatch.chdir(tmp_path)

    def load(content, *overrides, model=None):
        (tmp_path / "t.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_topology("t.yaml", model, overrides)

    return load


@pytest.fixture
def refusal(load):
    """The message and the fix for a file that must not load."""

    def refusal(content, *overrides):
        with pytest.raises(BadInputError) as caught:
            load(content, *overrides)
        return f"{caught.value.message} | {caught.value.fix}"

    return refusal
