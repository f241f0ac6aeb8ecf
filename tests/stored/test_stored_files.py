"""Files that release 6459603 wrote with `init`, `up` and `bench`, with machine details made neutral."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import yaml

from pdctl.bench.result import read_report
from pdctl.runtime.store import state_file
from pdctl.topology.load import load_topology

HERE = Path(__file__).parent


def assert_holds(new, old, place=()):
    """Every stored value is there. Today's code may add keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_holds(new[key], value, (*place, key))
    elif isinstance(old, list):
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_holds(*pair, (*place, index))
    else:
        assert new == old, place


def test_a_topology_opens_whole():
    path = HERE / "topology.yaml"
    assert_holds(load_topology(str(path)).model_dump(mode="json"), yaml.safe_load(path.read_text()))


def test_a_state_file_opens_whole_and_is_shown(pdctl):
    stored = json.loads((HERE / "state.json").read_text())
    folder = state_file.folder_of(stored["status"]["name"])
    folder.mkdir(parents=True)
    shutil.copy(HERE / "state.json", folder)
    assert stored.pop("version") == 2
    assert_holds(asdict(state_file.load(folder.name)), stored)
    assert json.loads(pdctl("status", "--json").stdout)["url"] == stored["status"]["url"]


def test_a_bench_result_opens_whole_and_is_shown(pdctl):
    path = HERE / "bench.json"
    assert_holds(read_report(path).to_json(detailed=True), json.loads(path.read_text()))
    shown = pdctl("bench", "report", path)
    assert shown.returncode == 0 and "1,750" in shown.stdout, shown.stderr
