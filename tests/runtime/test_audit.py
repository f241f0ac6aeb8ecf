"""When the background check spends a canary, on a clock that the test turns."""

import asyncio
from types import SimpleNamespace

import pytest

from pdctl.engine.metrics import EngineMetrics
from pdctl.runtime.supervisor import audit as module


def canary_times(monkeypatch, metrics_at):
    clock, times, decode = [0], [], SimpleNamespace(metrics=EngineMetrics())

    async def sleep(seconds):
        clock[0] += seconds
        decode.metrics = metrics_at(clock[0])
        if clock[0] > 1000:
            raise TimeoutError

    async def run_canaries(_):
        times.append(clock[0])

    monkeypatch.setattr(module, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(module, "_run_canaries", run_canaries)
    plan = SimpleNamespace(transfer=SimpleNamespace(kv_dir=None))
    fleet = SimpleNamespace(members={"d": decode}, proxy=SimpleNamespace(state={}), plan=plan, pairs=list)
    with pytest.raises(TimeoutError):
        asyncio.run(module.audit(fleet))
    return times


def test_an_idle_deployment_gets_one_every_five_minutes(monkeypatch):
    assert canary_times(monkeypatch, lambda _: EngineMetrics()) == [300, 600, 900]


def test_traffic_that_moves_kv_needs_none(monkeypatch):
    assert canary_times(monkeypatch, lambda second: EngineMetrics(transfer_bytes=second // 60)) == []


def test_failed_loads_prompt_one_at_once_but_not_a_flood(monkeypatch):
    def metrics(second):
        return EngineMetrics(transfer_bytes=second, failed_loads=min(max(second - 49, 0), 5))

    assert canary_times(monkeypatch, metrics) == [50, 60]
