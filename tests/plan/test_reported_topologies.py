"""Topologies written from real launch scripts, through the real command."""

import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("connector-per-role", 0, r"(?s)# prefill-0.*LMCacheConnectorV1.*# decode-0(?!.*LMCache)"),
        ("cpu-tp4-mp", 0, r"OMP_NUM_THREADS=32 is left out"),
        (
            "data-and-expert-parallel",
            0,
            r"(?s)DEVICES=4,5,6,7.*expert-parallel.*parallel-size 2.*\"dp_size\":2",
        ),
        ("new/own-connector", 0, "Prefill must return a handle"),
        ("new/nixl-data-parallel", 2, r"(?s)2 faults.*disable-log-stats.*`dtype` and `max-model-len`"),
        ("token-is-no-secret", 0, r"(?s)\"eos_token\":\"</s>\".*<s>.*\}\}\t\{\{"),
    ],
)
def test_the_plan_says_what_it_should(shared, tmp_path, name, status, words):
    file = shared / "topologies" / f"{name}.yaml"
    machine = re.match(r"# On ([\w-]+)", file.read_text())[1]
    subprocess.run(["tar", "xf", shared / "reference" / f"{machine}.tar.gz", "-C", tmp_path], check=True)
    argv = [sys.executable, "-m", "pdctl", "plan", "--shell", "-t", file, "--sysroot", tmp_path / machine]
    argv += re.findall(r"--role \w+ --address [\d.]+|$", file.read_text())[0].split()
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert re.search(words, done.stdout + done.stderr)
