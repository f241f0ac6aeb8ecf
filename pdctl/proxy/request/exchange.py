"""What every request to an engine needs: finding its model's engines, asking one, and answering."""

from time import monotonic

from pdctl.proxy.callers import Caller
from pdctl.proxy.context import ProxyContext
from pdctl.proxy.request.attempts import Attempts
from pdctl.proxy.request.record import RequestRecord
from pdctl.proxy.request.replies import check_answer, check_status, clean_answer, clean_rejection, error_of
from pdctl.proxy.routing.router import least_loaded, without
from pdctl.proxy.upstreams.groups import EngineGroup
from pdctl.proxy.wire.client import HttpReply
from pdctl.proxy.wire.errors import HttpError, UpstreamError
from pdctl.proxy.wire.request import HttpRequest

NO_SUCH_ROUTE = b'{"detail":"Not Found"}'


class Exchange:
    caller: Caller | None = None  # without API keys, all requests are one caller's
    _waits_since = 0.0  # when it first found no engine, which for a broken stream is long after its arrival

    def __init__(self, context: ProxyContext, request: HttpRequest, request_id: str, headers: bytes) -> None:
        self.record = RequestRecord(context.metrics, request_id)
        self.context = context
        self.request = request
        self.headers = headers  # that engines get
        self._attempts = Attempts(context, request_id, headers)

    async def find_model(self, name: str) -> EngineGroup:
        """An engine may have just loaded an unknown name, or may load it on demand with a LoRA resolver."""
        upstreams = self.context.upstreams
        if name and name not in upstreams.groups.by_model:
            await upstreams.update_listings()
        groups = upstreams.groups
        if name in groups.by_model or not groups.has_several or groups.others.usable:
            return groups.of_model(name)
        choices = f"Served here: {', '.join(filter(None, groups.by_model))}."
        if "" in groups.deployments:
            choices += " Some engines are down, and have not said what they serve."
        raise HttpError(404, f"The model `{name[:200]}` does not exist. {choices}")

    async def ask_any(self, line: bytes, data: bytes, model: str | None = None) -> HttpReply:
        """For requests that compute nothing, which an engine of any role can answer."""
        upstreams, timeout = self.context.upstreams, self.context.settings.token_gap_timeout
        while True:
            groups, avoid = upstreams.groups, self._attempts.avoided
            group = groups.everyone if model is None else groups.of_model(model, avoid)
            engines = without(avoid, group.usable)
            if not engines:
                await self._wait_for_engine()
                continue
            self.record.engines.append(engine := least_loaded(engines))
            hold = engine.usage.hold("request")
            try:
                try:
                    reply = await engine.pool.request(line, self.headers, data, timeout)
                finally:  # before a failure is judged, which asks what else was on the engine
                    hold.release()
                check_status(reply)
                if reply.status == 200:
                    check_answer(reply)
                return reply
            except UpstreamError as error:
                self._note_failure(error)

    def answer(self, reply: HttpReply) -> None:
        """Passes on the reply of the engine that was asked last."""
        if self.request.is_answering:
            raise HttpError(502, "The engine failed, and no other would continue the stream.")
        if reply.status == 200:
            data = clean_answer(reply.body)
        elif reply.body == NO_SUCH_ROUTE:
            raise HttpError(
                404, "This model's engine does not serve this path. Is it the right kind of model?"
            )
        else:
            data = clean_rejection(reply, self.record.engines[-1])
        if self.request.status:  # a keep-alive has begun the stream
            raise error_of(reply.status, data)
        self.request.respond(reply.status, data, reply.content_type, reply.headers)

    async def _wait_for_engine(self) -> None:
        self._waits_since = self._waits_since or monotonic()
        if not await self.context.upstreams.wait_for_comeback(self._waits_since):
            raise self._attempts.no_engine_left()

    def _note_failure(self, error: UpstreamError) -> None:
        self.record.retries += 1
        self._attempts.note_failure(self.record.engines[-1], error, had_begun=self.record.has_begun)
        self.context.metrics.totals["retries"] += 1
