"""What the log and the metrics learn of one request."""

from operator import attrgetter
from time import monotonic

from pdctl.proxy.metrics import ProxyMetrics
from pdctl.proxy.upstreams.table import Upstream

_name = attrgetter("name")


class RequestRecord:
    __slots__ = (
        "_is_counted",
        "_metrics",
        "began",
        "engines",
        "first_token_at",
        "has_begun",
        "mode",
        "retries",
    )

    def __init__(self, metrics: ProxyMetrics) -> None:
        self.began = monotonic()
        self.first_token_at = 0.0
        self.has_begun = False  # a stream has had a token from its engine's own step, and not just prefill's
        self.mode = ""  # of the last attempt
        self.engines: list[Upstream] = []  # every one that was asked, in order
        self.retries = 0
        self._metrics = metrics
        self._is_counted = False

    def count(self) -> None:
        """Adds its mode and its first token to the metrics. Only the first call counts."""
        if self._is_counted:
            return
        self._is_counted = True
        metrics = self._metrics
        if self.mode:
            metrics.routed[self.mode] += 1
        if self.mode == "fallback":
            metrics.totals["fallbacks"] += 1
        if self.first_token_at:
            metrics.first_token_seconds.observe(self.first_token_at - self.began)

    def summary(self) -> str:
        engines = ",".join(map(_name, self.engines))
        return (
            f"mode={self.mode or '-'} engines={engines or '-'} "
            f"retries={self.retries} ms={int((monotonic() - self.began) * 1000)}"
        )
