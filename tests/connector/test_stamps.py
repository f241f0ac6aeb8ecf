"""What tells weights apart, without vLLM. test_on_scheduler.py has whole engines that differ."""

import os
import shutil
import time
from types import SimpleNamespace

import pytest

from pdctl.connector.adapters import AdapterLog, LoadedAdapters
from pdctl.connector.fingerprint import _plain, _uses_long_rope, process_start, weights_stamp
from pdctl.engine.stamps import local_stamp


def stamp(source, since=None, revision=None):
    model = SimpleNamespace(model=str(source), revision=revision, hf_config=None)
    return weights_stamp(model, time.time() if since is None else since)


def test_weights_of_one_size_and_date_differ_by_content(tmp_path):
    file, stamps = tmp_path / "model.safetensors", []
    for content in (b"a", b"b", b"a"):
        file.write_bytes(content * 2**21)
        os.utime(file, (0, 0))
        (tmp_path / f"notes-{len(stamps)}.json").touch()
        stamps.append(stamp(tmp_path))
    assert stamps[0] == stamps[2] != stamps[1]


def test_two_downloads_of_one_commit_are_equal(tmp_path):
    for date, name in enumerate("ab"):
        (tmp_path / name / "blobs").mkdir(parents=True)
        (tmp_path / name / "blobs/1f").write_bytes(bytes(2**21))
        os.utime(tmp_path / name / "blobs/1f", (date, date))
        (tmp_path / name / "model.safetensors").symlink_to("blobs/1f")
    assert stamp(tmp_path / "a") == stamp(tmp_path / "b")


@pytest.mark.parametrize("name", ["notes.txt", "model.safetensors", "model.gguf", "head.pt"])
def test_it_changes_when_the_plans_stamp_does(tmp_path, name):
    (tmp_path / "model.safetensors").touch()
    os.utime(tmp_path / "model.safetensors", (0, 0))
    own, planned = stamp(tmp_path), local_stamp(tmp_path)
    (tmp_path / name).touch()
    assert (stamp(tmp_path) == own) == (local_stamp(tmp_path) == planned)


def test_a_branch_is_stamped_by_its_commit():
    one, other = (type("Revision", (str,), {"resolved": commit})("main") for commit in "12")
    assert stamp("org/model", revision=one) != stamp("org/model", revision=other)


def test_weights_that_changed_during_the_start_are_refused(tmp_path):
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(RuntimeError, match="changed while this engine loaded them"):
        stamp(tmp_path, since=process_start())


def test_a_config_is_equal_wherever_it_was_read():
    def config(path):
        return {"text": {"_name_or_path": path, "transformers_version": path, 1: {2, 3}, "hook": object()}}

    assert _plain(config("/a")) == _plain(config("/b")) == {"text": {"1": ["2", "3"], "hook": "object"}}


def test_the_context_counts_only_where_it_switches_long_rope():
    def uses(context, **rope):
        text = SimpleNamespace(rope_parameters=rope, original_max_position_embeddings=4096)
        return _uses_long_rope(SimpleNamespace(hf_text_config=text, max_model_len=context))

    assert [uses(4096, long_factor=[2]), uses(4097, long_factor=[2]), uses(4097)] == [False, True, False]


def salt_after_loading(folder, adapter, while_loading=lambda: None):
    manager = type("Manager", (), {"_load_adapter": lambda *_: while_loading()})
    log, wanted = AdapterLog(folder), SimpleNamespace(lora_int_id=1, lora_path=str(adapter))
    log.watch(manager, str)
    manager()._load_adapter(wanted)
    request = SimpleNamespace(
        lora_request=wanted, cache_salt="key", block_hashes=[], update_block_hashes=list
    )
    LoadedAdapters([log.path]).salt(request)
    return request.cache_salt


def test_an_adapter_goes_by_content_unless_that_changes_as_it_is_read(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    (first / "adapter_config.json").write_text("{}")
    shutil.copytree(first, second, copy_function=shutil.copyfile)
    salt = salt_after_loading(tmp_path, first)
    assert salt.startswith("key/") and salt == salt_after_loading(tmp_path, second)
    changed = salt_after_loading(tmp_path, second, (second / "adapter_model.safetensors").touch)
    assert changed not in (salt, salt_after_loading(tmp_path, second))
