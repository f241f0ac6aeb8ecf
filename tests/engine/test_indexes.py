import os
import socket

import pytest

from pdctl.engine.install import indexes
from pdctl.engine.install.indexes import PYPI, Indexes, configured_indexes
from pdctl.errors import BadInputError
from tests.engine.stand_ins import serve, write_files


def test_pips_files_and_variables_rank_as_in_pip(tmp_path):
    write_files(
        tmp_path,
        {
            "xdg/pip/pip.conf": "[install]\nfind-links = /a\n  /b\n[global]\ntrusted-host = one\n",
            ".config/pip/pip.conf": "[global]\nfind-links=/c\ntrusted_host=two\nindex-url=file:///user%20s\n"
            "extra-index-url = file:///extra\n",
        },
    )
    env = {
        "HOME": str(tmp_path),
        "XDG_CONFIG_DIRS": str(tmp_path / "xdg"),
        "PIP_EXTRA_INDEX_URL": "file:///env",
    }
    found = configured_indexes(env)
    assert found.urls == ("file:///user%20s", "file:///env")
    assert (found.find_links, found.trusted_hosts) == (("file:///a", "file:///b"), ("two",))
    assert configured_indexes(env | {"PIP_CONFIG_FILE": os.devnull}).urls == (PYPI, "file:///env")
    assert configured_indexes(env | {"PIP_NO_INDEX": "true"}).urls == ()


def test_a_broken_pip_conf_is_named_but_not_quoted(tmp_path):
    write_files(tmp_path, {"pip.conf": "index-url = https://me:secret@mirror"})
    with pytest.raises(BadInputError, match=r"pip\.conf") as raised:
        configured_indexes({"PIP_CONFIG_FILE": str(tmp_path / "pip.conf")})
    assert "secret" not in raised.value.message


def test_absent_folders_are_passed_over_quietly(tmp_path):
    absent = (tmp_path / "absent").as_uri()
    with serve(lambda path: (404, {}, b"")) as server:
        left = Indexes((absent, server.url), (absent, tmp_path.as_uri())).reachable()
    assert left == Indexes((server.url,), (tmp_path.as_uri(),))


def test_a_silent_index_is_dropped_and_reported_without_its_password(monkeypatch):
    monkeypatch.setattr(indexes, "REACH_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as server:
        left = Indexes((f"http://me:secret@127.0.0.1:{server.getsockname()[1]}",)).reachable()
    assert left.urls == ()
    assert "no answer" in left.unreachable[0]
    assert "secret" not in left.unreachable[0]
