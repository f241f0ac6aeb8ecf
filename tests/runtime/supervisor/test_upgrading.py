"""A new model under load, the way back from a broken one, and streams that outlast a change."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from tests.deployment import Traffic, wait_for
from tests.standin.environment import make_engine, make_model

pytestmark = pytest.mark.slow

PROMPTS = [" ".join(f"{word}{n}" for n in range(200)) for word in "ab"]


@pytest.fixture
def pair(deploy, tmp_path):
    named = {"engine": {"args": {"served-model-name": "m"}}, "proxy": {"fallback": False}}
    deployment = deploy({"model": make_model(tmp_path / "old"), **named})
    deployment.model = "m"
    return deployment.up()


def checkpoints(pair):
    return [each["checkpoint"] for each in pair.status()["instances"]]


def test_reload_takes_a_new_model_and_engine_under_load(pair, tmp_path):
    model, python = make_model(tmp_path / "new", num_hidden_layers=2), make_engine(tmp_path / "engine")
    with Traffic(pair, PROMPTS, 40):
        pair.change({"model": model, "engine": {"python": python, "args": {"dtype": "float16"}}})
        result = pair.pdctl("reload")
        assert result.returncode == 0, result.stderr
        moved = pair.metrics("decode-0").transfers
        wait_for(lambda: pair.metrics("decode-0").transfers > moved)
    status = pair.status()
    assert (status["state"], status["python"], status["transfer"]["failed_loads"]) == ("ready", python, 0)
    (checkpoint,) = set(checkpoints(pair))
    assert checkpoint.startswith(model)
    assert f"Checkpoint: {checkpoint} on prefill-0, decode-0" in pair.pdctl("status", "-v").stdout


def test_a_new_model_whose_decode_crashes_is_rolled_back_under_load(pair, tmp_path):
    before, faults = checkpoints(pair), tmp_path / "new faults"
    faults.mkdir()
    (faults / "decode.crash").write_text("RuntimeError: no such kernel")
    model = make_model(tmp_path / "new", num_hidden_layers=2)
    with Traffic(pair, PROMPTS, 40):
        pair.change({"model": model, "engine": {"env": {"STANDIN_FAULTS": str(faults)}}})
        result = pair.pdctl("reload")
    assert result.returncode == 1 and "rolled back: decode-0 exited" in result.stderr
    assert (pair.status()["state"], checkpoints(pair)) == ("ready", before)


def test_a_healed_engine_does_not_take_replaced_files_for_the_old_model(pair):
    (before,), config = set(checkpoints(pair)), Path(pair.topology["model"], "config.json")
    config.write_text(json.dumps({**json.loads(config.read_text()), "rope_theta": 5}))
    pair.process("prefill-0").kill()
    pair.wait_for_restart("decode-0", 1)
    assert len(set(checkpoints(pair))) == 1 and before not in checkpoints(pair)


def test_the_connector_and_the_roles_can_change_under_load(pair):
    unified = {"prefill": None, "decode": None, "unified": {"kv_cache": "4MiB"}}
    split, kv_dir = pair.topology, pair.kv_dir
    with Traffic(pair, PROMPTS, 40):
        for change, connector in [(unified, "none"), ({"transfer": {"connector": "nixl"}}, "nixl")]:
            pair.topology = split
            pair.change(change)
            result = pair.pdctl("reload")
            assert result.returncode == 0, result.stderr
            assert pair.status()["transfer"]["connector"] == connector
    assert not list(kv_dir.glob("*.pool"))


def test_reload_waits_for_a_stream_until_it_is_given_a_limit(pair):
    body = {"model": "m", "prompt": "a b c", "max_tokens": 10**6, "stream": True, "stop": "never"}
    pair.change({"decode": {"args": {"max-num-seqs": 7}}})
    with pair.http.stream("POST", pair.url + "/v1/completions", json=body) as reply:
        events = filter(None, reply.iter_lines())
        next(events)
        reload = subprocess.Popen(pair.argv("reload"), env=pair.env, stdout=subprocess.PIPE, text=True)
        assert any("decode-0 is waiting for 1 request" in line for line in reload.stdout)
        assert pair.instance("decode-0")["phase"] == "waiting for 1 request"
        assert "choices" in next(events) and reload.poll() is None
    reload.communicate()
    assert reload.returncode == 0

    with pair.http.stream("POST", pair.url + "/v1/completions", json=body):
        result = pair.pdctl("restart", "decode", "--timeout", 0)
    assert result.returncode == 1 and "cut 1 request on decode-0" in result.stderr


def test_half_written_files_leave_the_old_engine_serving_until_they_are_whole(pair):
    before, config = checkpoints(pair), Path(pair.topology["model"], "config.json")
    pair.change({"proxy": {"fallback": True}})
    assert pair.pdctl("reload").returncode == 0
    whole = config.read_text()
    config.write_text(whole[:20])
    pair.process("prefill-0").kill()
    wait_for(lambda: "config" in pair.instance("prefill-0")["last_error"])
    assert pair.text("a b c")
    config.write_text(whole)
    pair.wait_until("ready")
    assert checkpoints(pair) == before and pair.instance("decode-0")["restarts"] == 0


def test_a_callers_own_stream_holds_up_neither_its_revocation_nor_a_later_limit(deploy, tmp_path):
    kept, revoked = "sk-4f9a1c7e2b8d4063a5e1", "sk-7b2e9d0c6a1f48e3b7c4"
    (keys := tmp_path / "keys").write_text(f"{kept}\n{revoked}\n")
    pair = deploy({"proxy": {"api_key_file": str(keys)}}).up()
    url, headers = pair.url + "/v1/completions", {"Authorization": f"Bearer {revoked}"}
    body = {"prompt": "a b c", "max_tokens": 10**6, "stream": True, "stop": "never"}
    with pair.http.stream("POST", url, json=body, headers=headers):
        keys.write_text(f"{kept}\n")
        pair.change({"decode": {"args": {"max-num-seqs": 7}}})
        reload = subprocess.Popen(pair.argv("reload"), env=pair.env, stdout=subprocess.PIPE, text=True)
        assert any("decode-0 is waiting for 1 request" in line for line in reload.stdout)
        assert pair.http.post(url, json={"prompt": "a", "max_tokens": 1}, headers=headers).status_code == 401
        reload.send_signal(signal.SIGINT)
        reload.communicate()
        result = pair.pdctl("reload", "--timeout", 0)
    assert result.returncode == 1 and "cut 1 request on decode-0" in result.stderr
    assert "7" in pair.process("decode-0").cmdline()


def test_no_request_fails_while_the_only_engine_restarts(deploy):
    alone = deploy({"prefill": None, "decode": None, "unified": {"kv_cache": "4MiB"}}).up()
    with Traffic(alone, PROMPTS, 40):
        result = alone.pdctl("restart")
    assert result.returncode == 0 and "new requests wait" in result.stdout
