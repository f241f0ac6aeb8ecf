import json
from dataclasses import replace

import pytest

from pdctl.errors import BadInputError
from pdctl.units import GIB
from tests.plan.builders import LLAMA_70B, QWEN_8B, SITE, cards, engine, flag, kv_config, machine, plan

HOST_ONLY = frozenset({"self", "tcp", "sysv", "posix", "cma"})


def pair(kind, **changes):
    return machine(sockets=2, devices=cards(kind, 1, 0), **changes)


@pytest.mark.parametrize(
    ("kind", "mask", "connector"),
    [
        ("xpu", "ZE_AFFINITY_MASK", "NixlConnector"),
        ("cuda", "CUDA_VISIBLE_DEVICES", "NixlConnector"),
        ("rocm", "HIP_VISIBLE_DEVICES", "NixlConnector"),
        ("ascend", "ASCEND_RT_VISIBLE_DEVICES", "MooncakeConnectorV1"),
    ],
)
def test_each_device_runs_beside_its_own_cores_and_memory(kind, mask, connector):
    made = plan(pair(kind), QWEN_8B)
    assert made.platform == kind
    assert [(i.env[mask], i.memory_nodes) for i in made.instances] == [("1", (0,)), ("0", (1,))]
    assert set(made.instances[1].cpus) == set(range(8, 16))
    assert [kv_config(i)["kv_connector"] for i in made.instances] == [connector] * 2
    assert [kv_config(i)["kv_role"] for i in made.instances] == ["kv_producer", "kv_consumer"]
    assert made.max_model_len < QWEN_8B.max_positions


@pytest.mark.parametrize(
    ("build", "settings", "platform"),
    [("cpu", {}, "cpu"), ("cuda", {}, "cuda"), (None, {}, "cuda"), ("cpu", {"platform": "cpu"}, "cpu")],
)
def test_auto_weighs_the_hardware_and_the_build(build, settings, platform):
    made = plan(pair("cuda"), using=engine(build), **settings)
    assert made.platform == platform
    assert (made.instances[0].env["CUDA_VISIBLE_DEVICES"] == "") == (platform == "cpu")


def test_a_build_for_other_hardware_is_pointed_out():
    assert "pdctl install --platform cpu" in plan(machine(), using=engine("cuda")).warnings[0]


@pytest.mark.parametrize(
    ("kind", "offered", "buffer", "tls"),
    [
        ("xpu", None, "cpu", "sm,self,tcp"),
        ("xpu", HOST_ONLY | {"ze_copy"}, "cpu", "sm,self,tcp"),
        ("xpu", HOST_ONLY | {"ze_copy", "ze_ipc"}, "xpu", "ze_ipc,ze_copy,sm,self,tcp"),
        ("cuda", None, "cuda", "cuda_ipc,cuda_copy,sm,self,tcp"),
        ("cuda", HOST_ONLY | {"cuda_copy"}, "cuda", "cuda_copy,sm,self,tcp"),
        ("rocm", HOST_ONLY, "cpu", "sm,self,tcp"),
        ("rocm", frozenset({"self", "tcp"}), "cpu", "self,tcp"),
    ],
)
def test_transports_come_from_what_ucx_offers(kind, offered, buffer, tls):
    using = engine(ucx_transports=offered)
    made = plan(pair(kind), using=using)
    assert (kv_config(made.instances[0])["kv_buffer_device"], made.instances[0].env["UCX_TLS"]) == (
        buffer,
        tls,
    )
    assert made.transfer.has_fallback == (buffer != "cpu")
    assert (made.instances[0].env.get("UCX_CUDA_IPC_ENABLE_GET_ZCOPY") == "on") == (kind == "cuda")
    safer = plan(pair(kind), using=using, site=replace(SITE, host_buffer=True))
    assert kv_config(safer.instances[0])["kv_buffer_device"] == "cpu"
    assert not safer.transfer.has_fallback


@pytest.mark.parametrize("transfer", [{"ucx_tls": "ze_ipc,sm,tcp"}, {"buffer": "device"}])
def test_ucx_is_never_asked_for_what_it_lacks(transfer):
    with pytest.raises(BadInputError, match="offers only cma"):
        plan(pair("xpu"), using=engine(ucx_transports=HOST_ONLY), transfer=transfer)


def test_a_host_buffer_must_fit_in_the_node():
    host = machine(sockets=2, gib=8, devices=cards("xpu", 0, 1, gib=48))
    assert plan(host, QWEN_8B).instances[0].kv_cache_bytes < 6 * GIB
    assert plan(host, QWEN_8B, transfer={"buffer": "device"}).instances[0].kv_cache_bytes > 20 * GIB


def test_the_fewest_ranks_that_fit_and_replicas_on_the_rest():
    host = machine(sockets=2, cores=32, devices=cards("cuda", 0, 0, 0, 0, 1, 1, 1, 1, gib=80))
    assert [i.devices for i in plan(host, LLAMA_70B).instances] == [(0, 1, 2, 3), (4, 5, 6, 7)]
    smaller = replace(LLAMA_70B, parameters=50 * 10**9)
    assert [i.devices for i in plan(host, smaller).instances] == [(0, 1), (2, 3), (4, 5), (6, 7)]
    with pytest.raises(BadInputError, match=r"device \d is .* short"):
        plan(pair("cuda"), LLAMA_70B)


