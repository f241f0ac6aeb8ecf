"""Each kind of model, split over tmpfs. A kind is one deployment; choose it with -k, as in `-k gemma3`."""

import base64
import json
import re
import secrets
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from tests.deployment import merged, wait_for
from tests.real.capacity import logged_tokens, planned_tokens
from tests.real.pairs import assert_blocks_are_free, prompt_of
from tests.real.tiny import WINDOW, make_tiny_model

pytestmark = pytest.mark.engine

STEP, ANSWER_TOKENS = 512, 6
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
FOR_DECODE = {"do_remote_decode": True}


@dataclass(frozen=True)
class Model:
    kind: str
    full: int = 0  # layers
    windowed: int = 0
    stateful: int = 0
    window: int = WINDOW
    token_bytes: int = 2 * 2 * 64 * 4  # in one layer: K and V, heads, their size, float32
    dtype: str = "float32"
    is_staged: bool = False

    @property
    def tolerance(self):
        return 0.005 if self.dtype == "float32" else 0.25

    def bytes_of(self, length, block):
        """All but the last token move. A state takes a block, and a window only those that it reaches."""
        blocks, passed = -(-(length - 1) // block), max(0, length - self.window) // block
        pages = self.full * blocks + self.windowed * (blocks - passed) + self.stateful
        return pages * block * self.token_bytes


MODELS = {
    "gemma3": Model("gemma3", full=1, windowed=3),
    "mamba2": Model("mamba2", full=1, stateful=3),
    "mistral": Model("window", windowed=4),
    "gpt-oss": Model("gpt-oss", full=2, windowed=2, window=128),
    "latent": Model("latent", full=2, token_bytes=576 * 4),
    "delta-net": Model("delta-net", full=1, stateful=3, token_bytes=2 * 2 * 64 * 2, dtype="bfloat16"),
    "short-conv": Model("short-conv", full=2, stateful=2),
    "int8": Model("int8", full=2, token_bytes=2 * 2 * 64 * 2, dtype="bfloat16"),
    "smolvlm": Model("vision", full=30, token_bytes=2 * 3 * 64 * 4),
    "staged-plain": Model("llama", full=2, is_staged=True),
    "staged-windows": Model("gemma3", full=1, windowed=3, is_staged=True),
    "staged-states": Model("mamba2", full=1, stateful=3, is_staged=True),
}
DEFAULT = ("gemma3", "mamba2")


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[] if name in DEFAULT else pytest.mark.long) for name in MODELS],
)
def model(request):
    return MODELS[request.param]


@pytest.fixture(scope="module")
def pair(model, stage, engine_python, tmp_path_factory):
    stage.clear()
    topology = {
        "engine": {"args": {"dtype": model.dtype}},
        "prefill": {"kv_cache": "256MiB", "args": {"max-num-batched-tokens": STEP}},
        "decode": {"kv_cache": "256MiB"},
        "transfer": {"connector": "tmpfs"},
        # Lending's threads crawl on a busy machine, so two kinds stand for all.
        "lending": {"mode": "auto" if model.kind in ("short-conv", "int8") else "never"},
    }
    if model.kind == "vision":
        one_tile = {"max-model-len": 2048, "mm-processor-kwargs": {"size": {"longest_edge": 512}}}
        topology = merged(topology, {"model": VISION, "engine": {"args": one_tile}})
    else:
        topology["model"] = make_tiny_model(engine_python, tmp_path_factory.mktemp(model.kind), model.kind)
    if model.is_staged:  # room for the longest prompt, but not for all at once
        topology["transfer"]["tmpfs"] = {"staging": "12MiB"}
    pair = stage.fresh(topology)
    print(f"The engines' logs are in {pair.home}/state/deployments/{pair.name}/logs")
    return pair.up()


@pytest.fixture(autouse=True)
def show_logs(pair):
    """pytest prints this for a test that has failed."""
    yield
    for path in sorted(pair.home.glob("state/deployments/*/logs/*.log")):
        lines = [line for line in path.read_text().splitlines() if "HTTP/1.1" not in line]
        print(path, *lines[-40:], sep="\n")


@pytest.fixture(scope="module")
def block(pair):
    metrics = pair.http.get(pair.engine_url("decode-0") + "/metrics").text
    return int(re.search(r'cache_config_info\{.*?\bblock_size="(\d+)"', metrics)[1])


