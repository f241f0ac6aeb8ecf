import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from pdctl.runtime.instance import canary
from pdctl.runtime.instance.canary import CanaryError
from pdctl.runtime.supervisor import referee


@pytest.mark.parametrize(
    ("lease_seconds", "is_busy", "is_blamed"), [(-1, True, False), (-1, False, True), (60, True, True)]
)
def test_a_lease_that_ends_in_a_busy_decodes_queue_is_not_held_against_the_pair(
    monkeypatch, lease_seconds, is_busy, is_blamed
):
    monkeypatch.setattr(canary, "prove_pair", AsyncMock(side_effect=[*[CanaryError("failed")] * 3, None]))
    monkeypatch.setattr(referee, "VERDICT_SECONDS", 0)
    engine = Mock(status=SimpleNamespace(state="ready"), has_requests=is_busy, api=AsyncMock())
    complaint = asyncio.run(referee.Referee().check(engine, engine, Mock(), lease_seconds))
    assert bool(complaint) == is_blamed
