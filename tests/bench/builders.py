"""Made-up timings, and a testbed that plans for real but serves from mock engines."""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from pdctl.bench.experiments.layouts import Layouts
from pdctl.bench.loadgen.request import BenchRequest, Recording, RequestOutcome
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.metrics.summary import summarize
from pdctl.connector import STEP_FILE_VARIABLE
from pdctl.runtime.handoff import describe
from pdctl.runtime.inputs import Inputs
from pdctl.runtime.status import Status, TransferStatus
from tests.plan import builders as planning
from tests.proxy.mock_engine import MODEL, timed_engine

MACHINES = {
    "cpu": planning.machine(sockets=2, nodes=2, cores=16, smt=2, gib=256, shm=2**40),
    "cuda": planning.machine(cores=64, gib=1024, devices=planning.cards("cuda", *[0] * 8, gib=80)),
}


def outcome(sent, ttft, gaps=(), error="", group="", tokens=None):
    chunks = [sent + ttft]
    for gap in gaps:
        chunks.append(chunks[-1] + gap)
    tokens = tokens or len(chunks)
    request = BenchRequest(100, tokens, sent, group=group)
    return RequestOutcome(
        request, sent, chunks=chunks, prompt_tokens=100, completion_tokens=tokens, error=error
    )


def run_of(*outcomes, duration=10, targets=None, **known):
    return summarize(Recording(outcomes, 0, duration), targets or {}, **known)


@dataclass
class MockTestbed:
    host: object
    model: object = planning.MISTRAL
    settings_for: object = lambda topology: {}
    engines: list = field(default_factory=list)  # for each deployment, what answers at its engines' own URLs
    ways: list = field(default_factory=list)  # the topologies that were served
    room: int = 1  # for so many deployments at once
    up: int = 0
    vllm_version: str = "0.32.0"

    def has_room(self, topology):
        return self.up < self.room

    def step_tokens(self):
        """Of the last deployment: None for a split."""
        if not (role := self.ways[-1].unified):
            return None
        asked = STEP_FILE_VARIABLE in role.env and Path(role.env[STEP_FILE_VARIABLE]).read_text()
        return int(asked or role.args.get("max-num-batched-tokens", 2048))

    def plan(self, topology):
        return self.inputs_of(topology).plan()

    def inputs_of(self, topology):
        return Inputs(
            topology, self.host, planning.engine(libiomp="/venv/lib/libiomp5.so"), self.model, planning.SITE
        )

    @contextmanager
    def serve(self, topology):
        plan = self.plan(topology)
        with timed_engine(**self.settings_for(topology)) as proxy, timed_engine() as engine:
            self.engines.append(engine)
            self.ways.append(topology)
            instances = [replace(describe(instance), url=engine.url, cpus=[]) for instance in plan.instances]
            transfer = TransferStatus(plan.transfer.connector)
            status = Status(plan.name, "ready", proxy.url, MODEL, transfer, instances)
            self.up += 1
            try:
                yield BenchServer(proxy.url, MODEL, deployment=status)
            finally:
                self.up -= 1


@cache
def layouts_on(platform, tuned_steps=False):
    """Listed once, since it takes hundreds of plans."""
    base = planning.topology(planning.MISTRAL, platform=platform)
    return Layouts(base, MockTestbed(MACHINES[platform])).to_search(tuned_steps=tuned_steps)
