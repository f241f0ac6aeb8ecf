import re

import pytest

from pdctl.host.machine import Filesystem
from pdctl.units import GIB, MIB
from tests.plan.builders import QWEN_8B, kv_config, machine, plan

CACHES = {"prefill": {"kv_cache": "1GiB"}, "decode": {"kv_cache": "2GiB", "replicas": 2}}
POOLS = 5 * GIB + 3 * 16 * MIB
QUEUES = (241 + 3 * 32) * MIB


def sharing(made):
    names = [i.name for i in made.instances if kv_config(i)["kv_connector_extra_config"].get("share_cache")]
    assert names == [i.name for i in made.instances if i.has_pool and i.role == "decode"]
    return names


def explanation(made):
    return next(choice.reason for choice in made.choices if choice.subject == "decode's prefix cache")


def test_decode_shares_its_cache_only_if_vllms_queues_keep_their_room():
    roomy, tight = (plan(machine(shm=POOLS + QUEUES - less), **CACHES) for less in (0, MIB))
    assert (sharing(roomy), roomy.mounts[0].size_bytes) == (["decode-0", "decode-1"], POOLS)
    assert (sharing(tight), tight.mounts[0].size_bytes) == ([], GIB + 16 * MIB)
    assert "computes earlier answers again, since /dev/shm is 1 MiB short" in explanation(tight)
    assert roomy.transfer == tight.transfer and not tight.warnings


@pytest.mark.parametrize("gib", [4, 16, 80])
def test_no_cache_or_context_shrinks_for_it(gib):
    host = machine(gib=256, shm=gib * GIB)
    usual = plan(host, QWEN_8B)
    private = plan(host, QWEN_8B, decode={"args": {"enable-prefix-caching": False}})
    assert [i.kv_cache_bytes for i in usual.instances] == [i.kv_cache_bytes for i in private.instances]
    assert usual.max_model_len == private.max_model_len
    assert (bool(sharing(usual)), sharing(private)) == (gib == 80, [])


@pytest.mark.parametrize("free", [4, 16])
@pytest.mark.parametrize("decode", [{}, {"kv_cache": "8GiB"}])
def test_the_advised_size_is_enough_beside_other_files(free, decode):
    def with_size(gib):
        shm = Filesystem("/dev/shm", "tmpfs", gib * GIB, (gib - 10) * GIB)
        return plan(machine(gib=256, filesystems=(shm,)), QWEN_8B, decode={**decode, "replicas": 2})

    advised = int(re.search(r"remount,size=(\d+)G", explanation(with_size(free + 10)))[1])
    assert sharing(with_size(advised)) and not sharing(with_size(advised - 1))


def test_pdctls_own_mount_is_sized_for_decode_too():
    made = plan(machine(shm=GIB), transfer={"tmpfs": {"path": "/mnt/kv"}}, **CACHES)
    assert len(sharing(made)) == 2 and made.mounts[0].size_bytes == 2 * POOLS


def test_a_dev_shm_of_unknown_size_is_not_relied_on():
    assert not sharing(plan(machine(filesystems=())))
