import os
import threading

from hypothesis import given
from hypothesis import strategies as st

from pdctl.connector import lending
from pdctl.connector.lending import Team, TeamFile, borrowed_cpus, read_teams, settle
from pdctl.connector.pool import free_dead_pools

CPU_SETS = st.sets(st.integers(0, 11)).map(sorted)


@given(st.lists(st.tuples(CPU_SETS.filter(bool), CPU_SETS, st.integers(0, 12), st.booleans()), max_size=5))
def test_an_idle_core_goes_to_exactly_one_engine_that_may_have_it(rows):
    teams = [
        Team(pid, "decode", own, may, range(spare), is_busy=is_busy)
        for pid, (own, may, spare, is_busy) in enumerate(rows)
    ]
    borrowed, busy = borrowed_cpus(teams), [team for team in teams if team.is_busy]
    lent = [cpu for cpus in borrowed.values() for cpu in cpus]
    idle = {cpu for team in teams for cpu in team.cpus} - {cpu for team in busy for cpu in team.cpus}
    assert len(lent) == len(set(lent)) and set(lent) <= idle
    for team in teams:
        assert set(borrowed[team.pid]) <= set(team.borrow_cpus if team.is_busy else ())
        is_full = len(borrowed[team.pid]) == len(team.spare_threads)
        assert is_full or not team.is_busy or idle.intersection(team.borrow_cpus) <= set(lent)


def test_only_a_living_engines_file_counts(tmp_path):
    file = TeamFile(tmp_path, Team(7, "decode", [1], [0], [8]))
    file.set_busy(False)
    assert read_teams(tmp_path) == [Team(7, "decode", [1], [0], [8], [], is_busy=False)]
    os.close(file.descriptor)  # as its death would
    assert read_teams(tmp_path) == []
    free_dead_pools(tmp_path, 0)
    assert list(tmp_path.iterdir()) == []


def test_a_move_that_a_peers_change_has_overtaken_is_undone(tmp_path, monkeypatch):
    TeamFile(tmp_path, Team(1, "prefill", [0], [1], [11]))
    owner, moves = TeamFile(tmp_path, Team(2, "decode", [1], [], [])), []
    owner.set_busy(False)

    def move(team, borrowed):
        if team.pid == 1:
            owner.set_busy(True)
            moves.append(borrowed)

    monkeypatch.setattr(lending, "_move_spare_threads", move)
    settle(tmp_path)
    assert moves == [[1], []]


def test_a_thread_of_another_process_is_never_moved(tmp_path):
    before = os.sched_getaffinity(0)
    TeamFile(tmp_path, Team(os.getppid(), "prefill", [min(before)], [], [threading.get_native_id()]))
    settle(tmp_path)
    assert os.sched_getaffinity(0) == before


def test_threads_without_a_core_take_smt_siblings_before_they_share_a_cpu(monkeypatch):
    moved = {}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set())
    monkeypatch.setattr(os, "sched_setaffinity", moved.__setitem__)
    monkeypatch.setattr(lending.Path, "exists", lambda _: True)
    lending._move_spare_threads(Team(1, "prefill", [0, 1], [2, 3], range(11, 16), [8, 9]), [2])
    assert moved == {11: {2}, 12: {8}, 13: {9}, 14: {2}, 15: {1}}
