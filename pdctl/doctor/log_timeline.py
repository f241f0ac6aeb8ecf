"""How each run in a log went: when its processes started, served, died or were told to stop."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from typing import Literal

from pdctl.doctor.answers import is_garbage
from pdctl.doctor.log_line import LogLine
from pdctl.doctor.statistics import EngineStatistics, read_statistics
from pdctl.doctor.tracebacks import Tracebacks

# `finished` is a script whose prompts are all answered. `unknown` is an excerpt that starts in mid-run.
Phase = Literal["unknown", "starting", "serving", "stopping", "finished"]
Role = Literal["prefill", "decode"]

ENGINE_BEGINS = r"Initializing an? (?:V\d )?LLM engine"
_BANNER = r"vLLM API server version|non-default args: "  # a server logs each once
_READY = r"Application startup complete|Uvicorn running on"
_ANSWERED = r'"POST \S{1,200} HTTP/[\d.]{1,3}" 200|^[^"]{0,100}" 200 OK'
_REFUSED = re.compile(r'"POST \S{1,200} HTTP/[\d.]{1,3}" 4\d\d')
_FAILED = r'"POST \S{1,200} HTTP/[\d.]{1,3}" 5\d\d'
_WORK_ENDS = r"Processed prompts: 100%|Generated text: |Throughput: [\d.]+ requests/s|Avg latency: \d"
DIES = (
    r"Engine\w{0,9}DeadError|EngineCore (?:failed to start|encountered|hit an exception)"
    r"|Engine (?:core initialization|process) failed|WorkerProc (?:failed|initialization failed|hit an exc)"
    r"|(?:died|exited) unexpectedly|Worker \S{1,60} pid \d{1,9} died|Engine loop (?:is not running|has died)"
    r"|Background loop (?:has errored|is stopped)|No heartbeat received|RPC call to \w{1,60} timed out"
    r"|MQLLMEngine is already dead|Engine background task failed|Engine iteration timed out"
    r"|Connection closed by peer|Executor failed\."
)
_EVENTS = {
    "begins": rf"{_BANNER}|{ENGINE_BEGINS}",
    "ready": _READY,
    "answered": _ANSWERED,
    "fails_request": _FAILED,
    "work_begins": r"Processed prompts: +\d\d?%|Adding requests: |Rendering prompts: ",
    "work_ends": _WORK_ENDS,
    "signalled": r"^\^C$|^KeyboardInterrupt$|Shutdown initiated|received signal=SIG(?:TERM|INT)",
    "stops": r"^Shutting down\.?$|Shutting down FastAPI|shutdown triggered|Application shutdown complete",
    "launched": r"^\$ |vllm serve |detected platform|Platform plugin \w{1,30} is activated",
    "dies": DIES,
}
_EVENT = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _EVENTS.items()))
_LAUNCH = re.compile(_BANNER)
_LONGEST_SHUTDOWN = timedelta(minutes=10)
_ROLE = re.compile(r"""kv_role\\?["']? ?[:=] ?\\?["']kv_(producer|consumer)""")

# A long log's excerpt must keep every one of these lines, and samples of the others.
MILESTONES = (_BANNER, ENGINE_BEGINS, _READY, "Shutting down", "shutdown (?:init|trig)")
WANTED = (_ANSWERED, _WORK_ENDS, "Avg generation throughput", "kv_role")


@dataclass
class _Run:
    """From one start to its end."""

    phase: Phase = "unknown"
    has_died: bool = False
    has_raised: bool = False  # an exception, and no server has come up since
    banners: set[tuple[str, str]] = field(default_factory=set)  # each with its process
    servers: set[str] = field(default_factory=set)  # API servers that came up: two may write to one log
    stopping: set[str] = field(default_factory=set)  # those that stop while another goes on


class Timeline:
    """One log. A position is a line's index among those of all logs, and -1 stands for never."""

    def __init__(self, name: str, lines: Mapping[int, LogLine]) -> None:
        self.name, self.lines = name, lines
        self.tracebacks = Tracebacks(lines)
        self.phases: dict[int, Phase] = {}
        self.statistics: list[EngineStatistics] = []
        self.deaths: list[int] = []  # reports that a process failed, other than in a shutdown
        self.last_ready = -1
        self.last_work = -1  # the last sign that a request was served
        self._last_failed = -1  # the last request that was answered with a 5xx status
        self.garbage = [position for position, line in lines.items() if is_garbage(line.text)]
        self.stopped = -1  # the request to stop that ended the last run
        self._times: dict[int, datetime | None] = {}
        self.relaunches: list[int] = []  # new runs after one that logged no end
        self._restarts: list[int] = []
        self._launches: list[int] = []
        self._begins: list[int] = []
        self._readies: list[int] = []
        self._answers: list[int] = []
        self._run = _Run()
        time = None
        for position, line in lines.items():
            self._times[position] = time = line.time or time
            self._follow(position, line)
            self.phases[position] = "stopping" if line.process in self._run.stopping else self._run.phase

    def _follow(self, position: int, line: LogLine) -> None:
        match = _EVENT.search(line.text)
        event = match.lastgroup if match else None
        banner = _LAUNCH.search(line.text) if event == "begins" else None
        if is_relaunch := bool(banner and self._is_relaunch(banner[0], line.process)):
            self.relaunches.append(position)
        if is_relaunch or self._is_new_run(event, position):
            self._run, self.stopped = _Run(), -1
            self._restarts.append(position)
        run = self._run
        run.has_raised |= run.phase == "starting" and position in self.tracebacks.errors
        if banner:
            run.banners.add((banner[0], line.process))
            self._launches.append(position)
        if event == "begins":
            run.phase = "starting"
            self._begins.append(position)
        elif event == "ready":
            run.phase, self.last_ready = "serving", position
            run.servers.add(line.process)
            run.has_raised = False
            self._readies.append(position)
        elif run.phase == "stopping" or line.process in run.stopping:
            return
        elif event == "stops" or (event == "signalled" and run.phase != "starting"):
            self._stop(position, line.process)
        elif event == "dies" and run.phase != "finished":
            run.has_died = True
            self.deaths.append(position)
        elif event == "fails_request":
            self._last_failed = position
        elif event in ("answered", "work_ends"):
            run.phase = "finished" if event == "work_ends" and not run.servers else "serving"
            self.last_work = position
            self._answers.append(position)
        elif statistics := read_statistics(position, line):
            run.phase = "finished" if run.phase == "finished" else "serving"
            self.statistics.append(statistics)
            self.last_work = position if statistics.is_working else self.last_work
        elif event == "work_begins" or (
            run.phase == "finished" and self.tracebacks.interrupts_work(position)
        ):
            run.phase = "serving"

    def _is_relaunch(self, banner: str, process: str) -> bool:
        """The same banner again: after a start that raised, or with the same pid, as in a container."""
        run = self._run
        if run.has_raised and run.phase == "starting":
            return any(banner == seen for seen, _ in run.banners)
        return "APIServer" in process and (banner, process) in run.banners

    def _is_new_run(self, event: str | None, position: int) -> bool:
        if self._run.phase in ("stopping", "finished"):
            stopped, now = self._times.get(self.stopped), self._times[position]
            is_much_later = bool(stopped and now and now - stopped > _LONGEST_SHUTDOWN)
            return event in ("begins", "ready", "launched") or is_much_later
        return self._run.has_died and event == "begins"

    def _stop(self, position: int, process: str) -> None:
        run = self._run
        if run.has_died:
            return  # a server also shuts down when its engine fails
        if process in run.servers and run.servers - run.stopping - {process}:
            run.stopping.add(process)
        else:
            run.phase, self.stopped = "stopping", position

    @property
    def end(self) -> int:
        return next(reversed(self.phases))

    @property
    def has_served(self) -> bool:
        return max(self.last_ready, self.last_work) >= 0

    @property
    def has_worked(self) -> bool:
        """Whether it served requests, and did not die, stall, fail one or serve garbage."""
        is_stalled = any(each.is_stalled and each.position > self.last_work for each in self.statistics[-1:])
        return self.worked_after(-1) and not is_stalled and self._last_failed < 0

    @cached_property
    def role(self) -> Role | None:
        """By the connector's role, or else by the log's name."""
        stated = {match[1] for line in self.lines.values() for match in _ROLE.finditer(line.text)}
        if len(stated) == 1:
            return "prefill" if "producer" in stated else "decode"
        # A file and its folder, or a pod and its container.
        name = "/".join(self.name.lower().split("/")[-2:])
        return "prefill" if "prefill" in name else "decode" if "decode" in name else None

    def time_of(self, position: int) -> datetime | None:
        """A line without a time has that of the last one with."""
        return self._times[position]

    def is_same_run(self, earlier: int, later: int) -> bool:
        """Whether one follows the other, with no shutdown or death between that a new start ended."""
        return earlier < later and not any(earlier < restart <= later for restart in self._restarts)

    def is_aftermath(self, position: int) -> bool:
        """Whether the line belongs to an orderly end, where errors do no harm."""
        is_over = self.phases[position] in ("stopping", "finished")
        return is_over or (self.has_served and self.tracebacks.was_ignored(position))

    def got_past(self, position: int) -> bool:
        """Whether the run went on from it: to come up or to answer, or to fail of something else."""
        if self.tracebacks.error_at(position):
            if self.tracebacks.was_ignored(position) and position < self._crash:
                return True
            if self.phases[position] == "serving":
                return _next(self._answers, position) < self._crash
            if _next(self._begins, position) < min([self._last_error, *self.deaths[:1]]):
                return True
        if self.phases[position] != "starting":
            return False
        death = _next(self.deaths, position)
        restart = _next(self._restarts, position)
        if _next(self._readies, position) < min(death, restart):
            return True
        # Without a banner, an engine that begins late may be a rank of the same start, and fail with it.
        launch = _next(self._launches, position)
        return max(self.last_ready, self.last_work) > restart or self._last_error > max(restart, launch)

    @cached_property
    def _last_error(self) -> int:
        return max(self.tracebacks.errors.keys() - set(self.deaths), default=-1)

    @cached_property
    def _crash(self) -> int:
        """The first death, if an exception of its own comes with it."""
        errors, inside = self.tracebacks.errors, self.tracebacks.is_inside
        return next((at for at in self.deaths[:1] if any(e > at and inside(e, at) for e in errors)), -1)

    def refused_request(self, position: int) -> bool:
        """Whether the API server answered this exception with a 4xx status."""
        error, process = self.tracebacks.errors.get(position), self.lines[position].process
        answer = self.lines.get(error.chain[-1] + 1) if error else None
        return bool(answer and answer.process == process and _REFUSED.search(answer.text))

    def came_up_after(self, position: int) -> bool:
        """Whether a server became ready after this line, or a script began its prompts and finished them."""
        is_finished = self.phases[self.end] == "finished" and self.phases[position] != "serving"
        return self.last_ready > position or is_finished

    def outlived(self, position: int) -> bool:
        """Whether a server came up, or served a request, after this line, and no process failed."""
        return max(self.last_ready, self.last_work) > position and not self.deaths

    def worked_after(self, position: int) -> bool:
        return self.last_work > position and not self.deaths and not self.garbage


def _next(positions: Sequence[int], after: int) -> float:
    index = bisect_right(positions, after)
    return positions[index] if index < len(positions) else math.inf


def read_timelines(lines: Sequence[LogLine]) -> tuple[Timeline, ...]:
    by_log: dict[str, dict[int, LogLine]] = defaultdict(dict)
    for position, line in enumerate(lines):
        by_log[line.log][position] = line
    return tuple(Timeline(name, own) for name, own in by_log.items())
