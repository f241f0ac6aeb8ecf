import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdctl.proxy.key_edits import locked
from pdctl.proxy.settings import read_keys
from tests.cli.in_process import run

pytestmark = pytest.mark.usefixtures("home")
A, B = "sk-4f9a1c7e2b8d4063a5e1", "sk-7b2e9d0c6a1f48e3b7c4"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "topology.yaml").write_text("model: some/model\nproxy: {api_key_file: keys.txt}\n")
    return tmp_path / "keys.txt"


def test_keys_can_be_made_before_the_first_up(file):
    first, second = run("keys", "add", "alice"), run("keys", "add", "é b", "-t", "topology.yaml", "--json")
    assert read_keys(file) == {first.stdout.strip(): "alice", json.loads(second.stdout)["key"]: "é b"}
    assert len(first.stdout) > 48 and first.stdout.strip() not in first.stderr
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert run("keys", "list").stdout == "alice\né b\n"
    assert json.loads(run("keys", "list", "--json").stdout)["keys"] == [{"name": "alice"}, {"name": "é b"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_edit_keeps_comments_other_keys_the_mode_and_a_symlink(file, encoding, newline):
    kept, real = ["# Zoé's team", "", f"{A}\talice  # until May"], file.with_name("real")
    real.write_bytes(newline.join([*kept, f"{B}\tbob"]).encode(encoding))
    real.chmod(0o640)
    file.symlink_to(real)
    key = run("keys", "add", "ci").stdout.strip()
    assert run("keys", "revoke", "bob").returncode == 0
    assert real.read_bytes().decode() == newline.join([*kept, f"{key}\tci", ""])
    assert file.is_symlink() and stat.S_IMODE(real.stat().st_mode) == 0o640


@pytest.mark.parametrize(
    ("text", "arguments", "reason"),
    [
        (f"{A}\talice\n{B}\talice\n", ("revoke", "alice"), "the last key"),
        (f"{A}\talice\n", ("revoke", "bob"), "keys list"),
        (f"{A}\talice\n", ("add", "alice"), "--replace"),
        (f"{A}\talice\nnot a key\n", ("add", "bob"), "line 2"),
        ("secret\n", ("add", "bob"), "too weak"),
        (f"{A}\n", ("add", "bob", "--api-key-file", "absent/keys"), "folder"),
        (f"{A}\n", ("add", "bob", "--name", "absent"), "no deployment named"),
        *(
            (f"{A}\n", ("add", name), "can't have that name")
            for name in ("", " a", "a\tb", f"a\n{B}", "a # b", "#2", "a" * 101, B, "\x1b[2J")
        ),
    ],
)
def test_a_refusal_changes_nothing_and_shows_no_key(file, text, arguments, reason):
    file.write_text(text)
    refused = run("keys", *arguments)
    assert (refused.returncode, refused.stdout, file.read_text()) == (2, "", text)
    assert reason in refused.stderr and A not in refused.stderr and B not in refused.stderr


def test_the_only_key_can_be_replaced(file):
    file.write_text(f"{A}\talice\n")
    key = run("keys", "add", "alice", "--replace").stdout.strip()
    assert read_keys(file) == {key: "alice"}


def test_a_key_without_a_name_goes_by_its_number(file):
    file.write_text(f"{A}\talice\n{B}\n")
    assert run("keys", "list").stdout == "alice\n#2\n"
    assert json.loads(run("keys", "revoke", "#2", "--json").stdout)["revoked"] == 1
    assert read_keys(file) == {A: "alice"}


def test_a_topology_without_a_key_file_is_told_what_to_add(file):
    file.with_name("topology.yaml").write_text("model: some/model\n")
    refused = run("keys", "add", "alice")
    assert (refused.returncode, "api_key_file: keys.txt" in refused.stderr) == (2, True)


def test_edits_at_once_lose_no_key(file):
    def add(number):
        with locked(file) as keys:
            key = keys.add(f"user {number}")
            keys.save()
        return key

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(add, range(16))) == read_keys(file).keys()
