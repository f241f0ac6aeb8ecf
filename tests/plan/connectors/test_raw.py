import json
from dataclasses import replace

import pytest

from pdctl.errors import BadInputError
from pdctl.plan.command.canary import canary_facts
from tests.plan.builders import LLAMA_1B, cards, engine, flag, kv_config, machine, plan

CPUS = machine()
GPUS, XPUS, NPUS = (machine(cores=32, devices=cards(kind, 0, 0, 0, 0)) for kind in ("cuda", "xpu", "ascend"))
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
LMCACHE = {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}
MOONCAKE = {"kv_connector": "MooncakeConnectorV1"}
EXTRA = "kv_connector_extra_config"


def multi(*connectors):
    return {"kv_connector": "MultiConnector", "kv_role": "kv_both", EXTRA: {"connectors": [*connectors]}}


def own(config, **settings):
    return {"args": {"kv-transfer-config": config}, "replicas": 1, **settings}


def members(instance):
    config = kv_config(instance)
    return config.get(EXTRA, {}).get("connectors", [config])


def names(instance):
    return [member["kv_connector"] for member in members(instance)]


@pytest.mark.parametrize("host", [CPUS, GPUS, XPUS], ids=["cpu", "cuda", "xpu"])
def test_a_nested_nixl_is_planned_as_a_lone_one(host):
    lone = plan(host, transfer={"connector": NIXL, "lease_seconds": 45})
    nested = plan(host, transfer={"connector": multi(LMCACHE, NIXL), "lease_seconds": 45})
    for expected, instance in zip(lone.instances, nested.instances, strict=True):
        assert members(instance) == [LMCACHE, kv_config(expected)]
        assert members(instance)[1][EXTRA]["kv_lease_duration"] == 45
        assert kv_config(instance)["kv_load_failure_policy"] == "recompute"
        # The cache beside it turns vLLM's hybrid manager off, which shapes KV.
        alike = replace(instance, settings=instance.env, fingerprint=expected.fingerprint)
        assert alike == replace(expected, settings=expected.env)
        assert flag(instance, "enable-chunked-prefill") == flag(expected, "enable-chunked-prefill")


@pytest.mark.parametrize(("order", "counted"), [((LMCACHE, NIXL), False), ((NIXL, LMCACHE), True)])
def test_the_canary_counts_nixls_bytes_unless_a_cache_may_answer_first(order, counted):
    assert canary_facts(plan(GPUS, transfer={"connector": multi(*order)})).counts_transfers == counted


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (multi(LMCACHE, NIXL), ["LMCacheConnectorV1", "NixlConnector"]),
        (json.dumps(LMCACHE), ["NixlConnector", "LMCacheConnectorV1"]),
    ],
)
@pytest.mark.parametrize("host", [CPUS, GPUS], ids=["cpu", "cuda"])
def test_a_cache_on_prefill_stays_there(host, config, expected):
    prefill, decode = plan(host, prefill=own(config), decode={"replicas": 1}).instances
    assert (names(prefill), names(decode)) == (expected, ["NixlConnector"])
    # Else only prefill would lose that manager, and NIXL's handshake would fail.
    assert "--disable-hybrid-kv-cache-manager" in {*prefill.argv} & {*decode.argv}


def test_each_role_keeps_its_own_keys():
    prefill = {**NIXL, "kv_role": "kv_producer", "engine_id": "p", EXTRA: {"kv_lease_duration": 9}}
    decode = {**NIXL, "kv_role": "kv_consumer", "enable_permute_local_kv": True, "kv_buffer_device": "cpu"}
    made = plan(GPUS, prefill=own(prefill), decode=own(decode))
    configs = [kv_config(instance) for instance in made.instances]
    assert [config.get("enable_permute_local_kv") for config in configs] == [None, True]
    assert [config["kv_buffer_device"] for config in configs] == ["cpu", "cpu"]
    assert (configs[0][EXTRA]["kv_lease_duration"], made.lease_seconds) == (9, 9)
    assert "engine_id" not in configs[0]
    assert "engine_id" in made.warnings[0]


