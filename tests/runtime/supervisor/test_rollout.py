"""Restart and reload, under load."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import pytest

from tests.deployment import Traffic, merged, wait_for
from tests.standin.environment import make_model

pytestmark = pytest.mark.slow

PROMPTS = [" ".join(f"{word}{n}" for n in range(200)) for word in "abc"]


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


def test_restart_revives_a_failed_engine(deploy, faults):
    pair = deploy({"supervisor": {"max_restarts": 1}}).up()
    (faults / "prefill.crash").write_text("ValueError: no")
    pair.process("prefill-0").kill()
    wait_for(lambda: pair.instance("prefill-0")["state"] == "failed")
    (faults / "prefill.crash").unlink()
    assert pair.pdctl("restart", "prefill-0").returncode == 0
    pair.wait_until("ready")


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
        reload(pair, {"proxy": {"token_gap_timeout": 77}})
        assert pids(pair) == engines and pair.status()["proxy"]["pid"] != proxy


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
        ({"model": make_model(tmp_path / "other")}, "model can't change"),
        ({"engine": {"args": {"dtype": "float16"}}}, "dtype can't change"),
        ({"proxy": {"port": 1234}}, "proxy.port can't change"),
        ({"proxy": {"api_key_file": str(tmp_path / "absent")}}, "cannot read the API key file"),
        ({"decode": {"replicaz": 2}}, "replicas"),
    ]:
        pair.topology = good
        assert reason in reload(pair, change, status=2)
    assert pids(pair) == before


def test_an_engine_that_fails_to_come_up_is_rolled_back(deploy):
    pair = deploy().up()
    with Traffic(pair, PROMPTS, 40):
        change = {"prefill": {"args": {"max-num-seqs": 7}}, "decode": {"args": {"die": True}}}
        assert "this flag is fatal" in reload(pair, change, status=1)
    assert "--die" not in pair.process("decode-0").cmdline()
    assert "--max-num-seqs" not in pair.process("prefill-0").cmdline()


def test_a_stream_that_outlasts_each_drain_moves_on_and_blames_nobody(deploy):
    topology = {"oversubscribe": True, "decode": {"replicas": 2}, "supervisor": {"drain_timeout": 0.2}}
    pair = deploy(merged(topology, {"engine": {"env": {"STANDIN_TOKEN_SECONDS": "0.02"}}})).up()
    with ThreadPoolExecutor(1) as pool:
        stream, done = pair.stream("a b c", 1900), threading.Event()
        pieces = [next(stream)]
        reading = pool.submit(lambda: pieces.extend(takewhile(lambda _: not done.is_set(), stream)))
        for _ in range(2):
            assert pair.pdctl("restart", "decode").returncode == 0
        done.set()
        reading.result()
    assert "".join(pieces[:100]) == pair.text("a b c", len(pieces[:100]), on="prefill-0")


def test_a_reload_while_decode_heals_keeps_prefill_serving(deploy, faults):
    pair = deploy().up()
    with Traffic(pair, PROMPTS, 40), ThreadPoolExecutor(1) as pool:
        (faults / "decode.slow-start").touch()
        pair.process("decode-0").kill()
        pair.wait_until("degraded")
        before = pids(pair)["prefill-0"]
        reloading = pool.submit(reload, pair, {"prefill": {"args": {"max-num-seqs": 7}}})
        wait_for(lambda: "Waiting for decode-0" in str(pair.status()["events"]))
        assert pids(pair)["prefill-0"] == before
        (faults / "decode.slow-start").unlink()
        reloading.result()
    assert "7" in pair.process("prefill-0").cmdline()


def test_a_reload_applies_the_supervisors_settings(deploy, faults):
    pair = deploy().up()
    reload(pair, {"supervisor": {"max_restarts": 0}})
    pair.process("decode-0").kill()
    wait_for(lambda: pair.instance("decode-0")["state"] == "failed")
    assert pair.instance("decode-0")["restarts"] == 0


def test_a_new_key_in_the_same_file_replaces_the_old_one_and_outlives_the_file(deploy, tmp_path):
    def accepted():
        headers = {key: {"Authorization": f"Bearer {key}"} for key in ("old", "new")}
        return [
            key
            for key in headers
            if pair.http.get(pair.url + "/v1/models", headers=headers[key]).status_code != 401
        ]

    (file := tmp_path / "key").write_text("old")
    pair = deploy({"proxy": {"api_key_file": str(file)}}).up()
    assert accepted() == ["old"]
    file.write_text("new")
    assert "The API keys have changed" in reload(pair, {})
    assert accepted() == ["new"]
    file.unlink()
    os.kill(pair.status()["proxy"]["pid"], signal.SIGKILL)
    wait_for(lambda: pair.status()["proxy"]["restarts"])
    assert accepted() == ["new"]


@pytest.mark.parametrize("timeout", [60, 0])
def test_down_counts_and_sees_out_the_streams_of_an_earlier_proxy(deploy, timeout):
    pair = deploy({"engine": {"env": {"STANDIN_TOKEN_SECONDS": "0.02"}}}).up()
    body = {"prompt": "a b c", "max_tokens": 600, "stream": True}
    with pair.http.stream("POST", pair.url + "/v1/completions", json=body) as reply:
        assert pair.pdctl("restart", "proxy").returncode == 0
        assert pair.status()["proxy"]["in_flight"] == 1
        assert pair.pdctl("down", "--timeout", timeout).returncode == 0
        events = list(filter(None, reply.iter_lines()))
    errors = [event for event in events if '"error"' in event]
    assert (len(events), len(errors)) == (601, 0) if timeout else len(errors) == 1
