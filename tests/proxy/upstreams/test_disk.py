import asyncio
import subprocess
import sys
import threading

import pytest

from pdctl.connector.store import Store
from pdctl.engine.metrics import EngineMetrics
from pdctl.proxy.credentials import Credentials
from pdctl.proxy.upstreams import disk
from pdctl.units import GIB
from tests.cli.in_process import run
from tests.proxy.rig import rig, until

LONG = "a long document " * 1000
ALICE, BOB = ({"Authorization": f"Bearer {key}"} for key in ("key-a", "key-b"))


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "POLL_SECONDS", 0.01)
    return lambda **more: rig(**{"routing": "auto", **more}, disk_cache=str(tmp_path), disk_cache_size=GIB)


async def way_of(proxy, prompt, headers=ALICE):
    """With engines that have just started, so that only the disk can hold anything."""
    proxy.context.use(Credentials({"key-a": "alice", "key-b": "bob"}))
    await until(lambda: proxy.context.upstreams.disk._folder)
    for engine in proxy.context.upstreams.engines.values():
        engine.forget()
    before = len(proxy["prefill-0"].bodies)
    await proxy.answer(prompt=prompt, headers=headers)
    return "split" if len(proxy["prefill-0"].bodies) > before else "direct"


@pytest.mark.slow
async def test_a_prompt_on_disk_skips_prefill_after_a_restart_until_it_is_cleared(start, tmp_path):
    async with start() as proxy:
        assert await way_of(proxy, LONG) == "split"
    assert not any(b"long document" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    async with start() as proxy:
        assert await way_of(proxy, LONG + "and a question") == "direct"
        assert await way_of(proxy, LONG + "and much more " * 500) == "split"
        assert await way_of(proxy, LONG, BOB) == "split"
        known = proxy.context.upstreams.disk
        await until(lambda: len(known._usage) == 2)
        count = len(known._marks)
        assert "Cleared" in run("cache", "clear", "--path", tmp_path, "--key", "alice").stdout
        await until(lambda: len(known._marks) < count)
        assert (await way_of(proxy, LONG), await way_of(proxy, LONG, BOB)) == ("split", "direct")


@pytest.mark.slow
async def test_another_fingerprint_or_a_slow_disk_gets_no_credit(start):
    async with start() as proxy:
        await way_of(proxy, LONG)
        await until(lambda: proxy.context.upstreams.disk._marks)
        assert await way_of(proxy, LONG) == "direct"
        await proxy.put_table(changes={name: {"fingerprint": "new"} for name in proxy.engines})
        assert await way_of(proxy, LONG) == "split"
        await proxy.put_table()
        for count in (0, 1):
            proxy.context.upstreams.engines["decode-0"].monitor.take(EngineMetrics(disk_slow_loads=count))
        assert await way_of(proxy, LONG) == "split"


async def test_a_key_that_shares_its_cache_can_be_cleared_after_the_proxy_has_gone(start, tmp_path):
    async with start(shared_cache=("alice", "bob")) as proxy:
        await way_of(proxy, LONG, BOB)
    assert Store(tmp_path).usage()
    run("cache", "clear", "--path", tmp_path, "--key", "bob")
    assert not Store(tmp_path).usage()


async def test_it_overtakes_long_prompts_that_wait_for_prefill(start):
    async with start(routing="always") as proxy:
        await proxy.answer(prompt=LONG)
        await until(lambda: proxy.context.upstreams.disk._marks)
        for engine in proxy.context.upstreams.engines.values():
            engine.forget()
        prefill, backlog = proxy["prefill-0"], proxy.context.upstreams.engines["prefill-0"].backlog
        prefill.go.clear()
        requests = [asyncio.create_task(proxy.answer(prompt=letter * 20_000)) for letter in "xy"]
        await until(lambda: backlog.held)
        requests.append(asyncio.create_task(proxy.answer(prompt=LONG)))
        await until(lambda: len(prefill.bodies) == 3)
        assert prefill.bodies[-1]["prompt"] == LONG
        prefill.go.set()
        await asyncio.gather(*requests)


async def test_a_hung_disk_holds_up_no_request(start, monkeypatch):
    mended = threading.Event()
    monkeypatch.setattr(Store, "usage", lambda _: mended.wait() and {})
    async with start() as proxy:
        assert await proxy.answer(prompt=LONG)
        assert await proxy.metric("pdctl_disk_cache_limit_bytes") == GIB
        mended.set()


async def test_metrics_count_hits_and_never_fall(start, tmp_path):
    store, owner = Store(tmp_path, GIB), "a" * 16
    async with start() as proxy:
        known = proxy.context.upstreams.disk
        await until(lambda: known._folder)
        for _ in range(2):
            store.clear()
            await until(lambda: not known._usage)
            store.note(owner, [b"mark"])
            store.count_hit(owner, 256)
            await until(lambda: any(each.hits for each in known._usage.values()))
        assert await proxy.metric("pdctl_disk_cache_hits_total") == 2
        assert await proxy.metric("pdctl_disk_cache_hit_tokens_total") == 512
        assert await proxy.metric("pdctl_disk_cache_bytes") == store.usage()[owner].bytes


@pytest.mark.slow
def test_marks_are_the_same_in_every_process():
    code = """
from pdctl.proxy.upstreams.disk import Prompt, _marks_of
messages = [{"role": "user", "content": "data:image/png;base64," + "A" * 5000}]
print(*_marks_of(Prompt({"model": "m", "cache_salt": "s"}, messages, is_chat=True), "f"))
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env={"PYTHONHASHSEED": seed}) for seed in "12"
    )
    assert first == second and first.strip()
