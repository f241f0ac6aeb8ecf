"""Tell a frozen engine from a slow one. vLLM's /health can't: it stays 200 with a frozen worker."""

from dataclasses import dataclass

from pdctl.engine.metrics import EngineMetrics

_STOPPED_SECONDS = 1.0  # longer than a profiler's pause
_ASLEEP_SECONDS = 20.0
_SILENT_SECONDS = 60.0
_BUSY_SHARE = 0.2  # of one core; answering our own polls takes far less


@dataclass(frozen=True)
class Sample:
    time: float
    stopped: str | None  # a process that is in the stopped state
    cpu_seconds: float
    metrics: EngineMetrics | None  # the latest; None while the API server does not answer
    has_requests: bool  # by the proxy's count, which also sees work that the scheduler has not reported


class Watchdog:
    def __init__(self, first: Sample) -> None:
        self._ran = self._answered = self._progressed = self._computed = first

    @property
    def stalled_since(self) -> float:
        return self._progressed.time

    def judge(self, now: Sample, freeze_timeout: float) -> str | None:
        """What is wrong, if anything."""
        if not now.stopped:
            self._ran = now
        if now.metrics:
            self._answered = now
            is_idle = not (now.has_requests or now.metrics.has_work)
            if is_idle or now.metrics.has_progressed_since(self._progressed.metrics or EngineMetrics()):
                self._progressed = self._computed = now
        window = now.time - self._computed.time
        if now.cpu_seconds - self._computed.cpu_seconds > _BUSY_SHARE * max(window, 1):
            self._computed = now

        if now.time - self._ran.time > _STOPPED_SECONDS:
            return f"{now.stopped} is frozen (stopped by a signal or a debugger)"
        if (silent := now.time - self._answered.time) > min(_SILENT_SECONDS, freeze_timeout):
            return f"the API server is frozen: it has not answered for {silent:.0f} s"
        stalled = now.time - self._progressed.time
        # A CPU prefill step can take minutes, but it uses the CPU all the while.
        if now.metrics and (stalled > freeze_timeout or now.time - self._computed.time > _ASLEEP_SECONDS):
            return f"it is frozen: work is pending, with no progress for {stalled:.0f} s"
        return None