def test_another_replica_moves_no_running_one():
    host = machine(cores=32, devices=cards("cuda", 0, 0, 0, 0))
    one, two = (plan(host, prefill={"replicas": 1}, decode={"replicas": n}) for n in (1, 2))
    assert two.instances[:2] == one.instances


def test_unknown_device_memory_is_left_to_vllm():
    made = plan(machine(devices=cards("cuda", None, None, gib=None)), QWEN_8B)
    assert flag(made.instances[0], "kv-cache-memory-bytes") is None
    assert made.max_model_len == 32768


def test_one_device_is_shared_only_when_allowed():
    host = machine(devices=cards("cuda", 0))
    with pytest.raises(BadInputError, match="sharing device 0"):
        plan(host)
    made = plan(host, oversubscribe=True)
    assert [flag(i, "gpu-memory-utilization") for i in made.instances] == ["0.450"] * 2
    assert sum(i.kv_cache_bytes for i in made.instances) < 21 * GIB
    assert "share device 0" in made.warnings[0]


def test_an_engine_keeps_within_its_own_share_of_a_device():
    prefill, decode = ({"args": {"gpu-memory-utilization": share}} for share in (0.6, 0.3))
    host = machine(devices=cards("cuda", 0, gib=80))
    made = plan(host, QWEN_8B, oversubscribe=True, prefill=prefill, decode=decode)
    assert 0 < made.instances[1].kv_cache_bytes < 0.3 * 80 * 2**30 - 2 * QWEN_8B.parameters


def test_the_shares_of_two_engines_on_a_device_add_up():
    def sharing(share):
        args = {"gpu-memory-utilization": share}
        return plan(
            machine(devices=cards("cuda", 0, gib=48)), QWEN_8B, oversubscribe=True, engine={"args": args}
        )

    halves, greedy, default = sharing(0.45), sharing(0.9), sharing(None)
    assert [i.kv_cache_bytes for i in halves.instances] == [i.kv_cache_bytes for i in default.instances]
    assert halves.warnings == default.warnings
    assert "adds up to 1.8 on device 0" in greedy.warnings[-1]
    assert greedy.instances[0].kv_cache_bytes == default.instances[0].kv_cache_bytes


def test_missing_devices_are_refused():
    with pytest.raises(BadInputError, match="no Intel GPU"):
        plan(pair("cuda"), platform="xpu")
    with pytest.raises(BadInputError, match="device 2, but only 0-1"):
        plan(pair("cuda"), decode={"devices": [2]})


def test_amd_gpus_keep_the_mask_within_which_detection_numbered_them():
    site = replace(SITE, inherited_env={"ROCR_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "0,1"})
    made = plan(machine(devices=cards("rocm", 0, 0)), site=site)
    assert [i.env["HIP_VISIBLE_DEVICES"] for i in made.instances] == ["0", "1"]
    # vLLM refuses a CUDA mask that differs from HIP's.
    assert "env -u CUDA_VISIBLE_DEVICES /venv" in " ".join(made.instances[0].argv)


def test_devices_granted_by_uuid_keep_their_numbers():
    site = replace(SITE, inherited_env={"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"})
    made = plan(machine(devices=cards("cuda", 0, 0, 0, 0)[2:]), site=site)
    assert ([i.env["CUDA_VISIBLE_DEVICES"] for i in made.instances], made.warnings) == (["2", "3"], ())


def test_a_small_card_beside_large_ones_is_used_only_when_named():
    host = machine(devices=(*cards("cuda", 0, gib=4), *cards("cuda", 0, 0, 0)[1:]))
    assert [i.devices for i in plan(host, QWEN_8B).instances] == [(1,), (2,)]
    assert plan(host, prefill={"devices": [0]}).instances[0].devices == (0,)


def test_weights_that_barely_fit_are_spread_to_leave_room_for_kv():
    made = plan(machine(gib=512, devices=cards("cuda", *[0] * 8, gib=80)), LLAMA_70B)
    assert ([i.tensor_parallel for i in made.instances], made.max_model_len) == ([4, 4], 131072)


def test_ascend_gets_a_port_for_each_chip_and_keeps_its_planned_cores():
    args = {"additional-config": {"other": 1}}
    host = machine(devices=cards("ascend", 0, 0, 0, 0))
    made = plan(host, QWEN_8B, prefill={"tensor_parallel": 2}, engine={"args": args})
    assert [i.side_ports for i in made.instances] == [(36000, 36001), (36500, 36501)]
    decode = made.instances[1]
    assert kv_config(decode)["kv_port"] == 36500
    assert kv_config(decode)["kv_connector_extra_config"]["prefill"] == {"dp_size": 1, "tp_size": 2}
    assert json.loads(flag(decode, "additional-config")) == {"enable_cpu_binding": False, "other": 1}


@pytest.mark.parametrize(
    ("settings", "devices"),
    [
        ({"prefill": {"socket": 0}}, [(0,), (1,), (2,), (3,)]),
        ({"prefill": {"numa": [1]}}, [(2,), (3,), (0,), (1,)]),
        ({"decode": {"devices": [0]}}, [(1,), (2,), (3,), (0,)]),
        ({"prefill": {"devices": [0, 1], "replicas": 1}}, [(0, 1), (2,), (3,)]),
    ],
)
def test_an_unplaced_role_gets_devices_of_its_own(settings, devices):
    made = plan(machine(nodes=2, devices=cards("cuda", 0, 0, 1, 1)), QWEN_8B, **settings)
    assert [i.devices for i in made.instances] == devices
