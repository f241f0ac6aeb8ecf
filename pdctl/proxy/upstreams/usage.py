"""What requests hold of one engine. Only a hold changes the counts."""

from typing import Literal

Kind = Literal["request", "lease"]


class Usage:
    def __init__(self) -> None:
        self.requests = 0  # its load
        self.leases = 0  # prompts that it has finished, and that decode is not known to have read
        self.kv_tokens = 0  # the space that its requests take
        self.finished = 0  # requests, ever

    @property
    def holds(self) -> int:
        """A lease is no load, but the engine must not be stopped under it."""
        return self.requests + self.leases

    def hold(self, kind: Kind, kv_tokens: int = 0) -> "Hold":
        if kind == "lease":
            self.leases += 1
        else:
            self.requests += 1
        self.kv_tokens += kv_tokens
        hold = Hold()  # an `__init__` would cost as much as all the rest, three times a request
        hold.usage, hold.kind, hold.kv_tokens, hold.is_held = self, kind, kv_tokens, True
        return hold


class Hold:
    __slots__ = ("is_held", "kind", "kv_tokens", "usage")

    usage: Usage
    kind: Kind
    kv_tokens: int
    is_held: bool

    def release(self) -> None:
        """Only the first call counts."""
        if not self.is_held:
            return
        self.is_held, usage = False, self.usage
        if self.kind == "lease":
            usage.leases -= 1
        else:
            usage.requests -= 1
            usage.finished += 1
        usage.kv_tokens -= self.kv_tokens
