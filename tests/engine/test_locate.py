import sys

import pytest

from pdctl.engine import locate
from pdctl.engine.locate import find_python
from pdctl.errors import BadInputError


def program(path, text="#!/bin/sh\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


@pytest.fixture(autouse=True)
def no_engine(home, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setattr(locate, "find_spec", lambda name: None)


def test_each_place_overrides_the_one_before(home, tmp_path, monkeypatch):
    assert find_python(None) is None
    on_path = program(tmp_path / "theirs/python3.12")
    program(tmp_path / "path/vllm", f"#!{on_path}\nimport vllm\n")
    assert find_python(None) == on_path
    monkeypatch.setattr(locate, "find_spec", lambda name: pytest.__spec__)
    assert find_python(None) == sys.executable
    installed = program(home / "data/engine/bin/python")
    assert find_python(None) == installed
    monkeypatch.setenv("PDCTL_PYTHON", program(tmp_path / "variable"))
    assert find_python(None) == str(tmp_path / "variable")
    assert find_python(program(tmp_path / "explicit")) == str(tmp_path / "explicit")


def test_a_vllm_command_under_a_path_with_a_space(tmp_path):
    python = program(tmp_path / "my env/python")
    program(tmp_path / "path/vllm", f"#!/bin/sh\n'''exec' \"{python}\" \"$0\" \"$@\"\n' '''\n")
    assert find_python(None) == python


def test_a_relative_folder_or_link_keeps_its_environment(tmp_path, monkeypatch):
    link = tmp_path / "env/bin/python"
    link.parent.mkdir(parents=True)
    link.symlink_to(sys.executable)
    monkeypatch.chdir(tmp_path)
    assert [find_python(name) for name in ("env", "./env", "env/bin/python")] == [str(link)] * 3


def test_a_wrong_path_names_its_setting(monkeypatch):
    monkeypatch.setenv("PDCTL_PYTHON", "~nobody-here/python")
    with pytest.raises(BadInputError) as raised:
        find_python(None)
    assert "PDCTL_PYTHON" in raised.value.fix
