from types import SimpleNamespace

import pytest

from pdctl.errors import BadInputError
from pdctl.runtime.inputs import gather
from pdctl.runtime.supervisor.reload import Replanner
from pdctl.topology.schema import Topology
from tests.standin.environment import make_engine, make_model


@pytest.mark.slow
def test_a_reload_may_name_a_port_that_was_taken_at_the_start(home, tmp_path, monkeypatch):
    monkeypatch.setenv("PDCTL_ENGINE_KEY", "the supervisor's")
    monkeypatch.setattr("pdctl.runtime.supervisor.reload.preflight", lambda *_: ())
    busy = {8300}
    monkeypatch.setattr("pdctl.runtime.inputs.busy_ports", lambda: frozenset(busy))
    monkeypatch.setattr("pdctl.runtime.inputs.reserved_ports", frozenset)
    parts = {"model": make_model(tmp_path / "model"), "engine": {"python": make_engine(tmp_path / "engine")}}
    role = {}
    source = SimpleNamespace(path="topology.yaml", load=lambda: Topology(name="t", unified=role, **parts))
    inputs = gather(source.load())
    plan = inputs.plan()
    replanner = Replanner(SimpleNamespace(source=source, record=None, plan=plan, inputs=inputs))

    def port_after_reload():
        return replanner.load(plan, (), lambda _: None).plan.instances[0].port

    role["port"] = 8300
    with pytest.raises(BadInputError, match="another program"):
        port_after_reload()
    busy.clear()
    assert port_after_reload() == 8300
    role.clear()
    assert port_after_reload() == 8301
