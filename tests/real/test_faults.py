"""Every fault in turn, under steady streams. With -s it prints what each one cost."""

import signal
import time

import pytest

from tests.deployment import Traffic, wait_for
from tests.real.pairs import prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.long, pytest.mark.timeout(5400)]

PROCESSES = {"API server": None, "EngineCore": "EngineCor", "worker": "Worker"}


def faults(pair):
    def send(name, title, number):
        return lambda: pair.process(name, title).send_signal(number)

    for name in ("prefill-0", "decode-0"):
        for process, title in PROCESSES.items():
            yield f"SIGKILL of {name[:-2]}'s {process}", send(name, title, signal.SIGKILL)
    yield "decode's worker frozen (SIGSTOP)", send("decode-0", "Worker", signal.SIGSTOP)
    yield "the KV file deleted", lambda: next(pair.kv_dir.glob("*.pool")).unlink()


def test_no_request_fails_or_gets_a_wrong_answer(stage):
    pair = stage.fresh({"supervisor": {"max_restarts": 20}}).up()
    print("\n| fault | requests sent | failed or wrong | time to notice | time to recover |")
    print("|---|---|---|---|---|")

    def restarts():
        return sum(each["restarts"] for each in pair.status()["instances"])

    def report(fault, began, noticed):
        recovered, moved = time.monotonic(), pair.metrics("decode-0").transfers
        wait_for(lambda: pair.metrics("decode-0").transfers >= moved + 2, 120, "hand-overs to resume")
        sent, bad = sum(at > began for at in traffic.sent), traffic.failed + traffic.wrong
        print(f"| {fault} | {sent} | {len(bad)} | {noticed} | {recovered - began:.0f} s |", flush=True)
        assert bad == []

    with Traffic(pair, [prompt_of(150), prompt_of(40)], 32) as traffic:
        for count, (fault, cause) in enumerate(faults(pair), 1):
            began = time.monotonic()
            cause()
            pair.wait_until("degraded")
            noticed = time.monotonic() - began
            wait_for(lambda count=count: restarts() >= count, 120, "the restart")
            pair.wait_until("ready", 900)
            assert restarts() == count, "an innocent engine was restarted"
            report(fault, began, f"{noticed:.1f} s")
        began = time.monotonic()
        assert pair.pdctl("restart").returncode == 0
        report("a rolling restart", began, "")
    stage.clear()
