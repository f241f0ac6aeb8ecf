import os

import pytest

from pdctl.engine.stamps import local_stamp
from pdctl.units import MIB
from tests.engine.stand_ins import write_files

FILES = {
    "model.safetensors": bytes(2 * MIB),
    **dict.fromkeys(
        ("config.json", "tokenizer.model.v3", "chat_template.jinja", "2_Dense/config.json"), b"0"
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_keeps_its_size_and_time_still_changes_the_stamp(tmp_path, name):
    file = write_files(tmp_path, FILES) / name
    before, old = local_stamp(tmp_path), file.stat()
    while file.stat().st_ctime_ns == old.st_ctime_ns:  # the kernel's clock moves in ticks
        file.write_bytes(b"1" * old.st_size)
        os.utime(file, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert local_stamp(tmp_path) != before


def test_files_that_vllm_does_not_read_leave_it_alone(tmp_path):
    before = local_stamp(write_files(tmp_path, FILES))
    others = ("README.md", "topology.yaml", "notes.txt", "results.json", "convert.py", "config.json.bak")
    assert local_stamp(write_files(tmp_path, dict.fromkeys((*others, "config.json"), "0"))) == before
    assert before and not local_stamp(tmp_path / "absent")


@pytest.mark.parametrize(
    ("name", "config"),
    [
        *[(name, "{}") for name in ("merges.txt", "tekken.json", "model.safetensors.index.json")],
        ("words.txt", '{"vocab_file": "words.txt"}'),
        *[(name, '{"auto_map": {}}') for name in ("layers.py", "labels.json", "stop.txt")],
    ],
)
def test_files_that_a_loader_a_config_or_the_models_code_reads_change_it(tmp_path, name, config):
    before = local_stamp(write_files(tmp_path, {"config.json": config, "net.py": "open('stop.txt')"}))
    assert local_stamp(write_files(tmp_path, {name: "0"})) != before
