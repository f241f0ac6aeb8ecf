"""The names that docs/architecture.md promises, called as a program written for the last release would."""

import importlib
import re

import pytest
import yaml

from pdctl.connector.pool import free_dead_pools
from pdctl.doctor.api import diagnose_log, preflight, read_files
from pdctl.doctor.finding import Finding
from pdctl.engine.connector_copy import install_connector
from pdctl.engine.environment import Engine
from pdctl.engine.model import Model
from pdctl.errors import BadInputError, PdctlError
from pdctl.export.api import kubernetes_manifests, systemd_unit
from pdctl.host.detect import detect
from pdctl.host.machine import Core, Host, NumaNode
from pdctl.plan.planner import make_plan
from pdctl.plan.result import Plan, Site
from pdctl.runtime.client import (
    deployed,
    find,
    find_status,
    running_statuses,
    status_of,
    stop,
    wait_until_ready,
)
from pdctl.runtime.launch import launch
from pdctl.runtime.status import Status
from pdctl.topology.load import load_topology, locate, shipped_configs
from pdctl.topology.schema import Topology
from tests.conftest import ROOT
from tests.runtime.conftest import deploy, faults, standin  # noqa: F401
from tests.standin.environment import make_model

GIB = 2**30
ENGINE = Engine("python3", "0.32.0", "cpu", "vllm.entrypoints.launchers.api_server.entry")
LOG = "AttributeError: '_OpNamespace' '_C' object has no attribute 'init_cpu_memory_env'\n"


def test_every_documented_name_is_used_here():
    section = (ROOT / "docs/architecture.md").read_text().partition("## Public Python names")[2]
    rows = re.findall(r"^\| `(pdctl[\w.]+)` \|(.*)", section, re.MULTILINE)
    assert rows
    for module, names in rows:
        for name in re.findall(r"`(\w+)`", names):
            assert globals()[name] is getattr(importlib.import_module(module), name)


def test_topologies_are_found_and_loaded():
    assert locate(reference="two-socket") in shipped_configs()
    topology = load_topology(
        reference="two-socket", model="a/b", overrides=["decode.replicas=2"], python="/py"
    )
    assert isinstance(topology, Topology)
    assert (topology.model, topology.decode.replicas, topology.engine.python) == ("a/b", 2, "/py")
    with pytest.raises(BadInputError) as caught:
        load_topology("no-such-topology")
    assert isinstance(caught.value, PdctlError) and "no-such-topology" in caught.value.message


def test_the_machine_is_detected():
    host = detect(root=None)
    assert isinstance(host, Host) and host.cpus and host.nodes


def test_a_plan_is_made_and_checked(home):
    cores = tuple(Core((cpu,), cpu // 8, cpu // 8) for cpu in range(16))
    nodes = tuple(NumaNode(node, tuple(range(node * 8, node * 8 + 8)), 64 * GIB, 60 * GIB) for node in (0, 1))
    host = Host("x86_64", "a CPU", frozenset({"avx2"}), cores, nodes)
    model = Model("a/b", None, "LlamaForCausalLM", 10**9, "bfloat16", 16, 32, 8, 64, 8192)
    topology = load_topology("two-socket", "a/b")
    plan = make_plan(topology=topology, host=host, engine=ENGINE, model=model, site=Site("/connector"))
    assert isinstance(plan, Plan)
    assert [(each.name, each.memory_nodes) for each in plan.instances] == [
        ("prefill-0", (0,)),
        ("decode-0", (1,)),
    ]
    assert all(ENGINE.server_module in each.argv for each in plan.instances)
    findings = preflight(topology=topology, host=host, engine=ENGINE, plan=plan)
    assert findings and all(isinstance(finding, Finding) for finding in findings)


def test_a_log_is_read_and_diagnosed(tmp_path):
    first, *_ = diagnose_log(text=LOG, engine=ENGINE)
    assert first.severity == "error" and "init_cpu_memory_env" in first.evidence and first.fix
    (tmp_path / "engine.log").write_text(LOG)
    assert [line.text for line in read_files(names=[str(tmp_path / "engine.log")]).lines] == [LOG.strip()]


def test_both_exports_are_rendered(home, tmp_path):
    model = make_model(tmp_path / "model")
    manifests = kubernetes_manifests(
        reference="two-socket", model=model, overrides=["kubernetes.pdctl_image=a:1"]
    )
    assert "Deployment" in [each["kind"] for each in yaml.safe_load_all(manifests.text)]
    unit = systemd_unit(
        reference="two-socket", model=model, overrides=[], python=None, run_as=None, user_unit=True
    )
    assert re.search(r"^ExecStart=.* up ", unit.text, re.MULTILINE)


def test_a_launch_script_installs_the_connector_and_frees_dead_pools(tmp_path):
    assert (install_connector(target=tmp_path) / "pdctl_connector/connector.py").exists()
    (tmp_path / "kv").mkdir(mode=0o700)
    (dead := tmp_path / "kv" / f"{'0' * 32}.pool").write_bytes(bytes(4096))
    assert free_dead_pools(folder=dead.parent, patience=0) is True and not dead.exists()


@pytest.mark.slow
def test_a_deployment_is_started_found_and_stopped(deploy, monkeypatch):  # noqa: F811
    pair = deploy()
    monkeypatch.setenv("PDCTL_HOME", str(pair.home))
    topology = load_topology(str(pair.file))
    launched = launch(topology=topology)
    ready = wait_until_ready(record=launched.record)
    assert isinstance(ready, Status) and (ready.state, ready.transfer.verified) == ("ready", True)
    record = find(name=pair.name)
    assert [each.url for each in (find_status(name=None), *running_statuses())] == [ready.url] * 2
    assert stop(record=record, at_once=True, patience=None) == []
    launched.reap()
    assert status_of(record=record).state == "stopped"

    with deployed(topology=topology) as status:
        assert status.state == "ready" and pair.text("a b c")
    assert running_statuses() == []
