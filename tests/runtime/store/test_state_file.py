import json
import os
from dataclasses import asdict
from pathlib import Path
from unittest.mock import Mock

import pytest

from pdctl.errors import BadInputError, PdctlError
from pdctl.runtime.store import state_file as records
from pdctl.runtime.system.cleanup import sweep_abandoned

# Written by release 3638bce, while it served.
VERSION_1 = json.loads((Path(__file__).parent / "state-version-1.json").read_text())


def store(text):
    records.folder_of("d").mkdir(parents=True)
    (records.folder_of("d") / "state.json").write_text(text)


def holds(new, old):
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    return all(map(holds, new, old)) and len(new) == len(old) if isinstance(old, list) else new == old


def test_version_1_opens_and_survives_a_save(home):
    store(json.dumps(VERSION_1))
    record = records.load("d")
    assert holds({"version": 1, **json.loads(json.dumps(asdict(record)))}, VERSION_1)
    assert (record.is_running, record.origin, record.status.instances[0].idle_cpus) == (False, None, [])
    record.save()
    assert records.load("d") == record


def test_version_2_opens_with_no_checkpoints(home):
    origin = {"folder": "/", "path": "t.yaml", "model": None, "overrides": [], "has_key_variable": False}
    store(json.dumps({**VERSION_1, "version": 2, "origin": origin}))
    record = records.load("d")
    assert (record.origin.path, record.status.instances[0].checkpoint) == ("t.yaml", "")


@pytest.mark.parametrize(
    ("text", "complaint"), [('{"version": 4}', "newer pdctl"), ("{", "damaged"), ("[]", "damaged")]
)
def test_an_unreadable_record_is_explained_and_kept(home, text, complaint):
    store(text)
    with pytest.raises(PdctlError, match=complaint):
        records.load("d")
    assert records.load_all() == []
    assert (records.folder_of("d") / "state.json").read_text() == text


def test_a_pid_alone_is_not_an_owner(home):
    store(json.dumps({**VERSION_1, "boot_id": records.boot_id()}))
    record = records.load("d")
    record.owner = pid, tick = records.identify(os.getpid())
    assert record.is_running
    record.owner = (pid, tick - 1)
    assert not record.is_running


@pytest.mark.parametrize("name", ["../d", "", ".", "a/b"])
def test_a_name_is_never_a_path(home, name):
    with pytest.raises(BadInputError):
        records.load(name)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write in another user's folder")
def test_what_root_writes_in_a_users_folder_stays_that_users(home):
    store(json.dumps(VERSION_1))
    os.chown(records.folder_of("d"), 4321, 4321)
    assert sweep_abandoned("d") == []
    owners = {path.name: path.stat().st_uid for path in records.folder_of("d").iterdir()}
    assert owners == {"state.json": 4321, "lock": 4321}


def test_a_record_that_may_not_be_read_names_the_fix(home, monkeypatch):
    store("{}")
    monkeypatch.setattr(Path, "read_bytes", Mock(side_effect=PermissionError(13, "Permission denied")))
    with pytest.raises(PdctlError, match="can't read the record of d") as caught:
        records.load("d")
    assert "sudo chown" in caught.value.fix