@pytest.fixture(scope="module")
def unsplit(model, pair, block):
    """By length, a prompt and the answer of one engine that computes all of it."""
    edges = [block, STEP]
    if model.windowed:  # where it fills, and where it lets go of a block
        edges += [model.window, model.window + block - 1]
    lengths = {2, 3, 2 * block + 1, 1100, 2348, *(edge + by for edge in edges for by in (0, 1, 2))}
    if model.kind == "vision":
        lengths = {2, block, block + 1, block + 2, STEP + 2}
    before = pair.metrics("decode-0")
    answers = {length: answer_alone(model, pair, length) for length in sorted(lengths)}
    assert pair.metrics("decode-0").loaded_tokens == before.loaded_tokens
    return answers


def answer_alone(model, pair, length):
    if model.dtype == "float32":
        return prompt_of(length), logprobs(pair, prompt_of(length), on="decode-0")
    # A random model magnifies bfloat16's rounding, and a prompt's kernel rounds otherwise than a new token's.
    # So the prompt ends in a token that this engine generated: it then takes the same kernels as the split.
    start = prompt_of(length - 1)
    first, *answer = logprobs(pair, start, 1 + ANSWER_TOKENS, on="decode-0")
    return [*start, int(max(first, key=first.get).removeprefix("token_id:"))], answer


def logprobs(pair, prompt, tokens=ANSWER_TOKENS, **fields):
    """For each token of the answer, the likeliest ones and their log-probabilities."""
    reply = pair.complete(prompt, tokens, logprobs=5, return_tokens_as_token_ids=True, **fields)
    return reply["choices"][0]["logprobs"]["top_logprobs"]


def distance(answer, other):
    """The most that a chosen token's log-probability differs, up to a near-tie that parts the answers."""
    assert len(answer) == len(other) == ANSWER_TOKENS
    gaps = []
    for ours, theirs in zip(answer, other, strict=True):
        chosen = {max(each, key=each.get) for each in (ours, theirs)}
        gaps += [abs(ours.get(token, 99) - theirs.get(token, 99)) for token in chosen]
        if len(chosen) > 1:
            break
    return max(gaps)


def assert_moved(pair, before, model, block, lengths):
    """Equal answers are not enough: decode would give them too by computing the prompts again."""

    def settled():
        now = pair.metrics("decode-0")
        return (
            now.transfers + now.failed_loads >= before.transfers + before.failed_loads + len(lengths) and now
        )

    after = wait_for(settled, 20, "every prompt's transfer")
    assert after.failed_loads == before.failed_loads
    assert after.transfer_bytes - before.transfer_bytes == sum(
        model.bytes_of(each, block) for each in lengths
    )
    assert_blocks_are_free(pair)


def handle_for(pair, prompt, model):
    """And its lease's file, once that is complete."""
    handle = pair.complete(prompt, 1, on="prefill-0", kv_transfer_params=FOR_DECODE)["kv_transfer_params"]
    path = pair.kv_dir / f"{handle['lease']}.lease"
    wait_for(lambda: path.read_text().count("\n") == 1 + model.is_staged, 20, "staging")
    return handle, path


def test_the_caches_hold_as_many_tokens_as_planned(pair):
    roles, logs = ("prefill", "decode"), pair.home / "state/deployments" / pair.name / "logs"
    choices = json.loads(pair.pdctl("plan", "-t", pair.file, "--json").stdout)["choices"]
    logged = [logged_tokens((logs / f"{role}-0.log").read_text()) for role in roles]
    assert [planned_tokens(choices, role) for role in roles] == logged


@pytest.mark.parametrize("at_once", [False, True], ids=["singly", "at_once"])
def test_split_answers_equal_unsplit_ones(model, pair, block, unsplit, at_once):
    before = pair.metrics("decode-0")
    with ThreadPoolExecutor(len(unsplit) if at_once else 1) as pool:
        gaps = pool.map(lambda case: distance(logprobs(pair, case[0]), case[1]), unsplit.values())
        gaps = dict(zip(unsplit, gaps, strict=True))
    print(f"{len(gaps)} prompts, blocks of {block} tokens, largest difference {max(gaps.values()):.2g}")
    assert {length: gap for length, gap in gaps.items() if not gap <= model.tolerance} == {}
    assert_moved(pair, before, model, block, unsplit)


def test_another_prompts_kv_would_show(model, pair, unsplit):
    prompt, expected = unsplit[STEP + 2]
    handle, path = handle_for(pair, prompt_of(len(prompt), seed=1), model)
    own, own_path = handle_for(pair, prompt, model)
    digests = [json.loads(each.read_text().splitlines()[0])["prompt"] for each in (path, own_path)]
    path.write_text(path.read_text().replace(*digests))
    wrong, right = (logprobs(pair, prompt, on="decode-0", kv_transfer_params=each) for each in (handle, own))
    assert distance(right, expected) <= model.tolerance < distance(wrong, expected)


