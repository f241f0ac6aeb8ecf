"""Requests that compute nothing: the list of models, stored responses, tokenizing and the version."""

import asyncio
import re
from contextlib import suppress
from urllib.parse import parse_qs, unquote

import orjson

from pdctl.proxy.request.body import model_of, parse_body
from pdctl.proxy.request.exchange import Exchange
from pdctl.proxy.request.replies import check_answer
from pdctl.proxy.request.routes import CANCEL_RESPONSE, MODEL, MODELS, STORED_RESPONSE, ApiRoute
from pdctl.proxy.upstreams.listing import parse_cards
from pdctl.proxy.upstreams.table import Upstream
from pdctl.proxy.wire.client import HttpReply
from pdctl.proxy.wire.errors import HttpError, UpstreamError

SEARCH_SECONDS = 10
_RESPONSE_ID = re.compile(r"[\w-][\w.:-]{0,199}", re.ASCII)  # it goes into a request line


async def look_up(exchange: Exchange, route: ApiRoute) -> None:
    if route in (MODELS, MODEL):
        await _show_models(exchange, route)
    elif route in (STORED_RESPONSE, CANCEL_RESPONSE):
        await _reach_response(exchange, route)
    elif route.method == b"POST":
        document, data = parse_body(exchange.request.body)
        await exchange.find_model(model := model_of(document))
        exchange.answer(await exchange.ask_any(route.line, data, model))
    else:
        exchange.answer(await exchange.ask_any(route.line, b""))


async def find_response(
    exchange: Exchange, response_id: object, model: str = ""
) -> tuple[Upstream, HttpReply]:
    """A stored response lives in the engine that made it. Asking them all works for any number of proxies."""
    if not (type(response_id) is str and _RESPONSE_ID.fullmatch(response_id)):
        raise HttpError(400, "A response's id has up to 200 letters, digits and `_.:-`.")
    line = b"GET /v1/responses/%b" % response_id.encode()

    async def ask(engine: Upstream) -> tuple[Upstream, HttpReply]:
        with suppress(UpstreamError):
            reply = await engine.pool.request(line, exchange.headers, b"", SEARCH_SECONDS)
            if reply.status == 200:
                check_answer(reply)
            return engine, reply
        return engine, HttpReply(502)

    everyone = list(exchange.context.upstreams.engines.values())
    engines = [each for each in everyone if model in each.listing.cards or not each.listing.cards]
    if not any(each.listing.cards for each in engines):  # no model is named, or none that is listed
        engines = everyone
    searches = [asyncio.create_task(ask(each)) for each in engines if not each.health.state.is_out]
    statuses = set()
    try:
        for search in asyncio.as_completed(searches):
            engine, reply = await search
            if reply.status == 200:
                return engine, reply
            statuses.add(reply.status)
    finally:
        for task in searches:
            task.cancel()
    if statuses == {401}:
        raise HttpError(401, "The engines refused the API key.")
    if not statuses or max(statuses) >= 500 or len(searches) < len(engines):
        raise HttpError(503, "An engine that may hold the response is not available.", b"retry-after: 1\r\n")
    raise HttpError(
        404,
        f"No engine holds the response `{response_id}`. Engines store responses only with "
        "VLLM_ENABLE_RESPONSES_API_STORE=1, and until they restart.",
    )


async def _reach_response(exchange: Exchange, route: ApiRoute) -> None:
    request = exchange.request
    if parse_qs(request.target.partition(b"?")[2]).get(b"stream", [b"false"])[-1].lower() not in (
        b"false",
        b"0",
    ):
        raise HttpError(400, "The proxy does not stream a stored response. Ask for it without `stream`.")
    response_id = route.id_in(request.path).decode(errors="replace")
    if exchange.caller:
        response_id = exchange.caller.own_id(response_id)
    engine, reply = await find_response(exchange, response_id)
    exchange.record.engines.append(engine)
    if route is CANCEL_RESPONSE:
        try:
            line = b"POST /v1/responses/%b/cancel" % response_id.encode()
            reply = await engine.pool.request(line, exchange.headers, b"", SEARCH_SECONDS)
        except UpstreamError:
            raise HttpError(502, "The engine that holds the response failed.") from None
    exchange.answer(reply)


async def _show_models(exchange: Exchange, route: ApiRoute) -> None:
    upstreams, request = exchange.context.upstreams, exchange.request
    await upstreams.update_listings()
    cards = upstreams.cards
    if not cards:  # the engines may want a key that only the client has
        reply = await exchange.ask_any(MODELS.line, b"")
        if reply.status != 200:
            exchange.answer(reply)
            return
        cards = parse_cards(reply.body)
    if route is MODELS:
        request.respond(200, orjson.dumps({"object": "list", "data": list(cards.values())}))
    elif (name := unquote(route.id_in(request.path))) in cards:
        request.respond(200, orjson.dumps(cards[name]))
    else:
        raise HttpError(404, f"The model `{name[:200]}` does not exist. Served here: {', '.join(cards)}.")
