"""pdctl's own connector, inside real vLLM."""

import json
import os
import re
import secrets
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import httpx
import pytest

from pdctl.proxy.request.usage import counts_of
from tests.deployment import Traffic, wait_for
from tests.real.pairs import (
    ANSWER_TOKENS,
    AT_ONCE,
    LENGTHS,
    assert_blocks_are_free,
    assert_split_answers_equal,
    prompt_of,
)

pytestmark = pytest.mark.engine


def handle_for(pair, prompt):
    params = {"do_remote_decode": True}
    return pair.complete(prompt, 1, on="prefill-0", kv_transfer_params=params)["kv_transfer_params"]


def assert_recomputed(pair, handle, expected):
    before = pair.metrics("decode-0")
    assert pair.text(prompt_of(300), ANSWER_TOKENS, on="decode-0", kv_transfer_params=handle) == expected[300]
    wait_for(lambda: pair.metrics("decode-0").failed_loads == before.failed_loads + 1, 10, "the count")


def test_answers_equal_a_lone_engines(lone_answers, tmpfs_pair):
    assert_split_answers_equal(tmpfs_pair, lone_answers, LENGTHS, at_once=False)


def test_answers_equal_a_lone_engines_eight_at_once(lone_answers, tmpfs_pair):
    assert_split_answers_equal(tmpfs_pair, lone_answers, AT_ONCE, at_once=True)
    assert_blocks_are_free(tmpfs_pair)


def test_usage_is_exact_and_the_engines_log_each_request(lone_answers, tmpfs_pair):
    pair, salt = tmpfs_pair, secrets.token_hex(8)
    logs = pair.home / "state/deployments" / pair.name / "logs"
    messages = [{"role": "user", "content": "Count on from here. " + "one two three " * 100}]
    function = {"name": "f", "parameters": {"type": "object"}}
    tools = {"tools": [{"type": "function", "function": function}], "tool_choice": "none"}
    two = {"n": 2, "temperature": 1, "ignore_eos": True}
    requests = {
        "whole": ("/v1/chat/completions", {"messages": messages, "max_tokens": 5}),
        "tools": ("/v1/chat/completions", {"messages": messages, "max_tokens": 5, **tools}),
        "two": ("/v1/completions", {"prompt": prompt_of(300), "max_tokens": 5, **two}),
        "messages": ("/v1/messages", {"messages": messages, "max_tokens": 5}),
        "responses": ("/v1/responses", {"input": messages, "max_output_tokens": 5}),
    }

    def lines_of(name):
        """By role: the fields of the request's lines."""

        def has_line(source):
            return f"id={salt}{name} " in (logs / f"{source}.log").read_text()

        wait_for(lambda: has_line("proxy") and has_line("decode-0"), 20, f"the lines of {name}")
        found = {path.stem.split("-")[0]: path.read_text() for path in logs.glob("*.log")}
        lines = {role: re.search(f"id={salt}{name} .*", text) for role, text in found.items()}
        return {role: dict(re.findall(r"(\w+)=(\S+)", line[0])) for role, line in lines.items() if line}

    def post(name, path, body):
        body = {"model": pair.model, "temperature": 0, "cache_salt": salt, **body}
        return pair.http.stream("POST", pair.url + path, json=body, headers={"x-request-id": salt + name})

    def total():
        return json.loads(pair.pdctl("usage", pair.name, "--json").stdout)["total"]

    for name, (path, body) in requests.items():
        with post(name, path, body) as reply:
            usage = json.loads(reply.read())["usage"]
        with post(f"{name}-stream", path, body | {"stream": True}) as reply:
            text = reply.read().decode()
        assert "prefill;dur=" in reply.headers["server-timing"] and ": tally" not in text
        assert ('"usage"' in text) == (name in ("messages", "responses"))
        whole, stream = lines_of(name)["proxy"], lines_of(f"{name}-stream")["proxy"]
        prompt, cached, answer = counts_of(usage)
        assert [int(whole[field]) for field in ("prompt", "answer")] == [prompt, answer], (name, usage)
        assert name == "two" or int(whole["cached"]) == cached
        assert (stream["prompt"], stream["answer"]) == (whole["prompt"], whole["answer"]), name
        assert int(stream["cached"]) == (prompt - 1) // 128 * 128, name  # the blocks of the whole answer
    first = lines_of("whole")
    assert (first["proxy"]["cached"], first["prefill"]["computed"]) == ("0", first["proxy"]["prompt"])
    assert first["proxy"]["loaded"] == first["decode"]["loaded"] and int(first["decode"]["computed"]) <= 1

    endless = {
        "prompt": prompt_of(200),
        "max_tokens": 3000,
        "ignore_eos": True,
        "logprobs": 1,
        "stream": True,
    }
    with post("left", "/v1/completions", endless) as reply:
        assert len(list(islice(filter(None, reply.iter_lines()), 4))) == 4
    left = lines_of("left")
    assert (left["proxy"]["outcome"], left["proxy"]["prompt"]) == ("cancelled", "200")
    assert 4 <= int(left["proxy"]["answer"]) <= int(left["decode"]["answer"]) < 3000

    sums = {"prompt_tokens": "prompt", "cached_tokens": "cached", "completion_tokens": "answer"}
    log = (logs / "proxy.log").read_text()  # all of it, since the pair is shared and usage is written late
    wanted = {name: sum(map(int, re.findall(rf" {field}=(\d+)", log))) for name, field in sums.items()}
    wait_for(lambda: wanted.items() <= total().items(), 20, "the usage file")
    shown = pair.pdctl("logs", pair.name, "--request", f"{salt}responses").stdout
    assert sorted(line.split()[1] for line in shown.splitlines()) == ["decode-0", "prefill-0", "proxy"], shown
    assert "one two three" not in pair.pdctl("logs", pair.name).stdout


