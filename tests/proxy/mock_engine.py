"""A stand-in for vLLM's server. A token is a byte, and each follows from all before it."""

import asyncio
import json
import sys
import threading
import zlib
from codecs import getincrementaldecoder
from collections import Counter
from contextlib import contextmanager
from time import perf_counter

import uvloop
from aiohttp import web

CONTEXT = 4096
MODEL = "mock"
DEAD = {"error": {"message": "EngineCore encountered an issue. See stack trace.", "code": 500}}
# Characters of one to four bytes, so that a stream can break inside one.
_WORDS = [word.encode() for word in ("a", "b ", "c", "é", "d\n", '"', "€", "e", "🙂")]


def next_token(ids):
    for length in (3, 2, 1):
        for word in _WORDS:
            if len(word) > length and word[0] > 127 and bytes(ids[-length:]) == word[:length]:
                return word[length]
    return _WORDS[zlib.crc32(bytes(ids)) % len(_WORDS)][0]


def generate(prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(next_token(ids))
    return ids[len(prompt) :]


def prompt_ids(body):
    prompt = body.get("prompt") or body.get("input") or json.dumps(body["messages"])
    prompt = prompt[0] if isinstance(prompt, list) and not isinstance(prompt[0], int) else prompt
    return list(prompt.encode()) if isinstance(prompt, str) else prompt


def event(document, name=None):
    data = json.dumps(document, separators=(",", ":"), ensure_ascii=False)
    return (f"event: {name}\n" * bool(name) + f"data: {data}\n\n").encode()


def not_found(message):
    return web.json_response({"error": {"message": message}}, status=404)


class MockEngine:
    def __init__(self, name, leases):
        self.name = name
        self.role = name.split("-")[0]
        self.leases = leases  # the handles that prefill engines hold, shared by all
        self.bodies, self.headers = [], []
        self.running = 0
        self.sent_tokens = 0
        self.lingers = False  # after its last event, before it ends the reply
        self.fault = None  # a status, "hang", "drop", "dead", "error", "abort" or "eof"
        self.fault_after = 0  # tokens of a stream
        self.pause_after = None  # tokens, until it is None again
        self.error_body = {"error": {"message": "refused"}}
        self.health = 200  # or "hang"
        self.gives_handles = True
        self.counter_moves = False
        self.metrics = ""  # more of them
        self.scrapes = 0
        self.padding = ""
        self.models = [MODEL]  # the base model, and then its adapters
        self.aliases = []  # more names of the base model
        self.root = None  # the path of its weights
        self.adapter_root = None
        self.context = CONTEXT  # as its list of models gives it
        self.version = "0.32.0"
        self.is_pooling = False
        self.api_key = None
        self.has_guard = False  # pdctl's middleware, which demands the key for /version too
        self.tally = None  # what that middleware has counted for any request
        self.stored = None  # responses by id, if it keeps them
        self.page = None  # a content type and a body, sent with status 200 in place of any answer
        self.go = asyncio.Event()  # cleared, requests wait
        self.go.set()
        self._transports = set()

    async def start(self, host="127.0.0.1", port=0):
        self._runner = web.ServerRunner(
            web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01
        )
        await self._runner.setup()
        self._site = web.TCPSite(self._runner, host, port, backlog=4096)
        await self._site.start()
        self.host, self.port = self._runner.addresses[0]
        self.url = f"http://{self.host}:{self.port}"
        return self

    async def kill(self):
        if self._runner.sites:
            await self._site.stop()
            for transport in self._transports:
                transport.abort()
            await self._runner.cleanup()

    async def _handle(self, request):
        self._transports.add(request.transport)
        if request.path == "/health":
            if self.health == "hang":
                await asyncio.Event().wait()
            return web.Response(status=self.health)
        if request.path == "/metrics":
            self.scrapes += 1
            count = self.scrapes * self.counter_moves
            return web.Response(text=f'vllm:generation_tokens_total{{engine="0"}} {count}\n{self.metrics}')
        is_guarded = self.has_guard and request.headers.get("authorization") != f"Bearer {self.api_key}"
        if request.path == "/version" and not is_guarded:
            return web.json_response({"version": self.version})
        if self.api_key and request.headers.get("authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.path == "/pdctl/tally":
            is_known = request.headers["x-pdctl-tally"] in (
                each.get("x-pdctl-tally") for each in self.headers
            )
            return web.Response(body=self.tally, status=200 if self.tally and is_known else 404)
        if request.path == "/v1/models":
            base, *adapters = self.models
            facts = {"root": self.root or base, "max_model_len": self.context}
            cards = [{"id": name, **facts} for name in (base, *self.aliases)]
            cards += [{"id": name, "parent": base, "root": self.adapter_root} for name in adapters]
            return web.json_response({"object": "list", "data": cards})
        if request.path.startswith("/v1/responses/"):
            if not (response := (self.stored or {}).get(request.path.split("/")[3])):
                return not_found("no such response")
            if request.path.endswith("/cancel"):
                response["status"] = "cancelled"
            return web.json_response(response)
        body = json.loads(await request.content.read())
        if "tokenize" not in request.path and self.is_pooling == (request.path in _EVENTS):
            return web.Response(status=404, body=b'{"detail":"Not Found"}')
        handle = body.get("kv_transfer_params") or {}
        if (body.get("model") or self.models[0]) not in self.models + self.aliases:
            self.leases.discard(handle.get("lease"))
            return not_found("no such model")
        if (earlier := body.get("previous_response_id")) and earlier not in (self.stored or {}):
            return not_found("no such response")
        if request.path == "/detokenize":
            return web.json_response({"prompt": bytes(body["tokens"]).decode(errors="replace")})
        self.bodies.append(body)
        self.headers.append(request.headers)
        if request.path == "/tokenize":
            return web.json_response({"tokens": prompt_ids(body)})
        self.running += 1
        try:
            await self.go.wait()
            return await self._generate(request, body, handle)
        finally:
            self.running -= 1

    async def _generate(self, request, body, handle):
        if isinstance(self.fault, int):
            return web.json_response(self.error_body, status=self.fault)
        if self.page:
            return web.Response(content_type=self.page[0], body=self.page[1])
        if self.fault and not body.get("stream"):
            await self._break_down(request)
            return web.json_response(DEAD, status=500)
        if self.is_pooling:
            if body.get("encoding_format") == "bytes":
                return web.Response(body=b"\0\0\x80?", headers={"metadata": '{"shape": [1]}'})
            return web.json_response({"model": self.models[0], "data": [{"index": 0, "embedding": [1.0]}]})
        prompt = handle.get("prompt_token_ids") or prompt_ids(body)
        default = 16 if "prompt" in body else CONTEXT - len(prompt)
        count = (
            body.get("max_completion_tokens")
            or body.get("max_output_tokens")
            or body.get("max_tokens")
            or default
        )
        if body.get("min_tokens", 0) > count:
            self.leases.discard(handle.get("lease"))
            return web.json_response({"error": {"message": "min_tokens is over max_tokens"}}, status=400)
        tokens = generate(prompt, count)
        if body.get("stream"):
            return await self._stream(request, body, prompt, tokens)
        self.leases.discard(handle.get("lease"))
        answer = {"choices": [{"text": bytes(tokens).decode(errors="ignore")}], "kv_transfer_params": None}
        answer["usage"] = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
        if body.get("return_token_ids") and "messages" in body:
            answer["prompt_token_ids"] = prompt
        if handle.get("do_remote_decode") and self.gives_handles:
            lease = f"{self.name}/{len(self.bodies)}"
            self.leases.add(lease)
            answer["kv_transfer_params"] = {
                "do_remote_prefill": True,
                "lease": lease,
                "remote_host": self.host,
            }
            if handle.get("offer_first_token"):
                answer["kv_transfer_params"]["first_token"] = tokens[0]
        if self.stored is not None and request.path == "/v1/responses" and body.get("store", True):
            answer["id"] = f"resp_{self.name}_{len(self.stored)}"
            self.stored[answer["id"]] = answer
        return web.json_response(answer)

    async def _break_down(self, request):
        if self.fault == "hang":
            await asyncio.Event().wait()
        if self.fault == "drop":
            request.transport.close()
            await asyncio.Event().wait()

    async def _stream(self, request, body, prompt, tokens):
        response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)
        events = _EVENTS[request.path](body, prompt, tokens, self)
        await response.write(next(events))
        handle = body.get("kv_transfer_params") or {}
        for index, data in enumerate(events):
            if self.fault and index == self.fault_after:
                if self.fault == "drop":
                    await response.write(data[: len(data) // 2])
                await self._break_down(request)
                endings = {
                    "dead": DEAD,
                    "error": {"error": {"code": 500}},
                    "abort": {"choices": [{"finish_reason": "abort"}]},
                }
                if self.fault in endings:
                    await response.write(event(endings[self.fault]) + b"data: [DONE]\n\n")
                return response
            if index or "first_token" not in handle:  # prefill's token goes out before the KV is read
                self.leases.discard(handle.get("lease"))
            await response.write(data)
            self.sent_tokens += 1
            await asyncio.sleep(0)
            while self.pause_after == index + 1:
                await asyncio.sleep(0.01)
        while self.lingers:
            await asyncio.sleep(0.01)
        return response


def _openai_events(body, prompt, tokens, engine):
    is_chat, with_ids = "messages" in body, body.get("return_token_ids")
    kind = "chat.completion.chunk" if is_chat else "text_completion"
    head = {"id": f"{kind}-1", "object": kind, "created": engine.port, "model": MODEL + engine.padding}
    opening = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
    yield event({**head, "choices": [opening], "prompt_token_ids": prompt if with_ids else None}) * is_chat
    decoder = getincrementaldecoder("utf-8")()
    for index, token in enumerate(tokens):
        text, reason = decoder.decode(bytes([token])), "length" if index == len(tokens) - 1 else None
        choice = {"index": 0, **({"delta": {"content": text}} if is_chat else {"text": text})}
        choice |= {"logprobs": None, "finish_reason": reason}
        if not is_chat:
            choice |= {"stop_reason": None, "prompt_token_ids": prompt if with_ids and not index else None}
        yield event({**head, "choices": [{**choice, "token_ids": [token] if with_ids else None}]})
    if body.get("stream_options"):
        usage = {
            "prompt_tokens": len(prompt),
            "total_tokens": len(prompt + tokens),
            "completion_tokens": len(tokens),
        }
        yield event({**head, "choices": [], "usage": usage})
    yield b"data: [DONE]\n\n"


def _named_events(opening, delta, ending):
    def events(body, prompt, tokens, engine):
        for name in (opening, *[delta] * len(tokens)):
            yield event({"type": name}, name)
        yield event(
            {"type": ending, "response": {"kv_transfer_params": body.get("kv_transfer_params")}}, ending
        )

    return events


_EVENTS = {
    "/v1/completions": _openai_events,
    "/v1/chat/completions": _openai_events,
    "/v1/messages": _named_events("message_start", "content_block_delta", "message_stop"),
    "/v1/responses": _named_events("response.created", "response.output_text.delta", "response.completed"),
}


class TimedEngine(MockEngine):
    """For load generators. A token is a word, and answers are streamed at known times."""

    def __init__(self, **settings):
        super().__init__("unified-0", set())
        self.ttft = self.gap = 0.0  # seconds
        self.prefill_per_token = 0.0  # prompts wait for one another
        self.paths = ("/v1/completions", "/v1/chat/completions")
        self.strict = False  # refuses token ids, and fields that OpenAI does not have
        self.faults = {}  # by the request's number: 500, "drop" or "error"
        self.counts_tokens = False  # it serves vLLM's counters, and keeps text prompts in a prefix cache
        assert settings.keys() <= vars(self).keys()
        vars(self).update(settings)
        self.tokens = Counter()  # by vLLM's name for their source
        self.scraped_with = []  # the headers of each scrape
        self.most_running = 0
        self.busy_until = 0.0
        self._cache = set()

    @property
    def connections(self):
        return len(self._transports)

    async def _handle(self, request):
        if request.path == "/metrics":
            series = 'vllm:prompt_tokens_by_source_total{source="%s"} %d\n'
            self.metrics = "".join(series % count for count in self.tokens.items())
            self.scraped_with.append(request.headers)
        if request.path not in (*self.paths, "/v1/models", *["/metrics"] * self.counts_tokens):
            return not_found("no such route")
        return await super()._handle(request)

    async def _generate(self, request, body, handle):
        number, count, is_chat = len(self.bodies) - 1, body.get("max_tokens") or 1, "messages" in body
        prompt = " ".join(each["content"] for each in body["messages"]) if is_chat else body["prompt"]
        is_text, fault = isinstance(prompt, str), self.faults.get(number)
        # A start token goes in front of a text, and a template around a chat.
        length = len(prompt.split()) + (7 * len(body.get("messages", ())) or 1) if is_text else len(prompt)
        if (self.strict and ("ignore_eos" in body or not is_text)) or length + count > self.context:
            return web.json_response(self.error_body, status=400)
        if isinstance(fault, int):
            return web.json_response(self.error_body, status=fault)
        self.most_running = max(self.most_running, self.running)
        first = self._prefill(length, prompt.split() if is_text and self.counts_tokens else []) + self.ttft

        def chunk(text, reason=None):
            content = {"delta": {"content": text}} if is_chat else {"text": text}
            return event({"choices": [{"index": 0, **content, "finish_reason": reason}]})

        usage = event({"choices": [], "usage": {"prompt_tokens": length, "completion_tokens": count}})
        last = chunk(f" answer{number}", "length") + usage + b"data: [DONE]\n\n"
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for index, data in enumerate([*[chunk(" a")] * (count - 1), last]):
            # Times are absolute, so that one late token does not delay the next.
            await asyncio.sleep(first + index * self.gap - perf_counter())
            if fault and index == 1:
                if fault == "drop":
                    request.transport.close()
                    await asyncio.Event().wait()
                await response.write(event(DEAD))
                break
            await response.write(data)
        return response

    def _prefill(self, length, words):
        """When the prompt is done. It is computed even if its client leaves."""
        blocks = {tuple(words[:end]) for end in range(8, len(words) + 1, 8)}  # each with all before it
        cached = 8 * len(blocks & self._cache)
        self._cache |= blocks
        self.tokens.update(local_cache_hit=cached, local_compute=length - cached)
        self.busy_until = max(self.busy_until, perf_counter()) + (length - cached) * self.prefill_per_token
        return self.busy_until


@contextmanager
def timed_engine(**settings):
    """It runs in a thread of its own, since a load generator runs its own loop."""
    loop = uvloop.new_event_loop()
    engine = loop.run_until_complete(TimedEngine(**settings).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield engine
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(engine.kill())
        loop.close()


if __name__ == "__main__":  # TTFT_MS GAP_MS; it prints its URL, and ends with its standard input
    with timed_engine(ttft=float(sys.argv[1]) / 1000, gap=float(sys.argv[2]) / 1000) as running:
        print(running.url, flush=True)
        sys.stdin.read()
