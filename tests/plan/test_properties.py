"""The placement rules, over seeded random hosts and topologies."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from pdctl.engine.flag_values import DTYPE_BYTES
from pdctl.errors import BadInputError
from pdctl.plan.render.text import draw
from pdctl.units import GIB
from tests.plan.builders import GPT2, LLAMA_1B, MISTRAL, SMOL, cards, machine, plan


def random_host(rng):
    host = machine(
        sockets=rng.choice([1, 1, 2, 2, 3, 4]),
        nodes=rng.choice([1, 1, 2, 3, 4]),
        cores=rng.choice([1, 2, 3, 6, 13, 24]),
        smt=rng.choice([1, 2]),
        efficiency=rng.choice([0, 0, 0, 2, 8]),
        gib=rng.choice([8, 32, 128, 512]),
        shm=rng.choice([1, 64, 512]) * GIB,
        flags=frozenset(rng.choice([{"avx2"}, {"avx2", "amx_bf16"}])),
        memory_limit_bytes=rng.choice([None, None, None, 64 * GIB]),
        cpu_quota=rng.choice([None, None, None, 0.5, 7.5]),
    )
    if rng.random() < 0.3:  # a cpuset
        host = replace(host, cores=tuple(core for core in host.cores if rng.random() < 0.6) or host.cores)
    if rng.random() < 0.15:
        host = replace(host, nodes=(*host.nodes[:-1], replace(host.nodes[-1], memory_bytes=0)))
    if rng.random() < 0.3:
        nodes = [rng.choice([None, *range(len(host.nodes))]) for _ in range(rng.choice([1, 2, 3, 4, 8]))]
        kind = rng.choice(["xpu", "cuda", "rocm", "ascend"])
        host = replace(host, devices=cards(kind, *nodes, gib=rng.choice([None, 12, 80])))
    return host


def random_role(rng, host):
    places = [
        {"socket": rng.choice(host.sockets)},
        {"numa": rng.sample(range(len(host.nodes)), rng.randint(1, len(host.nodes)))},
        {"cpus": rng.sample(host.cpus, rng.randint(1, min(8, len(host.cpus))))},
        {"devices": [rng.randrange(len(host.devices))]} if host.devices else {},
    ]
    return {
        **rng.choice([*places, *[{}] * 6]),
        "replicas": rng.choice([None, None, None, 1, 2, 3]),
        "tensor_parallel": rng.choice([None] * 6 + [1, 2]),
        "data_parallel": rng.choice([None] * 7 + [2]),
    }


def random_case(seed):
    rng = random.Random(seed)
    host = random_host(rng)
    roles = ["unified"] if rng.random() < 0.15 else ["prefill", "decode"]
    settings = {role: random_role(rng, host) for role in roles}
    settings["oversubscribe"] = rng.random() < 0.2
    settings["transfer"] = {"connector": rng.choice(["auto", "auto", "nixl"])}
    return host, rng.choice([SMOL, GPT2, LLAMA_1B, MISTRAL]), settings


def check_cores(host, made, settings):
    core_of = {cpu: core for core in host.cores for cpu in core.cpus}
    cores = Counter(core for i in made.instances for core in {core_of[cpu] for cpu in i.cpus})
    devices = Counter(device for i in made.instances for device in i.devices)
    if max([*cores.values(), *devices.values()]) > 1:
        assert settings["oversubscribe"]
        assert any("share" in warning for warning in made.warnings)
    assert made.proxy.cpus and set(made.proxy.cpus) <= set(core_of)
    for instance in made.instances:
        spec = settings[instance.role]
        assert len(instance.rank_cpus or instance.devices) == instance.tensor_parallel * (
            spec["data_parallel"] or 1
        )
        assert spec["tensor_parallel"] in (None, instance.tensor_parallel)
        assert spec["replicas"] in (None, sum(i.role == instance.role for i in made.instances))
        assert set(instance.cpus) <= set(spec.get("cpus", instance.cpus))
        assert set(instance.devices) <= set(spec.get("devices", instance.devices))
        for team in instance.rank_cpus:
            own = [core_of[cpu] for cpu in team]
            assert len(set(own)) == len(team) == len(instance.rank_cpus[0]) > 0
            assert len({(core.node, core.kind) for core in own}) == 1
            assert set(team) <= set(instance.cpus) - {*instance.service_cpus, *instance.poll_cpus}
            assert spec.get("socket") in (None, own[0].socket)
            assert own[0].node in spec.get("numa", [own[0].node])


def check_memory(host, made, model):
    width = DTYPE_BYTES[made.dtype]
    node_of = {cpu: core.node for core in host.cores for cpu in core.cpus}
    on_node, on_device = Counter(), Counter()
    for instance in made.instances:
        size = instance.tensor_parallel
        assert model.attention_heads % size == 0
        if instance.kv_cache_bytes:
            assert instance.kv_cache_bytes > made.max_model_len * model.kv_bytes_per_token(width, size)
        rank = model.weight_bytes(width) // size + instance.kv_cache_bytes
        for team in instance.rank_cpus:
            on_node[node_of[team[0]]] += rank
        for device in instance.devices:
            on_device[device] += rank
    assert all(on_node[node.id] < node.available_bytes for node in host.nodes if node.memory_bytes)
    assert all(on_device[d.index] < d.memory_bytes for d in host.devices if d.memory_bytes)
    assert sum(on_node.values()) < (host.memory_limit_bytes or float("inf"))
    assert all(mount.size_bytes <= host.filesystem_of(mount.path).free_bytes for mount in made.mounts)


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 1000), marks=pytest.mark.slow)])
def test_a_plan_keeps_the_rules_or_is_refused_with_a_fix(seeds):
    planned = 0
    for seed in seeds:
        print("seed", seed)
        host, model, settings = random_case(seed)
        try:
            made = plan(host, model, **settings)
        except BadInputError as error:
            assert all(each.fix for each in getattr(error, "faults", [error]))
            continue
        planned += 1
        check_cores(host, made, settings)
        check_memory(host, made, model)
        ports = [made.proxy.port, *(port for i in made.instances for port in (i.port, *i.side_ports))]
        assert len(ports) == len(set(ports))
        assert max(map(len, draw(made, host))) <= 80
    assert planned > len(seeds) / 2


@pytest.mark.parametrize("settings", [{}, {"prefill": {"replicas": 32}, "decode": {"replicas": 32}}])
def test_512_cpus_are_all_used_and_fit_the_drawing(settings):
    host = machine(sockets=2, nodes=4, cores=32, smt=2, gib=256)
    made = plan(host, **settings)
    assert {cpu for each in (*made.instances, made.proxy) for cpu in each.cpus} == set(host.cpus)
    assert max(map(len, draw(made, host))) <= 80
