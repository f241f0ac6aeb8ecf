import json

import pytest

from pdctl.topology.load import load_topology
from tests.bench.builders import MockTestbed
from tests.cli.in_process import run as pdctl
from tests.plan.builders import SMOL, machine


@pytest.fixture(autouse=True)
def folder(home, tmp_path, monkeypatch):
    (tmp_path / "a.yaml").write_text("model: some/model")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--goodput"),
        (["--goodput", "ttft:1", "itl:1"], "a-tuned.yaml exists"),
        (["b.yaml"], "unexpected argument"),
    ],
)
def test_it_needs_targets_and_replaces_no_file_unasked(tmp_path, flags, message):
    (tmp_path / "a-tuned.yaml").touch()
    result = pdctl("tune", "-t", "a.yaml", *flags)
    assert (result.returncode, message in result.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("workload", [[], ["--workload", "agent", "--turns", 2, "--think-time", 0]])
def test_the_winner_is_written_as_a_topology(monkeypatch, workload):
    """The targets are loose, so that a busy machine meets them. test_bench.py starts real variants."""
    testbed = MockTestbed(machine(cores=2), SMOL)
    monkeypatch.setattr("pdctl.bench.experiments.testbed.idle_machine", lambda _: testbed)
    monkeypatch.setattr("pdctl.bench.experiments.sweep.MAX_STEPS", 2)
    flags = ["--random-input-len", 64, "--random-output-len", 2, "--goodput", "ttft:60000", "itl:60000"]
    flags += workload

    result = pdctl("tune", "-t", "a.yaml", *flags, "--duration", 0.001, "-o", "best.yaml", "--json")

    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert {run["label"] for run in report["runs"]} == {layout["name"] for layout in report["layouts"]}
    assert report["runs"][0]["targets"] == {"ttft": 60000, "itl": 60000}
    assert report["max_rate"] == max(layout["max_rate"] for layout in report["layouts"])
    assert (load_topology("best.yaml").unified is not None) == ("unsplit" in report["winner"])
    assert all(("later turns" in run["groups"]) == bool(workload) for run in report["runs"])
    # Costs are probed once, on an engine and not through the proxy.
    assert [bool(engine.bodies) for engine in testbed.engines] == [True] + [False] * (
        len(testbed.engines) - 1
    )
    assert "max-num-batched-tokens" in report["topologies"]["1 unsplit, 2 cores, tuned steps"]
