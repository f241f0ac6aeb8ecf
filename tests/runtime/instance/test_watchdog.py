import pytest

from pdctl.engine.metrics import EngineMetrics
from pdctl.runtime.instance.watchdog import Sample, Watchdog


def verdict(
    cpu_share, metrics=lambda _: EngineMetrics(running=1), has_requests=False, stopped=lambda _: None
):
    """The second at which an engine is first called frozen, within ten minutes."""

    def sample(second):
        return Sample(second, stopped(second), second * cpu_share, metrics(second), has_requests)

    watchdog = Watchdog(sample(0))
    return next((second for second in range(1, 600) if watchdog.judge(sample(second), 300)), None)


def test_an_idle_engine_is_never_frozen():
    assert verdict(0, lambda _: EngineMetrics()) is None


@pytest.mark.parametrize("field", ["steps", "kv_use"])
def test_steps_of_minutes_are_fine_while_the_cpu_works(field):
    assert verdict(1, lambda second: EngineMetrics(running=1, **{field: second // 200})) is None


def test_pending_work_on_a_sleeping_engine_is_noticed_soon():
    assert verdict(0.03) == 21


def test_work_that_only_the_proxy_knows_of_counts():
    assert verdict(0, lambda _: EngineMetrics(), has_requests=True) == 21


def test_a_spinning_engine_is_frozen_after_the_time_out():
    assert verdict(1) == 301


def test_a_silent_api_server():
    assert verdict(1, lambda second: EngineMetrics() if second < 10 else None) == 70


def test_a_stopped_process_but_not_a_profilers_pause():
    def idle(_):
        return EngineMetrics()

    assert verdict(0, idle, stopped=lambda second: "Worker" if second > 5 else None) == 7
    assert verdict(0, idle, stopped=lambda second: "Worker" if second % 2 else None) is None


@pytest.mark.parametrize(("step_seconds", "frozen_at"), [(200, None), (1000, 301)])
def test_a_frozen_rank_does_not_hide_behind_a_working_one(step_seconds, frozen_at):
    def metrics(second):
        ranks = tuple(EngineMetrics(running=1, steps=steps) for steps in (second, second // step_seconds))
        return EngineMetrics(running=2, steps=sum(rank.steps for rank in ranks), ranks=2, by_rank=ranks)

    assert verdict(1, metrics) == frozen_at
