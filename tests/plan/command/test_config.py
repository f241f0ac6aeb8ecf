from dataclasses import replace

import pytest

from pdctl.errors import BadInputError
from pdctl.plan.planner import plan_roles
from pdctl.plan.result import Site
from tests.plan.builders import MISTRAL, SITE, SMOL, engine, flag, machine, plan, topology

HOST = machine()


def test_flags_follow_the_vllm_release():
    assert "VLLM_USE_V2_MODEL_RUNNER" not in plan(HOST, using=engine(version="0.23.0")).instances[0].env
    with pytest.raises(BadInputError, match="too old"):
        plan(HOST, using=engine(version="0.22.1"))


@pytest.mark.parametrize(("version", "value"), [("0.33.0", "0"), ("0.34.0", None), ("0.40.0", None)])
def test_the_v1_runner_is_asked_for_only_where_it_exists(version, value):
    assert plan(HOST, using=engine(version=version)).instances[0].env.get("VLLM_USE_V2_MODEL_RUNNER") == value


def test_a_release_newer_than_any_known_is_planned_with_a_warning():
    (warning,) = plan(HOST, using=engine(version="1.0.0")).warnings
    assert "newer than pdctl knows" in warning


def test_a_guessed_context_is_left_to_vllm():
    made = plan(HOST, replace(SMOL, assumed=True))
    assert flag(made.instances[0], "max-model-len") == "auto"
    assert [choice.value for choice in made.choices if choice.subject == "max-model-len"] == ["auto"]


def test_each_role_has_its_own_defaults_which_yield_to_the_topology():
    prefill, decode = plan(HOST).instances
    assert (flag(prefill, "max-num-batched-tokens"), flag(decode, "max-num-seqs")) == ("256", "256")
    args = {"max-num-batched-tokens": 64, "enforce-eager": False}
    prefill, decode = plan(HOST, engine={"args": args}).instances
    assert (flag(prefill, "max-num-batched-tokens"), flag(decode, "max-num-seqs")) == ("64", None)
    assert "--enforce-eager" not in prefill.argv


def test_search_paths_are_extended_and_openmp_libraries_never_mixed():
    using = engine(library_dirs=("/numa",), libiomp="/v/libiomp5.so", tcmalloc="/v/libtcmalloc.so")
    assert plan(HOST, using=using).instances[0].env["LD_PRELOAD"] == "/v/libtcmalloc.so:/v/libiomp5.so"
    site = replace(SITE, inherited_env={"LD_PRELOAD": "/libgomp.so", "LD_LIBRARY_PATH": "/own"})
    env = plan(HOST, using=using, site=site, engine={"env": {"PYTHONPATH": "/mine"}}).instances[0].env
    assert env["LD_PRELOAD"] == "/v/libtcmalloc.so:/libgomp.so"
    assert (env["LD_LIBRARY_PATH"], env["PYTHONPATH"]) == ("/numa:/own", "/connector:/mine")


def test_only_a_decode_that_copies_kv_itself_gets_streaming_copies():
    site = replace(SITE, inherited_env={"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"})
    prefill, decode = plan(HOST, site=site).instances
    assert "GLIBC_TUNABLES" not in prefill.env
    ours, theirs = decode.env["GLIBC_TUNABLES"].split(":")
    assert theirs == "glibc.malloc.hugetlb=1"
    small_block = 128 * 2 * 64 * 2 * 2  # one layer of Qwen2.5-0.5B in 16 bits
    assert int(ours.removeprefix("glibc.cpu.x86_non_temporal_threshold=")) <= small_block
    assert "GLIBC_TUNABLES" not in plan(HOST, transfer={"connector": "nixl"}).instances[1].env


def test_a_config_across_hosts_has_no_loopback_cpu_ids_or_tmpfs():
    site = Site("/c", listen_host="0.0.0.0", side_channel_host=None, interface=None, same_host=False)
    config = plan_roles(topology(MISTRAL, decode={"replicas": 3}), engine(), MISTRAL, site)
    settings = config.roles["decode"].on_ports(8200, [5600])
    argv, env = settings.argv(), settings.env
    assert (config.connector.name, config.roles["decode"].shape.replicas) == ("nixl", 3)
    assert "0.0.0.0" in argv
    assert not {"127.0.0.1", "lo"} & set(env.values())
    assert "VLLM_CPU_OMP_THREADS_BIND" not in env
    assert "VLLM_NIXL_SIDE_CHANNEL_HOST" in config.address_variables


@pytest.mark.parametrize("same_host", [True, False])
def test_engines_of_one_pod_are_warned_of_sharing_a_port_for_kv_events(same_host):
    shared = {
        "args": {"kv-events-config.enable_kv_cache_events": True},
        "env": {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
    }
    site = replace(SITE, same_host=same_host)
    config = plan_roles(topology(engine=shared, platform="cuda"), engine(), SMOL, site)
    assert any("KV events" in warning for warning in config.notes.warnings) == same_host
    assert "--kv-events-config.enable_kv_cache_events" in config.roles["decode"].on_ports(8200, [5600]).argv()
