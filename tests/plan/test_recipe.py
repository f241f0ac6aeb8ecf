import json
from dataclasses import replace

import pytest

from pdctl.errors import BadInputError
from pdctl.plan.recipe import make_recipe
from pdctl.plan.surroundings import Surroundings
from tests.plan.builders import MISTRAL, SITE, SMOL, engine, flag, machine, plan, topology

HOST = machine()


def config(instance):
    return json.loads(flag(instance, "kv-transfer-config"))


def test_the_tmpfs_connector_is_the_default_on_cpus():
    prefill, decode = plan(HOST, replace(SMOL, path="/models/smol")).instances
    assert config(decode) == {
        "kv_connector": "TmpfsConnector",
        "kv_connector_module_path": "pdctl_connector.connector",
        "kv_role": "kv_consumer",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"path": "/dev/shm/pdctl-1000-t", "lease_seconds": 120},
    }
    assert config(prefill)["kv_role"] == "kv_producer"
    assert [flag(prefill, name) for name in ("model", "served-model-name", "host")] == [
        *("/models/smol", "smol", "127.0.0.1")
    ]


@pytest.mark.parametrize(
    ("model", "settings", "reason"),
    [
        (replace(SMOL, sliding_window=512), {}, "sliding-window"),
        (replace(SMOL, has_state_layers=True), {}, "state-space"),
        (replace(SMOL, latent_size=576), {}, "latent"),
        (replace(SMOL, is_encoder_decoder=True), {}, "encoder-decoder"),
        (SMOL, {"using": engine(version="0.20.0")}, "0.27.1 or later"),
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
    assert config(decode)["kv_connector_extra_config"]["num_threads"] == 0


def test_flags_follow_the_vllm_release():
    old = plan(HOST, using=engine(version="0.12.0")).instances[0]
    assert "kv_load_failure_policy" not in config(old)
    assert "VLLM_USE_V2_MODEL_RUNNER" not in old.env
    with pytest.raises(BadInputError, match="too old"):
        plan(HOST, using=engine(version="0.6.2"))


@pytest.mark.parametrize(("version", "value"), [("0.33.0", "0"), ("0.34.0", None), ("0.40.0", None)])
def test_the_v1_runner_is_asked_for_only_where_it_exists(version, value):
    assert plan(HOST, using=engine(version=version)).instances[0].env.get("VLLM_USE_V2_MODEL_RUNNER") == value


def test_a_release_newer_than_any_known_is_planned_with_a_warning():
    (warning,) = plan(HOST, using=engine(version="1.0.0")).warnings
    assert "newer than pdctl knows" in warning


@pytest.mark.parametrize(("version", "length"), [("0.13.0", "8192"), ("0.32.0", "auto")])
def test_a_guessed_context_is_left_to_a_vllm_that_can_fit_it(version, length):
    made = plan(HOST, replace(SMOL, assumed=True), using=engine(version=version))
    assert flag(made.instances[0], "max-model-len") == length


def test_a_vllm_too_old_for_tmpfs_is_pointed_to_install():
    with pytest.raises(BadInputError) as error:
        plan(HOST, using=engine(version="0.21.0"), transfer={"connector": "tmpfs"})
    assert "pdctl install" in error.value.fix


def test_a_raw_config_gets_its_roles_and_loses_dead_keys():
    raw = {"kv_connector": "NixlConnector", "kv_role": "kv_producer", "kv_rank": 0}
    raw["kv_connector_extra_config"] = {"shared_storage_path": "/mnt/kv-cache"}
    made = plan(HOST, transfer={"connector": raw})
    assert config(made.instances[1])["kv_role"] == "kv_consumer"
    assert "kv_rank" not in config(made.instances[1])
    assert "connector: tmpfs" in made.warnings[1]
    own = plan(HOST, transfer={"connector": {"kv_connector": "Mine", "kv_role": "kv_both"}})
    assert own.transfer.connector == "custom"
    assert config(own.instances[0]) == {"kv_connector": "Mine", "kv_role": "kv_both"}


def test_each_role_has_its_own_defaults_which_yield_to_the_topology():
    prefill, decode = plan(HOST).instances
    assert (flag(prefill, "max-num-batched-tokens"), flag(decode, "max-num-seqs")) == ("4096", "256")
    args = {"max-num-batched-tokens": 64, "enforce-eager": False}
    prefill, decode = plan(HOST, engine={"args": args}).instances
    assert (flag(prefill, "max-num-batched-tokens"), flag(decode, "max-num-seqs")) == ("64", None)
    assert "--enforce-eager" not in prefill.argv


def test_the_topologys_flags_reach_argv_as_they_are():
    args = {"dtype": "float", "max-model-len": "4K", "served-model-name": ["a b", "c"], "revision": "-x; y"}
    made = plan(HOST, engine={"args": args})
    assert (made.dtype, made.max_model_len, made.served_model) == ("float32", 4096, "a b")
    argv = made.instances[0].argv
    assert argv[argv.index("--served-model-name") + 1 :][:2] == ("a b", "c")
    assert "--revision=-x; y" in argv


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"engine": {"args": {"port": 1}}}, "proxy.port"),
        ({"engine": {"args": {"kv-cache-memory": "2G"}}}, "kv_cache"),
        ({"decode": {"args": {"kv-transfer-config.kv_role": "x"}}}, "transfer.connector"),
        ({"decode": {"args": {"tensor-parallel-size": 2}}}, "tensor_parallel"),
        ({"decode": {"args": {"dtype": "float32"}}}, "engine.args"),
        ({"engine": {"args": {"dtype": "int3"}}}, "bfloat16"),
        ({"engine": {"args": {"max-model-len": "long"}}}, "4096"),
        ({"engine": {"env": {"VLLM_CPU_KVCACHE_SPACE": "40"}}}, "kv_cache"),
        ({"transfer": {"connector": "mooncake"}}, "auto"),
    ],
)
def test_settings_that_would_defeat_the_plan_are_refused(settings, fix):
    with pytest.raises(BadInputError) as error:
        plan(HOST, **settings)
    assert fix in error.value.fix