def test_a_peers_cache_is_loaded_where_it_can_be_shared(model, pair, unsplit):
    (prompt, expected), salt, before = unsplit[STEP + 2], secrets.token_hex(8), pair.metrics("decode-0")
    for engine in ("prefill-0", "prefill-0", "decode-0"):  # computed, from its own cache, from a peer's
        answer = logprobs(pair, prompt, on=engine, cache_salt=salt)
        assert distance(answer, expected) <= model.tolerance
    metrics = pair.http.get(pair.engine_url("decode-0") + "/metrics").text
    can_share = 'enable_prefix_caching="True"' in metrics and not (model.stateful or model.is_staged)
    wait_for(
        lambda: (pair.metrics("decode-0").shared_bytes > before.shared_bytes) == can_share, 10, "the count"
    )


def chat(pair, url, content):
    """Its log-probabilities, and its prompt's length."""
    body = {"model": pair.model, "messages": [{"role": "user", "content": content}], "temperature": 0}
    body |= {"max_tokens": ANSWER_TOKENS, "ignore_eos": True, "logprobs": True, "top_logprobs": 5}
    body |= {"return_tokens_as_token_ids": True, "cache_salt": secrets.token_hex(8)}
    reply = pair.http.post(url + "/v1/chat/completions", json=body).raise_for_status().json()
    tokens = reply["choices"][0]["logprobs"]["content"]
    answer = [{each["token"]: each["logprob"] for each in token["top_logprobs"]} for token in tokens]
    return answer, reply["usage"]["prompt_tokens"]


@pytest.mark.parametrize("model", ["gemma3", pytest.param("mistral", marks=pytest.mark.long)], indirect=True)
def test_a_chat_keeps_the_token_that_prefill_leaves_out(model, pair, block):
    """The proxy hands decode the token ids in prefill's reply."""
    text, before = "Tell me more. " * 120, pair.metrics("decode-0")
    (expected, length), (answer, counted) = (
        chat(pair, url, text) for url in (pair.engine_url("decode-0"), pair.url)
    )
    assert counted == length and distance(answer, expected) <= model.tolerance
    assert_moved(pair, before, model, block, [length])


def stripes(width):
    """A PNG, as a URL."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    row = b"\0" + b"".join(b"\xff\0\0" if x // width % 2 else b"\0\0\xff" for x in range(256))
    header = struct.pack(">IIBBBBB", 256, 256, 8, 2, 0, 0, 0)
    png = (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(row * 256))
        + chunk(b"IEND", b"")
    )
    return "data:image/png;base64," + base64.b64encode(png).decode()


@pytest.mark.long
@pytest.mark.parametrize("model", ["smolvlm"], indirect=True)
def test_prompts_with_an_image_equal_unsplit_ones(model, pair, block):
    def describe(url, width, padding):
        image = {"type": "image_url", "image_url": {"url": stripes(width)}}
        content = [
            {"type": "text", "text": "Look. " * padding},
            image,
            {"type": "text", "text": "What is it?"},
        ]
        return chat(pair, url, content)

    # The image lies within the first block, across its end, and across a step's.
    cases = [(8, 1), (256, 1), (32, 45), (64, 240)]
    expected, lengths = zip(*(describe(pair.engine_url("decode-0"), *case) for case in cases), strict=True)
    assert distance(*expected[:2]) > model.tolerance, "the image must matter"
    for threads in (1, len(cases)):
        before = pair.metrics("decode-0")
        with ThreadPoolExecutor(threads) as pool:
            answers = list(pool.map(lambda case: describe(pair.url, *case)[0], cases))
        assert max(map(distance, answers, expected)) <= model.tolerance
        assert_moved(pair, before, model, block, lengths)


def test_a_load_that_fails_is_computed(model, pair, unsplit):
    """It comes last, since pdctl answers a failed load with canaries, whose bytes would be counted."""
    (prompt, expected), before = unsplit[STEP + 2], pair.metrics("decode-0")
    handle, path = handle_for(pair, prompt, model)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    lines[-1]["blocks"][-1][-1] = 10**6
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    answer = logprobs(pair, prompt, on="decode-0", kv_transfer_params=handle)
    assert distance(answer, expected) <= model.tolerance
    wait_for(lambda: pair.metrics("decode-0").failed_loads == before.failed_loads + 1, 10, "the count")
    assert_blocks_are_free(pair)
