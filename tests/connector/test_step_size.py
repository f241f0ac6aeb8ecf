import runpy
import sys
from types import SimpleNamespace

import pytest

from pdctl.connector import STEP_FILE_VARIABLE


class Scheduler:
    def __init__(self, vllm_config):
        self.max_num_scheduled_tokens, self.budgets = 2048, []

    def add_request(self, request):
        self.budgets.append(self.max_num_scheduled_tokens)


class AsyncScheduler(Scheduler):
    pass


@pytest.mark.parametrize(("is_async", "kind"), [(False, Scheduler), (True, AsyncScheduler)])
def test_it_is_vllms_own_scheduler_with_the_files_budget(is_async, kind, monkeypatch, tmp_path):
    classes = SimpleNamespace(Scheduler=Scheduler, AsyncScheduler=AsyncScheduler)
    for name in ("scheduler", "async_scheduler"):
        monkeypatch.setitem(sys.modules, f"vllm.v1.core.sched.{name}", classes)
    monkeypatch.setenv(STEP_FILE_VARIABLE, str(tmp_path / "step"))
    config = SimpleNamespace(scheduler_config=SimpleNamespace(async_scheduling=is_async))
    scheduler = runpy.run_module("pdctl.connector.step_size")["scheduler"](vllm_config=config)
    for text in ("64", "", "4096"):
        (tmp_path / "step").write_text(text)
        scheduler.add_request(None)
    assert (type(scheduler), scheduler.budgets) == (kind, [64, 2048, 2048])