@pytest.mark.long
def test_decode_copies_only_the_blocks_that_it_lacks(lone_answers, tmpfs_pair):
    pair, prompt = tmpfs_pair, prompt_of(1000)

    def bytes_moved(prompt, salt):
        before = pair.metrics("decode-0")
        text = pair.text(prompt, ANSWER_TOKENS, cache_salt=salt)
        wait_for(lambda: pair.metrics("decode-0").transfers > before.transfers, 10, "the transfer")
        return text, pair.metrics("decode-0").transfer_bytes - before.transfer_bytes

    _, block = bytes_moved(prompt[:100], "one block")
    pair.text(prompt[:400], 1, on="decode-0", cache_salt="on decode")
    assert bytes_moved(prompt, "on decode") == (lone_answers[1000], 5 * block)
    assert bytes_moved(prompt, "on decode") == (lone_answers[1000], block)
    pair.text(prompt[:400], 1, on="prefill-0", cache_salt="on prefill")
    assert bytes_moved(prompt, "on prefill") == (lone_answers[1000], 8 * block)


def test_a_prompt_that_decode_has_whole_frees_prefills_blocks(lone_answers, tmpfs_pair):
    for _ in range(2):
        assert tmpfs_pair.text(prompt_of(129), ANSWER_TOKENS, cache_salt="twice") == lone_answers[129]
    assert_blocks_are_free(tmpfs_pair)


@pytest.mark.parametrize("lease", ["../../etc/passwd", "0" * 32, 7, None])
def test_a_bad_handle_is_counted_and_recomputed(lone_answers, tmpfs_pair, lease):
    assert_recomputed(tmpfs_pair, {"do_remote_prefill": True, "lease": lease}, lone_answers)


def test_another_prompts_handle_is_refused(lone_answers, tmpfs_pair):
    assert_recomputed(tmpfs_pair, handle_for(tmpfs_pair, prompt_of(300, seed=1)), lone_answers)


def test_a_block_outside_the_pool_fails_the_load_and_not_the_request(lone_answers, tmpfs_pair):
    handle = handle_for(tmpfs_pair, prompt_of(300))
    path = tmpfs_pair.kv_dir / f"{handle['lease']}.lease"
    lease = json.loads(path.read_text())
    path.write_text(json.dumps({**lease, "blocks": [[*lease["blocks"][0][:-1], 10**6]]}))
    assert_recomputed(tmpfs_pair, handle, lone_answers)


@pytest.mark.long
def test_an_unread_lease_ends_and_is_then_never_served(lone_answers, tmpfs_pair):
    handle = handle_for(tmpfs_pair, prompt_of(300))
    assert tmpfs_pair.metrics("prefill-0").kv_use > 0
    assert_blocks_are_free(tmpfs_pair, seconds=90)
    assert_recomputed(tmpfs_pair, handle, lone_answers)


@pytest.mark.long
def test_preempted_requests_keep_their_answers(tmpfs_pair):
    """Each fills 13 of decode's 39 blocks almost to the brim, and then outgrows them."""
    pair, prompts = tmpfs_pair, [[*prompt_of(13 * 128 - 24)[:-1], 500 + n] for n in range(3)]
    expected = [pair.text(prompt, 40, on="prefill-0", cache_salt="shared") for prompt in prompts]
    params = {"do_remote_decode": True}
    handles = [
        pair.complete(prompt, 1, on="prefill-0", cache_salt="shared", kv_transfer_params=params)
        for prompt in prompts
    ]
    before = pair.metrics("decode-0").preemptions

    def decode(prompt, reply):
        return pair.text(prompt, 40, on="decode-0", kv_transfer_params=reply["kv_transfer_params"])

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(decode, prompts, handles)) == expected
    assert pair.metrics("decode-0").preemptions > before
    assert_blocks_are_free(pair)


def test_clients_that_leave_strand_no_blocks(tmpfs_pair):
    pair = tmpfs_pair
    for seed, patience in enumerate((0.01, 0.1, 0.3, 0.45, 0.6, 0.8, 1.5)):
        body = {"model": pair.model, "prompt": prompt_of(200, seed), "max_tokens": 2000, "ignore_eos": True}
        with pytest.raises(httpx.TimeoutException):
            pair.http.post(pair.url + "/v1/completions", json=body, timeout=patience)
    assert_blocks_are_free(pair, seconds=60)
    assert list(pair.kv_dir.glob("*.lease")) == []


def test_files_are_private_and_threads_are_pinned(tmpfs_pair):
    assert stat.S_IMODE(tmpfs_pair.kv_dir.stat().st_mode) == 0o700
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmpfs_pair.kv_dir.glob("*.pool")] == [0o600]
    tmpfs_pair.assert_pinned()


def test_streams_survive_the_deaths_of_workers_and_a_dead_prefills_kv_is_not_served(tmpfs_pair):
    pair = tmpfs_pair
    expected = {300: pair.text(prompt_of(300), ANSWER_TOKENS, on="prefill-0")}
    with Traffic(pair, [prompt_of(150)], 32):
        os.kill(pair.process("decode-0", "Worker").pid, signal.SIGKILL)
        pair.wait_for_restart("decode-0", 1, 600)
        assert pair.status()["transfer"]["verified"]
        handle = handle_for(pair, prompt_of(300))
        os.kill(pair.process("prefill-0", "Worker").pid, signal.SIGKILL)
        pair.wait_until("degraded")
        assert_recomputed(pair, handle, expected)
