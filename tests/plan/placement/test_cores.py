from dataclasses import replace

import pytest

from pdctl.errors import BadInputError
from pdctl.host.machine import NumaNode
from tests.plan.builders import GPT2, LLAMA_1B, MISTRAL, SITE, engine, flag, machine, plan

TWO_SOCKET = {"fallback": "split", "prefill": {"socket": 0}, "decode": {"socket": 1}}


def teams(made):
    return {i.name: i.env["VLLM_CPU_OMP_THREADS_BIND"] for i in made.instances}


def test_each_role_gets_its_socket_under_numactl_and_taskset():
    made = plan(machine(sockets=2, cores=4, smt=2), **TWO_SOCKET)
    assert teams(made) == {"prefill-0": "0-3", "decode-0": "4-7"}
    assert made.instances[1].argv[:5] == ("numactl", "--membind=1", "taskset", "-c", "4-7,12-15")
    assert not made.warnings


@pytest.mark.parametrize(
    ("host", "cpus", "shares"),
    [
        (machine(cores=4), [(0, 1), (2, 3)], False),
        (machine(cores=1, smt=2), [(0,), (1,)], True),
        (machine(cores=1), [(0,), (0,)], True),
    ],
)
def test_split_falls_back_to_cores_then_siblings_then_sharing(host, cpus, shares):
    made = plan(host, **TWO_SOCKET)
    assert [i.cpus for i in made.instances] == cpus
    assert "only socket 0" in made.warnings[0]
    assert any("share the physical cores" in warning for warning in made.warnings) == shares


@pytest.mark.parametrize(
    ("host", "settings", "message", "fix"),
    [
        (machine(), {"decode": {"socket": 1}}, "only socket 0", "fallback: split"),
        (machine(), {"decode": {"numa": [3]}}, "NUMA node 3", "fallback: split"),
        (machine(), {"decode": {"cpus": [7, 8]}}, "CPU 8", "fallback: split"),
        (machine(), {"decode": {"devices": [0]}}, "platform is cpu", "Remove"),
        (machine(cores=1, smt=2), {}, "only one", "oversubscribe"),
        (machine(cores=2), {"decode": {"replicas": 2}}, "1 physical core for 2 ranks", "oversubscribe"),
        (machine(smt=2), {"prefill": {"cpus": [0]}, "decode": {"cpus": [8]}}, "CPUs 0,8", "whole cores"),
        (machine(), {"decode": {"tensor_parallel": 2}}, "9 attention heads", "1, 3"),
        (
            machine(),
            {
                "decode": {"replicas": 256, "tensor_parallel": 3},
                "prefill": {"replicas": 256, "tensor_parallel": 3},
            },
            "1,536 ranks",
            "1,024",
        ),
    ],
)
def test_the_impossible_is_refused_with_a_fix(host, settings, message, fix):
    with pytest.raises(BadInputError, match=message) as error:
        plan(host, **settings)
    assert fix in error.value.fix


def test_two_cores_take_2p2d_and_tensor_parallelism_when_oversubscribed():
    host, pair = machine(cores=2), {"replicas": 2}
    made = plan(host, oversubscribe=True, prefill=pair, decode=pair)
    assert list(teams(made).values()) == ["0", "0", "1", "1"]
    assert made.instances[0].env["OMP_WAIT_POLICY"] == "passive"
    made = plan(host, GPT2, oversubscribe=True, prefill={"tensor_parallel": 2})
    assert list(teams(made).values()) == ["0|1", "0|1"]
    assert made.transfer.connector == "tmpfs"


def test_a_role_with_many_replicas_moves_the_boundary():
    made = plan(machine(cores=4), decode={"replicas": 3})
    assert list(teams(made).values()) == ["0", "1", "2", "3"]


def test_a_socket_with_several_nodes_gets_ranks_or_replicas_as_the_heads_allow():
    host = machine(sockets=2, nodes=2, cores=4)
    assert teams(plan(host, MISTRAL)) == {"prefill-0": "0-3|4-7", "decode-0": "8-11|12-15"}
    assert list(teams(plan(host)).values()) == ["0-3", "4-7", "8-11", "12-15"]
    assert [i.tensor_parallel for i in plan(machine(sockets=2, nodes=3), MISTRAL).instances] == [1] * 6


def test_an_unplaced_role_takes_what_the_other_leaves():
    assert teams(plan(machine(sockets=2, cores=4), prefill={"socket": 1}))["decode-0"] == "0-3"
    assert teams(plan(machine(cores=4), decode={"cpus": [0]}))["prefill-0"] == "1-3"


def test_a_large_machine_sets_cores_aside_and_keeps_teams_off_each_nodes_last_core():
    made = plan(machine(sockets=2, cores=16), transfer={"connector": "nixl"})
    assert teams(made) == {"prefill-0": "1-13", "decode-0": "16-29"}
    assert [(i.service_cpus, i.poll_cpus) for i in made.instances] == [((14,), (15,)), ((30,), (31,))]
    assert made.proxy.cpus == (0,)


