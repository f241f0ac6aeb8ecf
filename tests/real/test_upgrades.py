"""`reload` changes the model under load, and keys are kept apart."""

import json
import secrets
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import pytest

from tests.deployment import wait_for
from tests.real.pairs import prompt_of
from tests.real.tiny import make_tiny_model

pytestmark = [pytest.mark.engine, pytest.mark.long, pytest.mark.timeout(3600)]

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 2000}}
KEYS = {name: secrets.token_hex(16) for name in ("ada", "bob")}
NOTE = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
ASKED = {"model": "chat", "temperature": 0, "max_tokens": 24, "stream": True}
ASKED["messages"] = [
    {"role": "user", "content": "Write a note about the sea, for a child who has never seen it."}
]
STREAMS = {
    "text": {},
    # The proxy can't resume this kind, so its engine must finish it.
    "tool call": {
        "tools": [{"type": "function", "function": {"name": "note", "parameters": NOTE}}],
        "tool_choice": {"type": "function", "function": {"name": "note"}},
    },
}


@pytest.fixture(scope="module")
def team(stage, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.txt"
    keys.write_text("".join(f"{key}\t{name}\n" for name, key in KEYS.items()))
    args = {"served-model-name": "chat", "max-model-len": 1024, "enable-prompt-tokens-details": True}
    args |= {"enable-auto-tool-choice": True, "tool-call-parser": "hermes"}
    return stage.fresh(
        {
            "model": SMALL,
            "engine": {"args": args, "env": {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}},
            "proxy": {"api_key_file": str(keys)},
        }
    ).up()


def client_of(url, key):
    http = httpx.Client(trust_env=False, timeout=900)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http)


def answer(client, kind):
    choices = [chunk.choices[0] for chunk in client.chat.completions.create(**ASKED, **STREAMS[kind])]
    assert choices[-1].finish_reason, "the stream was cut"
    calls = (call.function.arguments for each in choices for call in each.delta.tool_calls or ())
    return kind, "".join(filter(None, (*(each.delta.content for each in choices), *calls)))


def own_answers(team):
    """Of the model that runs now, from one engine that computes all of each."""
    key = team.key_file.read_text().strip()
    return {answer(client_of(team.engine_url("decode-0"), key), kind) for kind in STREAMS}


@contextmanager
def steady_load(team):
    answers, failures, stop = [], [], threading.Event()

    def ask(kind):
        client = client_of(team.url, KEYS["ada"])
        while not stop.wait(0.5):
            try:
                answers.append(answer(client, kind))
            except (openai.OpenAIError, httpx.HTTPError, AssertionError) as error:
                failures.append(repr(error))

    threads = [threading.Thread(target=ask, args=[kind]) for kind in STREAMS]
    for thread in threads:
        thread.start()
    try:
        yield answers
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    print(f"{len(answers)} answers, {len(failures)} failures")
    assert failures == []


def reload(team, change):
    team.change(change)
    done = team.pdctl("reload", team.name)
    print(done.stdout, done.stderr)
    return done


def checkpoints(team):
    return {each["checkpoint"].partition("@")[0] for each in team.status()["instances"]}


def test_a_second_key_gets_no_cache_hit_on_the_first_ones_prompt(team):
    def cached(name, route, body):
        headers = {"Authorization": f"Bearer {KEYS[name]}"}
        reply = httpx.post(team.url + route, json={"model": "chat", **body}, headers=headers, timeout=600)
        usage = reply.raise_for_status().json()["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        return details.get("cached_tokens") or usage.get("cache_read_input_tokens") or 0

    def text():
        return " ".join(secrets.token_hex(2) for _ in range(70))

    for route, body in {
        "/v1/completions": {"prompt": prompt_of(400), "max_tokens": 2},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": text()}], "max_tokens": 2},
        "/v1/responses": {"input": text(), "max_output_tokens": 2},
        "/v1/messages": {"messages": [{"role": "user", "content": text()}], "max_tokens": 2},
    }.items():
        hits = [cached(name, route, body) for name in ("ada", "bob", "ada")]
        assert hits[:2] == [0, 0] and hits[2] >= 128, (route, hits)


def test_a_stored_response_belongs_to_its_key(team):
    ada, bob = (client_of(team.url, key).responses for key in KEYS.values())
    asked = {"model": "chat", "input": "Say hello.", "max_output_tokens": 4}
    stored = ada.create(**asked)
    assert ada.retrieve(stored.id).output_text == stored.output_text
    assert ada.create(**asked, previous_response_id=stored.id).usage.input_tokens > stored.usage.input_tokens
    for call in (bob.retrieve, bob.cancel, lambda name: bob.create(**asked, previous_response_id=name)):
        with pytest.raises(openai.NotFoundError):
            call(stored.id)


def test_an_engine_answers_only_health_and_metrics_without_its_key(team):
    with httpx.Client(base_url=team.engine_url("decode-0"), trust_env=False) as engine:
        assert [engine.get(path).status_code for path in ("/health", "/metrics")] == [200, 200]
        for path in ("/v1/completions", "/invocations", "/tokenize"):
            assert engine.post(path, json={"model": "chat", "prompt": "a"}).status_code == 401


def test_each_answer_comes_wholly_from_one_model_and_none_fails(team):
    steps = [
        ({"model": LARGER}, LARGER),
        ({"model": SMALL}, SMALL),
        ({"engine": {"args": {"hf-overrides": ROPE}}}, SMALL),
    ]
    models = [own_answers(team)]
    with steady_load(team) as answers:
        for change, model in steps:
            assert reload(team, change).returncode == 0
            assert checkpoints(team) == {model} and team.status()["transfer"]["verified"]
            models.append(own_answers(team))
            wait_for(lambda: set(answers[-4:]) == models[-1], what="the new model's answers")
    assert models[0] == models[2] and len(models[0] | models[1] | models[3]) == 3 * len(STREAMS)
    assert set(answers) == set.union(*models)


def test_a_model_that_does_not_start_is_rolled_back(team, engine_python, tmp_path):
    config = Path(make_tiny_model(engine_python, tmp_path), "config.json")
    config.write_text(json.dumps({**json.loads(config.read_text()), "intermediate_size": 1024}))
    before = own_answers(team)
    with steady_load(team) as answers:
        assert reload(team, {"model": str(tmp_path)}).returncode == 1
        team.wait_until("ready")
    assert checkpoints(team) == {SMALL} and set(answers) == before
