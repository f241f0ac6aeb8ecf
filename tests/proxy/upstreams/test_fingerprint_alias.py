"""What a proxy that runs alone makes of the served names in scripts and pods."""

import json
import shlex
import shutil
from dataclasses import replace
from itertools import takewhile

import pytest

from pdctl.engine.hub import read_model
from pdctl.engine.model import Version
from pdctl.plan.render.documents import as_shell
from tests.engine.stand_ins import write_files
from tests.engine.test_model_config import LLAMA_8B
from tests.export.manifests import LAYOUTS, export
from tests.plan.builders import SMOL, machine, plan
from tests.plan.test_one_role import AGREED, plan_role
from tests.proxy.rig import rig

HOST = machine()
ROPE = {"hf-overrides": {"rope_theta": 500000}}


def served_names(words):
    return list(takewhile(lambda word: word[:2] != "--", words[words.index("--served-model-name") + 1 :]))


def in_script(made):
    return served_names(shlex.split(as_shell(made, "python").replace("\\\n", ""), comments=True))


def on_host(role, version, host=HOST, **args):
    model = replace(SMOL, version=version)
    return in_script(plan_role(role, host, model=model, engine={"args": AGREED["args"] | args}))


async def pairs(prefill, decode):
    engines = {"prefill-0": {"aliases": prefill[1:]}, "decode-0": {"aliases": decode[1:]}}
    async with rig(alone=True, engines=engines) as proxy:
        await proxy.answer(model="mock")
        assert "pdctl-fingerprint" not in (await proxy.get("/v1/models"))[1]
        return bool(await proxy.metric("pdctl_handovers_total"))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("change", ["revision=v2", "hf-overrides={rope_theta: 500000}"])
async def test_pods_pair_only_within_one_export(layout, change):
    def names(*changes):
        containers = export("one-socket", layout, *changes).containers
        return [served_names(each["args"]) for name, each in containers.items() if name != "proxy"]

    old, new = names(), names(f"engine.args.{change}")
    assert await pairs(new[0], new[-1])
    assert not await pairs(old[0], new[-1])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Version("a" * 40), Version("a" * 40)),
        (Version("a" * 40), Version()),
        (Version(local_stamp="1"), Version(local_stamp="2")),
    ],
)
async def test_two_hosts_pair_whatever_their_cpus_folders_and_file_times(ours, theirs):
    other = replace(machine(sockets=2), flags=HOST.flags | {"amx_tile", "amx_bf16"})
    prefill = on_host("prefill", ours, **ROPE, tokenizer="/data/words")
    assert await pairs(prefill, on_host("decode", theirs, other, **ROPE, tokenizer="/mnt/words"))


async def test_folders_of_one_name_pair_only_if_they_hold_the_same_weights(tmp_path):
    files = {"config.json": json.dumps(LLAMA_8B), "pytorch_model.bin": bytes(2**21)}
    first = write_files(tmp_path / "a/chat", files)
    copy = shutil.copytree(first, tmp_path / "b/chat", copy_function=shutil.copyfile)
    tuned = write_files(tmp_path / "c/chat", files | {"pytorch_model.bin": bytes(2**20) + b"1" * 2**20})
    prefill = on_host("prefill", read_model(str(first)).version)
    assert await pairs(prefill, on_host("decode", read_model(str(copy)).version))
    assert not await pairs(prefill, on_host("decode", read_model(str(tuned)).version))
    assert await pairs(prefill, on_host("decode", Version("a" * 40)))


async def test_a_host_with_a_commit_pairs_with_one_that_has_a_copy_of_it():
    prefill = on_host("prefill", Version("a" * 40), revision="a" * 40)
    assert await pairs(prefill, on_host("decode", Version(local_stamp="1")))


@pytest.mark.parametrize(
    ("commit", "args"), [("b", {}), ("a", ROPE), ("a", {"dtype": "float32"}), ("a", {"revision": "v2"})]
)
async def test_two_hosts_with_another_commit_or_override_do_not(commit, args):
    prefill = on_host("prefill", Version("a" * 40))
    assert not await pairs(prefill, on_host("decode", Version(commit * 40), **args))


async def test_the_users_own_names_come_first_and_their_fingerprint_counts_too():
    old, new = (
        in_script(plan(HOST, engine={"args": {"served-model-name": ["chat", f"pdctl-fingerprint-{own}"]}}))
        for own in ("v1", "v2")
    )
    assert old[:2] == ["chat", "pdctl-fingerprint-v1"] and len(old) == 3
    assert not await pairs(old, new)
