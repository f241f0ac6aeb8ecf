"""A chat model and an embedding model behind one URL, as a team would run them."""

import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import numpy
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.deployment import Deployment, free_port, wait_for
from tests.real.adapter import make_adapter
from tests.real.pairs import MODEL, prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.long, pytest.mark.timeout(3000)]

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
DASHBOARD = Path(__file__).parents[2] / "examples/grafana/dashboard.json"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SENTENCES = ["A cat sits on the mat.", "A kitten lies on the rug.", "Interest rates rose in March."]
CHAT = {
    "engine": {
        "args": {"served-model-name": "chat", "enable-lora": True},
        "env": {"VLLM_ENABLE_RESPONSES_API_STORE": "1"},
    },
    "transfer": {"connector": "tmpfs"},
}


@contextmanager
def front_door(*urls, log):
    port = free_port()
    engines = [word for url in urls for word in ("--unified", url)]
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", "pdctl", "proxy", "--port", str(port), *engines], stderr=file
        )
    try:
        wait_for(lambda: "listening on" in log.read_text(), 120, "the proxy")
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


@contextmanager
def repeating(*checks):
    """Each check runs again and again, and none may fail."""
    stop, counts = threading.Event(), [0] * len(checks)

    def repeat(index):
        while not stop.is_set():
            checks[index]()
            counts[index] += 1

    with ThreadPoolExecutor(len(checks)) as pool:
        loops = [pool.submit(repeat, index) for index in range(len(checks))]
        try:
            wait_for(lambda: all(counts) or any(loop.done() for loop in loops), 600, "the first answers")
            yield
        finally:
            stop.set()
        for loop in loops:
            loop.result()
    print("requests under load, none failed:", counts)


@pytest.fixture(scope="module")
def team(stage, engine_python, tmp_path_factory):
    """The chat deployment, the embedding one, and a client of the proxy in front of both."""
    folder = tmp_path_factory.mktemp("team")
    with ExitStack() as stack:
        chat = stage.fresh(CHAT).up()
        stack.callback(stage.clear)
        embed = Deployment(folder, engine_python, {"model": EMBEDDER, "unified": {}})
        stack.callback(embed.down)
        embed.up()
        url = stack.enter_context(front_door(chat.url, embed.url, log=folder / "front.log"))
        http = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0, http_client=http) as client:
            yield chat, embed, client


def stream(client, model):
    chunks = client.chat.completions.create(
        model=model, messages=QUESTION, max_tokens=12, temperature=0, stream=True
    )
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def vectors(client):
    return numpy.array(
        [each.embedding for each in client.embeddings.create(model=EMBEDDER, input=SENTENCES).data]
    )


def names(client):
    return {model.id for model in client.models.list()}


def test_both_models_answer_behind_one_url(team):
    chat, embed, client = team
    assert names(client) == {"chat", EMBEDDER}
    assert client.models.retrieve(EMBEDDER).id == EMBEDDER
    assert "Paris" in stream(client, "chat")
    cat, kitten, rates = through = vectors(client)
    assert cat @ kitten > cat @ rates + 0.3
    direct = embed.http.post(embed.engine_url("unified-0") + "/v1/embeddings", json={"input": SENTENCES})
    assert numpy.allclose(through, [each["embedding"] for each in direct.json()["data"]], atol=1e-2)
    root = str(client.base_url).removesuffix("/v1/")
    query = {"model": EMBEDDER, "query": SENTENCES[0], "documents": SENTENCES[:0:-1]}
    assert chat.http.post(f"{root}/v1/rerank", json=query).json()["results"][0]["index"] == 1
    assert (
        chat.http.get(f"{root}/version").json()
        == chat.http.get(chat.engine_url("decode-0") + "/version").json()
    )
    with pytest.raises(openai.NotFoundError, match="kind of model"):
        stream(client, EMBEDDER)


def test_a_cross_encoder_reranks(team, engine_python, tmp_path):
    reranker = Deployment(tmp_path, engine_python, {"model": RERANKER, "unified": {}})
    query = {"model": RERANKER, "query": "Where is the cat?", "documents": SENTENCES[::-1]}
    try:
        ranked = reranker.up().http.post(f"{reranker.url}/v1/rerank", json=query).json()["results"]
    finally:
        reranker.down()
    assert [each["index"] for each in ranked] == [2, 1, 0]


def test_a_stored_response_is_continued(team):
    client, options = team[2], {"model": "chat", "max_output_tokens": 16, "temperature": 0}
    first = client.responses.create(input="My name is Ada. Say hello.", **options)
    second = client.responses.create(input="What is my name?", previous_response_id=first.id, **options)
    assert second.usage.input_tokens > first.usage.input_tokens + first.usage.output_tokens
    assert client.responses.retrieve(first.id).output_text == first.output_text


def test_reload_adds_and_removes_an_adapter_under_load(team, engine_python, tmp_path):
    chat, _, client = team
    adapter, answer = make_adapter(engine_python, tmp_path / "adapter", MODEL), stream(client, "chat")

    def reload(adapters):
        chat.change({"engine": {"args": {"lora-modules": adapters}}})
        result = chat.pdctl("reload", chat.name)
        assert result.returncode == 0, result.stderr

    def check_chat():
        assert stream(client, "chat") == answer

    def check_embeddings():
        assert vectors(client).shape == (3, 384)

    with repeating(check_chat, check_chat, check_embeddings):
        reload([f"tuned={adapter}"])
        wait_for(lambda: "tuned" in names(client), 10, "the adapter in the list")
        tuned = {"prompt": prompt_of(300), "max_tokens": 8, "temperature": 0}
        split = client.completions.create(model="tuned", **tuned).choices[0].text
        assert split == chat.text(tuned["prompt"], on="decode-0", model="tuned", ignore_eos=False)
        assert split != client.completions.create(model="chat", **tuned).choices[0].text
        reload(None)
        with pytest.raises(openai.NotFoundError):
            stream(client, "tuned")
        wait_for(lambda: "tuned" not in names(client), 10, "the adapter to leave the list")


def test_the_dashboard_asks_only_for_what_the_engines_show(team):
    chat = team[0]
    chat.text(prompt_of(300), model="chat")
    wanted = {name for name in re.findall(r"vllm:\w+", DASHBOARD.read_text()) if "nixl" not in name}

    def shown():
        families = text_string_to_metric_families(
            httpx.get(chat.url + "/metrics/engines", trust_env=False, timeout=60).text
        )
        return {
            each.name
            for family in families
            for each in family.samples
            if each.labels["pdctl_instance"] == "decode-0"
        }

    assert wanted and wanted <= shown()
