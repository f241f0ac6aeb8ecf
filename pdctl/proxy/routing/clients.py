"""Each client's limits, and how much of them it has used. Keys with one name are one client."""

from math import ceil
from time import gmtime, monotonic, strftime, time

from pdctl.proxy.callers import Caller
from pdctl.proxy.limits import DEFAULT_CLIENT, Limits
from pdctl.proxy.settings import Settings
from pdctl.proxy.wire.errors import HttpError

FIRST_ANSWER_TOKENS = 128  # what a client's answers are taken to have, until it has had some
ANSWER_DECAY = 0.8

_UNITS = (b"requests", b"tokens")
_PARTS = (b"limit", b"remaining", b"reset")
_OPENAI = {unit: [b"x-ratelimit-%b-%b" % (part, unit) for part in _PARTS] for unit in _UNITS}
_ANTHROPIC = {unit: [b"anthropic-ratelimit-%b-%b" % (unit, part) for part in _PARTS] for unit in _UNITS}
HEADER_NAMES = b", ".join(name for api in (_OPENAI, _ANTHROPIC) for names in api.values() for name in names)


class Allowance:
    """A leaky bucket. It holds what was used, and not what is left, so a new limit forgives nothing."""

    __slots__ = ("_anthropic", "_drained_at", "_openai", "used")

    def __init__(self, unit: bytes) -> None:
        self.used = self._drained_at = 0.0
        self._openai, self._anthropic = _FORMATS[unit]

    def seconds_until_room(self, limit: int, now: float) -> float:
        """For one more. A request may take more tokens than are left, and later ones wait for longer."""
        used = self.used - (now - self._drained_at) * limit / 60
        self.used, self._drained_at = used if used > 0 else 0, now
        return (self.used + 1 - limit) * 60 / limit

    def headers(self, limit: int, *, is_anthropic: bool) -> bytes:
        left, seconds = limit - self.used if self.used < limit else 0, ceil(self.used * 60 / limit)
        if is_anthropic:
            reset = strftime("%Y-%m-%dT%H:%M:%SZ", gmtime(time() + seconds)).encode()
            return self._anthropic % (limit, left, reset)
        reset = b"%ds" % seconds if seconds < 60 else b"%dm%ds" % divmod(seconds, 60)
        return self._openai % (limit, left, reset)


_FORMATS = {
    unit: [b"%b: %%d\r\n%b: %%d\r\n%b: %%b\r\n" % tuple(api[unit]) for api in (_OPENAI, _ANTHROPIC)]
    for unit in _UNITS
}


class Client:
    __slots__ = ("_requests", "_tokens", "active", "limits", "name", "usual_answer")

    def __init__(self, name: str) -> None:
        self.name = name
        self.limits = Limits()
        self.active = 0  # its requests, with those that wait
        self.usual_answer: float = FIRST_ANSWER_TOKENS
        self._requests, self._tokens = Allowance(b"requests"), Allowance(b"tokens")

    def begin(self, tokens: int, *, is_anthropic: bool) -> bytes:
        """Takes a request and its likely tokens from the allowance, or raises. Returns headers for it."""
        limits, now = self.limits, monotonic()
        requests_limit, tokens_limit = limits.requests_per_minute, limits.tokens_per_minute
        wait, reached = 0.0, ""
        if limits.max_active and self.active >= limits.max_active:
            wait, reached = 1, f"requests at once ({limits.max_active:,})"
        if requests_limit and (seconds := self._requests.seconds_until_room(requests_limit, now)) > wait:
            wait, reached = seconds, f"requests a minute ({requests_limit:,})"
        if tokens_limit and (seconds := self._tokens.seconds_until_room(tokens_limit, now)) > wait:
            wait, reached = seconds, f"tokens a minute ({tokens_limit:,})"
        headers = b""
        if requests_limit:
            self._requests.used += not reached
            headers = self._requests.headers(requests_limit, is_anthropic=is_anthropic)
        if tokens_limit:
            self._tokens.used += 0 if reached else tokens
            headers += self._tokens.headers(tokens_limit, is_anthropic=is_anthropic)
        if reached:
            message = f"This key has reached its limit of {reached}. Try again in {ceil(wait)} s."
            raise HttpError(429, message, b"retry-after: %d\r\n%b" % (ceil(wait), headers))
        self.active += 1
        return headers

    def end(self, answer: int) -> None:
        self.active -= 1
        if answer:
            self.usual_answer = self.usual_answer * ANSWER_DECAY + answer * (1 - ANSWER_DECAY)

    def take_more(self, tokens: int) -> None:
        """Corrects the estimate that `begin` took, either way."""
        if tokens and (limit := self.limits.tokens_per_minute):
            self._tokens.seconds_until_room(limit, monotonic())  # or time that has passed would pay for these
            self._tokens.used += tokens


class Clients:
    """They outlive changes to the keys and the settings, and so do their allowances and shares."""

    def __init__(self, settings: Settings) -> None:
        self.of_caller: dict[Caller | None, Client] = {None: Client("")}
        self.are_several = False
        self._settings = settings
        self._known: dict[str | bytes, Client] = {}  # by name, or else by the key
        self.read_limits()

    def use(self, keys: dict[str, str], callers: dict[bytes, Caller]) -> None:
        earlier, self._known = self._known, {}
        self.of_caller = {None: self.of_caller[None]}
        for key, name in keys.items():
            identity = name or key.encode()
            client = self._known.setdefault(identity, earlier.get(identity) or Client(name))
            self.of_caller[callers[key.encode()]] = client
        self.are_several = len(self._known) > 1
        self.read_limits()

    def read_limits(self) -> None:
        entries = self._settings.clients or {}
        default = entries.get(DEFAULT_CLIENT, {})
        for client in self.of_caller.values():
            client.limits = Limits(**{**default, **entries.get(client.name, {})})