def test_a_hybrid_cpu_gives_prefill_the_fast_cores():
    host = machine(cores=4, efficiency=4)
    assert teams(plan(host)) == {"prefill-0": "0-3", "decode-0": "4-7"}
    alone = plan(host, unified={})
    assert teams(alone) == {"unified-0": "0-3"}
    assert "CPUs 4-7 idle" in alone.warnings[0]


def test_a_few_fast_cores_beside_many_slow_ones_leave_none_idle():
    made = plan(machine(cores=2, efficiency=8))
    assert ([i.cpus for i in made.instances], made.warnings) == ([(0, 1), tuple(range(2, 10))], ())


def test_unified_is_one_engine_or_replicas_with_no_connector():
    made = plan(machine(sockets=2, cores=4), MISTRAL, unified={"replicas": 1})
    assert teams(made) == {"unified-0": "0-3|4-7"}
    assert (made.transfer.connector, made.mounts) == ("none", ())
    assert flag(made.instances[0], "kv-transfer-config") is None
    assert list(teams(plan(machine(cores=4), unified={"replicas": 2})).values()) == ["0-1", "2-3"]


def test_nodes_without_memory_are_a_last_resort():
    host = machine(nodes=3, cores=2)
    host = replace(host, nodes=(NumaNode(0, (0, 1), 0, 0, ((1, 30), (2, 20))), *host.nodes[1:]))
    assert [i.memory_nodes for i in plan(host).instances] == [(1,), (2,)]
    forced = plan(host, prefill={"numa": [0]})
    assert forced.instances[0].memory_nodes == (2,)
    assert "node 0 has no memory" in forced.warnings[0]


def test_teams_shrink_to_the_cpu_quota():
    made = plan(machine(sockets=2, nodes=2, cores=16, cpu_quota=4))
    assert teams(made) == {"prefill-0": "0-1", "decode-0": "32-33"}


def test_missing_tools_leave_binding_to_the_runtime():
    made = plan(machine(has_numactl=False, has_taskset=False))
    assert made.instances[0].argv[0] == "/venv/bin/python"
    assert not made.instances[0].binds_memory
    assert "numactl" in made.warnings[0] and "taskset" in made.warnings[1]
    assert plan(machine(may_bind_memory=False)).instances[0].argv[0] == "taskset"


@pytest.mark.parametrize("change", [{"replicas": 3}, {"args": {"max-num-seqs": 8}}])
def test_changing_decode_leaves_prefill_as_it_was(change):
    host = machine(cores=32, gib=256)
    assert plan(host, LLAMA_1B, decode=change).instances[0] == plan(host, LLAMA_1B).instances[0]


def test_without_nixl_the_roles_keep_equal_tensor_parallel_sizes():
    host, roles = machine(sockets=2, nodes=2), {"prefill": {"replicas": 1}, "decode": {"replicas": 2}}
    assert plan(host, MISTRAL, **roles).transfer.connector == "nixl"
    assert plan(host, MISTRAL, using=engine(packages={"vllm": "1"}), **roles).transfer.connector == "tmpfs"


def test_ports_avoid_busy_ones_and_neighbours():
    site = replace(
        SITE,
        busy_ports=frozenset({8100, 5700}),
        neighbour_ports=frozenset({8000, 8101}),
        neighbour_cpus={"other": (3, 4)},
    )
    made = plan(machine(), site=site, transfer={"connector": "nixl"})
    assert [(i.port, i.side_ports) for i in made.instances] == [(8102, (5600,)), (8200, (5701,))]
    assert made.proxy.port == 8001
    assert "other also uses CPUs 3-4" in made.warnings[0]
    assert plan(machine(), proxy={"port": 8200}).instances[1].port == 8201


def test_an_open_tensor_parallel_size_suits_the_other_roles():
    made = plan(machine(sockets=2, nodes=3), GPT2, prefill={"replicas": 1}, decode={"tensor_parallel": 2})
    assert [i.tensor_parallel for i in made.instances] == [2, 2]


def test_a_replica_takes_idle_e_cores_that_serve_it_as_well_as_half_the_p_cores():
    made = plan(machine(cores=4, efficiency=4), unified={"replicas": 2})
    assert [instance.cpus for instance in made.instances] == [(0, 1, 2, 3), (4, 5, 6, 7)]


def test_each_rank_polls_on_a_cpu_of_its_own_node():
    host = machine(sockets=2, nodes=2, smt=2)
    node_of = {cpu: core.node for core in host.cores for cpu in core.cpus}
    for instance in plan(host, GPT2, transfer={"connector": "nixl"}).instances:
        assert tuple(node_of[cpu] for cpu in instance.rank_poll_cpus) == instance.rank_nodes
        assert len(instance.rank_poll_cpus) == 2 and set(instance.rank_poll_cpus) < set(instance.poll_cpus)
