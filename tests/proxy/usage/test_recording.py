import sqlite3
import stat
import threading
import time
from contextlib import closing

import aiohttp
import pytest

from pdctl.errors import PdctlError
from pdctl.proxy.credentials import Credentials
from pdctl.proxy.server import service
from pdctl.proxy.usage import recorder, store
from tests.proxy.mock_engine import MockEngine
from tests.proxy.process import proxy_process
from tests.proxy.rig import BODIES, COMPLETIONS, rig, until


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "WRITE_SECONDS", 0.01)
    monkeypatch.setattr(recorder, "SWEEP_SECONDS", 0)
    return tmp_path / "new folder?" / "usage.sqlite"


def rows(file):
    return [tuple(row.values()) for row in store.read(file, 0, ("client", "model"))[0]]


def warnings(proxy):
    return [line for line in proxy.log if line.startswith("warning")]


async def test_two_proxies_add_up_by_key_and_model_and_keep_no_text(file):
    async with rig(usage_file=str(file)) as old, rig(usage_file=str(file)) as new:
        for proxy in (old, new):
            proxy.context.use(Credentials({"key-a": "ana", "key-b": ""}))
            await proxy.post(headers={"x-api-key": "key-a"}, model="mock")
            await proxy.post(headers={"x-api-key": "key-a"}, stream=True)
        await new.post(headers={"x-api-key": "key-b"}, model="Once upon a time")
        await new.post("/tokenize", headers={"x-api-key": "key-b"}, prompt="a")
        await new.post(headers={"x-api-key": "wrong"})
    assert rows(file) == [("#2", "", 1, 1, 0, 0, 0), ("ana", "mock", 4, 0, 64, 0, 96)]
    assert not any(text in file.read_bytes() for text in (b"Once upon", b"key-a", b"key-b"))
    assert [stat.S_IMODE(each.stat().st_mode) for each in (file, file.parent)] == [0o600, 0o700]


async def test_a_running_stream_is_saved_as_it_goes_and_counts_once(file):
    async with rig(usage_file=str(file)) as proxy:
        proxy["decode-0"].pause_after = 5
        async with proxy.client.post(COMPLETIONS, json=BODIES[COMPLETIONS] | {"stream": True}) as response:
            await until(lambda: file.exists() and rows(file) == [("", "mock", 1, 0, 16, 0, 5)])
            proxy["decode-0"].pause_after = None
            await response.read()
    assert rows(file) == [("", "mock", 1, 0, 16, 0, 24)]


@pytest.mark.slow
async def test_a_killed_proxy_has_saved_its_ended_and_its_running_requests(tmp_path):
    assert recorder.SWEEP_SECONDS + service.SWEEP_SECONDS + recorder.WRITE_SECONDS < 1
    file, engine = tmp_path / "usage.sqlite", await MockEngine("unified-0", set()).start()
    flags, body = ("--unified", engine.url, "--usage-file", file), BODIES[COMPLETIONS]
    try:
        async with proxy_process(*flags) as proxy, aiohttp.ClientSession(proxy.url) as client:
            await (await client.post(COMPLETIONS, json=body)).read()
            engine.pause_after = 5
            async with client.post(COMPLETIONS, json=body | {"stream": True}):
                await until(lambda: file.exists() and rows(file) == [("", "mock", 2, 0, 32, 0, 29)])
                proxy.kill()
                await proxy.wait()
        engine.pause_after = None
        async with rig(usage_file=str(file)) as successor:
            await successor.answer()
    finally:
        await engine.kill()
    assert rows(file) == [("", "mock", 3, 0, 48, 0, 53)]


def damaged(file):
    file.write_bytes(b"no database " * 100)


def foreign(file):
    with closing(sqlite3.connect(file)) as database:
        database.execute("CREATE TABLE days (mine)")


def newer(file):
    store.add(file, {}, 0)
    with closing(sqlite3.connect(file)) as database:
        database.execute(f"PRAGMA user_version = {store.VERSION + 1}")


@pytest.mark.parametrize(
    ("spoil", "cause"), [(damaged, "is damaged"), (foreign, "another program's"), (newer, "newer pdctl")]
)
async def test_an_unusable_file_stays_as_it_is_and_loses_nothing_once_it_is_moved(file, spoil, cause):
    file.parent.mkdir()
    spoil(file)
    before = file.read_bytes()
    with pytest.raises(PdctlError, match=cause):
        rows(file)
    async with rig(usage_file=str(file)) as proxy:
        await proxy.answer()
        await until(lambda: proxy.context.metrics.totals["failed_usage_writes"] > 2)
        assert [cause in line for line in warnings(proxy)] == [True]
        assert file.rename(file.with_name("kept")).read_bytes() == before
    assert rows(file) == [("", "mock", 1, 0, 16, 0, 24)]


async def test_a_locked_file_gets_its_figures_later(file, monkeypatch):
    monkeypatch.setattr(store, "LOCK_SECONDS", 0.05)
    store.add(file, {}, 0)
    async with rig(usage_file=str(file)) as proxy:
        with closing(sqlite3.connect(file, 60, isolation_level=None)) as other:
            other.execute("BEGIN EXCLUSIVE")
            await proxy.answer()
            await until(lambda: any("locked" in line for line in warnings(proxy)))
        await until(lambda: "usage is saved again" in proxy.log)
    assert rows(file) == [("", "mock", 1, 0, 16, 0, 24)]


async def test_a_hung_disk_holds_up_no_request_and_no_stop(file, monkeypatch):
    monkeypatch.setattr(recorder, "CLOSE_SECONDS", 0.01)
    mended = threading.Event()
    monkeypatch.setattr(store, "add", lambda *_: mended.wait())
    async with rig(usage_file=str(file)) as proxy:
        await proxy.answer()
    assert "usage is lost" in warnings(proxy)[0]
    mended.set()


def test_a_full_disk_takes_all_or_nothing(file, monkeypatch):
    store.add(file, {(0, "ana", "m"): (1, 0, 2, 0, 3)}, 0)
    connect, pages = sqlite3.connect, file.stat().st_size // 4096

    def connect_with_no_room(*args, **kwargs):
        database = connect(*args, **kwargs)
        database.execute(f"PRAGMA max_page_count = {pages}")
        return database

    monkeypatch.setattr(sqlite3, "connect", connect_with_no_room)
    sums = {(0, name, "m"): (1, 0, 2, 0, 3) for name in ("ana", *map(str, range(1000)))}
    with pytest.raises(PdctlError, match="disk is full"):
        store.add(file, sums, 0)
    assert rows(file) == [("ana", "m", 1, 0, 2, 0, 3)]
    monkeypatch.undo()
    store.add(file, sums, 0)
    assert len(rows(file)) == 1001


def test_since_goes_by_minutes_for_a_week_and_then_by_days(file):
    today = int(time.time()) // store.DAY * store.DAY
    for day in (today - 20 * store.DAY, today - store.DAY, today):
        for hour in (1, 2):
            store.add(file, {(day, "", ""): (1, 0, 0, 0, 0)}, day + hour * 3600)

    def requests(since):
        start = store.counted_from(since, today + 3 * 3600)
        return [row["requests"] for row in store.read(file, start, ["day"])[0]]

    assert requests(today + 7230) == [1]
    assert requests(today - store.DAY + 3660) == [1, 2]
    assert requests(today - 20 * store.DAY + 3660) == [2, 2, 2]
    with closing(sqlite3.connect(file)) as database:
        assert database.execute("SELECT count(*) FROM minutes").fetchone() == (4,)
