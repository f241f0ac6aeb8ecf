"""Restart and reload, under load."""

import json
from contextlib import closing, suppress
from http.client import HTTPConnection

import pytest

from tests.deployment import Traffic, wait_for
from tests.standin.faults import held_step

pytestmark = pytest.mark.slow

PROMPTS = [" ".join(f"{word}{n}" for n in range(200)) for word in "abc"]
KEPT, REVOKED = "sk-4f9a1c7e2b8d4063a5e1", "sk-7b2e9d0c6a1f48e3b7c4"


def pids(pair):
    return {each["name"]: each["pid"] for each in pair.status()["instances"]}


def reload(pair, change, status=0):
    pair.change(change)
    result = pair.pdctl("reload")
    assert result.returncode == status, result.stderr
    assert pair.status()["state"] == "ready"
    return result.stdout + result.stderr


def test_a_rolling_restart_drains_and_loses_no_transfer(deploy):
    pair = deploy().up()
    before = pids(pair)
    with Traffic(pair, PROMPTS, 40):
        assert pair.pdctl("restart", "prefill-0").returncode == 0
        assert pair.metrics("decode-0").failed_loads == 0
        assert pids(pair)["decode-0"] == before["decode-0"]
        assert pair.pdctl("restart").returncode == 0
        assert pair.pdctl("restart", "proxy").returncode == 0
        assert pair.status()["state"] == "ready"
    assert not set(pids(pair).values()) & set(before.values())
    assert "prefill-0" in pair.pdctl("restart", "nobody").stderr


def test_reload_changes_only_what_it_must(deploy):
    pair = deploy({"oversubscribe": True}).up()
    before = pids(pair)
    with Traffic(pair, PROMPTS, 40):
        assert "Nothing has changed" in reload(pair, {})
        assert pids(pair) == before

        shown = reload(pair, {"decode": {"args": {"max-num-seqs": 7}, "env": {"HF_TOKEN": "hush"}}})
        assert "decode.args.max-num-seqs: unset -> 7" in shown and "hush" not in shown
        assert "7" in pair.process("decode-0").cmdline()
        assert pids(pair)["prefill-0"] == before["prefill-0"]

        reload(pair, {"decode": {"replicas": 2}})
        served = pair.metrics("decode-1").transfers
        wait_for(lambda: pair.metrics("decode-1").transfers > served)
        reload(pair, {"decode": {"replicas": 1}, "prefill": {"replicas": 2}})
        assert sorted(pids(pair)) == ["decode-0", "prefill-0", "prefill-1"]

        engines, proxy = pids(pair), pair.status()["proxy"]["pid"]
        reload(pair, {"proxy": {"allowed_origins": ["https://app.example"]}})
        assert pids(pair) == engines and pair.status()["proxy"]["pid"] == proxy
        reply = pair.http.get(f"{pair.url}/v1/models", headers={"Origin": "https://app.example"})
        assert reply.headers["access-control-allow-origin"] == "https://app.example"


def test_reload_measures_the_shortest_split_once_it_is_needed(deploy):
    pair = deploy().up()
    assert pair.status()["proxy"]["min_split_tokens"] is None
    reload(pair, {"proxy": {"routing": "auto"}})
    assert pair.status()["proxy"]["min_split_tokens"] >= 2
    reload(pair, {"proxy": {"min_split_tokens": 0}})
    assert pair.status()["proxy"]["min_split_tokens"] == 0


def test_a_refused_or_bad_file_changes_nothing(deploy, tmp_path):
    pair = deploy().up()
    before, good = pids(pair), pair.topology
    for change, reason in [
        ({"model": str(tmp_path / "absent")}, "absent"),
        ({"name": "other"}, "name can't change"),
        ({"proxy": {"port": 1234}}, "proxy.port can't change"),
        ({"proxy": {"api_key_file": str(tmp_path / "absent")}}, "cannot read the API key file"),
        ({"decode": {"replicaz": 2}}, "replicas"),
    ]:
        pair.topology = good
        assert reason in reload(pair, change, status=2)
    assert pids(pair) == before


def test_down_counts_and_ends_the_streams_of_an_earlier_proxy(deploy):
    pair = deploy({"supervisor": {"drain_timeout": 600}}).up()
    body = {"prompt": "a b c", "max_tokens": 10**6, "stream": True}
    with pair.http.stream("POST", pair.url + "/v1/completions", json=body) as reply:
        assert pair.pdctl("restart", "proxy").returncode == 0
        assert pair.status()["proxy"]["in_flight"] == 1
        assert pair.down().returncode == 0
        assert len([event for event in reply.iter_lines() if '"error"' in event]) == 1
    (line,) = pair.pdctl("logs", "proxy", "--request", reply.headers["x-request-id"]).stdout.splitlines()
    assert "outcome=interrupted" in line and " first_token_ms=" in line and "***" not in line
    assert "has the request other" in pair.pdctl("logs", "--request", "other").stderr
    (usage,) = json.loads(pair.pdctl("usage", "--json").stdout)["clients"]  # canaries are not usage
    assert (
        (usage["requests"], usage["errors"]) == (1, 1)
        and usage["prompt_tokens"]
        and usage["completion_tokens"]
    )


def test_reload_revokes_a_key_on_open_connections_and_keeps_the_counters(deploy, tmp_path):
    (keys := tmp_path / "keys").write_text(f"{KEPT}\n{REVOKED}\n")
    pair = deploy({"proxy": {"api_key_file": str(keys)}}).up()
    connection = HTTPConnection(pair.url.removeprefix("http://"))

    def ask(**fields):
        body = json.dumps({"prompt": "a b c", "max_tokens": 2, **fields})
        headers = {"Authorization": f"Bearer {REVOKED}", "Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", body, headers)
        return connection.getresponse()

    def requests_counted():
        lines = pair.http.get(f"{pair.url}/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith("pdctl_requests_total"))

    with closing(connection):
        assert ask().read() and (counted := requests_counted()) >= 1
        reply = ask(stream=True, max_tokens=400)
        with held_step(tmp_path / "faults", "decode"):
            keys.write_text(f"{KEPT}\n")
            assert pair.pdctl("restart", "proxy").returncode == 0  # the stream stays on the old one
            reload(pair, {})
        assert reply.read().endswith(b"data: [DONE]\n\n")
        with suppress(ConnectionError):  # closing it is a refusal too
            assert ask().status == 401
    assert requests_counted() >= counted
