import re

import pytest
from rich.cells import cell_len

from pdctl.cli.top.cells import amount, duration
from pdctl.cli.top.frame import draw
from tests.cli.top.scenes import scene


def shown(snapshot, width=80, height=23, **view):
    lines = ["".join(each.text for each in line) for line in draw(snapshot, width, height, **view)]
    assert len(lines) <= height and {cell_len(line) for line in lines} == {width}
    return "\n".join(lines)


def cells(page):
    return re.findall("[■●▲▼·×]", page[page.index("× other") + 1 : page.index("Engines")])


@pytest.mark.parametrize(("sockets", "nodes"), [(1, 1), (2, 2), (2, 6), (2, 8), (2, 16), (4, 4), (256, 1)])
def test_256_cores_and_32_engines_fit_80_by_24_and_need_no_colour(sockets, nodes):
    page = shown(scene(sockets=sockets, nodes=nodes))
    assert [cells(page).count(shape) for shape in "■●▲"] == [128, 120, 8]
    for part in ("256 of 256 busy, 8 lent", "16 prefill", "16 decode", "prefill-0 → decode-0", "max 1.9 s"):
        assert part in page
    assert re.search(r"Keys.*Requests.*queue.*\n nightly-batch .* decode", page)


def test_a_larger_machine_gets_several_cores_a_cell():
    page = shown(scene(cores=1024, nodes=2))
    assert "3 a cell" in page and len(cells(page)) == 2 * 171


def test_every_engine_can_be_selected():
    snapshot = scene()
    for engine in snapshot.status.instances:
        assert f"› {engine.name} " in shown(snapshot, selected=engine.name)


def test_an_engine_that_is_out_of_sight_is_named_when_it_is_unwell():
    snapshot = scene()
    snapshot.status.state, snapshot.status.instances[-1].state = "degraded", "restarting"
    assert "decode-15: restarting" in shown(snapshot) and "15 ready" in shown(snapshot)


@pytest.mark.parametrize("zoom", [None, "engines", "keys", "requests"])
@pytest.mark.parametrize("size", [(1, 1), (30, 8), (80, 23), (120, 40), (300, 90)])
def test_names_stay_text_at_any_size(size, zoom):
    page = shown(scene(name="[b]\x1b[2J\n\x9b\u202e漢字" * 9), *size, zoom=zoom)
    assert page.replace("\n", "").isprintable() and ("[b]?[2J" in page or size[0] < 80)


def test_figures_are_short():
    amounts = [0, 7, 0.25, 9.96, 999.4, 999.6, 12_345, 99_960, 3e6]
    assert " ".join(map(amount, amounts)) == "0 7 0.2 10 999 1.0k 12.3k 100k 3.0M"
    seconds = [None, 0.0012, 0.078, 0.9999, 45, 600, 9000, 4e5]
    assert ",".join(map(duration, seconds)) == "–,1.2 ms,78 ms,1.0 s,45 s,10 min,2.5 h,5 d"
