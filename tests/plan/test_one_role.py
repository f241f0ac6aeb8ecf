import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from pdctl.errors import BadInputError
from pdctl.host.network import interface_of, read_address
from pdctl.plan.command.canary import flags_of_one_role
from pdctl.plan.inputs.one_role import on_own_host
from pdctl.plan.render.documents import as_shell
from tests.plan.builders import SITE, SMOL, cards, engine, flag, kv_config, machine, plan

AGREED = {"args": {"dtype": "bfloat16", "max-model-len": 2048}}


def plan_role(role, host=None, address="10.0.0.1", **settings):
    site = on_own_host(SITE, role, address, "eth0")
    return plan(host or machine(sockets=2), site=site, **{"engine": AGREED, **settings})


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_role_gets_the_whole_host_and_listens_on_its_address(role):
    made = plan_role(role)
    assert [(each.role, each.memory_nodes) for each in made.instances] == [(role, (0,)), (role, (1,))]
    for each in made.instances:
        assert flag(each, "host") == each.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] == "10.0.0.1"
        assert kv_config(each)["kv_connector"] == "NixlConnector"


def test_the_hosts_flags_add_up_to_a_proxys():
    settings = {"decode": {"tensor_parallel": 2}, "prefill": {"args": {"max-num-batched-tokens": 1024}}}
    model = {"model": replace(SMOL, attention_heads=8, kv_heads=4)}
    prefill = plan_role("prefill", machine(), **model, **settings)
    decode = plan_role("decode", address="fd00::2", **model, **settings)
    assert " ".join(flags_of_one_role(prefill) + flags_of_one_role(decode)) == (
        "--prefill http://10.0.0.1:8100 --prove --prove-dtype=bfloat16 --prove-step-tokens=1024 "
        "--lease-seconds=120 --connector=nixl --decode http://[fd00::2]:8200 --prove-ranks=2"
    )


@pytest.mark.parametrize("kind", ["cuda", "xpu", "ascend"])
def test_hosts_of_different_sizes_agree_on_what_they_must(kind):
    prefill, decode = (
        plan_role(role, machine(devices=cards(kind, *[0] * count)), using=engine(kind)).instances
        for role, count in (("prefill", 1), ("decode", 4))
    )
    assert (len(prefill), len(decode)) == (1, 4)
    for name in ("dtype", "max-model-len", "block-size", "served-model-name", "tensor-parallel-size"):
        assert flag(prefill[0], name) == flag(decode[0], name)
    extra = "kv_connector_extra_config"
    assert kv_config(prefill[0])[extra] == kv_config(decode[0])[extra]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"engine": {}}, "`dtype` and `max-model-len`"),
        ({"unified": {}}, "no decode role"),
        ({"transfer": {"connector": "tmpfs"}}, "don't share a host's memory"),
    ],
)
def test_what_two_hosts_cannot_do_is_refused(settings, words):
    with pytest.raises(BadInputError, match=words):
        plan_role("decode", **settings)


@pytest.mark.parametrize("text", ["0.0.0.0", "::", "node-1", "10.0.0.1:8100", "fe80::1%eth0", ""])
def test_an_address_must_stand_for_one_host(text):
    with pytest.raises(BadInputError, match="not one host's IP address"):
        read_address(text)


def test_an_address_must_be_this_hosts():
    assert interface_of("127.0.0.1") == "lo"
    with pytest.raises(BadInputError, match="not an address of this host"):
        interface_of("203.0.113.77")


@pytest.mark.slow
def test_the_script_ends_with_its_first_engine_and_each_has_its_own_variables(home, tmp_path):
    made = plan_role("decode")
    commands = ['read -r _ < "$0"; exit 1', 'echo "$PDCTL_POLL_CPUS" | tee "$0"; read -r _ < "$0.never"']
    for name in ("pipe", "pipe.never"):
        subprocess.run(["mkfifo", tmp_path / name], check=True)
    instances = [
        replace(each, launcher=("sh", "-c", command, str(tmp_path / "pipe")))
        for each, command in zip(made.instances, commands, strict=True)
    ]
    script = as_shell(replace(made, instances=tuple(instances)), sys.executable)
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == f"{made.instances[1].rank_poll_cpus[0]}\n"
        assert process.wait(60) != 0
        (tmp_path / "pipe.never").write_text("\n")
    assert (home / "cache/nixl-plugin/pdctl_nixl_plugin.py").exists()


@pytest.mark.slow
@pytest.mark.parametrize("key", ["", "hush"])
def test_the_script_guards_its_engine_if_the_shell_has_a_key(home, key):
    made = plan_role("decode", machine(devices=cards("cuda", 0)), using=engine("cuda"))
    recorder = replace(
        made.instances[0], launcher=("sh", "-c", 'echo "${PYTHONPATH##*:}"; echo "$*"', "vllm")
    )
    script = as_shell(replace(made, instances=(recorder,)), sys.executable)
    env = {**os.environ, "PDCTL_ENGINE_KEY": key}
    done = subprocess.run(["sh", "-c", script], env=env, capture_output=True, text=True, check=True)
    folder, words = done.stdout.splitlines()
    assert words.endswith("--middleware pdctl_connector.guard.RequireKey") == bool(key)
    assert Path(folder, "pdctl_connector/guard.py").exists() == bool(key)
    assert "hush" not in words
