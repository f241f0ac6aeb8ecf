import re
import shlex
from dataclasses import replace

import pytest

from pdctl.engine.model import Version
from pdctl.errors import BadInputError
from pdctl.plan.planner import plan_roles
from pdctl.plan.render.documents import as_json, as_shell
from pdctl.plan.result import DiskCache
from pdctl.units import GIB, MIB
from tests.plan.builders import QWEN_8B, SITE, SMOL, cards, engine, flag, kv_config, machine, plan, topology

CACHE = {"disk": "50GiB", "path": "/data/kv"}


def extras(made):
    return [kv_config(each)["kv_connector_extra_config"] for each in made.instances]


def identity(*args, **settings):
    (found,) = {each["kv_identity"] for each in extras(plan(*args, **{"cache": CACHE, **settings}))}
    return found


def test_it_is_off_unless_it_has_a_size():
    made = plan(machine(), cache={"path": "/data/kv"})
    assert made.disk_cache is None and not any("disk_path" in each for each in extras(made))
    assert "cache.path has no effect" in made.warnings[0]
    assert flag(plan(machine(), unified={}).instances[0], "kv-transfer-config") is None


@pytest.mark.parametrize("roles", [{"decode": {"replicas": 2}}, {"unified": {"replicas": 2}}])
@pytest.mark.parametrize("model", [SMOL, replace(SMOL, sliding_window=512)])
def test_every_engine_and_a_scripts_proxy_get_it(roles, model):
    made = plan(machine(), model, cache=CACHE, **roles)
    assert made.disk_cache == DiskCache("/data/kv", 50 * GIB) and not made.warnings
    assert {(each["disk_path"], each["disk_bytes"], each["path"]) for each in extras(made)} == {
        ("/data/kv", 50 * GIB, made.transfer.kv_dir)
    }
    assert all(each.env["PYTHONPATH"] == SITE.connector_dir for each in made.instances)
    assert kv_config(made.instances[-1])["kv_role"] == "kv_consumer"
    assert as_json(made)["disk_cache"] == {"path": "/data/kv", "limit_bytes": 50 * GIB}
    script = as_shell(made, "python")
    assert "mkdir -p -m 700 /data/kv" in script
    assert {"--disk-cache=/data/kv", f"--disk-cache-size={50 * GIB}"} <= {*shlex.split(script, comments=True)}


def test_the_memory_plan_counts_the_writer():
    topologies = (topology(platform="cpu", unified={}, cache=cache) for cache in ({}, CACHE))
    without, made = (plan_roles(each, engine(), SMOL, SITE).roles["unified"] for each in topologies)
    assert 32 * MIB < made.memory_bytes - without.memory_bytes < 128 * MIB


def test_the_default_folder_is_the_deployments_own():
    made = plan(machine(), site=replace(SITE, disk_caches="/home/a/kv"), cache={"disk": "1GiB"})
    assert made.disk_cache.path == "/home/a/kv/t"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"transfer": {"connector": "nixl"}}, "needs the tmpfs connector"),
        ({"transfer": {"tmpfs": {"staging": "1GiB"}}}, "staging"),
        ({"model": replace(SMOL, has_chunked_attention=True)}, "chunked attention"),
        ({"model": replace(SMOL, has_chunked_attention=True), "unified": {}}, "chunked attention"),
        ({"model": replace(SMOL, name="s3://models/latest")}, "object store"),
        ({"decode": {"args": {"enable-prefix-caching": False}}}, "enable-prefix-caching"),
        ({"engine": {"args": {"prefix-caching-hash-algo": "xxhash"}}}, "xxhash"),
        ({"host": machine(devices=cards("cuda", 0)), "platform": "cuda", "unified": {}}, "host memory"),
    ],
)
def test_plan_says_why_not_and_changes_nothing_else(settings, reason):
    settings = {"host": machine(), **settings}
    made = plan(**settings, cache=CACHE)
    assert made.disk_cache is None and made.instances == plan(**settings).instances
    assert any(text.startswith("cache.disk has no effect") and reason in text for text in made.warnings)


def test_scales_that_each_start_calculates_rule_it_out():
    old, args = engine(version="0.27.1"), {"calculate-kv-scales": True}
    made = plan(machine(), using=old, unified={"args": args}, cache=CACHE)
    assert made.disk_cache is None and any("other scales" in text for text in made.warnings)


def test_a_tmpfs_is_refused():
    with pytest.raises(BadInputError, match="is on a tmpfs"):
        plan(machine(), cache={"disk": "1GiB", "path": "/dev/shm/kv"})


def test_a_size_too_small_for_a_prompt_is_refused_with_one_that_will_do():
    with pytest.raises(BadInputError, match="too small") as refusal:
        plan(machine(gib=256), QWEN_8B, cache={**CACHE, "disk": "500MiB"})
    made = plan(
        machine(gib=256), QWEN_8B, cache={**CACHE, "disk": re.search(r"\d+MiB", refusal.value.fix)[0]}
    )
    assert made.disk_cache and "cache.disk holds 4,096 tokens" in made.warnings[0]


def test_the_identity_outlasts_a_run_but_not_the_weights():
    usual = identity(machine())
    later = replace(SITE, busy_ports=frozenset({8100, 8200}), adapter_epoch="a reload's")
    assert identity(machine(gib=32, cores=4), site=later, cache={"disk": "9GiB", "path": "/other"}) == usual
    assert identity(machine(), replace(SMOL, version=Version("c" * 40))) != usual
    assert identity(machine(), engine={"args": {"dtype": "float32"}}) != usual


def test_hashes_get_a_fixed_seed_where_they_would_vary():
    def seeds(**settings):
        return {each.env.get("PYTHONHASHSEED") for each in plan(machine(), cache=CACHE, **settings).instances}

    assert seeds() == {None}
    assert seeds(using=engine(version="0.27.1")) == {"0"}
    assert seeds(site=replace(SITE, inherited_env={"PYTHONHASHSEED": "7"})) == {"0"}
