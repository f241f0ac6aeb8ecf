"""KV on disk across `down` and `up`, on tiny models in float32.

Computing a prompt again would give an equal answer too, so each test also counts the tokens that were loaded.
"""

import stat
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.real.disk import block_files, disk_count
from tests.real.pairs import prompt_of
from tests.real.tiny import make_tiny_model

pytestmark = [pytest.mark.engine, pytest.mark.long, pytest.mark.timeout(3600)]

BLOCK, ANSWER_TOKENS = 128, 12
PROMPTS = [prompt_of(length) for length in (129, 512, 1500)]
KEYS = {"anna": "sk-" + "a" * 40, "ben": "sk-" + "b" * 40}


@pytest.fixture
def start(stage, engine_python, tmp_path):
    def start(kind, roles):
        keys = tmp_path / "keys.txt"
        keys.touch(0o600)
        keys.write_text("".join(f"{key}\t{name}\n" for name, key in KEYS.items()))
        topology = {
            "model": make_tiny_model(engine_python, tmp_path / "model", kind),
            "cache": {"disk": "1GiB", "path": str(tmp_path / "cache")},
            "proxy": {"api_key_file": str(keys)},
            "lending": {"mode": "never"},
            **{role: {"kv_cache": "256MiB", "replicas": 1, "tensor_parallel": 1} for role in roles},
        }
        return stage.fresh(topology).up()

    yield start
    stage.clear()


def ask(deployment, prompt, key="anna", salt=None):
    """The answer's tokens and their log-probabilities."""
    deployment.http.headers["Authorization"] = f"Bearer {KEYS[key]}"
    fields = {"cache_salt": salt, "logprobs": 1, "return_tokens_as_token_ids": True}
    answer = deployment.complete(prompt, ANSWER_TOKENS, **fields)["choices"][0]["logprobs"]
    return SimpleNamespace(tokens=answer["tokens"], logprobs=answer["token_logprobs"])


def loaded_tokens(deployment):
    time.sleep(0.5)  # a step's counters follow its tokens
    assert disk_count(deployment, "failed_loads") == disk_count(deployment, "failed_writes") == 0
    return disk_count(deployment, "hit_tokens")


def stop(deployment):
    result = deployment.pdctl("down", deployment.name)
    assert result.returncode == 0, result.stderr
    assert not deployment.leftovers()


def assert_answers_come_from_disk(deployment, folder):
    assert block_files(folder) == [], "the canary's blocks were written"
    computed = [ask(deployment, prompt) for prompt in PROMPTS]
    stop(deployment)  # at once
    assert {stat.S_IMODE(path.stat().st_mode) for path in block_files(folder)} == {0o600}
    deployment.up()
    expected = 0
    assert loaded_tokens(deployment) == expected
    for prompt, right in zip(PROMPTS, computed, strict=True):
        ask(deployment, prompt, key="ben")
        ask(deployment, prompt, salt="her own")
        assert loaded_tokens(deployment) == expected, "another key or salt got a hit"
        answer = ask(deployment, prompt)
        expected += (len(prompt) - 1) // BLOCK * BLOCK
        assert loaded_tokens(deployment) == expected
        assert answer.tokens == right.tokens
        assert answer.logprobs == pytest.approx(right.logprobs, abs=0.005)


def test_a_pair_answers_from_disk_as_it_computed(start, tmp_path):
    pair = start("llama", ("prefill", "decode"))
    assert_answers_come_from_disk(pair, tmp_path / "cache")
    assert pair.metrics("prefill-0").transfers == pair.metrics("decode-0").failed_loads == 0


def test_so_does_a_unified_engine_with_windows_until_its_weights_change(start, tmp_path):
    lone = start("gemma3", ("unified",))
    assert_answers_come_from_disk(lone, tmp_path / "cache")
    stop(lone)
    weights = Path(lone.model, "model.safetensors")
    data = bytearray(weights.read_bytes())
    data[-4] ^= 1  # the last weight's lowest bit
    weights.write_bytes(data)
    lone.up()
    ask(lone, PROMPTS[-1])
    assert loaded_tokens(lone) == 0
