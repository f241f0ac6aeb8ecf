import json

import pytest

from pdctl.topology.load import load_topology
from tests.runtime.conftest import deploy, faults, standin  # noqa: F401

pytestmark = pytest.mark.slow


def test_it_needs_targets_and_replaces_no_file_unasked(pdctl, tmp_path):
    (tmp_path / "a.yaml").write_text("model: some/model")
    (tmp_path / "a-tuned.yaml").touch()
    for flags, message in (
        ([], "--goodput"),
        (["--goodput", "ttft:1", "itl:1"], "a-tuned.yaml exists"),
        (["b.yaml"], "unexpected argument"),
    ):
        result = pdctl("tune", "-t", "a.yaml", *flags, cwd=tmp_path)
        assert (result.returncode, message in result.stderr) == (2, True)


def test_the_winner_is_written_as_a_topology(deploy, tmp_path):  # noqa: F811
    """On two cores, whatever the machine has. The targets are loose, so that a busy machine meets them."""
    idle = deploy({"prefill": {"cpus": "0"}, "decode": {"cpus": "1"}, "oversubscribe": True})
    flags = ["--random-input-len", 64, "--random-output-len", 2, "--goodput", "ttft:60000", "itl:60000"]
    flags += ["--duration", 0.02]

    result = idle.pdctl("tune", "-t", idle.file, *flags, "-o", tmp_path / "best.yaml", "--json")

    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert {run["label"] for run in report["runs"]} == {layout["name"] for layout in report["layouts"]}
    assert report["runs"][0]["targets"] == {"ttft": 60000, "itl": 60000}
    assert report["max_rate"] == max(layout["max_rate"] for layout in report["layouts"])
    winner = load_topology(str(tmp_path / "best.yaml"))
    assert (winner.unified is not None) == ("unsplit" in report["winner"])
