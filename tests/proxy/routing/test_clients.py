import asyncio
import json
from datetime import UTC, datetime

import pytest

from pdctl.cli.proxy import _read_flag
from pdctl.errors import BadInputError
from pdctl.plan.command.proxy import proxy_flags
from pdctl.proxy.credentials import Credentials
from pdctl.proxy.routing import clients
from pdctl.topology.load import load_topology
from tests.proxy.rig import COMPLETIONS, rig, until

KEYS = Credentials({"a": "alice", "a2": "alice", "b": "bob"})


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(clients, "monotonic", lambda: now[0])
    return now


async def post(proxy, key, path=COMPLETIONS, **fields):
    return await proxy.post(path, {"x-api-key": key}, **fields)


async def statuses(proxy, *keys, **fields):
    return [(await post(proxy, key, **fields)).status for key in keys]


async def test_a_name_has_one_allowance_and_each_api_gets_its_own_headers(clock):
    async with rig(clients={"alice": {"requests_per_minute": 2}}) as proxy:
        proxy.context.use(KEYS)
        assert (await post(proxy, "a", stream=True)).headers["x-ratelimit-remaining-requests"] == "1"
        assert await statuses(proxy, "a2", "b") == [200, 200]
        refused = await post(proxy, "a")
        assert refused.status == 429
        assert json.loads(refused.content_text)["error"]["type"] == "rate_limit_error"
        assert {name.lower(): value for name, value in refused.headers.items()}.items() >= {
            "retry-after": "30",
            "x-ratelimit-limit-requests": "2",
            "x-ratelimit-remaining-requests": "0",
            "x-ratelimit-reset-requests": "1m0s",
        }.items()
        headers = (await post(proxy, "a", "/v1/messages")).headers
        assert headers["anthropic-ratelimit-requests-remaining"] == "0"
        assert datetime.fromisoformat(headers["anthropic-ratelimit-requests-reset"]) > datetime.now(UTC)
        assert "x-ratelimit-limit-requests" not in headers
        clock[0] += 30
        assert await statuses(proxy, "a", "a") == [200, 429]


async def test_tokens_are_the_engines_counts_and_a_large_request_is_paid_off(clock):
    async with rig(clients={"default": {"tokens_per_minute": 60}}) as proxy:
        assert await statuses(proxy, "", prompt="x" * 80, max_tokens=10) == [200]
        refused = await post(proxy, "")
        assert (refused.status, refused.headers["retry-after"]) == (429, "31")
        clock[0] += 31
        assert await statuses(proxy, "") == [200]


async def test_a_rejected_request_takes_no_tokens(clock):
    async with rig(clients={"default": {"tokens_per_minute": 60}}) as proxy:
        proxy["prefill-0"].fault = 400
        assert await statuses(proxy, "", "", prompt="x" * 8000) == [400, 400]


async def test_an_entry_takes_the_rest_from_the_default_and_a_client_that_leaves_frees_its_place():
    async with rig(clients={"default": {"max_active": 1}, "alice": {"weight": 2}}) as proxy:
        proxy.context.use(KEYS)
        proxy["decode-0"].go.clear()
        running = asyncio.create_task(post(proxy, "a"))
        await until(lambda: proxy["decode-0"].running)
        refused = await post(proxy, "a")
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        running.cancel()
        await until(lambda: not proxy.context.in_flight)
        proxy["decode-0"].go.set()
        assert await statuses(proxy, "a") == [200]


async def test_a_reload_changes_limits_and_forgives_nothing(clock):
    async with rig(clients={"alice": {"requests_per_minute": 2}}) as proxy:
        proxy.context.use(KEYS)
        assert await statuses(proxy, "a", "a", "a") == [200, 200, 429]
        entries = {"alice": {"requests_per_minute": 3}, "bobb": {"weight": 2}}
        await proxy.control("PUT", "/settings", {"clients": entries})
        await proxy.control("PUT", "/credentials", {"keys": {"b": "bob", "new": "alice"}})
        assert await statuses(proxy, "new", "new") == [200, 429]
        assert "warning: `clients` has 'bobb', but no API key has that name. Did you mean 'bob'?" in proxy.log


def load(tmp_path, text, *overrides):
    (tmp_path / "t.yaml").write_text(f"model: org/model\nproxy:\n  clients:\n    {text}")
    return load_topology(tmp_path / "t.yaml", None, overrides).proxy


def test_a_topologys_clients_reach_the_lone_proxys_flag(tmp_path):
    text = "Zoë $(O'Neil): {weight: 0.5, max_active: 4}\n    ci: {max_active: 1}\n    007: {weight: 2}"
    spec = load(tmp_path, text, "proxy.clients.ci.tokens_per_minute=9000")
    assert spec.clients == {
        "Zoë $(O'Neil)": {"weight": 0.5, "max_active": 4},
        "ci": {"max_active": 1, "tokens_per_minute": 9000},
        "007": {"weight": 2},
    }
    (flag,) = (each for each in proxy_flags(spec, "tmpfs", 1) if each.startswith("--clients="))
    assert _read_flag("clients", flag.partition("=")[2]) == spec.clients


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ("{weight: 0}", "from 0.001 to 1,000"),
        ('{weight: "nan"}', "must be a number"),
        ("{max_active: 1.5}", "whole number"),
        ("{max_active: true}", "whole number"),
        ("{rpm: 5}", "unknown key 'rpm'"),
        ("3", "needs a mapping"),
    ],
)
def test_a_bad_entry_is_refused_with_its_line(tmp_path, entry, complaint):
    with pytest.raises(BadInputError, match=complaint) as refusal:
        load(tmp_path, f"alice: {entry}")
    assert ":4" in refusal.value.message


@pytest.mark.parametrize("text", ["alice=2", "[]", '{"alice": {"weight": -1}}'])
def test_a_bad_flag_is_refused(text):
    with pytest.raises(BadInputError, match="--clients"):
        _read_flag("clients", text)
