import asyncio
from itertools import count

import pytest

from pdctl.proxy.wire.timeouts import within
from tests.proxy.rig import rig, until


async def test_work_that_takes_too_long_is_cancelled():
    never = asyncio.get_running_loop().create_future()
    with pytest.raises(TimeoutError):
        await within(0, never)
    assert never.cancelled()


async def test_a_cancellation_wins_over_work_that_ends_at_the_same_moment():
    work = asyncio.get_running_loop().create_future()
    waiting = asyncio.create_task(within(60, work))
    await asyncio.sleep(0)
    work.set_result(None)
    waiting.cancel()
    await asyncio.wait([waiting])
    assert waiting.cancelled()


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("nth_connection", [1, 2])
async def test_a_client_that_leaves_as_an_engine_is_connected_frees_its_place(
    monkeypatch, nth_connection, turns
):
    """It leaves so many turns of the event loop after the connection to prefill, or to decode, is made."""
    loop, serials = asyncio.get_running_loop(), count(1)
    connect = loop.create_connection

    def leave(turns):
        if turns:
            loop.call_soon(leave, turns - 1)
        else:
            (client,) = proxy.server.connections
            client.connection_lost(None)

    async def connect_and_leave(factory, host=None, port=None, **options):
        made = await connect(factory, host, port, **options)
        if port in [engine.port for engine in proxy.engines.values()] and next(serials) == nth_connection:
            leave(turns)
        return made

    async with rig() as proxy:
        proxy["decode-0"].go.clear()
        monkeypatch.setattr(loop, "create_connection", connect_and_leave)
        request = asyncio.create_task(proxy.post(stream=True))
        await until(lambda: any("outcome=cancelled" in line for line in proxy.log))
        await until(lambda: not proxy["decode-0"].running)
        assert proxy.context.admission.active == 0
        request.cancel()
