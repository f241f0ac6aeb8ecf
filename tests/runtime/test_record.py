import json
import os

import pytest

from pdctl.errors import BadInputError, PdctlError
from pdctl.runtime.store import state_file as records

# As released. Every later release must open it whole.
VERSION_1 = {
    "version": 1,
    "token": "0123456789abcdef",
    "boot_id": "another boot",
    "owner": [1, 2],
    "ports": [8000, 8100],
    "scratch": "/tmp/pdctl-0123456789abcdef",
    "kv_dir": "/mnt/kv/pdctl-0-d",
    "made_dirs": ["/mnt/kv"],
    "mounts": ["/mnt/kv"],
    "shared_files": ["/dev/shm/psm_1"],
    "status": {
        **{"name": "d", "state": "ready", "url": "http://127.0.0.1:8000", "model": "m"},
        "transfer": {"connector": "tmpfs", "verified": True},
        "proxy": {"pid": 3},
        "instances": [
            {
                "name": "prefill-0",
                "role": "prefill",
                "url": "u",
                "cpus": [0],
                "memory_nodes": [0],
                "devices": [],
            }
        ],
    },
}


def store(text):
    records.folder_of("d").mkdir(parents=True)
    (records.folder_of("d") / "state.json").write_text(text)


def test_version_1_opens_and_survives_a_save(home):
    store(json.dumps(VERSION_1))
    record = records.load("d")
    assert (record.mounts, record.status.instances[0].cpus, record.is_running) == (["/mnt/kv"], [0], False)
    record.save()
    assert records.load("d") == record


@pytest.mark.parametrize(
    ("text", "complaint"), [('{"version": 2}', "newer pdctl"), ("{", "damaged"), ("[]", "damaged")]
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
