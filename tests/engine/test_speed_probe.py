import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from pdctl.engine import speed_probe
from pdctl.engine.inspection import inspect_engine
from pdctl.engine.probe import Reply
from pdctl.engine.speed_probe import with_speeds
from pdctl.engine.speeds import ROWS, Speeds
from tests.plan.builders import engine

WORK = ("read", "call", *(f"linear {dtype} {rows}" for dtype in ("float32", "bfloat16") for rows in ROWS))


class Probe:
    seconds, is_busy, works, runs, loads = 1.0, False, WORK, 0, (0, 0)

    def __call__(self, *_, **__):
        self.runs += 1
        answers = dict.fromkeys(self.works, (self.seconds, self.seconds / 2))
        return Reply(answers | ({"is_busy": True} if self.is_busy else {}), "Illegal instruction", 0)


@pytest.fixture
def probe(home, monkeypatch):
    monkeypatch.setattr(speed_probe, "run_probe", probe := Probe())
    monkeypatch.setattr(speed_probe.psutil, "cpu_percent", lambda *_, **__: probe.loads)
    return probe


def timed(machine="here", cpus=(0, 1), **options):
    return with_speeds(engine("cpu"), machine, cpus, "", **options)


def test_each_machine_is_timed_once_even_by_commands_at_the_same_time(probe):
    with ThreadPoolExecutor(4) as pool:
        found = [each.speeds for each in pool.map(timed, ["here"] * 4)]
    assert found == [Speeds(2, dict.fromkeys(WORK, (1, 0.5)))] * 4
    assert probe.runs == 1
    assert timed("elsewhere").speeds and probe.runs == 2


def test_only_a_plan_with_many_more_cores_is_timed_anew(probe):
    assert [timed(cpus=range(cores)).speeds.cores for cores in (8, 2, 12, 32)] == [8, 8, 8, 32]


def test_a_busy_machine_gives_no_speeds_and_is_tried_again_later(probe, monkeypatch):
    probe.is_busy = True
    why = "other work was running on the planned cores; `pdctl plan --measure` tries again"
    assert (timed().speeds, timed().why_no_speeds) == (None, why)
    assert probe.runs == 1
    probe.is_busy = False
    monkeypatch.setattr(speed_probe, "_RETRY_SECONDS", -1)
    assert timed().speeds


def test_the_probe_does_not_start_until_its_cores_are_idle(probe):
    probe.loads = (100, 0, 0)
    assert (timed().why_no_speeds, probe.runs) == ("other work was running on the planned cores", 0)
    probe.loads = (5, 0, 100)
    assert timed().speeds


def test_measuring_again_replaces_the_speeds_only_if_it_goes_well(probe):
    first, said = timed().speeds, []
    probe.seconds, probe.is_busy = 9, True
    assert timed(again=True, report=said.append).speeds == first
    assert said[-1].startswith("Nothing was measured, since other work")
    probe.is_busy = False
    assert timed(again=True).speeds.costs["read"] == (9, 4.5)


def test_an_obstacle_stops_the_probe_but_not_the_cache(probe):
    assert timed(obstacle="it is in use").why_no_speeds == "it is in use"
    assert probe.runs == 0
    assert timed().speeds == timed(obstacle="it is in use").speeds is not None


def test_a_crash_is_reported(probe):
    probe.works = ("read",)
    assert "Illegal instruction" in timed().why_no_speeds


@pytest.mark.parametrize(
    "spoil", [lambda text: text[:20], lambda text: json.dumps({**json.loads(text), "version": 2})]
)
def test_a_cut_or_later_file_is_not_used(probe, home, spoil):
    timed()
    (path,) = (home / "cache/speeds").glob("*.json")
    path.write_text(spoil(path.read_text()))
    assert timed().speeds and probe.runs == 2


def test_arithmetic_scales_with_cores_and_reading_levels_off():
    speeds = Speeds(40, {"compute": (40, 1), "read": (40, 4), "noise": (90, 1)})
    assert speeds.seconds("compute", 10) == speeds.seconds("noise", 10) == pytest.approx(4)
    assert speeds.seconds("read", 40) == pytest.approx(4)
    assert 4 < speeds.seconds("read", 20) < 5


@pytest.mark.engine
@pytest.mark.long
def test_the_probe_can_call_the_real_kernels(home, engine_python):
    real = inspect_engine(engine_python)
    found = with_speeds(real, "here", sorted(os.sched_getaffinity(0))[:2], real.libiomp or "", again=True)
    if found.why_no_speeds.startswith("other work"):
        pytest.skip("the machine is busy")
    assert found.speeds, found.why_no_speeds
    assert all(map(found.speeds.has, ("float32", "bfloat16", "float16", "int8")))
    assert {"prompt attention float32", "decode attention bfloat16"} <= found.speeds.costs.keys()
