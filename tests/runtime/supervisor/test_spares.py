"""Engines that start from spares. With GNU's OpenMP, workers are spawned early and the rest is forked."""

import os
import signal
import socket
import sysconfig
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from pdctl.connector.spare_tree import Process
from pdctl.runtime import client, inputs
from pdctl.topology.load import load_topology
from tests.deployment import is_gone, wait_for
from tests.standin.environment import make_engine

pytestmark = pytest.mark.slow
SPARES = {"supervisor": {"spare": True}}
LONE = {**SPARES, "prefill": None, "decode": None, "unified": {}}


def keeper_of(deployment, name):
    keeper = deployment.process(name).parent()
    assert "pdctl_connector.spare" in keeper.cmdline()
    return keeper


def kill_and_heal(deployment, name):
    restarts = deployment.instance(name)["restarts"]
    deployment.process(name).kill()
    deployment.wait_for_restart(name, restarts + 1)


def log_of(deployment, name):
    return (deployment.home / "state/deployments" / deployment.name / f"logs/{name}.log").read_text()


def test_one_spare_serves_healing_restarts_and_new_flags_but_no_new_environment(deploy, faults):
    (faults / "import").write_text("print('a warning of the imports')")
    pair = deploy(SPARES).up()
    answer, keeper = pair.text("hello"), keeper_of(pair, "decode-0")
    tree = [pair.process("decode-0"), *pair.process("decode-0").children(recursive=True)]
    assert [each.name() for each in tree[1:]] == ["VLLM::EngineCore", "VLLM::Worker"]
    assert {os.getsid(each.pid) for each in tree} == {tree[0].pid}, "`top` relies on it"

    kill_and_heal(pair, "decode-0")
    assert "the API server was killed by SIGKILL" in pair.instance("decode-0")["last_error"]
    assert all(map(is_gone, tree))
    assert pair.pdctl("restart", "decode-0", "--name", pair.name).returncode == 0
    pair.change({"decode": {"args": {"max-num-seqs": 7}}})
    assert pair.pdctl("reload", pair.name).returncode == 0
    assert keeper_of(pair, "decode-0") == keeper
    assert pair.instance("decode-0")["restarts"] == 3
    log = log_of(pair, "decode-0")
    assert log.count("a warning of the imports") >= 4 and "without its spare" not in log

    pair.change({"decode": {"env": {"NOTE": "new"}}})
    assert pair.pdctl("reload", pair.name).returncode == 0
    assert pair.process("decode-0", "Worker").environ()["NOTE"] == "new"
    wait_for(lambda: is_gone(keeper))
    assert pair.text("hello") == answer
    pair.assert_pinned()
    assert not [each for each in pair.status()["warnings"] if "spare" in each or "thread" in each]


def test_spawned_processes_serve_as_on_accelerators_and_restarts_leak_nothing(deploy, monkeypatch):
    plan = inputs.Inputs.plan

    def without_forks(self):
        keeper = (made := plan(self)).spares["unified-0"]
        core = replace(keeper.children[0].children[0], imports=keeper.imports)
        server = Process(keeper.imports, children=[core])
        return replace(made, spares={"unified-0": Process(env=keeper.env, children=[server])})

    monkeypatch.setattr(inputs.Inputs, "plan", without_forks)
    lone = deploy(LONE)
    monkeypatch.setenv("PDCTL_HOME", str(lone.home))
    with client.deployed(load_topology(str(lone.file))) as status:
        answer, keeper = lone.text("hello"), keeper_of(lone, "unified-0")

        def held():
            lines = psutil.Process(status.pid).net_connections("unix")
            sockets = [each for each in lines if each.type == socket.SOCK_SEQPACKET]
            return keeper.num_fds(), len(sockets), len(keeper.children(recursive=True))

        for _ in range(3):
            client.ask(client.find(lone.name), "restart", instance=None, drain_timeout=None)
        server = lone.process("unified-0")
        assert server.parent() == keeper and os.getsid(lone.process("unified-0", "Worker").pid) == server.pid
        assert lone.text("hello") == answer and " spare" not in log_of(lone, "unified-0")
        # The keeper's reserved numbers and three lines; the other ends of two; an engine and its spare.
        wait_for(lambda: held() == (256 + 3, 2, 3 + 3))


def test_turning_spares_off_ends_the_waiting_processes(deploy):
    lone = deploy(LONE).up()
    server = lone.process("unified-0")
    (waiting,) = set(keeper_of(lone, "unified-0").children()) - {server}
    tree = [waiting, *waiting.children(recursive=True)]
    lone.change({"supervisor": {"spare": False}})
    assert lone.pdctl("reload", lone.name).returncode == 0
    wait_for(lambda: all(map(is_gone, tree)))
    assert lone.text("hello") and lone.process("unified-0") == server


def test_a_start_that_hangs_is_followed_by_a_plain_one(deploy, faults):
    lone = deploy(LONE).up()
    lone.change({"supervisor": {"start_timeout": 1}})
    (faults / "unified.slow-start").touch()
    assert lone.pdctl("reload", lone.name).returncode == 0
    lone.process("unified-0").kill()
    wait_for(lambda: "since its spare failed: the engine's start hung" in log_of(lone, "pdctl"))


def test_a_spare_that_is_outdated_dead_or_frozen_is_not_used(deploy, tmp_path):
    python = make_engine(tmp_path / "engine")
    site = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "engine"}))
    lone = deploy({**LONE, "engine": {"python": python}}).up()

    for change in ((site / "extra-1.0.dist-info").mkdir, (site / "vllm/plugins.py").touch):
        keeper = keeper_of(lone, "unified-0")
        change()
        assert lone.pdctl("restart", "--name", lone.name).returncode == 0
        assert keeper_of(lone, "unified-0") != keeper
    assert log_of(lone, "pdctl").count("imports vLLM again, since the engine's packages have changed") == 2

    supervisor, server = psutil.Process(lone.status()["pid"]), lone.process("unified-0")
    before = supervisor.children()
    keeper_of(lone, "unified-0").kill()
    (replacement,) = wait_for(lambda: set(supervisor.children()) - set(before))
    assert lone.text("hello") and lone.process("unified-0") == server
    kill_and_heal(lone, "unified-0")
    assert keeper_of(lone, "unified-0") == replacement

    replacement.send_signal(signal.SIGSTOP)
    assert lone.pdctl("restart", "--name", lone.name).returncode == 0
    assert lone.process("unified-0").parent() == supervisor


@pytest.mark.parametrize(
    ("file", "text", "reason"),
    [
        ("import", "raise OSError", "its imports failed with OSError"),
        ("import", "import os; os._exit(1)", "it has ended"),
        ("unified.crash-in-fork", "", "the engine exited with status 1"),
    ],
)
def test_where_the_spare_fails_the_engine_starts_plainly_and_up_says_so(deploy, faults, file, text, reason):
    (faults / file).write_text(text)
    lone = deploy(LONE).up()
    assert f"unified-0 was started plainly, since its spare failed: {reason}" in " ".join(
        lone.up_output.split()
    )
    assert lone.text("hello") and lone.instance("unified-0")["restarts"] == 0


def test_an_engines_own_failure_is_still_explained(deploy, faults):
    (faults / "unified.crash").write_text(
        "AttributeError: '_OpNamespace' '_C' object has no attribute 'silu_and_mul'"
    )
    lone = deploy(LONE)
    result = lone.try_up()
    assert result.returncode == 1 and "silu_and_mul" in result.stderr