@pytest.mark.parametrize(
    "settings", [{"transfer": {"connector": LMCACHE}, "unified": {}}, {"unified": own(LMCACHE)}]
)
def test_a_unified_engine_gets_its_connector(settings):
    made = plan(GPUS, **settings)
    assert (kv_config(made.instances[0]), made.transfer.connector) == (LMCACHE, "none")
    assert "no lmcache package" in made.warnings[0]
    assert not plan(GPUS, using=engine(packages={"lmcache": "1"}), **settings).warnings


def test_the_offloading_flags_add_a_cache_and_leave_the_carrier():
    made = plan(GPUS, prefill={"args": {"kv-offloading-size": 40}})
    prefill = made.instances[0]
    assert names(prefill) == ["NixlConnector", "OffloadingConnector"]
    assert members(prefill)[1][EXTRA] == {"cpu_bytes_to_use": 40 * 2**30}
    assert flag(prefill, "kv-offloading-size") is None
    assert "80 GiB in all" in made.warnings[0]


def test_a_raw_mooncake_gets_ports_sizes_and_its_protocol():
    store = {"kv_connector": "AscendStoreConnector", EXTRA: {"lookup_rpc_port": "0"}}
    raw = multi({**MOONCAKE, "kv_role": "kv_both", "kv_port": "30000"}, store)
    made = plan(
        NPUS,
        LLAMA_1B,
        transfer={"connector": raw},
        prefill={"tensor_parallel": 2},
        decode={"tensor_parallel": 1},
    )
    carriers, stores = zip(*map(members, made.instances), strict=True)
    assert [(each["kv_role"], each["kv_port"]) for each in carriers] == [
        *(("kv_producer", 30000), ("kv_consumer", 30002), ("kv_consumer", 30003))
    ]
    assert carriers[0][EXTRA]["prefill"] == {"dp_size": 1, "tp_size": 2}
    assert len({each[EXTRA]["lookup_rpc_port"] for each in stores}) == 3
    assert canary_facts(made).protocol == "mooncake"


def test_an_unknown_connector_of_both_roles_carries_the_kv():
    roles = {role: own({"kv_connector": "Mine", EXTRA: {"side": role}}) for role in ("prefill", "decode")}
    assert [kv_config(instance) for instance in plan(GPUS, **roles).instances] == [
        {"kv_connector": "Mine", "kv_role": "kv_producer", EXTRA: {"side": "prefill"}},
        {"kv_connector": "Mine", "kv_role": "kv_consumer", EXTRA: {"side": "decode"}},
    ]


@pytest.mark.parametrize(
    ("host", "settings", "words"),
    [
        (GPUS, {"unified": {}, "transfer": {"connector": NIXL}}, "NixlConnector is left out"),
        (GPUS, {"unified": {}, "transfer": {"connector": "nixl"}}, "transfer.connector has no effect"),
        (GPUS, {"unified": {}, "transfer": {"lease_seconds": 5}}, "lease_seconds has no effect"),
        (NPUS, {"transfer": {"ucx_tls": "rc"}}, "ucx_tls has no effect"),
        (NPUS, {"transfer": {"buffer": "host"}}, "`transfer.buffer: host` has no effect"),
        (GPUS, {"transfer": {"connector": LMCACHE}}, "adds a connector that carries the KV"),
        (GPUS, {"decode": own({**NIXL, EXTRA: {"bidirectional_kv_xfer": True}})}, "never sends"),
    ],
)
def test_what_has_no_effect_is_said(host, settings, words):
    assert words in " ".join(plan(host, **settings).warnings)


