"""What a sweep must leave alone, and what it says when it can't finish."""

import fcntl
from types import SimpleNamespace

import pytest
import typer

from pdctl.cli import down
from pdctl.connector.lease import Lease, Leases
from pdctl.runtime.status import Status, TransferStatus
from pdctl.runtime.store.state_file import Record, boot_id, folder_of
from pdctl.runtime.system import cleanup, storage


@pytest.fixture
def record(home):
    folder_of("d").mkdir(parents=True)
    return Record(Status("d", "ready", "", "m", TransferStatus("tmpfs")), "token", boot_id(), (1, -1), [1])


def test_a_namesakes_live_pool_and_leases_stay(record, tmp_path):
    folder, ours, theirs = tmp_path / "kv", "a" * 32, "b" * 32
    folder.mkdir()
    for name in (ours, theirs):
        (folder / f"{name}.pool").touch()
        Leases(folder).write(Lease(name[1:] + "0", "", "", [name], []))
    with (folder / f"{theirs}.pool").open() as pool:
        fcntl.flock(pool, fcntl.LOCK_EX)
        record.kv_dir = str(folder)
        cleanup.sweep(record)
        assert sorted(path.name for path in folder.iterdir()) == [f"{theirs[1:]}0.lease", f"{theirs}.pool"]
    record.kv_dir = str(folder)
    cleanup.sweep(record)
    assert not folder.exists()


@pytest.mark.parametrize("was_rebooted", [False, True])
def test_shared_memory_is_ours_only_until_a_reboot(record, tmp_path, was_rebooted):
    (tmp_path / "psm_1").touch()
    record.shared_files = [str(tmp_path / "psm_1")]
    record.boot_id += "x" * was_rebooted
    cleanup.sweep(record)
    assert (tmp_path / "psm_1").exists() == was_rebooted


def test_down_fails_when_something_stays(record, monkeypatch):
    record.save()
    monkeypatch.setattr(cleanup.storage, "release", lambda _: ["/mnt/kv is still mounted"])
    with pytest.raises(typer.Exit) as ending:
        down.command()
    assert ending.value.exit_code == 1


def test_the_kv_folders_of_all_plans_are_cleared(record, tmp_path):
    folders = [tmp_path / place / "pdctl-0-d" for place in ("old", "new", "old")]
    storage.prepare_scratch(record)
    for folder in folders:
        transfer = SimpleNamespace(kv_dir=str(folder))
        storage.prepare(SimpleNamespace(name="d", mounts=(), transfer=transfer, disk_cache=None), record)
        (folder / f"{'a' * 32}.pool").touch()
    cleanup.sweep(record)
    assert [folder for folder in folders if folder.parent.exists()] == []
