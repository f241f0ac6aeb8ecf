import asyncio

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from pdctl.proxy import engine_metrics
from tests.proxy.rig import rig

MODEL = 'a "quoted} name'


def page(tokens):
    registry = CollectorRegistry()
    Counter("vllm:prompt_tokens", "Tokens.", ["model_name"], registry=registry).labels(MODEL).inc(tokens)
    Histogram("vllm:wait_seconds", "Waits.", buckets=[1], registry=registry).observe(tokens)
    return generate_latest(registry).decode()


async def test_each_engines_metrics_are_on_one_valid_page_without_a_key():
    engines = {"prefill-0": {"metrics": page(3)}, "decode-0": {"metrics": page(5) + "<p>not a sample</p>"}}
    async with rig(1, 2, api_key="key", engines=engines) as proxy:
        await proxy["decode-1"].kill()
        status, text = await proxy.get("/metrics/engines")
    families = list(text_string_to_metric_families(text))
    described = {family.name: family for family in families if family.documentation}
    assert status == 200 and "127.0.0.1" not in text
    assert text.count("# TYPE vllm:wait_seconds ") == 1
    assert {
        (*sample.labels.values(), sample.value) for sample in described["vllm:prompt_tokens"].samples
    } == {
        ("prefill-0", "prefill", MODEL, 3),
        ("decode-0", "decode", MODEL, 5),
    }
    assert len(described["vllm:wait_seconds"].samples) == 2 * 4
    scraped = {
        sample.labels["pdctl_instance"]: sample.value for sample in described["pdctl_engine_scraped"].samples
    }
    assert scraped == {"prefill-0": 1, "decode-0": 1, "decode-1": 0}


async def test_many_scrapes_cost_an_engine_one_reading(monkeypatch):
    monkeypatch.setattr(engine_metrics, "FRESH_SECONDS", 3600)
    async with rig(0, 0, 1) as proxy:
        await proxy.read_metrics()
        before = proxy["unified-0"].scrapes
        await asyncio.gather(*(proxy.get("/metrics/engines") for _ in range(10)))
        await proxy.get("/metrics/engines")
        assert proxy["unified-0"].scrapes == before + 1
