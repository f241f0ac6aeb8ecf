"""A stop waits for an engine's writes to the disk cache, unless the engine has failed."""

import asyncio
import os
from unittest import mock

import psutil
import pytest

from pdctl.connector.pool import WRITES, create_locked
from pdctl.errors import PdctlError
from pdctl.runtime.instance import engine


@pytest.mark.parametrize("has_failed", [False, True])
def test_only_a_healthy_engine_may_finish_its_writes(tmp_path, monkeypatch, has_failed):
    for name in ("replace", "Log"):
        monkeypatch.setattr(engine, name, mock.MagicMock())
    monkeypatch.setattr(engine, "running_key", str)
    record = mock.Mock(scratch=str(tmp_path), kv_dir=str(tmp_path), shared_files=[])
    instance = mock.Mock(lender=None)
    instance.name = "prefill-0"
    process = engine.EngineProcess(instance, mock.Mock(), record)
    process.tree, process._vital = mock.AsyncMock(), {psutil.Process(): "Worker"}
    _, marker = create_locked(tmp_path, WRITES)
    os.write(marker, b"%d" % os.getpid())
    if has_failed:
        with pytest.raises(PdctlError):
            process._fail("it died")

    async def stop():
        stopping = asyncio.create_task(process.stop())
        await asyncio.sleep(0)
        assert process.tree.end.called == has_failed
        os.ftruncate(marker, 0)
        await stopping

    asyncio.run(stop())
    os.close(marker)
    process.tree.end.assert_awaited_once()
