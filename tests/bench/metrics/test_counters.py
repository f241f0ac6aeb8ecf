from collections import Counter
from types import SimpleNamespace

import pytest

from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.metrics.counters import counted_since, read_counters
from pdctl.bench.result import TokenSources
from tests.proxy.mock_engine import MODEL, timed_engine


def deployment(prefill_url="", decode_url="", connector="tmpfs", url=""):
    instances = [
        SimpleNamespace(role="prefill", url=prefill_url),
        SimpleNamespace(role="decode", url=decode_url),
    ]
    status = SimpleNamespace(instances=instances, transfer=SimpleNamespace(connector=connector))
    return BenchServer(url, MODEL, deployment=status)


def reading(answered, seconds, routed, **decode):
    sums = dict(zip(("first_token", "queue", "prefill"), seconds, strict=True))
    proxy = {f"pdctl_{stage}_seconds_sum": value for stage, value in sums.items()}
    proxy |= {f"routed:{mode}": count for mode, count in routed.items()}
    return [Counter(proxy, pdctl_first_token_seconds_count=answered), Counter(), Counter(decode)]


@pytest.fixture
def between(monkeypatch):
    def between(before, *later, connector="tmpfs"):
        readings = iter(later)
        monkeypatch.setattr("pdctl.bench.metrics.counters.read_counters", lambda _: next(readings))
        return counted_since(before, deployment(connector=connector))

    return between


NOTHING = reading(0, (0, 0, 0), {}, transfers=0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_breakdown_adds_up_and_counts_only_completed_transfers(between, ranks):
    before = reading(5, (9, 1, 5), {"split": 5}, transfers=5, transfer_seconds=1, failed_loads=0)
    copies = {"transfers": 5 + 6 * ranks, "transfer_seconds": 1 + 0.3 * ranks, "failed_loads": 2}
    after = reading(15, (19, 2, 11), {"split": 13, "short": 2}, **copies)

    parts = between(before, after).breakdown

    assert (parts.queue_ms, parts.prefill_ms) == pytest.approx((100, 600))
    assert (parts.transfer_ms, parts.decode_ms, parts.split_share) == pytest.approx((30, 270, 0.6))
    assert between(after, before) is None


def test_a_copy_after_the_first_token_is_not_part_of_its_time(between):
    after = reading(4, (4, 0, 2), {"split": 4}, transfers=4, transfer_seconds=0.4, early_tokens=3)
    parts = between(NOTHING, after).breakdown
    assert (parts.transfer_ms, parts.decode_ms, parts.split_share) == pytest.approx((25, 475, 1))


def test_a_transfer_that_decode_publishes_late_is_waited_for(between):
    later = (reading(2, (2, 0, 1), {"split": 2}, transfers=n, transfer_seconds=0.1) for n in (1, 2))
    assert between(NOTHING, *later).breakdown.split_share == 1


@pytest.mark.parametrize(("connector", "share"), [("tmpfs", 0), ("mooncake", 1)])
def test_handles_that_decode_ignored_are_not_a_split_where_it_counts(between, monkeypatch, connector, share):
    monkeypatch.setattr("pdctl.bench.metrics.counters.COUNTER_WAIT_SECONDS", -1)
    after = reading(4, (4, 0, 2), {"split": 4}, transfers=0)
    assert between(NOTHING, after, connector=connector).breakdown.split_share == share


@pytest.fixture
def pair():
    with (
        timed_engine() as proxy,
        timed_engine(counts_tokens=True) as prefill,
        timed_engine(counts_tokens=True) as decode,
    ):
        prefill.tokens.update(local_compute=50)
        server = deployment(prefill.url, decode.url, url=proxy.url)
        before = read_counters(server)
        yield prefill, decode, lambda: counted_since(before, server)


def test_what_all_engines_counted_since_is_summed(pair):
    prefill, decode, counted = pair
    prefill.tokens.update(local_compute=100, local_cache_hit=30)
    decode.tokens.update(local_compute=1, external_kv_transfer=129)
    assert counted().prompt_tokens == TokenSources(cached=30, loaded=129, computed=101)


def test_a_restart_gives_no_figure_even_if_another_engine_makes_up_for_it(pair):
    prefill, decode, counted = pair
    prefill.tokens.clear()
    decode.tokens.update(local_compute=500)
    assert counted() is None


def test_an_engine_that_cannot_be_asked_gives_no_figure(pair):
    prefill, decode, counted = pair
    prefill.tokens.update(local_compute=100)
    decode.counts_tokens = False
    assert counted().prompt_tokens is None


def test_a_plain_server_is_asked_itself_with_its_key():
    with timed_engine(counts_tokens=True, api_key="k") as engine:
        server = BenchServer(engine.url, MODEL, headers={"Authorization": "Bearer k"})
        before = read_counters(server)
        assert counted_since(before, server).prompt_tokens is None
        engine.tokens.update(local_compute=7)
        counted = counted_since(before, server)
    assert (counted.prompt_tokens.computed, counted.breakdown) == (7, None)
    assert {headers["authorization"] for headers in engine.scraped_with} == {"Bearer k"}
