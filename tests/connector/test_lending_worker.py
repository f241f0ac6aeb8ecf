"""The worker class, on a base that warms up as vLLM 0.36's does. tests/real runs it on vLLM itself."""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from pdctl.connector.messages import Work


def step(tokens=0, loads=()):
    return SimpleNamespace(
        num_scheduled_tokens={"r": tokens} if tokens else {},
        kv_connector_metadata=Work(loads=list(loads)),
    )


class CPUWorker:
    def compile_or_warm_up_model(self):
        return [self.execute_model(step(8)), self.execute_model(step())]

    def execute_model(self, scheduler_output):
        return "output"


@pytest.fixture
def module():
    stubs = {name: mock.Mock() for name in ("torch", "vllm.model_executor.layers")}
    with mock.patch.dict(sys.modules, {**stubs, "vllm.v1.worker.cpu_worker": mock.Mock(CPUWorker=CPUWorker)}):
        module = importlib.import_module("pdctl.connector.lending_worker")
        module.Borrower = mock.Mock()
        yield module


def test_an_engine_neither_lends_nor_borrows_while_it_warms_up(module):
    assert module.LendingWorker().compile_or_warm_up_model() == ["output"] * 2
    module.Borrower.assert_not_called()


@pytest.mark.parametrize(
    ("output", "call"),
    [
        (step(1), mock.call.begin_step()),
        (step(loads=["a load"]), mock.call.begin_step()),
        (step(), mock.call.skip_step()),
    ],
    ids=["a stream", "a load", "nothing"],
)
def test_only_an_empty_step_lends(module, output, call):
    worker = module.LendingWorker()
    worker.compile_or_warm_up_model()
    assert worker.execute_model(output) == "output"
    assert module.Borrower.return_value.method_calls == [call]
