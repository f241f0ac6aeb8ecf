from dataclasses import replace
from types import SimpleNamespace

import pytest

from pdctl.plan.forecast.estimate import estimate_speeds
from pdctl.runtime.inputs import gather
from pdctl.runtime.supervisor.reload import Replanner
from pdctl.topology.schema import Topology
from tests.standin.environment import make_engine, make_model


@pytest.mark.slow
def test_a_reload_keeps_the_dtype_that_the_speeds_of_the_start_chose(home, tmp_path, monkeypatch):
    monkeypatch.setenv("PDCTL_ENGINE_KEY", "the supervisor's")
    model = make_model(tmp_path / "model")
    topology = Topology(
        name="t", model=model, unified={}, engine={"python": make_engine(tmp_path / "engine")}
    )
    untimed = gather(topology)
    usual, speeds = untimed.plan().dtype, estimate_speeds(untimed.host)
    costs = {name: (1, 1) if name.split()[-2:][0] == usual else cost for name, cost in speeds.costs.items()}
    inputs = replace(untimed, engine=replace(untimed.engine, speeds=replace(speeds, costs=costs)))
    plan = inputs.plan()
    assert plan.dtype != usual

    source = SimpleNamespace(path="topology.yaml", load=lambda: topology)
    replanner = Replanner(SimpleNamespace(source=source, record=None, plan=plan, inputs=inputs))
    again = replanner.load(plan, (), lambda _: None).plan
    assert (again.dtype, again.fingerprint) == (plan.dtype, plan.fingerprint)
