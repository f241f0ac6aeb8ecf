import asyncio
import json
import socket

import pytest

from tests.proxy.rig import expected_text, rig, until


async def fill(proxy, count):
    proxy["decode-0"].go.clear()
    requests = []
    for _ in range(count):
        requests.append(asyncio.create_task(proxy.answer()))
        await until(lambda: proxy.context.in_flight == len(requests))
    await until(lambda: proxy["decode-0"].running == proxy.context.admission.active)
    return requests


async def test_requests_queue_before_prefill_and_then_get_429():
    async with rig(max_active=2, max_queue=3) as proxy:
        requests = await fill(proxy, 5)
        refused = await proxy.post()
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert len(proxy["prefill-0"].bodies) == 2
        assert await proxy.metric("pdctl_queue_depth") == 3
        requests.pop().cancel()
        await until(lambda: proxy.context.admission.queued == 2)
        proxy["decode-0"].go.set()
        assert await asyncio.gather(*requests) == [expected_text()] * 4


async def test_the_queue_is_bounded_in_bytes_too():
    async with rig(max_active=1, max_body=1000) as proxy:
        requests = await fill(proxy, 1)
        requests += [asyncio.create_task(proxy.post(prompt="x" * 950)) for _ in range(8)]
        await until(lambda: proxy.context.admission.queued == 8)
        assert (await proxy.post(prompt="x" * 950)).status == 429
        proxy["decode-0"].go.set()
        await asyncio.gather(*requests)


async def test_a_queue_for_a_dead_decode_is_served_by_prefill():
    async with rig(max_active=2, max_queue=3) as proxy:
        requests = await fill(proxy, 5)
        await proxy["decode-0"].kill()
        assert await asyncio.gather(*requests) == [expected_text()] * 5


async def test_a_new_decode_engine_shortens_the_queue():
    async with rig(1, 2, max_active=1) as proxy:
        await proxy.put_table(["prefill-0", "decode-0"])
        first, second = await fill(proxy, 2)
        await proxy.put_table()
        assert await second == expected_text()
        proxy["decode-0"].go.set()
        await first


@pytest.mark.slow
@pytest.mark.parametrize("reads_in_the_end", [True, False])
async def test_a_slow_reader_holds_the_engine_back(reads_in_the_end):
    async with rig(token_gap_timeout=1) as proxy:
        decode = proxy["decode-0"]
        decode.padding = "x" * 100_000
        proxy.server.idle_timeout = 60 if reads_in_the_end else 2
        client = socket.create_connection(("127.0.0.1", proxy.port))
        body = json.dumps({"prompt": "a", "max_tokens": 600, "stream": True}).encode()
        client.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        await until(lambda: any(connection.is_congested for connection in proxy.server.connections))
        (connection,) = proxy.server.connections
        await asyncio.sleep(1.5)  # longer than the gap deadline, which must not blame the engine
        assert decode.sent_tokens < 600
        assert connection.transport.get_write_buffer_size() < 2**20
        if reads_in_the_end:
            with client.makefile("rb") as file:
                text = await asyncio.to_thread(file.read)
            assert text.count(b"data: ") == 601
        await until(lambda: not decode.running)
        assert not proxy.ejected()
        client.close()