def test_search_paths_are_extended_and_openmp_libraries_never_mixed():
    using = engine(library_dirs=("/numa",), libiomp="/v/libiomp5.so", tcmalloc="/v/libtcmalloc.so")
    assert plan(HOST, using=using).instances[0].env["LD_PRELOAD"] == "/v/libtcmalloc.so:/v/libiomp5.so"
    site = replace(SITE, inherited_env={"LD_PRELOAD": "/libgomp.so", "LD_LIBRARY_PATH": "/own"})
    env = plan(HOST, using=using, site=site, engine={"env": {"PYTHONPATH": "/mine"}}).instances[0].env
    assert env["LD_PRELOAD"] == "/v/libtcmalloc.so:/libgomp.so"
    assert (env["LD_LIBRARY_PATH"], env["PYTHONPATH"]) == ("/numa:/own", "/connector:/mine")


def test_a_recipe_across_hosts_has_no_loopback_cpu_ids_or_tmpfs():
    where = Surroundings(listen_host="0.0.0.0", side_channel_host=None, interface=None, same_host=False)
    recipe = make_recipe(topology(MISTRAL, decode={"replicas": 3}), "cpu", engine(), MISTRAL, where)
    argv, env = recipe.roles["decode"].command(8200, [5600])
    assert (recipe.transfer.connector, recipe.roles["decode"].replicas) == ("nixl", 3)
    assert "0.0.0.0" in argv
    assert not {"127.0.0.1", "lo"} & set(env.values())
    assert "VLLM_CPU_OMP_THREADS_BIND" not in env
    assert "VLLM_NIXL_SIDE_CHANNEL_HOST" in recipe.address_variables
