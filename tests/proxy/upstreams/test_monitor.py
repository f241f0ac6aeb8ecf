import asyncio
from time import monotonic

import pytest

from pdctl.proxy.upstreams import probes
from pdctl.proxy.upstreams.discovery import parse_target
from tests.proxy.rig import expected_text, rig, until


def by_source(computed, cached, loaded):
    counts = {"local_compute": computed, "local_cache_hit": cached, "external_kv_transfer": loaded}
    series = 'vllm:prompt_tokens_by_source_total{{engine="0",model_name="a }} b",source="{}"}} {}.0\n'
    return "".join(series.format(*item) for item in counts.items())


async def test_prompt_tokens_are_shown_by_source_and_survive_a_restart():
    async with rig() as proxy:
        for counts in ((100, 100, 100), (110, 120, 130), (1, 1, 1)):
            proxy["decode-0"].metrics = by_source(*counts)
            await proxy.answer()
            await proxy.read_metrics()
            if counts[0] == 100:
                base = await proxy.metric("pdctl_prompt_tokens_total", source="cached")
        shown = [
            await proxy.metric("pdctl_prompt_tokens_total", engine="decode-0", source=source) - base
            for source in ("computed", "cached", "loaded")
        ]
        assert shown == [11, 21, 31]


async def test_an_idle_engine_is_not_read_again():
    async with rig() as proxy:
        await proxy.read_metrics()
        before = proxy["decode-0"].scrapes
        proxy.context.upstreams.sweep(monotonic() + 3600)
        await proxy.get("/metrics")
        assert proxy["decode-0"].scrapes == before
        await proxy.answer()
        proxy.context.upstreams.sweep(monotonic() + 3600)
        await until(lambda: proxy["decode-0"].scrapes > before)


@pytest.mark.parametrize(("name", "stream"), [("prefill-0", False), ("decode-0", True)])
async def test_an_engine_that_takes_blocks_is_not_hung_until_it_stops(name, stream):
    async with rig(2, 2) as proxy:
        engine, monitor = proxy[name], proxy.context.upstreams.engines[name].monitor
        engine.go.clear()
        request = asyncio.create_task(proxy.answer(stream=stream))
        await until(lambda: engine.running)
        await proxy.read_metrics()
        for use in (0.1, 0.2, 0.3):
            engine.metrics = f"vllm:kv_cache_usage_perc {use}\n"
            proxy.pass_deadline(name)
            await monitor.refresh()
            assert not proxy.ejected()
        await until(lambda: proxy.pass_deadline(name) or proxy.ejected())
        assert await request == expected_text()
        assert proxy.ejected() == {name}


async def test_answers_to_others_are_progress_too():
    async with rig(0, 0, 1) as proxy:
        engine = proxy["unified-0"]
        engine.fault = "hang"
        request = asyncio.create_task(proxy.answer(stream=True))
        await until(lambda: engine.running)
        engine.fault = None
        await proxy.answer()
        proxy.pass_deadline("unified-0")
        await proxy.read_metrics()
        await proxy.answer()
        assert not (proxy.ejected() or request.done())

        # The request is lost in an engine that works, so it is sent again, and nobody is blamed.
        proxy.context.upstreams.engines["unified-0"].pool.progressed_at += 3500
        proxy.pass_deadline("unified-0")
        assert await request == expected_text()
        assert not proxy.ejected()


@pytest.mark.parametrize("is_frozen", [True, False])
async def test_one_ranks_answers_do_not_hide_a_frozen_rank(is_frozen):
    async with rig(0, 0, 2) as proxy:
        engine = proxy["unified-0"]
        engine.fault = "hang"
        engine.metrics = f'vllm:num_requests_running{{engine="1"}} {is_frozen:d}\n'
        for _ in range(2):
            await proxy.read_metrics()
        request = asyncio.create_task(proxy.answer(stream=True))
        await until(lambda: engine.running)
        engine.fault = None
        pool = proxy.context.upstreams.engines["unified-0"].pool
        pool.progressed_at = monotonic() + 3500  # as rank 0's streams would
        proxy.pass_deadline("unified-0")
        assert await request == expected_text()
        assert proxy.ejected() == ({"unified-0"} if is_frozen else set())


@pytest.mark.parametrize("is_working", [True, False])
async def test_a_trial_that_waits_behind_other_work_is_no_sign_of_a_hang(is_working):
    async with rig(0, 0, 1) as proxy:
        engine, upstream = proxy["unified-0"], proxy.context.upstreams.engines["unified-0"]
        await proxy.read_metrics()
        engine.go.clear()
        engine.counter_moves = is_working
        engine.metrics = "vllm:kv_cache_usage_perc 0.5\n"  # a change from before the trial
        assert await probes.passes_trial(upstream, 0.6) == is_working  # long beside a sweep


async def test_an_engines_replacement_goes_on_from_its_prompt_tokens():
    async with rig(0, 0, 1) as proxy:
        for total in (7, 14):
            for computed in (0, 7):
                proxy["unified-0"].metrics = by_source(computed, 0, 0)
                await proxy.read_metrics()
            await proxy.put_table([])
            assert await proxy.metric("pdctl_prompt_tokens_total", engine="unified-0") == total
            await proxy.put_table()


@pytest.mark.parametrize("stream", [False, True])
async def test_an_outer_proxy_waits_for_as_long_as_an_inner_ones_engine_computes(stream):
    async with rig(0, 0, 1) as inner:
        targets = [parse_target("unified", f"http://127.0.0.1:{inner.port}")]
        async with rig(0, 0, 0, targets=targets, first_token_timeout=3000) as outer:
            engine, monitor = inner["unified-0"], outer.context.upstreams.engines["unified-0"].monitor
            await outer.read_metrics()
            engine.go.clear()
            request = asyncio.create_task(outer.post(stream=stream))
            await until(lambda: engine.running)
            for use in (0.1, 0.2, 0.3):
                engine.metrics = f"vllm:kv_cache_usage_perc {use}\n"
                outer.pass_deadline("unified-0")
                await monitor.refresh()
                await outer.get("/livez")
                assert not (outer.ejected() or request.done())
            await until(lambda: outer.pass_deadline("unified-0") or outer.ejected())
            assert (await request).status >= 500
            await until(lambda: not inner.context.in_flight)
