import re
from dataclasses import replace

import pytest

from pdctl.errors import BadInputError
from pdctl.host.machine import Filesystem
from pdctl.units import GIB, MIB
from tests.plan.builders import (
    LLAMA_1B,
    LLAMA_70B,
    MISTRAL,
    QWEN_8B,
    SMOL,
    cards,
    engine,
    flag,
    machine,
    plan,
)

AVX2 = frozenset({"avx2"})


def refusal(*args, **settings):
    with pytest.raises(BadInputError) as error:
        plan(*args, **settings)
    return error.value


@pytest.mark.parametrize(
    ("host", "dtype"),
    [
        (machine(), "bfloat16"),
        (machine(gib=128, flags=AVX2), "float32"),
        (machine(gib=48, flags=AVX2), "bfloat16"),
        (machine(gib=48, flags=frozenset({"asimd"}), arch="aarch64"), "float16"),
        (machine(gib=128, flags=frozenset({"bf16"}), arch="aarch64"), "bfloat16"),
    ],
)
def test_the_dtype_suits_the_cpu_and_the_memory(host, dtype):
    made = plan(host, MISTRAL)
    assert made.dtype == flag(made.instances[0], "dtype") == dtype


@pytest.mark.parametrize(
    "host", [machine(cores=2, gib=8, flags=AVX2), machine(2, 4, memory_limit_bytes=8 * GIB, flags=AVX2)]
)
def test_the_demo_fits_in_8_gib(host):
    made = plan(host)
    assert (len(made.instances), made.dtype, made.max_model_len) == (2, "float32", 8192)
    assert all(i.kv_cache_bytes <= 1.5 * GIB for i in made.instances)


@pytest.mark.parametrize(
    ("cores", "args", "tokens"),
    [(8, {}, 2 * 32768), (40, {}, 38 * 4096), (128, {}, 64 * 4096), (128, {"max-num-seqs": 20}, 20 * 4096)],
)
@pytest.mark.parametrize("parameters", [7 * 10**9, 47 * 10**9])
def test_the_default_cache_follows_contexts_and_requests_and_not_weights(cores, args, tokens, parameters):
    host, model = (
        machine(sockets=2, cores=cores, gib=256, shm=256 * GIB),
        replace(MISTRAL, parameters=parameters),
    )
    decode = plan(host, model, engine={"args": args}).instances[1]
    assert decode.kv_cache_bytes == tokens * MISTRAL.kv_bytes_per_token(2) + 64 * MIB


def test_an_unset_context_is_capped_to_the_smaller_cache():
    made = plan(machine(), LLAMA_1B, decode={"kv_cache": "1GiB"})
    assert made.max_model_len == GIB // (16 * 2 * 8 * 64 * 2) - 128
    assert {flag(i, "max-model-len") for i in made.instances} == {str(made.max_model_len)}


def test_the_context_that_a_refusal_offers_fits():
    host = machine(gib=13)
    error = refusal(host, LLAMA_1B, engine={"args": {"max-model-len": "128K"}})
    assert re.match(r"NUMA node 0 is [\d.]+ GiB short: it has 13 GiB", error.message)
    offered = int(re.search(r"max-model-len: (\d+)", error.fix)[1])
    assert plan(host, LLAMA_1B, engine={"args": {"max-model-len": offered}}).max_model_len == offered
    refusal(host, LLAMA_1B, engine={"args": {"max-model-len": offered + 256}})


def test_the_cache_that_a_refusal_offers_fits():
    error = refusal(machine(), MISTRAL, prefill={"kv_cache": "30GiB"}, decode={"kv_cache": "30GiB"})
    role = {"kv_cache": re.search(r"kv_cache: (\w+)", error.fix)[1]}
    assert plan(machine(), MISTRAL, prefill=role, decode=role).instances[0].kv_cache_bytes > 10 * GIB


def test_weights_that_do_not_fit_name_the_limit_and_a_size_that_would():
    error = refusal(machine(gib=256, memory_limit_bytes=16 * GIB), MISTRAL)
    assert error.message.startswith("this cgroup is")
    assert "27 GiB of bfloat16 weights" in error.message
    assert re.search(r"up to 2\.\d billion parameters", error.fix)


@pytest.mark.parametrize("host", [machine(sockets=2, gib=128), machine(devices=cards("cuda", 0, 0, gib=80))])
def test_a_model_that_fits_only_once_is_pointed_to_a_unified_role(host):
    fix = refusal(host, LLAMA_70B).fix
    assert "`unified:`" in fix and "tensor_parallel" not in fix
    assert plan(host, LLAMA_70B, unified={}).instances[0].tensor_parallel == 2


def test_a_model_too_large_for_a_socket_is_spread_over_two():
    made = plan(machine(sockets=4, gib=100), LLAMA_70B)
    assert [i.memory_nodes for i in made.instances] == [(0, 1), (2, 3)]


