"""A proxy and mock engines, in the test's own event loop."""

import asyncio
import json
import socket
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from time import monotonic

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from pdctl.proxy.context import ProxyContext
from pdctl.proxy.credentials import Credentials
from pdctl.proxy.server import service
from pdctl.proxy.server.standalone import checking_health
from pdctl.proxy.settings import Settings
from pdctl.proxy.upstreams.discovery import parse_target, resolve
from tests.proxy.mock_engine import MockEngine, generate, prompt_ids

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
BODIES = {
    COMPLETIONS: {"prompt": "Once upon a time", "max_tokens": 24},
    CHAT: {"messages": [{"role": "user", "content": "Tell a story"}], "max_tokens": 24},
    "/v1/messages": {"messages": [{"role": "user", "content": "Tell a story"}], "max_tokens": 24},
    "/v1/responses": {"input": "Tell a story", "max_output_tokens": 24},
}


async def until(condition, seconds=30):
    for _ in range(seconds * 200):
        if condition():
            return
        await asyncio.sleep(0.005)
    raise AssertionError("the condition never held")


def expected_text(path=COMPLETIONS, **fields):
    body = BODIES[path] | fields
    return bytes(generate(prompt_ids(body), body["max_tokens"])).decode(errors="ignore")


def cache_metrics(block, blocks):
    return f'vllm:cache_config_info{{block_size="{block}",engine="0",num_gpu_blocks="{blocks}"}} 1.0\n'


def chunks_of(text):
    lines = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def text_of(chunks):
    choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
    return "".join(choice["delta"]["content"] if "delta" in choice else choice["text"] for choice in choices)


class MemoryLog(list):
    write = list.append


class Rig:
    def __init__(self, settings):
        self.log = MemoryLog()
        self.context = ProxyContext(Settings(**{"routing": "always", **settings}), self.log)
        self.leases = set()
        self.engines = {}

    def __getitem__(self, name):
        return self.engines[name]

    async def post(self, path=COMPLETIONS, headers=None, **fields):
        """A response whose `content_text` has been read."""
        async with self.client.post(path, json=BODIES.get(path, {}) | fields, headers=headers) as response:
            response.content_text = await response.text()
            return response

    async def answer(self, path=COMPLETIONS, **fields):
        response = await self.post(path, **fields)
        assert response.status == 200, response.content_text
        is_stream = fields.get("stream")
        return text_of(chunks_of(response.content_text) if is_stream else [json.loads(response.content_text)])

    async def get(self, path):
        async with self.client.get(path) as response:
            return response.status, await response.text()

    async def metric(self, name, **labels):
        families = text_string_to_metric_families((await self.get("/metrics"))[1])
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    async def control(self, method, path, body=None):
        async with self.supervisor.request(method, f"http://proxy{path}", json=body) as response:
            return await response.json()

    async def put_table(self, names=None, changes=None, **fields):
        engines = [
            {
                "name": name,
                "role": self[name].role,
                "url": self[name].url,
                "epoch": 1,
                **(changes or {}).get(name, {}),
            }
            for name in (self.engines if names is None else names)
        ]
        return await self.control("PUT", "/engines", {"engines": engines, **fields})

    def pass_deadline(self, name):
        """As if the engine had stayed silent for an hour."""
        self.context.upstreams.engines[name].pool.sweep(monotonic() + 3600)

    async def read_metrics(self):
        for _ in range(2):  # the first may have begun earlier
            await asyncio.gather(
                *(each.monitor.refresh() for each in self.context.upstreams.engines.values())
            )
        self.context.admission.resize()

    def ejected(self):
        return {name for name, each in self.context.upstreams.engines.items() if each.health.state.is_out}


@asynccontextmanager
async def rig(
    prefill=1,
    decode=1,
    unified=0,
    *,
    alone=False,
    targets=(),
    resolver=resolve,
    api_key=None,
    engines=None,
    **settings,
):
    """Under a supervisor, which the test plays, unless it is `alone` or has `targets`.

    `engines` has attributes for the mocks, by their names.
    """
    this = Rig(settings)
    this.context.use(Credentials({api_key: ""} if api_key else {}))
    async with AsyncExitStack() as stack:
        for role, count in (("prefill", prefill), ("decode", decode), ("unified", unified)):
            for index in range(count):
                engine = await MockEngine(f"{role}-{index}", this.leases).start()
                vars(engine).update((engines or {}).get(engine.name, {}))
                this.engines[engine.name] = engine
                stack.push_async_callback(engine.kill)
        listener = socket.create_server(("127.0.0.1", 0))
        this.port = listener.getsockname()[1]
        control = None
        if not (alone or targets):
            path = str(Path(stack.enter_context(tempfile.TemporaryDirectory())) / "control")
            control = await stack.enter_async_context(service.controlled(this.context, path))
        this.server = await stack.enter_async_context(service.serving(this.context, listener, control))
        if control is None:
            targets = targets or [parse_target(engine.role, engine.url) for engine in this.engines.values()]
            await stack.enter_async_context(checking_health(this.context, targets, resolver))
        else:
            this.supervisor = await stack.enter_async_context(
                aiohttp.ClientSession(connector=aiohttp.UnixConnector(path))
            )
            await this.put_table()
        this.client = await stack.enter_async_context(
            aiohttp.ClientSession(f"http://127.0.0.1:{this.port}", connector=aiohttp.TCPConnector(limit=0))
        )
        yield this
    assert not [line for line in this.log if line.startswith("error")]
    assert this.context.in_flight == this.context.admission.active == 0
    assert this.context.admission.queued == 0
    assert not any(client.active for client in this.context.clients.of_caller.values())
    for engine in this.context.upstreams.engines.values():
        assert not (engine.usage.holds or engine.usage.kv_tokens)
        assert not (engine.backlog.tokens or engine.backlog.held)
