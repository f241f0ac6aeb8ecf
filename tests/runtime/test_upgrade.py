"""Today's pdctl lists and stops a deployment that an earlier release started."""

import json
import subprocess

import pytest

from tests.conftest import FIRST_RELEASE, LAST_RELEASE

pytestmark = pytest.mark.long

# The releases decoded a topology with beautifulsoup4, which pdctl no longer installs.
DECODER = """
class UnicodeDammit:
    def __init__(self, data, *_, **__):
        self.unicode_markup = data.decode()
"""


@pytest.mark.parametrize(("commit", "state_version"), [(FIRST_RELEASE, 1), (LAST_RELEASE, 2)])
def test_a_released_pdctls_deployment_is_listed_and_stopped(deploy, checkout, commit, state_version):
    # The stand-in's processes must still find today's code, so only the working folder offers the old.
    pair, folder = deploy({"engine": {"env": {"PYTHONSAFEPATH": "1"}}}), checkout(commit)
    (folder / "bs4").mkdir()
    (folder / "bs4/__init__.py").touch()
    (folder / "bs4/dammit.py").write_text(DECODER)
    argv = pair.argv("up", "-t", pair.file, "--detach")
    up = subprocess.run(argv, cwd=folder, env=pair.env, capture_output=True, text=True)
    assert up.returncode == 0, up.stderr
    assert pair.record()["version"] == state_version
    assert pair.text("a b c") == pair.text("a b c", on="prefill-0")

    assert f"{pair.name} is ready" in pair.pdctl("status").stdout
    status = json.loads(pair.pdctl("status", "--json").stdout)
    assert [(each["name"], each["state"]) for each in status["instances"]] == [
        ("prefill-0", "ready"),
        ("decode-0", "ready"),
    ]
    assert pair.pdctl("down").returncode == 0
    assert pair.leftovers() == []
    assert json.loads(pair.pdctl("status", "--json").stdout)["state"] == "stopped"
