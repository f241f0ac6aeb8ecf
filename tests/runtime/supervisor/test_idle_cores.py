from types import SimpleNamespace

from pdctl.connector.lending import read_teams
from pdctl.runtime.supervisor import idle_cores


class Process:
    name, has_started = "decode-0", False
    instance = SimpleNamespace(name=name, lender="worker", rank_cpus=((4, 5, 6),))


def test_a_start_keeps_one_core_and_all_of_them_while_it_computes_on_more(tmp_path, monkeypatch):
    plan = SimpleNamespace(instances=[Process.instance], transfer=SimpleNamespace(kv_dir=str(tmp_path)))
    lender, process, clock = idle_cores.IdleCores(), Process(), SimpleNamespace(now=0, used=0)
    monkeypatch.setattr(idle_cores, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(idle_cores, "_cpu_seconds", lambda _: clock.used)

    def lent(processes, cores=0):
        clock.now, clock.used = clock.now + 1, clock.used + cores
        lender.lend(plan, processes)
        return [cpu for team in read_teams(tmp_path) if not team.is_busy for cpu in team.cpus]

    assert lent([]) == [4, 5, 6]
    assert lent([process]) == lent([process], cores=1) == [5, 6]
    assert lent([process], cores=2) == []
    assert lent([process], cores=0.5) == [5, 6]
    process.has_started = True
    assert lent([process]) == []
    assert list(tmp_path.iterdir()) == []
