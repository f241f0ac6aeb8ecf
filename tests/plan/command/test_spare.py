"""Which processes wait for each engine, and the memory that they take."""

import json

import pytest

from pdctl.plan.memory import stage
from pdctl.plan.memory.result import WORKER_BYTES
from tests.plan.builders import LLAMA_1B, cards, engine, machine, plan

INTEL = engine(libiomp="/venv/lib/libiomp5.so")
GNU = engine(libgomp="/venv/lib/libgomp.so.1")
GPUS = machine(devices=cards("cuda", 0, 0, 0, 0))


def shape(process):
    """`s` for a process that is spawned and imports, `f` for a fork; its children in brackets."""
    children = "".join(map(shape, process.children))
    return ("s" if process.imports else "f") + (children and f"({children})")


@pytest.mark.parametrize(
    ("host", "using", "role", "tree"),
    [
        (machine(), INTEL, {}, "f(f(f))"),
        (machine(), INTEL, {"tensor_parallel": 2, "data_parallel": 2}, "f(ff(ff)f(ff))"),
        (machine(sockets=2), INTEL, {"tensor_parallel": 2}, "f(f(ss))"),  # one rank on each node
        (machine(), GNU, {"tensor_parallel": 2}, "f(f(ss))"),
        (GPUS, engine("cuda"), {}, "s(s)"),
        (GPUS, engine("cuda"), {"tensor_parallel": 2}, "s(s(ss))"),
        (GPUS, engine("cuda"), {"data_parallel": 2}, "s(ss(s)s(s))"),
    ],
)
def test_a_spare_has_vllms_processes_and_each_that_imports_is_in_the_memory_plan(
    host, using, role, tree, monkeypatch
):
    budgets, list_budgets = [], stage.list_budgets
    monkeypatch.setattr(
        stage, "list_budgets", lambda *args: budgets.append(list_budgets(*args)) or budgets[-1]
    )
    made = plan(host, LLAMA_1B, using=using, unified={"replicas": 1, "tensor_parallel": 1, **role})
    (server,) = made.spares["unified-0"].children
    assert shape(server) == tree
    node = next(each for each in budgets[-1] if each.name == "NUMA node 0")
    assert node.reserves["the spares"] == tree.count("s") * WORKER_BYTES


def test_only_a_worker_is_bound_and_to_its_ranks_cores():
    made = plan(machine(), LLAMA_1B, using=INTEL, unified={"replicas": 1, "tensor_parallel": 2})
    keeper = made.spares["unified-0"]
    listed = [
        each.env["KMP_AFFINITY"].partition("proclist=")[2] for each in keeper.children[0].children[0].children
    ]
    assert keeper.env["KMP_AFFINITY"] == "none"
    assert list(map(json.loads, listed)) == list(map(list, made.instances[0].rank_cpus))


@pytest.mark.parametrize("env", [{}, {"OMP_NUM_THREADS": "3"}])
def test_a_devices_waiting_workers_share_the_cores_unless_told_otherwise(env):
    made = plan(
        GPUS, LLAMA_1B, using=engine("cuda"), unified={"replicas": 1, "tensor_parallel": 2, "env": env}
    )
    workers = made.spares["unified-0"].children[0].children[0].children
    share = {"OMP_NUM_THREADS": str(len(made.instances[0].cpus) // 2)}
    assert [each.env for each in workers] == [env or share] * 2


@pytest.mark.parametrize(
    ("version", "wanted", "reason"),
    [
        ("0.32.0", False, "supervisor.spare is false"),
        ("0.30.0", True, "not checked against the insides of vLLM 0.30.0"),
        ("0.99.0", True, "not checked against the insides of vLLM 0.99.0"),
    ],
)
def test_the_plan_says_why_there_is_no_spare(version, wanted, reason):
    made = plan(machine(), using=engine(version=version), supervisor={"spare": wanted})
    (choice,) = [each for each in made.choices if each.subject == "spare"]
    assert not made.spares and choice.value == "none" and reason in choice.reason
