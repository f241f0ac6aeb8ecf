"""Made-up timings, and a lab that plans for real but serves from a script."""

from contextlib import contextmanager
from dataclasses import dataclass, field

from pdctl.bench.request import Outcome, Recording, Request
from pdctl.bench.server import Server
from pdctl.bench.summary import summarize
from pdctl.plan.planner import make_plan
from tests.bench.scripted import MODEL, scripted
from tests.plan import builders as planning


def outcome(sent, ttft, gaps=(), error="", group="", tokens=None):
    chunks = [sent + ttft]
    for gap in gaps:
        chunks.append(chunks[-1] + gap)
    tokens = tokens or len(chunks)
    request = Request(100, tokens, sent, group=group)
    return Outcome(request, sent, chunks=chunks, prompt_tokens=100, completion_tokens=tokens, error=error)


def run_of(*outcomes, duration=10, targets=None, **known):
    return summarize(Recording(outcomes, 0, duration), targets or {}, **known)


@dataclass
class ScriptedLab:
    host: object
    model: object = planning.MISTRAL
    script_for: object = lambda topology: {}
    served: list = field(default_factory=list)

    def plan(self, topology):
        return make_plan(topology, self.host, planning.engine(), self.model, planning.SITE)

    @contextmanager
    def serve(self, topology):
        with scripted(**self.script_for(topology)) as script:
            self.served.append((topology, script))
            yield Server(script.url, MODEL)
