import json

import pytest

from pdctl.cli.bench_target import BenchTarget
from pdctl.runtime.client import find_status
from tests.cli.in_process import run

pytestmark = pytest.mark.slow


def test_a_change_of_keys_holds_when_its_command_returns_and_nothing_else_changes(deploy, monkeypatch):
    one = deploy({"prefill": None, "decode": None, "unified": {}, "proxy": {"api_key_file": "keys.txt"}})
    monkeypatch.setenv("PDCTL_HOME", str(one.home))

    def status_with(key):
        return one.http.get(f"{one.url}/v1/models", headers={"x-api-key": key}).status_code

    alice = run("keys", "add", "alice", "-t", one.file).stdout.strip()
    one.up()
    topology = one.file.read_text()
    one.file.write_text("half: [edited")
    added = json.loads(run("keys", "add", "bob", "--json").stdout)
    assert (status_with(alice), status_with(added["key"]), added["deployments"]) == (200, 200, [one.name])
    assert run("keys", "revoke", "alice", "--name", one.name).returncode == 0
    assert run("keys", "revoke", "bob").returncode == 2
    assert [status_with(key) for key in (alice, added["key"], "")] == [401, 200, 401]
    assert BenchTarget()._key_for(find_status(None)) == added["key"]

    one.file.write_text(topology.replace("keys.txt", "other.txt"))
    early = run("keys", "add", "carol", "-t", one.file)
    assert (early.returncode, f"pdctl reload {one.name}" in early.stderr) == (1, True)
    assert status_with(early.stdout.strip()) == 401
    one.down()
    assert run("keys", "list", "--name", one.name).stdout == "carol\n"
