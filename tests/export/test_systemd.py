import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from pdctl.errors import BadInputError
from pdctl.export.systemd import Invocation, export_systemd
from pdctl.topology.load import load_topology, locate, shipped_configs

AWKWARD = 'it\'s "q" $HOME ${X} $$ 100% %h `id` \\n ; #\nUser=nobody\té'
PLAIN = Invocation(sys.executable, locate("two-socket"), None, (), None, Path("/"), {}, "root")


def unit(config="two-socket", **changes):
    invocation = replace(PLAIN, **{"file": locate(config), **changes})
    return export_systemd(load_topology(config, None, invocation.overrides), invocation)


def settings(text):
    return dict(line.split("=", 1) for line in text.splitlines() if re.match(r"\w+=", line))


@pytest.fixture
def verify(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze (Debian's package `systemd`)")

    def run(*texts, level="info"):
        paths = [tmp_path / f"pdctl-{index}.service" for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        argv = ["systemd-analyze", "verify", "--man=no", *paths]
        env = {**os.environ, "SYSTEMD_LOG_LEVEL": level}
        done = subprocess.run(argv, capture_output=True, text=True, env=env)
        # It only warns of an unknown key, and also speaks of the machine's own units.
        complaints = [line for line in done.stderr.splitlines() if "pdctl-" in line]
        return done.returncode, complaints, done.stdout

    return run


@pytest.mark.slow
def test_systemd_accepts_every_shipped_config(verify):
    texts = [unit(path.stem).text for path in shipped_configs()] + [unit(account=None).text]
    assert verify(*texts)[:2] == (0, [])
    assert verify(unit().text.replace("KillMode", "KilMode"))[1]


def test_systemd_reads_awkward_values_as_written(verify, tmp_path):
    interpreter = tmp_path / "it's $a %h" / "python"
    interpreter.parent.mkdir()
    interpreter.symlink_to(sys.executable)
    override = f"engine.env.NOTE={AWKWARD}"
    text = unit(interpreter=str(interpreter), overrides=[override], env={"HF_HOME": f"/{AWKWARD}"}).text
    assert verify(text)[:2] == (0, [])
    assert settings(text)["User"] == "root"

    dump = verify(text, level="debug")[2]
    assert f"Environment: HF_HOME=/{AWKWARD}\n" in dump
    # systemd prints the parsed command with C escapes, and turns `$$` into `$` only as it starts it.
    line = re.search(r"Command Line: (.* up .*)", dump)[1]
    words = [word.strip('"') for word in re.findall(r'"(?:\\.|[^"\\])*"|\S+', line)]
    words = [
        re.sub(r"\\(.)", lambda match: {"n": "\n", "t": "\t"}.get(match[1], match[1]), word) for word in words
    ]
    assert all("$" not in word.replace("$$", "") for word in words)
    words = [word.replace("$$", "$") for word in words]
    assert words[:2] == ["/usr/bin/env", str(interpreter)] and words[-2:] == ["--set", override]


def test_it_starts_at_boot_waits_for_the_canary_and_drains():
    found = settings(unit(overrides=["supervisor={drain_timeout: 10min, start_timeout: 2h}"]).text)
    assert (found["WantedBy"], found["Type"], found["KillMode"]) == ("multi-user.target", "notify", "mixed")
    assert int(found["TimeoutStopSec"]) > 600 and int(found["TimeoutStartSec"]) > 7200
    assert "--detach" not in found["ExecStart"]


def test_a_users_own_unit_names_no_account():
    result = unit(account=None, overrides=["transfer.tmpfs.path=/mnt/kv"])
    found = settings(result.text)
    assert found["WantedBy"] == "default.target" and "User" not in found
    assert "/etc/fstab" in result.warnings[0]


def test_a_logout_must_not_take_the_accounts_shared_memory():
    assert "  sudo loginctl enable-linger llm" in unit(account="llm").notes
    assert "linger" not in "".join(unit().notes)


def test_the_way_to_the_hub_carries_over_and_a_library_path_gets_a_warning():
    result = unit(env={"HTTPS_PROXY": "http://proxy.example:3128", "LD_LIBRARY_PATH": "/opt/vendor/lib"})
    assert settings(result.text)["Environment"] == "HTTPS_PROXY=http://proxy.example:3128"
    assert "LD_LIBRARY_PATH" in result.warnings[0] and "/opt/vendor" not in result.text


def test_a_relative_folder_still_leads_to_the_same_place():
    text = unit(folder=Path("/srv"), env={"PDCTL_HOME": ".engine", "HF_HOME": "~/hf"}).text
    assert re.findall("Environment=(.*)", text) == ["PDCTL_HOME=/srv/.engine", '"HF_HOME=~/hf"']


def test_secrets_in_the_environment_stay_out():
    env = {"HF_TOKEN": "hidden", "HF_ENDPOINT": "https://me:hidden@hub.example", "PDCTL_HOME": "/srv/pdctl"}
    result = unit(env=env)
    assert "hidden" not in result.text and "Environment=PDCTL_HOME=/srv/pdctl" in result.text
    assert [warning.split()[0] for warning in result.warnings] == ["HF_TOKEN", "HF_ENDPOINT"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"overrides": ["engine.env.HF_TOKEN=hidden"]}, "holds a secret"),
        ({"overrides": ["engine.env={HF_TOKEN: hidden}"]}, "holds a secret"),
        ({"account": "me\nUser=root"}, "not a user's name"),
        ({"file": Path(os.devnull)}, "not a regular file"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(BadInputError, match=message) as caught:
        unit(**changes)
    assert "hidden" not in caught.value.message


def test_flags_that_up_would_refuse_give_no_unit():
    with pytest.raises(BadInputError, match="defeat the plan"):
        unit(overrides=("engine.args.port=1",))
