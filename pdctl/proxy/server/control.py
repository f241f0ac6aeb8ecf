"""The supervisor's private socket. It sends the whole engine table, and only it lets an engine back in."""

import asyncio
from typing import Any

import orjson

from pdctl.proxy.context import ProxyContext
from pdctl.proxy.upstreams.table import ROLES, Upstream
from pdctl.proxy.wire.errors import HttpError
from pdctl.proxy.wire.request import HttpRequest


class ControlApi:
    def __init__(self, context: ProxyContext) -> None:
        self._context = context
        self.has_table = asyncio.Event()

    async def handle(self, request: HttpRequest) -> None:
        try:
            if request.refusal:
                raise request.refusal
            action = (request.method, request.path)
            if action == (b"PUT", b"/engines"):
                self._replace_table(request.body)
            elif action == (b"POST", b"/drain"):
                self._context.is_draining = True
            elif action != (b"GET", b"/state"):
                raise HttpError(404, "There is no such control route.")
        except HttpError as error:
            request.refuse(error)
        else:
            request.respond(200, orjson.dumps(self._state()))

    def _replace_table(self, body: bytes) -> None:
        context, upstreams = self._context, self._context.upstreams
        try:
            table = orjson.loads(body)
            wanted = {engine.name: engine for engine in map(_read_engine, table["engines"])}
            threshold = table.get("min_split_tokens")
            threshold = context.settings.min_split_tokens if threshold is None else int(threshold)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise HttpError(400, f"The engine table is malformed: {error!r}.") from None
        for engine in list(upstreams.engines.values()):
            entry = wanted.get(engine.name)
            if entry is None or (entry.role, entry.url) != (engine.role, engine.url):
                upstreams.remove(engine)
        for name, entry in wanted.items():
            engine = upstreams.engines.setdefault(name, entry)
            engine.draining = entry.draining
            if engine.epoch != entry.epoch:
                engine.epoch = entry.epoch
                upstreams.admit(engine)
        context.router.min_split_tokens = threshold
        upstreams.reported_degraded = bool(table.get("degraded"))
        upstreams.refresh()
        self.has_table.set()

    def _state(self) -> dict[str, Any]:
        context, totals = self._context, self._context.metrics.totals
        return {
            "in_flight": context.in_flight,
            "queued": context.admission.queued,
            "missing_handles": totals["missing_handles"],
            "fallbacks": totals["fallbacks"],
            "engines": [
                {
                    "name": engine.name,
                    "epoch": engine.epoch,
                    "ejected": bool(engine.ejection),
                    "reason": engine.ejection,
                    "in_flight": engine.in_flight,
                }
                for engine in context.upstreams.engines.values()
            ],
        }


def _read_engine(entry: dict[str, Any]) -> Upstream:
    if entry["role"] not in ROLES:
        raise ValueError(f"unknown role {entry['role']}")
    epoch, draining = int(entry.get("epoch", 0)), bool(entry.get("draining"))
    return Upstream(str(entry["name"]), entry["role"], str(entry["url"]), epoch, draining)
