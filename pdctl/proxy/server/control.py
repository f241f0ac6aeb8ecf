"""The supervisor's private socket. It sends the whole engine table, and only it lets an engine back in."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict, replace

import orjson

from pdctl.errors import PdctlError
from pdctl.proxy.activity import Activity
from pdctl.proxy.context import ProxyContext
from pdctl.proxy.credentials import Credentials
from pdctl.proxy.messages import EngineEntry, EngineReport, EngineTable, ProxyReport
from pdctl.proxy.settings import Settings
from pdctl.proxy.upstreams.health import Admitted, Drained
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.wire.errors import HttpError
from pdctl.proxy.wire.request import HttpRequest

LISTING_SECONDS = 1.0  # well within the time after which the supervisor takes the proxy for frozen


class ControlApi:
    def __init__(self, context: ProxyContext) -> None:
        self._context = context
        self.has_table = asyncio.Event()
        self.has_credentials = False
        self.on_settings: Callable[[], None] = lambda: None
        self._entries: dict[str, EngineEntry] = {}
        self._min_split_tokens: int | None = None
        self._recent = context.activity = Activity(context.under_way)

    async def handle(self, request: HttpRequest) -> None:
        try:
            if request.refusal:
                raise request.refusal
            action = (request.method, request.path)
            if action == (b"GET", b"/activity"):
                return request.respond(200, self._activity(request.target.partition(b"?since=")[2]))
            if action == (b"PUT", b"/engines"):
                await self._replace_table(_read_table(request.body))
            elif action in ((b"PUT", b"/credentials"), (b"PUT", b"/settings")):
                self._configure(request)
            elif action == (b"POST", b"/drain"):
                self._context.is_draining = True
            elif action != (b"GET", b"/state"):
                raise HttpError(404, "There is no such control route.")
        except HttpError as error:
            request.refuse(error)
        else:
            request.respond(200, orjson.dumps(asdict(self._report())))

    def _activity(self, since: bytes) -> bytes:
        report = self._recent.report(int(since[:18]) if since.isdigit() else 0)
        return orjson.dumps(report, option=orjson.OPT_NON_STR_KEYS)

    def _configure(self, request: HttpRequest) -> None:
        context = self._context
        try:
            document = orjson.loads(request.body)
            if request.path == b"/credentials":
                context.use(Credentials(**document))
                self.has_credentials = True
                return
            settings = Settings.from_document(document)
        except PdctlError as error:
            raise HttpError(400, f"{error.message}. {error.fix}") from None
        except (ValueError, TypeError, AttributeError) as error:  # whose text might quote a key
            raise HttpError(400, f"The body is malformed ({type(error).__name__}).") from None
        vars(context.settings).update(vars(settings))  # in place, since every part holds this one object
        context.router.set_threshold(self._min_split_tokens)
        context.upstreams.refresh()
        self.on_settings()

    async def _replace_table(self, table: EngineTable) -> None:
        context, upstreams = self._context, self._context.upstreams
        wanted = {entry.name: entry for entry in table.engines}
        earlier, self._entries = self._entries, wanted
        for engine in list(upstreams.engines.values()):
            entry = wanted.get(engine.name)
            if entry is None or _identity(entry) != _identity(earlier[engine.name]):
                upstreams.remove(engine)
        for name, entry in wanted.items():
            if name not in upstreams.engines:
                connector = entry.connector or context.settings.connector
                upstreams.add(Upstream(name, entry.role, entry.url, connector, entry.fingerprint))
            elif entry.epoch != earlier[name].epoch:
                upstreams.apply(upstreams.engines[name], Admitted())
            upstreams.apply(upstreams.engines[name], Drained(entry.draining))
        for name, entry in wanted.items():
            partners = {upstreams.engines[each] for each in entry.partners or () if each in wanted}
            upstreams.engines[name].partners = None if entry.partners is None else partners
        self._min_split_tokens = table.min_split_tokens
        context.router.set_threshold(table.min_split_tokens)
        upstreams.reported_degraded, upstreams.is_upgrading = table.degraded, table.upgrading
        upstreams.restart_seconds = table.restart_seconds
        upstreams.refresh()
        changed = [name for name, entry in wanted.items() if _may_list_anew(entry, earlier.get(name))]
        # The reply tells the supervisor that a new adapter can be asked for.
        if readings := [
            context.spawn(upstreams.read_listing_anew(upstreams.engines[name])) for name in changed
        ]:
            await asyncio.wait(readings, timeout=LISTING_SECONDS)
        self.has_table.set()

    def _report(self) -> ProxyReport:
        context, totals = self._context, self._context.metrics.totals
        return ProxyReport(
            in_flight=context.in_flight,
            queued=context.admission.queued,
            missing_handles=totals["missing_handles"],
            fallbacks=totals["fallbacks"],
            engines=tuple(map(self._report_on, context.upstreams.engines.values())),
        )

    def _report_on(self, engine: Upstream) -> EngineReport:
        state, usage, epoch = engine.health.state, engine.usage, self._entries[engine.name].epoch
        in_flight = usage.holds + self._queued_for(engine)
        return EngineReport(engine.name, epoch, state.is_out, state.reason, in_flight, usage.leases)

    def _queued_for(self, engine: Upstream) -> int:
        """Queued requests may name a model that only draining engines still have."""
        groups, queues = self._context.upstreams.groups, self._context.admission
        if (
            not (groups.has_several and engine.health.is_draining)
            or groups.of_model(engine.deployment).usable
        ):
            return 0
        # Until there were two names, all requests had one queue.
        return sum(queues[name].queued for name in {"", engine.deployment})


def _identity(entry: EngineEntry) -> tuple[str, ...]:
    """If this changes, the name stands for another engine."""
    return entry.role, entry.url, entry.fingerprint, entry.connector


def _may_list_anew(entry: EngineEntry, earlier: EngineEntry | None) -> bool:
    return earlier is None or entry != replace(earlier, partners=entry.partners)


def _read_table(body: bytes) -> EngineTable:
    try:
        fields = orjson.loads(body)
        fields["engines"] = tuple(EngineEntry(**entry) for entry in fields["engines"])
        if fields.get("min_split_tokens") is not None:
            fields["min_split_tokens"] = int(fields["min_split_tokens"])
        return EngineTable(**fields)
    except (ValueError, TypeError, LookupError) as error:
        raise HttpError(400, f"The engine table is malformed: {error!r}.") from None
