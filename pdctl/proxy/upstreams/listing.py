"""What an engine's /v1/models says that it serves."""

from collections.abc import Callable
from math import inf
from typing import Any

import orjson

from pdctl.engine.stamps import FINGERPRINT_ALIAS
from pdctl.proxy.upstreams.poller import Poller
from pdctl.proxy.wire.client import fetch

INTERVAL_SECONDS = 10.0
READ_SECONDS = 2.0
FINGERPRINT_FIELD = "pdctl_fingerprint"  # of a card, by which a supervised proxy tells an outer one

Cards = dict[str, dict[str, Any]]  # by name, base models before their adapters


def parse_cards(data: bytes) -> Cards:
    """Empty if this is no list of models."""
    try:
        cards = {card["id"]: card for card in orjson.loads(data)["data"] if type(card["id"]) is str}
    except (ValueError, TypeError, LookupError):
        return {}
    if aliases := [name for name in cards if name.startswith(FINGERPRINT_ALIAS)]:  # the user's, and a plan's
        fingerprint = {FINGERPRINT_FIELD: "+".join(name.removeprefix(FINGERPRINT_ALIAS) for name in aliases)}
        return {name: card | fingerprint for name, card in cards.items() if name not in aliases}
    return cards


class ModelListing(Poller):
    """It keeps the last good reading, so that a model whose engines are down is still known."""

    def __init__(self, url: str) -> None:
        self.cards: Cards = {}  # empty if the engine has never said
        self.has_alias = False  # its fingerprint came as a served name, and not from an inner proxy
        self.has_failed = False  # the last reading, so the next is not worth a request's wait
        self._url = url

    @property
    def base_model(self) -> str:
        return next((card.get("parent") or name for name, card in self.cards.items()), "")

    @property
    def context(self) -> float:
        length = self.cards.get(self.base_model, {}).get("max_model_len")
        return length if type(length) is int else inf

    @property
    def aliases(self) -> tuple[tuple[str, str], ...]:
        """The base model's names, each with the weights' path. Empty if the engine gives no path."""
        root = self.cards.get(self.base_model, {}).get("root")
        names = (name for name, card in self.cards.items() if card.get("root") == root)
        return tuple((name, root) for name in names) if type(root) is str else ()

    async def _read(self, headers: bytes, on_change: Callable[[], None]) -> None:
        data = await fetch(self._url, b"GET /v1/models", headers, READ_SECONDS) or b""
        cards = parse_cards(data)
        self.has_failed = not cards
        if cards:
            self.has_alias = f'"{FINGERPRINT_ALIAS}'.encode() in data
            earlier, self.cards = self.cards, cards
            if _identities(earlier) != _identities(cards):
                on_change()


def _identities(cards: Cards) -> list[list[object]]:
    """The rest of a card, such as its time, differs at each reading."""
    names = ("id", "root", "max_model_len", FINGERPRINT_FIELD)
    return [[card.get(name) for name in names] for card in cards.values()]
