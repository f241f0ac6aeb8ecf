"""Upgrading pdctl in place, under a deployment that this release or an earlier one started."""

import json
import shutil
import subprocess
from importlib.metadata import distribution

import psutil
import pytest

from pdctl.runtime.system import environment
from tests.conftest import FIRST_RELEASE, LAST_RELEASE, ROOT
from tests.deployment import wait_for

KEY = "a-client-key-0123456789"

# The releases decoded a topology with beautifulsoup4, which pdctl no longer installs.
DECODER = """
class UnicodeDammit:
    def __init__(self, data, *_, **__):
        self.unicode_markup = data.decode()
"""


def up_from(folder, pair, python=None):
    argv = pair.argv("up", "-t", pair.file, "--detach")
    up = subprocess.run(
        [python or argv[0], *argv[1:]], cwd=folder, env=pair.env, capture_output=True, text=True
    )
    assert up.returncode == 0, up.stderr


def up_with_release(folder, pair):
    # The stand-in's processes must still find today's code, so only the working folder offers the old.
    pair.change({"engine": {"env": {"PYTHONSAFEPATH": "1"}}})
    (folder / "bs4").mkdir()
    (folder / "bs4/__init__.py").touch()
    (folder / "bs4/dammit.py").write_text(DECODER)
    up_from(folder, pair)


def assert_heals(pair):
    answer = pair.text("a b c")
    pair.process("decode-0").kill()
    pair.wait_for_restart("decode-0", 1)
    psutil.Process(old := pair.status()["proxy"]["pid"]).kill()
    wait_for(lambda: pair.status()["proxy"]["pid"] not in (old, None) or pair.status()["state"] == "failed")
    pair.wait_until("ready")
    assert pair.text("a b c") == answer


@pytest.mark.slow
def test_a_deployment_needs_no_file_of_the_installation_that_started_it(deploy, tmp_path):
    python = environment.create(tmp_path / "installed")
    (site,) = (tmp_path / "installed").glob("lib/*/site-packages")
    metadata = site / "pdctl-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(distribution("pdctl").read_text("METADATA"))
    # Only `up` gets what the copy leaves out. Once the link is gone, nothing can fall back on our packages.
    (link := tmp_path / "others").symlink_to(distribution("rich").locate_file(""))
    (site / "pdctl.pth").write_text(f"{link}\n")
    pair = deploy()
    up_from(tmp_path, pair, python)
    link.unlink()
    shutil.rmtree(tmp_path / "installed")

    pair.change({"prefill": {"args": {"max-num-seqs": 7}}})
    reload = pair.pdctl("reload")
    assert reload.returncode == 0, reload.stderr
    assert_heals(pair)
    assert pair.down().returncode == 0
    assert list((pair.home / "data/runs").iterdir()) == []


@pytest.mark.slow
def test_a_checkout_in_the_working_folder_or_on_the_path_may_change_too(deploy, tmp_path):
    package = shutil.copytree(ROOT / "pdctl", tmp_path / "checkout/pdctl")
    pair = deploy({"engine": {"env": {"PYTHONPATH": str(ROOT)}}})
    pair.env["PYTHONPATH"] = str(package.parent)
    up_from(package.parent, pair)
    del pair.env["PYTHONPATH"]
    for path in package.rglob("*.py"):
        path.write_text("raise SystemExit('another release')")
    assert_heals(pair)


@pytest.mark.long
@pytest.mark.parametrize("commit", [FIRST_RELEASE, LAST_RELEASE])
@pytest.mark.parametrize("has_key_file", [True, False])
def test_a_released_supervisor_heals_with_todays_files_and_keeps_its_key(
    deploy, checkout, tmp_path, faults, commit, has_key_file
):
    (tmp_path / "key").write_text(KEY)
    pair = deploy({"proxy": {"api_key_file": str(tmp_path / "key")}} if has_key_file else {})
    pair.env |= {} if has_key_file else {"PDCTL_API_KEY": KEY}
    pair.http.headers["authorization"] = f"Bearer {KEY}"
    up_with_release(folder := checkout(commit), pair)
    shutil.rmtree(folder / "pdctl")
    shutil.copytree(ROOT / "pdctl", folder / "pdctl")

    assert_heals(pair)
    assert pair.http.get(pair.url + "/v1/models", headers={"authorization": "Bearer no"}).status_code == 401

    (faults / "decode.crash").write_text("ValueError: an error that no rule knows")
    pair.process("decode-0").kill()
    wait_for(lambda: "pdctl was upgraded" in str(pair.status()) or pair.status()["state"] == "failed")
    assert pair.status()["state"] == "degraded"


@pytest.mark.long
@pytest.mark.parametrize(("commit", "state_version"), [(FIRST_RELEASE, 1), (LAST_RELEASE, 2)])
def test_a_released_pdctls_deployment_is_listed_and_stopped(deploy, checkout, commit, state_version):
    up_with_release(checkout(commit), pair := deploy())
    assert pair.record()["version"] == state_version
    assert pair.text("a b c") == pair.text("a b c", on="prefill-0")

    assert f"{pair.name} is ready" in pair.pdctl("status").stdout
    assert "Requests show after the next `pdctl up`" in pair.pdctl("top", "--once", "-d", 0.2).stdout
    status = json.loads(pair.pdctl("status", "--json").stdout)
    assert [(each["name"], each["state"]) for each in status["instances"]] == [
        ("prefill-0", "ready"),
        ("decode-0", "ready"),
    ]
    assert pair.pdctl("down").returncode == 0
    assert pair.leftovers() == []
    assert json.loads(pair.pdctl("status", "--json").stdout)["state"] == "stopped"
