from dataclasses import replace

import pytest

from pdctl.errors import BadInputError
from pdctl.plan.connectors import CONNECTORS, SELECTABLE
from pdctl.topology.schema import TransferSpec
from tests.plan.builders import LLAMA_1B, SMOL, cards, engine, flag, kv_config, machine, plan

HOST = machine()


def test_the_tmpfs_connector_is_the_default_on_cpus():
    prefill, decode = plan(HOST, replace(SMOL, path="/models/smol")).instances
    assert kv_config(decode) == {
        "kv_connector": "TmpfsConnector",
        "kv_connector_module_path": "pdctl_connector.connector",
        "kv_role": "kv_consumer",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {
            "path": "/dev/shm/pdctl-1000-t",
            "lease_seconds": 120,
            "kv_identity": kv_config(prefill)["kv_connector_extra_config"]["kv_identity"],
            "share_cache": True,
        },
    }
    assert kv_config(prefill)["kv_role"] == "kv_producer"
    assert [flag(prefill, name) for name in ("model", "served-model-name", "host")] == [
        *("/models/smol", "smol", "127.0.0.1")
    ]


@pytest.mark.parametrize(
    ("model", "settings", "reason"),
    [
        (replace(SMOL, has_sparse_attention=True), {}, "sparse attention"),
        (SMOL, {"using": engine(version="0.23.0")}, "0.27.1 or later"),
        (SMOL, {"prefill": {"tensor_parallel": 1}, "decode": {"tensor_parallel": 3}}, "sizes differ"),
    ],
)
def test_where_tmpfs_cannot_serve_auto_takes_nixl_and_says_why(model, settings, reason):
    made = plan(HOST, model, **settings)
    assert made.transfer.connector == "nixl"
    assert reason in made.transfer.reason
    with pytest.raises(BadInputError, match=reason):
        plan(HOST, model, transfer={"connector": "tmpfs"}, **settings)


def test_nixl_stays_on_loopback_and_uses_shared_memory():
    decode = plan(HOST, transfer={"connector": "nixl"}).instances[1]
    expected = {
        "UCX_TLS": "sm,self,tcp",
        "UCX_NET_DEVICES": "lo",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": "5700",
    }
    assert expected.items() <= decode.env.items()
    assert kv_config(decode)["kv_connector_extra_config"]["num_threads"] == 0


def test_a_vllm_too_old_for_tmpfs_is_pointed_to_install():
    with pytest.raises(BadInputError) as error:
        plan(HOST, using=engine(version="0.21.0"), transfer={"connector": "tmpfs"})
    assert "pdctl install" in error.value.fix


def test_a_raw_config_gets_its_roles_and_loses_dead_keys():
    raw = {"kv_connector": "NixlConnector", "kv_role": "kv_producer", "kv_rank": 0}
    raw["kv_connector_extra_config"] = {"shared_storage_path": "/mnt/kv-cache"}
    made = plan(HOST, transfer={"connector": raw})
    assert kv_config(made.instances[1])["kv_role"] == "kv_consumer"
    assert "kv_rank" not in kv_config(made.instances[1])
    assert "connector: tmpfs" in made.warnings[1]
    own = plan(HOST, transfer={"connector": {"kv_connector": "Mine", "kv_role": "kv_both"}})
    assert own.transfer.connector == "custom"
    assert kv_config(own.instances[0]) == {"kv_connector": "Mine", "kv_role": "kv_both"}


def test_a_topology_can_name_every_selectable_connector():
    choices = TransferSpec.model_json_schema()["properties"]["connector"]["anyOf"][0]["enum"]
    assert set(choices) == {"auto", *SELECTABLE}
    assert {connector.proxy_protocol for connector in CONNECTORS.values()} <= {*SELECTABLE}


def test_mooncake_gets_the_lease_and_recomputes_a_failed_load_where_it_can():
    npus = machine(devices=cards("ascend", 0, 0))
    prefill, decode = plan(npus, transfer={"lease_seconds": 45}).instances
    assert prefill.env["VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT"] == "45"
    assert kv_config(decode)["kv_load_failure_policy"] == "recompute"
    hybrid = plan(npus, replace(SMOL, has_state_layers=True))
    assert "kv_load_failure_policy" not in kv_config(hybrid.instances[1])


@pytest.mark.parametrize(("connector", "sizes"), [("auto", {1}), ("tmpfs", {1}), ("nixl", {1, 2})])
def test_open_sizes_may_differ_only_where_nixl_is_installed_or_asked_for(connector, sizes):
    settings = {"prefill": {"replicas": 2}, "decode": {"replicas": 1}, "transfer": {"connector": connector}}
    made = plan(machine(2, 2), LLAMA_1B, using=engine(packages={"torch": "2"}), **settings)
    assert {instance.tensor_parallel for instance in made.instances} == sizes


def test_glibcs_x86_setting_stays_off_other_cpus():
    assert "GLIBC_TUNABLES" in plan(HOST).instances[1].env
    assert "GLIBC_TUNABLES" not in plan(machine(arch="aarch64")).instances[1].env