def test_a_small_dev_shm_gives_the_size_and_the_fix():
    error = refusal(machine(shm=64 * MIB))
    assert re.match(r"/dev/shm is .* short: it has 64 MiB", error.message)
    assert "--shm-size=1g" in error.fix
    assert "remount,size=1G /dev/shm" in error.fix
    assert plan(machine(shm=GIB)).max_model_len == 8192
    assert plan(machine(shm=300 * MIB)).mounts[0].size_bytes <= 300 * MIB


def test_the_pool_leaves_room_in_dev_shm_for_a_workers_queue():
    made = plan(machine(gib=256, shm=8 * GIB), QWEN_8B)
    assert 7 * GIB < made.mounts[0].size_bytes <= 8 * GIB - (240 + 2 * 32) * MIB
    assert not made.warnings


def test_the_pool_leaves_room_for_the_collectives_of_tensor_parallelism():
    role = {"tensor_parallel": 2}
    made = plan(machine(4, cores=64, gib=256, shm=8 * GIB), QWEN_8B, prefill=role, decode=role)
    threads = sum(len(team) for instance in made.instances for team in instance.rank_cpus)
    assert 6 * GIB < made.mounts[0].size_bytes <= 8 * GIB - (240 + 4 * threads) * MIB


@pytest.mark.parametrize(
    "settings",
    [
        {"unified": {}},
        {"transfer": {"connector": "nixl"}},
        {"transfer": {"tmpfs": {"path": "/mnt/kv"}}},
        {"prefill": {"kv_cache": "100MiB"}, "engine": {"args": {"max-model-len": 2048}}},
    ],
)
def test_vllms_queues_need_dev_shm_whatever_carries_the_kv(settings):
    (warning,) = plan(machine(shm=260 * MIB), **settings).warnings
    assert "message queue" in warning and "remount,size=1G /dev/shm" in warning
    assert not plan(machine(shm=GIB), **settings).warnings


def test_dockers_dev_shm_is_refused_only_where_vllm_is_sure_to_refuse_it():
    host, settings = machine(shm=64 * MIB), {"transfer": {"connector": "nixl"}, "decode": {"replicas": 3}}
    assert "--shm-size=1g" in refusal(host, **settings).fix
    assert "message queues" in plan(host, using=engine(version="0.27.1"), **settings).warnings[0]


def test_an_engine_on_one_device_has_no_queues():
    assert not plan(machine(shm=16 * MIB, devices=cards("cuda", 0, 0))).warnings


def test_caches_under_a_memory_limit_leave_room_for_the_checkpoints_page_cache():
    weights, limit = 2 * QWEN_8B.parameters, 64 * GIB
    made = plan(machine(gib=256, shm=64 * GIB, memory_limit_bytes=limit), QWEN_8B)
    assert 3 * weights + sum(i.kv_cache_bytes for i in made.instances) < limit - 4 * GIB
    assert "page cache" not in str(made.warnings)


def test_a_limit_with_no_room_for_the_page_cache_is_only_a_warning():
    made = plan(machine(gib=256, memory_limit_bytes=48 * GIB), QWEN_8B)
    assert "page cache" in made.warnings[0] and made.max_model_len > 16384


def test_a_named_path_is_used_if_it_is_a_tmpfs_and_mounted_if_not():
    transfer = {"tmpfs": {"path": "/mnt/kv-cache"}}
    made = plan(machine(), prefill={"replicas": 2}, transfer=transfer)
    (mount,) = made.mounts
    assert (mount.path, mount.exists) == ("/mnt/kv-cache", False)
    assert mount.size_bytes > 2 * made.instances[0].kv_cache_bytes
    assert made.transfer.kv_dir == "/mnt/kv-cache/pdctl-1000-t"
    mounted = machine(filesystems=(Filesystem("/mnt/kv-cache", "tmpfs", GIB, GIB),))
    assert plan(mounted, transfer=transfer).mounts[0].exists


def test_a_cache_or_a_model_too_small_for_the_context_is_refused():
    assert "holds 0 tokens" in refusal(machine(), decode={"kv_cache": "1MiB"}).message
    assert "8,192 positions" in refusal(machine(), engine={"args": {"max-model-len": 9000}}).message


def test_a_guessed_model_is_never_refused_for_its_size():
    made = plan(machine(gib=8), replace(SMOL, parameters=7 * 10**9, assumed=True))
    assert any("guess" in text for text in made.assumptions)
    assert "short" in made.warnings[0]


@pytest.mark.parametrize(("gib", "is_short"), [(48, False), (8, True)])
def test_a_guessed_model_falls_back_to_16_bits_as_a_known_one_does(gib, is_short):
    made = plan(machine(gib=gib, flags=AVX2), replace(MISTRAL, assumed=True))
    assert (made.dtype, bool(made.warnings)) == ("bfloat16", is_short)
