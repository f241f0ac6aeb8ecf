"""The defaults, the connector and the refusals that each kind of model gets."""

import json
from dataclasses import replace

import pytest

from pdctl.errors import BadInputError
from pdctl.plan.planner import plan_roles
from pdctl.units import GIB, MIB
from tests.plan.builders import QWEN_8B, SITE, SMOL, cards, engine, flag, kv_config, machine, plan, topology
from tests.plan.families import (
    EMBEDDER,
    GPT_OSS,
    LATENT,
    MAMBA2,
    QWEN3_5_9B,
    RERANKER,
    SHORT_CONV,
    WINDOW,
    family,
)

HOST = machine(gib=256, shm=128 * GIB)
GPUS, ARCS = machine(devices=cards("cuda", 0, 0)), machine(devices=cards("xpu", 0, 0))
TMPFS, NIXL = {"connector": "tmpfs"}, {"connector": "nixl"}
LAYOUT = "VLLM_SSM_CONV_STATE_LAYOUT"
NIXL_KINDS = [WINDOW, GPT_OSS, LATENT, MAMBA2, QWEN3_5_9B]


def by_name(model):
    return model.name


def reason(made, subject):
    return next(choice.reason for choice in made.choices if choice.subject == subject)


def refusal(*args, **settings):
    with pytest.raises(BadInputError) as error:
        plan(*args, **settings)
    return error.value


def staging(made):
    (size,) = {kv_config(i)["kv_connector_extra_config"].get("staging_bytes") for i in made.instances}
    return size


@pytest.mark.parametrize("model", [*NIXL_KINDS, SHORT_CONV], ids=by_name)
def test_on_cpus_every_kind_takes_tmpfs_and_only_attention_is_shared(model):
    made = plan(replace(HOST, flags=frozenset({"amx_tile", "amx_bf16"})), model)
    assert made.transfer.connector == "tmpfs"
    assert [i.has_pool for i in made.instances] == [True, not model.has_state_layers]


