"""The scheduler class, on a base that keeps vLLM's order and limits. tests/real runs it on vLLM itself."""

import importlib
import sys
from collections import deque
from types import SimpleNamespace

import pytest

STEP = 256


class Queue:
    """vLLM 0.35's is no deque."""

    def __init__(self):
        self.requests = deque()
        self.add_request = self.requests.append

    def __iter__(self):
        return iter(self.requests)

    def remove_requests(self, requests):
        for request in requests:
            self.requests.remove(request)


class Scheduler:
    """Running requests first, then waiting ones, until the step is full."""

    def __init__(self, max_seqs=8):
        self.requests, self.running, self.waiting = {}, [], Queue()
        self.max_num_running_reqs, self.lora_config = max_seqs, SimpleNamespace(max_loras=1)
        self.connector = SimpleNamespace(held_tokens=lambda request: request.held)

    def add(self, name, tokens, adapter=None, held=0, fits=True, streams=False):
        request = SimpleNamespace(request_id=name, num_tokens=tokens, num_computed_tokens=0, held=held)
        request.lora_request = adapter and SimpleNamespace(lora_int_id=adapter)
        request.num_output_tokens, request.fits, request.is_finished = int(streams), fits, bool
        self.requests[name] = request
        self.waiting.add_request(request)

    def schedule(self):
        scheduled = {}

        def serve(request):
            request.num_computed_tokens = request.num_computed_tokens or request.held
            left = 1 if request.num_output_tokens else request.num_tokens - request.num_computed_tokens
            if count := min(left, STEP - sum(scheduled.values())):
                scheduled[request.request_id] = count
                request.num_computed_tokens += count

        assert len(self.running) <= self.max_num_running_reqs
        assert len({each.lora_request.lora_int_id for each in self.running if each.lora_request}) <= 1
        for request in self.running:
            serve(request)
        waiting = self.waiting.requests
        while waiting and waiting[0].fits and sum(scheduled.values()) < STEP:
            self.running.append(waiting.popleft())
            serve(self.running[-1])
        return SimpleNamespace(num_scheduled_tokens=scheduled)


@pytest.fixture
def busy(monkeypatch):
    """Makes a scheduler that has begun a long prompt."""
    monkeypatch.setitem(sys.modules, "vllm.v1.core.sched.scheduler", SimpleNamespace(Scheduler=Scheduler))
    module = importlib.import_module("pdctl.connector.shortest_first")

    def make(adapter=None, **options):
        scheduler = module.ShortestFirstScheduler(**options)
        scheduler.add("long", 3000, adapter)
        scheduler.schedule()
        return scheduler

    yield make
    del sys.modules[module.__name__]


def steps(scheduler, count=1):
    return [scheduler.schedule().num_scheduled_tokens for _ in range(count)]


@pytest.mark.parametrize("newcomer", [{"tokens": 200}, {"tokens": 5200, "held": 5000}])
def test_a_running_prompt_yields_a_step_to_one_with_less_left(busy, newcomer):
    scheduler = busy()
    scheduler.add("short", **newcomer)
    assert steps(scheduler, 2) == [{"short": 200}, {"long": STEP}]


def test_a_waiting_prompt_that_cannot_run_does_not_starve_the_running_one(busy):
    scheduler = busy()
    scheduler.add("stream", 1, streams=True)
    scheduler.add("stuck", 200, fits=False)
    assert sum("long" in step for step in steps(scheduler, 9)) == 3


@pytest.mark.parametrize(("options", "adapter"), [({"max_seqs": 1}, None), ({"adapter": 1}, 2)])
def test_nobody_is_hidden_from_a_limit_that_vllm_asserts(busy, options, adapter):
    scheduler = busy(**options)
    scheduler.add("short", 600, adapter)
    assert steps(scheduler, 2) == [{"long": STEP}] * 2
