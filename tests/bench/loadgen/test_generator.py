"""Times are only bounded from below, which no load can break."""

import os
import signal

from pdctl.bench.loadgen.generator import UNFINISHED, Sending, generate
from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.progress import BenchProgress
from tests.proxy.mock_engine import DEAD, MODEL, timed_engine


def send(engine, requests, progress=None, **sending):
    return generate(BenchServer(engine.url, MODEL), requests, Sending(**sending), progress or BenchProgress())


def test_every_kind_of_failure_is_counted():
    with timed_engine(faults={0: "drop", 1: "error", 2: 500}) as engine:
        outcomes = send(engine, [BenchRequest(8, 4)] * 5, max_concurrency=1).outcomes
    errors = [
        "the stream was cut before its end",
        f"error event: {DEAD['error']['message']}",
        "HTTP 500: refused",
    ]
    assert [outcome.error for outcome in outcomes] == [*errors, "", ""]
    assert "could not connect" in send(engine, [BenchRequest(8, 4)]).outcomes[0].error


def test_silence_and_the_time_limit_are_failures():
    with timed_engine(ttft=600) as engine:
        assert send(engine, [BenchRequest(8, 4)], timeout=0.05).outcomes[0].error == "nothing came for 0.05 s"
        outcomes = send(engine, [BenchRequest(8, 4), BenchRequest(8, 4, at=600)], time_limit=0.05).outcomes
    assert [outcome.error for outcome in outcomes] == [UNFINISHED] * 2


def test_arrivals_do_not_wait_for_replies():
    requests = [BenchRequest(8, 4, at=index / 1000) for index in range(30)]
    with timed_engine(ttft=600) as engine:
        recording = send(engine, requests, timeout=0.2)
    first_gave_up = recording.outcomes[0].sent + 0.2 * 29  # had each waited for the one before
    assert all(recording.started + o.request.at - 0.002 <= o.sent < first_gave_up for o in recording.outcomes)


def test_the_cap_holds_and_its_wait_is_outside_ttft():
    with timed_engine(ttft=0.02) as engine:
        recording = send(
            engine, [BenchRequest(8, 1, at=index / 1e6) for index in range(8)], max_concurrency=2
        )
    assert engine.most_running <= 2
    assert recording.outcomes[-1].waited > 0.055
    assert recording.outcomes[-1].sent - recording.started > 0.055
    assert len(recording.send_lags) < 7  # a wait for a slot is not the generator's lateness


def test_ctrl_c_keeps_what_has_finished():
    class Impatient(BenchProgress):
        def advance(self):
            os.kill(os.getpid(), signal.SIGINT)

    with timed_engine(gap=600) as engine:
        recording = send(
            engine, [BenchRequest(8, 9), BenchRequest(8, 1, at=0.01), BenchRequest(8, 1, at=600)], Impatient()
        )
    assert (recording.interrupted, recording.abandoned) == (True, 1)
    assert [outcome.error for outcome in recording.outcomes] == [""]


def test_a_prefix_is_shared_within_a_run_only():
    request = BenchRequest(24, 1, prefix=((0, 16),))
    with timed_engine() as engine:
        send(engine, [request, request, BenchRequest(24, 1, prefix=((1, 16),))], max_concurrency=1)
        send(engine, [request])
    first, second, other, later = (body["prompt"] for body in engine.bodies)
    assert (first[:16], len(first)) == (second[:16], 24)
    assert first[16:] != second[16:]
    assert other[:16] != first[:16] != later[:16]
