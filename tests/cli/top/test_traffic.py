import asyncio
from pathlib import Path
from time import monotonic

import orjson
import pytest

from pdctl.cli.top.traffic import TrafficReader
from pdctl.cli.top.watcher import RateMeter
from pdctl.proxy.activity import Activity
from pdctl.proxy.credentials import Credentials
from pdctl.proxy.request.record import RequestRecord
from pdctl.runtime.status import InstanceStatus
from tests.proxy.rig import rig, until


def read(reader, activity, now, proxy="proxy-1"):
    report = orjson.loads(orjson.dumps(activity.report(0), option=orjson.OPT_NON_STR_KEYS))
    return reader.take({Path(proxy): report}, now)


def test_a_long_stream_counts_while_it_runs_and_outlasts_its_proxy(monkeypatch):
    monkeypatch.setattr("pdctl.proxy.activity.monotonic", lambda: 1000)
    record, reader = RequestRecord(None, "r"), TrafficReader()
    under_way = {record}
    activity = Activity(under_way)
    record.client, record.prompt_tokens, record.began, record.first_token_at = "web", 600, 1000, 1002
    for now in range(1005, 1025, 5):
        record.answer_tokens, record.last_token_at = 1 + (now - 1002) * 10, now
        activity.sweep(now)
    traffic = read(reader, activity, 1020)
    assert (traffic.first_token.median, traffic.token_gap.median) == pytest.approx((2, 0.1), rel=0.011)
    (key,) = traffic.keys
    assert (key.active, key.requests, key.prompt_rate, key.answer_rate) == (1, 0, 600 / 20, 181 / 20)

    activity.end(record)
    under_way.clear()
    read(reader, activity, 1020)
    (key,) = read(reader, Activity(set()), 1030, "proxy-2").keys
    assert (key.active, key.requests, key.answer_rate) == (0, 1, 181 / 30)
    later = reader.take({}, 1200)
    assert (later.keys, later.first_token.median) == ([], None)
    assert list(filter(None, later.first_token.slots)) == [traffic.first_token.median]


def test_every_stall_shows_while_it_lasts_and_when_it_ends(monkeypatch):
    now = 1000.0
    for module in ("activity", "request.record"):
        monkeypatch.setattr(f"pdctl.proxy.{module}.monotonic", lambda: now)
    record, reader = RequestRecord(None, "r"), TrafficReader()
    activity = Activity({record})
    for stall in (2, 0.02, 1):
        for gap in [0.02] * 50 + [stall] + [0.02] * round((3.98 - stall) / 0.02):
            now += gap
            record.add_tokens(1)
        activity.sweep(now + 0.03)
        now += 0.02
        record.add_tokens(1)
    now += 3
    gaps = read(reader, activity, now).token_gap
    assert gaps.slots[-4:] == pytest.approx((2, 0.03, 1, 3), rel=0.011)
    assert (gaps.median, gaps.longest, record.longest_gap) == pytest.approx((0.02, 3, 2), rel=0.011)


async def test_names_and_stages_come_over_the_control_socket_only():
    async with rig() as proxy:
        proxy.context.use(Credentials({"secret-key": "web-team"}))
        proxy["prefill-0"].go.clear()
        headers = {"authorization": "Bearer secret-key", "x-request-id": "mine"}
        answer = asyncio.create_task(proxy.post(headers=headers, stream=True))
        await until(lambda: proxy["prefill-0"].running)
        report = await proxy.control("GET", "/activity")
        (request,) = report["requests"]
        expected = {"id": "mine", "client": "web-team", "stage": "prefill", "engine": "prefill-0"}
        assert expected.items() <= request.items() and "secret-key" not in str(report)
        proxy["prefill-0"].go.set()
        await answer
        await until(lambda: not proxy.context.under_way)
        traffic = TrafficReader().take({Path(): await proxy.control("GET", "/activity?since=0")}, monotonic())
        assert [(key.name, key.requests) for key in traffic.keys] == [("web-team", 1)]
        assert [(*pair, rate > 0) for *pair, rate in traffic.flows] == [("prefill-0", "decode-0", True)]
        assert traffic.first_token.median and not traffic.requests
        assert "web-team" not in (await proxy.get("/metrics"))[1]
        assert (await proxy.client.get("/activity", headers=headers)).status == 404


def test_an_engines_rate_goes_by_the_time_of_its_counts_and_falls_when_it_is_idle():
    meter, engine = RateMeter(), InstanceStatus("decode-0", "decode", "", [], [], [], running=1)
    for now, counted_at in ((100, 99.1), (102, 101.9)):
        engine.counted_at, engine.answer_tokens = counted_at, round(counted_at * 50)
        rate = meter.take(engine, now).answer_tokens
    assert rate == pytest.approx(50)
    engine.running = 0
    assert [meter.take(engine, now).answer_tokens for now in range(104, 116, 2)][-1] == 0
