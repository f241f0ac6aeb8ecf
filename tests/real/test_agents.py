"""Real coding agents against a real pair. `make test-agents` leaves them no network but loopback."""

import shutil

import pytest

from tests.deployment import wait_for
from tests.real.agents import AGENTS, Agent
from tests.real.tiny import ANSWER, make_tiny_model

pytestmark = [pytest.mark.engine, pytest.mark.long, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def pair(stage, engine_python, tmp_path_factory):
    model = make_tiny_model(engine_python, tmp_path_factory.mktemp("model"), "one-word")
    args = {"served-model-name": "chat", "max-model-len": 32768}
    args |= {"enable-auto-tool-choice": True, "tool-call-parser": "hermes"}
    role = {"kv_cache": "256MiB"}
    # So short that each agent's first prompt meets keep-alives.
    proxy = {"routing": "auto", "api_key_file": "keys.txt", "stream_keep_alive": 0.05}
    pair = stage.fresh(
        {"model": model, "engine": {"args": args}, "prefill": role, "decode": role, "proxy": proxy}
    )
    assert pair.pdctl("keys", "add", "first", "-t", pair.file).returncode == 0
    return pair.up()


def tokens(pair):
    """Prompt tokens that the engines have computed, and those that they have found in their own caches."""
    readings = [pair.metrics(name) for name in ("prefill-0", "decode-0")]
    return sum(each.computed_tokens for each in readings), sum(each.cached_tokens for each in readings)


def take_turn(pair, agent, text):
    before, result = tokens(pair), agent.ask(text)
    log = pair.pdctl("logs", "proxy", "-n", 5).stdout
    assert result.returncode == 0 and ANSWER in result.stdout, result.stdout + result.stderr + log
    wait_for(lambda: tokens(pair) != before, 20, "the engines' counters")
    computed, cached = (now - then for now, then in zip(tokens(pair), before, strict=True))
    print(f"{agent.name}: {computed:.0f} tokens computed, {cached:.0f} cached")
    return computed, cached


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_takes_two_turns_and_the_second_hits_the_cache(pair, name, tmp_path):
    assert shutil.which(name), f"put {name} on the PATH"
    agent = Agent(name, tmp_path, pair.url, pair.pdctl("keys", "add", name).stdout.strip())
    first, _ = take_turn(pair, agent, "Say hello.")
    second, cached = take_turn(pair, agent, "Say it again.")
    # Aider puts a reminder behind each turn's last message, so it keeps only its instructions.
    assert cached >= 256 and second < first * (0.8 if name == "aider" else 0.2)
    lines = [line for line in pair.pdctl("logs", "proxy").stdout.splitlines() if f"client={name}" in line]
    print(*lines, sep="\n")
    assert len([line for line in lines if "outcome=ok" in line]) >= 2
