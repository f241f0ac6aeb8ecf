import json

import pytest

from tests.deployment import wait_for

pytestmark = pytest.mark.slow


def test_a_reload_turns_it_on_and_it_outlasts_the_deployment(deploy, tmp_path):
    pair = deploy({"prefill": None, "decode": None, "unified": {"kv_cache": "4MiB"}}).up()
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o755)
    pair.change({"cache": {"disk": "1GiB", "path": "open"}})
    refused = pair.pdctl("reload")
    assert refused.returncode and "open to other users" in refused.stderr
    pair.change({"cache": {"path": None}})
    result = pair.pdctl("reload")
    assert result.returncode == 0, result.stderr
    folder = pair.home / "cache/kv" / pair.name
    assert folder.stat().st_mode & 0o777 == 0o700
    assert str(folder) in " ".join(pair.process("unified-0").cmdline())
    pair.text("word " * 200)
    wait_for(lambda: "pdctl_disk_cache_bytes 512" in pair.http.get(f"{pair.url}/metrics").text)
    (tmp_path / "decode.crash").write_text("RuntimeError: no such kernel")  # it is a kv_consumer too
    failing = {"env": {"STANDIN_FAULTS": str(tmp_path)}}
    pair.change({"cache": {"disk": "2GiB", "path": "new"}, "engine": failing})
    assert "rolled back" in pair.pdctl("reload").stderr
    pair.down()
    cleared = json.loads(pair.pdctl("cache", "clear", "--json").stdout)
    assert (cleared["path"], cleared["limit_bytes"], cleared["bytes"]) == (str(folder), 2**30, 512)
