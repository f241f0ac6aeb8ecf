"""The canary on engines with several data-parallel ranks behind one port."""

import asyncio
import itertools
import json
import re
from collections import Counter

import pytest

from pdctl.errors import PdctlError
from pdctl.proxy.proof import canary
from pdctl.proxy.proof.api import EngineApi
from pdctl.proxy.wire.client import HttpReply

FACTS = canary.CanaryFacts(4096, 128, "float32", "nixl", True, decode_ranks=2, lease_seconds=120)
STEP = 512
LOADS, BYTES = "nixl_bytes_transferred_count", "nixl_bytes_transferred_sum"
FAILURES, STEPS = "nixl_num_failed_transfers_total", "iteration_tokens_total_count"


class Engine:
    """Stands in for the connections to one. As in vLLM, only a generation can choose its rank."""

    def __init__(self, name, ranks, faults=None, first_label=0):
        self.name, self.faults, self.first_label = name, faults or {}, first_label
        self.counters = [Counter() for _ in range(ranks)]
        self.turns = itertools.cycle(rank for rank in range(ranks) if self.faults.get(rank) != "unused")
        self.loaded = []  # (prefill's rank, its own, tokens)

    def api(self, **fields):
        return EngineApi(self, self.name, "m", b"authorization: Bearer key\r\n", **fields)

    async def request(self, line, headers, body, timeout):
        assert b"authorization: Bearer key\r\n" in headers and headers.endswith(b"\r\n")
        await asyncio.sleep(0)
        if line == b"GET /metrics":
            return HttpReply(200, body=self.metrics().encode())
        fields = json.loads(body)
        if line == b"POST /tokenize":
            answer = {"tokens": list(range(len(fields["prompt"].split())))}
        elif line == b"POST /pooling":
            answer = {"data": [self.pool(next(self.turns)) for _ in fields["input"]]}
        else:
            chosen = re.search(rb"(?im)^x-data-parallel-rank: (\d+)\r$", headers)
            rank = int(chosen[1]) if chosen else next(self.turns)
            if rank >= len(self.counters) or self.faults.get(rank) == "refuses":
                return HttpReply(400, body=b"no")
            answer = self.complete(rank, fields)
        return HttpReply(200, body=json.dumps(answer).encode())

    def metrics(self):
        return "".join(
            f'vllm:{name}{{engine="{label}",model_name="m"}} {counters[name]}\n'
            for name in (LOADS, BYTES, FAILURES, STEPS)
            for label, counters in enumerate(self.counters, self.first_label)
        )

    def pool(self, rank):
        self.counters[rank][STEPS] += 1
        return {"data": [None if self.faults.get(rank) == "nan" else 0.5]}

    def complete(self, rank, fields):
        self.counters[rank][STEPS] += 1
        handle, token = fields.get("kv_transfer_params") or {}, "right"
        if "rank" in handle:
            token = self.load(rank, handle, len(fields["prompt"]))
        count = fields["max_tokens"]
        logprobs = {"tokens": [token] * count, "top_logprobs": [{token: -0.1}] * count}
        own = {"rank": rank, "fault": self.faults.get(rank)} if handle.get("do_remote_decode") else None
        return {"choices": [{"logprobs": logprobs}], "kv_transfer_params": own}

    def load(self, rank, handle, tokens):
        fault = handle["fault"] or self.faults.get(rank)
        if fault in ("fails", f"cannot reach {handle['rank']}"):
            self.counters[rank][FAILURES] += 1
        elif fault != "recomputes":
            # A busy rank also counts its clients' loads.
            self.counters[rank].update({LOADS: FACTS.decode_ranks * (9 if fault == "busy" else 1), BYTES: 9})
            self.loaded.append((handle["rank"], rank, tokens))
        return "wrong" if fault == "corrupts" else "right"


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(canary, "VERDICT_SECONDS", 0)
    monkeypatch.setattr(canary, "_POLL_SECONDS", 0)


def prove(prefill, decode):
    return asyncio.run(canary.prove_pair(prefill.api(), decode.api(), FACTS, STEP, lambda: False))


@pytest.mark.parametrize(("senders", "receivers"), [(1, 1), (1, 3), (3, 1), (2, 2), (2, 4), (5, 2)])
def test_every_route_is_proven_and_every_rank_sees_the_long_prompt(senders, receivers):
    decode = Engine("decode-0", receivers)
    metrics = prove(Engine("prefill-0", senders), decode)
    routes = Counter((sender, receiver) for sender, receiver, _ in decode.loaded)
    assert routes == dict.fromkeys(itertools.product(range(senders), range(receivers)), 2)
    long = [(sender, receiver) for sender, receiver, tokens in decode.loaded if tokens > STEP]
    assert [set(ranks) for ranks in zip(*long, strict=True)] == [set(range(senders)), set(range(receivers))]
    assert len(long) < senders + receivers
    assert metrics.transfers == FACTS.decode_ranks * len(decode.loaded)


@pytest.mark.parametrize(
    ("of_prefill", "of_decode", "message"),
    [
        ({}, {2: "corrupts"}, "to decode-0 rank 2 gave a wrong answer"),
        ({}, {1: "fails"}, "to decode-0 rank 1 failed"),
        ({}, {0: "busy", 2: "recomputes"}, "no KV moved from prefill-0 rank 0 to decode-0 rank 2"),
        ({}, {1: "refuses"}, "decode-0 rank 1 answered /v1/completions with 400"),
        ({}, {0: "cannot reach 1"}, "from prefill-0 rank 1 to decode-0 rank 0 failed"),
        ({1: "corrupts"}, {}, "from prefill-0 rank 1 to .* gave a wrong answer"),
        ({1: "fails"}, {}, "from prefill-0 rank 1 to .* failed"),
    ],
)
def test_one_broken_rank_fails_the_pair_and_is_named(of_prefill, of_decode, message):
    with pytest.raises(PdctlError, match=message):
        prove(Engine("prefill-0", 2, of_prefill), Engine("decode-0", 3, of_decode))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_port_that_serves_only_the_later_ranks_of_an_engine_counts_them_from_zero(ranks):
    decode = Engine("decode-0", ranks, first_label=2)
    prove(Engine("prefill-0", 1), decode)
    assert {receiver for _, receiver, _ in decode.loaded} == set(range(ranks))


@pytest.mark.parametrize("is_pooling", [False, True])
def test_every_rank_of_a_lone_engine_works(is_pooling):
    for work in (EngineApi.work_briefly, lambda api: canary.prove_alone(api, FACTS)):
        engine = Engine("unified-0", 3)
        asyncio.run(work(engine.api(is_pooling=is_pooling)))
        assert all(counters[STEPS] for counters in engine.counters)


@pytest.mark.parametrize(
    ("is_pooling", "fault", "message"),
    [
        (False, "refuses", "unified-0 rank 2 answered"),
        (True, "unused", "unified-0 rank 2 computed none"),
        (True, "nan", "not finite"),
    ],
)
def test_one_broken_rank_fails_a_lone_engine(is_pooling, fault, message):
    with pytest.raises(PdctlError, match=message):
        asyncio.run(canary.prove_alone(Engine("unified-0", 3, {2: fault}).api(is_pooling=is_pooling), FACTS))