@pytest.mark.parametrize("model", NIXL_KINDS, ids=by_name)
@pytest.mark.parametrize(
    ("host", "settings", "why"),
    [
        (HOST, {"transfer": {"ucx_tls": "tcp"}}, "sets transfer.ucx_tls"),
        (HOST, {"transfer": {"tmpfs": {"path": "/mnt/kv"}}}, "only root can mount"),
        (machine(gib=256, shm=GIB // 3), {}, "/dev/shm is"),
        (machine(gib=256, shm=GIB), {}, "/dev/shm is"),
        (machine(gib=256, shm=8 * GIB), {"prefill": {"kv_cache": "20GiB"}}, "/dev/shm is"),
    ],
)
def test_auto_keeps_nixl_where_it_served(model, host, settings, why):
    made = plan(host, model, **settings)
    assert (made.transfer.connector, made.max_model_len) == ("nixl", 131072)
    assert why in made.transfer.reason


@pytest.mark.parametrize(("shm", "name"), [("1GiB", "nixl"), ("64GiB", "tmpfs"), (None, "tmpfs")])
def test_auto_keeps_nixl_in_a_pod_whose_shm_is_too_small(shm, name):
    given = topology(GPT_OSS, kubernetes={"shm": shm})
    assert plan_roles(given, engine(), GPT_OSS, SITE).connector.name == name


def test_latent_attention_without_amx_has_small_blocks_and_no_prefix_cache_to_share():
    made = plan(HOST, LATENT)
    assert (made.block_size, made.instances[1].has_pool) == (16, False)


@pytest.mark.parametrize(
    ("own", "kept"),
    [
        ({}, {"custom_ops": []}),
        ({"compilation-config": '{"mode": 0}'}, {"mode": 0, "custom_ops": []}),
        ({"compilation-config": {"custom_ops": ["all", "+rotary_embedding"]}}, {"custom_ops": ["all"]}),
        ({"compilation-config.custom_ops+": "+rms_norm"}, {"custom_ops": ["+rms_norm"]}),
    ],
)
def test_latent_attention_on_cpus_does_without_the_rotary_kernel(own, kept):
    for instance in plan(HOST, LATENT, engine={"args": own}).instances:
        assert sum(word.startswith("--compilation-config") for word in instance.argv) == 1
        config = json.loads(flag(instance, "compilation-config"))
        assert config["custom_ops"].pop() == "-rotary_embedding" and config == kept
    assert flag(plan(GPUS, LATENT).instances[0], "compilation-config") is None


def test_root_mounts_the_path_that_it_names():
    made = plan(HOST, GPT_OSS, site=replace(SITE, user_id=0), transfer={"tmpfs": {"path": "/mnt/kv"}})
    assert made.transfer.connector == "tmpfs"


def test_a_small_tmpfs_is_kept_where_nixl_cannot_serve():
    host = machine(gib=256, shm=GIB)
    assert plan(host, SHORT_CONV).transfer.connector == "tmpfs"
    assert plan(host, GPT_OSS, using=engine(packages={"torch": "2"})).transfer.connector == "tmpfs"


def test_cache_groups_need_a_recent_vllm_and_latent_attention_does_not():
    old = engine(version="0.27.1")
    assert [plan(HOST, model, using=old).transfer.connector for model in (GPT_OSS, LATENT)] == [
        "nixl",
        "tmpfs",
    ]


def test_what_nixl_cannot_carry_is_refused_with_what_can():
    error = refusal(GPUS, SHORT_CONV)
    assert error.message == "NIXL can't carry the state of short convolution layers"
    assert error.fix == "Use `connector: tmpfs`, or use a `unified:` role."
    assert "`connector: auto`" in refusal(HOST, SHORT_CONV, transfer=NIXL).fix


def test_mamba2_runs_without_a_prefix_cache_on_cpus():
    made = plan(HOST, MAMBA2)
    assert all("--no-enable-prefix-caching" in i.argv for i in made.instances)
    assert "crashes" in reason(made, "enable-prefix-caching")
    assert "--no-enable-prefix-caching" not in plan(GPUS, MAMBA2).instances[0].argv
    told = plan(HOST, MAMBA2, engine={"args": {"enable-prefix-caching": True}})
    assert told.instances == made.instances and "crashes" in told.warnings[0]


@pytest.mark.parametrize(("arch", "flags"), [("x86_64", {"avx2"}), ("aarch64", {"asimd"})])
def test_gated_delta_nets_get_bfloat16_on_every_cpu(arch, flags):
    host = replace(HOST, arch=arch, flags=frozenset(flags))
    made = plan(host, QWEN3_5_9B)
    assert made.dtype == "bfloat16" and "gated delta nets" in reason(made, "dtype")
    assert "`dtype: bfloat16`" in refusal(host, QWEN3_5_9B, engine={"args": {"dtype": "float32"}}).fix


@pytest.mark.parametrize("host", [HOST, GPUS, ARCS])
def test_nixl_gets_the_state_layout_that_it_asserts(host):
    assert [i.env[LAYOUT] for i in plan(host, MAMBA2, transfer=NIXL).instances] == ["DS", "DS"]
    assert LAYOUT not in plan(host, MAMBA2, transfer=TMPFS).instances[0].env
    assert LAYOUT in refusal(host, MAMBA2, transfer=NIXL, engine={"env": {LAYOUT: "SD"}}).message


def test_state_between_unequal_sizes_is_only_warned_of():
    made = plan(HOST, MAMBA2, prefill={"tensor_parallel": 1}, decode={"tensor_parallel": 2})
    assert "unequal tensor-parallel sizes" in made.warnings[0]


def test_with_cuda_graphs_no_more_sequences_run_than_there_are_states():
    role = {
        "kv_cache": "1GiB"
    }  # 62 blocks of 16.5 MiB, and a request takes one for attention and six for state
    made = plan(GPUS, QWEN3_5_9B, prefill=role, decode=role)
    assert [flag(i, "max-num-seqs") for i in made.instances] == ["8", "8"]
    told = plan(GPUS, QWEN3_5_9B, decode={**role, "args": {"max-num-seqs": 256}})
    assert flag(told.instances[1], "max-num-seqs") == "256" and "may not start" in str(told.warnings)


@pytest.mark.parametrize("model", [EMBEDDER, RERANKER], ids=by_name)
@pytest.mark.parametrize("host", [HOST, GPUS])
def test_an_encoder_plans_as_a_unified_role_with_no_cache_to_speak_of(host, model):
    made = plan(host, model, unified={})
    assert (made.is_pooling, made.max_model_len, made.warnings) == (True, 512, ())
    assert {(i.kv_cache_bytes, flag(i, "max-model-len")) for i in made.instances} == {(64 * MIB, None)}
    assert refusal(host, model).fix == "Use a `unified:` role."


@pytest.mark.parametrize(
    ("model", "args", "is_pooling"),
    [
        (SMOL, {}, False),
        (SMOL, {"runner": "pooling"}, True),
        (SMOL, {"convert": "embed"}, True),
        (replace(SMOL, is_pooling=True), {"runner": "generate"}, False),
        (family("ChatGLMModel"), {}, False),
    ],
)
def test_flags_decide_whether_a_model_pools(model, args, is_pooling):
    assert plan(HOST, model, unified={"args": args}).is_pooling == is_pooling


def test_an_encoder_decoder_cannot_be_split():
    assert "`unified:`" in refusal(HOST, replace(SMOL, is_encoder_decoder=True), transfer=NIXL).fix


def test_a_dropped_architecture_is_refused_unless_other_code_may_run_it():
    model = family("MllamaForConditionalGeneration", cross_attention_layers=[3, 8])
    assert "after 0.10.2" in refusal(HOST, model).message
    assert "after 0.10.2" in plan(HOST, model, unified={"env": {"VLLM_PLUGINS": "own"}}).warnings[0]


def test_on_devices_tmpfs_is_mentioned_and_not_taken():
    made = plan(ARCS, QWEN_8B)
    assert made.transfer.connector == "nixl"
    assert "prompts in flight" in reason(made, "another transfer")


@pytest.mark.parametrize("host", [GPUS, ARCS])
def test_on_devices_the_tmpfs_holds_only_the_prompts_in_flight(host):
    made = plan(host, SMOL, transfer=TMPFS)
    prefill, decode = made.instances
    assert 8 * 4096 <= staging(made) / SMOL.kv_bytes_per_token(2) < 9 * 4096
    assert made.mounts[0].size_bytes == staging(made) + 16 * MIB < prefill.kv_cache_bytes / 10
    assert (decode.has_pool, flag(prefill, "scheduler-cls"), flag(prefill, "max-num-seqs")) == (
        False,
        None,
        None,
    )
    assert "no model has been served" in made.warnings[0]


def test_a_small_tmpfs_shortens_the_context_to_what_can_be_staged():
    host = replace(machine(shm=2 * GIB), devices=ARCS.devices)
    made = plan(host, QWEN_8B, transfer=TMPFS)
    assert made.max_model_len * QWEN_8B.kv_bytes_per_token(2) < staging(made) < 2 * GIB
    assert "the staging file holds no more" in reason(made, "max-model-len")
    assert (
        "--shm-size" in refusal(host, QWEN_8B, transfer=TMPFS, engine={"args": {"max-model-len": 20000}}).fix
    )


def test_a_size_forces_staging_on_cpus():
    made = plan(HOST, SMOL, transfer={"tmpfs": {"staging": "256MiB"}})
    assert (staging(made), made.mounts[0].size_bytes, made.max_model_len) == (256 * MIB, 272 * MIB, 8192)
    assert staging(plan(HOST, SMOL)) is None


@pytest.mark.parametrize(
    ("version", "connector", "is_off"),
    [("0.32.0", "tmpfs", False), ("0.36.0", "tmpfs", True), ("0.36.0", "nixl", False)],
)
def test_states_on_the_tmpfs_have_no_prefix_cache_under_the_v2_runner(version, connector, is_off):
    made = plan(HOST, QWEN3_5_9B, using=engine(version=version), transfer={"connector": connector})
    assert {"--no-enable-prefix-caching" in each.argv for each in made.instances} == {is_off}


def test_media_that_only_the_rust_front_end_reads_is_refused():
    glm = replace(GPT_OSS, architecture="Glm5NextForConditionalGeneration")
    with pytest.raises(BadInputError, match="Rust front end") as error:
        plan(HOST, glm, using=engine(version="0.36.0"))
    assert "language-model-only" in error.value.fix


@pytest.mark.parametrize(
    ("version", "keys", "is_off"), [("0.32.0", "k", True), ("0.36.0", "k", False), ("0.32.0", None, False)]
)
def test_keys_share_no_embedding_cache_where_a_route_takes_no_salt(version, keys, is_off):
    model = replace(SMOL, is_pooling=True)
    made = plan(HOST, model, using=engine(version=version), unified={}, proxy={"api_key_file": keys})
    assert ("--no-enable-prefix-caching" in made.instances[0].argv) == is_off


@pytest.mark.parametrize(("keys", "is_off"), [("sk-1\nsk-2\n", True), ("sk-1\n", False)])
def test_several_keys_in_the_environment_share_no_embedding_cache_either(keys, is_off):
    model, site = replace(SMOL, is_pooling=True), replace(SITE, inherited_env={"PDCTL_API_KEY": keys})
    made = plan(HOST, model, using=engine(version="0.32.0"), site=site, unified={})
    assert ("--no-enable-prefix-caching" in made.instances[0].argv) == is_off


def test_a_pod_may_have_keys_that_the_export_does_not_see():
    model = replace(SMOL, is_pooling=True)
    config = plan_roles(topology(model, unified={}), engine(version="0.32.0"), model, SITE, "x86_64")
    assert config.roles["unified"].settings.get("enable-prefix-caching") is False