@pytest.mark.parametrize(
    ("host", "settings", "words"),
    [
        (
            GPUS,
            {"engine": {"args": {"kv-transfer-config": {"kv_connector": "P2pNcclConnector"}}}},
            "proxy of its",
        ),
        (
            NPUS,
            {"transfer": {"connector": multi({"kv_connector": "MooncakeLayerwiseConnector"})}},
            "proxy of its",
        ),
        (GPUS, {"prefill": own(NIXL), "decode": own(MOONCAKE)}, "a pair takes one"),
        (CPUS, {"prefill": own(NIXL), "transfer": {"connector": "tmpfs"}}, "`transfer.connector` is tmpfs"),
        (CPUS, {"prefill": own(LMCACHE), "transfer": {"connector": "tmpfs"}}, "beside another"),
        (CPUS, {"unified": {"args": {"kv-offloading-size": 4}}}, "accelerators only"),
        (XPUS, {"transfer": {"connector": {**NIXL, "kv_buffer_device": "cuda"}}}, "no memory of the xpu"),
        (NPUS, {"prefill": own({**MOONCAKE, EXTRA: {"decode": {"dp_size": 2}}})}, "not the plan's"),
        (NPUS, {"prefill": own({**MOONCAKE, "kv_port": "$PORT"})}, "not a port"),
        (GPUS, {"prefill": own('{"kv_connector": "NixlConnector"')}, "no `kv_connector`"),
        (GPUS, {"prefill": own({"kv_connector": "MultiConnector"})}, "no list"),
        (GPUS, {"prefill": own(multi({"kv_role": "kv_both"}))}, "no `kv_connector`"),
        (
            GPUS,
            {
                "prefill": own({**LMCACHE, "kv_role": "kv_producer"}),
                "decode": own({**LMCACHE, "kv_role": "kv_consumer"}),
            },
            "LMCache's own proxy",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_a_fix(host, settings, words):
    with pytest.raises(BadInputError, match=words) as error:
        plan(host, **settings)
    assert error.value.fix


@pytest.mark.parametrize("name", ["MooncakeConnector", "P2pNcclConnector"])
def test_a_unified_engine_goes_on_serving_without_a_carrier_of_any_protocol(name):
    made = plan(GPUS, unified={"replicas": 1}, transfer={"connector": {"kv_connector": name}})
    assert flag(made.instances[0], "kv-transfer-config") is None
    assert any(f"{name} is left out" in warning for warning in made.warnings)


def test_a_doubled_transfer_connector_does_not_pass_for_a_cache():
    with pytest.raises(BadInputError, match="a pair takes one"):
        plan(GPUS, prefill=own(multi(NIXL, NIXL)))


@pytest.mark.parametrize(
    "config", [{"kv_connector": "nixl"}, multi(LMCACHE, {"kv_connector": "NIXLConnector"})]
)
def test_a_misspelt_one_is_told_its_name(config):
    assert "the nearest is `NixlConnector`" in " ".join(plan(GPUS, prefill=own(config)).warnings)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({**NIXL, "kv_buffer_devise": "cpu"}, "write `kv_buffer_device`"),
        ({**NIXL, "backends": ["UCX"]}, f"go under {EXTRA}"),
        ({**multi(NIXL), "kv_buffer_device": "cpu"}, "use `transfer.buffer`"),
        ({"kv_connector": "MoRIIOConnector", "kv_role": "kv_producer"}, "taken for a cache"),
    ],
)
def test_a_config_that_would_not_do_as_written_gets_a_warning(config, words):
    assert any(words in warning for warning in plan(GPUS, prefill=own(config)).warnings)


@pytest.mark.parametrize("section", ["engine", "decode"])
def test_context_parallelism_never_goes_through_tmpfs(section):
    settings = {"prefill": {"tensor_parallel": 2}, "decode": {"tensor_parallel": 2}, "engine": {}}
    settings[section]["args"] = {"decode-context-parallel-size": 2}
    with pytest.raises(BadInputError, match="context parallelism") as error:
        plan(GPUS, LLAMA_1B, transfer={"connector": "tmpfs"}, **settings)
    assert "`connector: auto`" in error.value.fix
    assert names(plan(GPUS, LLAMA_1B, **settings).instances[0]) == ["NixlConnector"]


def test_a_kv_role_that_vllm_lacks_is_replaced_as_it_always_was():
    made = plan(GPUS, transfer={"connector": multi(*({**c, "kv_role": "producer"} for c in (NIXL, LMCACHE)))})
    assert [member["kv_role"] for member in members(made.instances[-1])] == ["kv_consumer", "kv_both"]
    assert any("no `kv_role` 'producer'" in warning for warning in made.warnings)
