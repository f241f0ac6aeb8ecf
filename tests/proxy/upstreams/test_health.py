import pytest

from pdctl.proxy.upstreams.health import (
    COMEBACK_SECONDS,
    Admitted,
    Drained,
    Ejected,
    Failed,
    Health,
    In,
    OnTrial,
    Out,
    TrialBegan,
    TrialEnded,
)
from pdctl.proxy.wire.errors import UpstreamError, UpstreamFault

NOW, TRIAL = 100, object()


def failed(fault):
    return Failed(UpstreamError(UpstreamFault(fault), fault), b"")


@pytest.mark.parametrize(
    ("events", "state", "is_usable"),
    [
        ([], In(), True),
        ([failed("unreachable")], Out("unreachable"), False),
        ([failed("lost")], Out("lost", expected_back=NOW + COMEBACK_SECONDS), False),
        ([Drained(True), failed("lost")], Out("lost"), False),
        ([failed("silent")], Out("silent", needs_trial=True), False),
        ([Ejected("first"), failed("silent")], Out("first", needs_trial=True), False),
        ([failed("silent"), Admitted()], In(), True),
        ([failed("error"), TrialBegan(TRIAL)], OnTrial(trial=TRIAL, needs_trial=True), True),
        ([TrialBegan(TRIAL), TrialEnded(TRIAL, "")], In(), True),
        ([TrialBegan(TRIAL), TrialEnded(TRIAL, "500")], Out("500", TRIAL, needs_trial=True), False),
        ([TrialBegan(TRIAL), Ejected("why"), TrialEnded(TRIAL, "")], Out("why", needs_trial=True), False),
        ([Ejected("why"), TrialBegan(TRIAL)], Out("why", TRIAL, needs_trial=True), False),
        ([TrialBegan(TRIAL), Admitted(), TrialEnded(TRIAL, "500")], In(), True),
        ([Drained(True), Admitted()], In(), False),
        ([Drained(True), Drained(False)], In(), True),
    ],
)
def test_transitions(events, state, is_usable):
    health = Health(0)
    for event in events:
        health.on(event, NOW)
    assert (health.state, health.is_usable) == (state, is_usable)
