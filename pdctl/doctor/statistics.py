"""The line of statistics that vLLM logs every few seconds."""

import re
from dataclasses import dataclass

from pdctl.doctor.log_line import LogLine

_FIELD = re.compile(r"([A-Z][A-Za-z ]{1,40}): (\d{1,12}(?:\.\d{1,9})?)")
_ENGINE = re.compile(r"Engine \d{1,9}")


@dataclass(frozen=True)
class EngineStatistics:
    position: int
    engine: str  # data-parallel engines share a log
    prompt_rate: float
    generation_rate: float
    running: int
    waiting: int
    preemptions: int
    kv_percent: float
    transferred_percent: float | None  # of prompt tokens; None without a connector

    @property
    def is_working(self) -> bool:
        return self.prompt_rate + self.generation_rate > 0

    @property
    def is_stalled(self) -> bool:
        return not self.is_working and self.running + self.waiting > 0


def read_statistics(position: int, line: LogLine) -> EngineStatistics | None:
    if "Avg generation throughput" not in line.text:
        return None
    fields = {name: float(value) for name, value in _FIELD.findall(line.text)}
    engine = _ENGINE.match(line.text)
    return EngineStatistics(
        position,
        engine=line.process + (engine[0] if engine else ""),
        prompt_rate=fields.get("Avg prompt throughput", 0),
        generation_rate=fields.get("Avg generation throughput", 0),
        running=int(fields.get("Running", 0)),
        waiting=int(fields.get("Waiting", fields.get("Pending", 0))),
        preemptions=int(fields.get("Preemptions", 0)),
        kv_percent=next((value for name, value in fields.items() if name.endswith("KV cache usage")), 0),
        transferred_percent=fields.get("External prefix cache hit rate"),
    )
