import gzip
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdctl.doctor.api import diagnose_log, read_files
from pdctl.doctor.judge import judge
from pdctl.doctor.pasted.excerpt import WHOLE
from pdctl.doctor.pasted.reading import read_blocks
from pdctl.errors import BadInputError
from tests.doctor.samples import CASES, CRASH, SERVED, ids

REPORT = """\
PyTorch version              : 2.11.0+cpu
Model name:            Some CPU
[pip3] flashinfer-python==0.6.9
vLLM Version                 : 0.22.0
"""
PIP_LIST = "Package   Version\n-------- -------\ntorch     2.9.1\ntorch_npu 2.8.0\n"
COMMAND = """\
vllm serve org/model \\
  --kv-transfer-config '{
    "kv_connector": "NixlConnector",
    "kv_role": "decode"
  }'
"""
WORKED = "WARNING 01-01 10:00:00 [a.py:1] Failed to import from vllm._C: ImportError: no such file\n" + SERVED


def each_line(prefix, suffix=""):
    return lambda text: "".join(f"{prefix}{line}{suffix}\n" for line in text.splitlines())


PASTINGS = {
    "no line breaks": lambda text: text.replace("\n", " "),
    "colours": each_line("\x1b[1;36m", "\x1b[0m"),
    "colours without escapes": each_line("[1;36m", "[0m"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "quote": each_line("> > "),
    "fence": lambda text: f"<details>\n```text\n{text}```\n</details>",
    "escaped markdown": lambda text: text.replace("_", "\\_"),
    "html": lambda text: text.replace("'", "&#39;").replace('"', "&quot;"),
    "compose": each_line("vllm-1  | "),
    "kubectl": each_line("[pod/decode-7d9/vllm] 2026-03-01T10:00:00.123456789Z "),
    "cri": each_line("2026-03-01T10:00:00.123456789+01:00 stderr F "),
    "journal": each_line("Mar  1 10:00:00 box vllm[812]: "),
    "ray": each_line("\x1b[36m(RayWorkerWrapper pid=77, ip=192.0.2.4)\x1b[0m "),
    "docker json": lambda text: "".join(
        json.dumps({"log": f"{line}\n"}) + "\n" for line in text.splitlines()
    ),
}


def verdict(findings):
    return [(finding.id, finding.severity) for finding in findings]


@pytest.mark.parametrize("paste", PASTINGS.values(), ids=PASTINGS)
def test_the_way_it_was_pasted_does_not_matter(paste):
    for text in (CRASH, REPORT, PIP_LIST, COMMAND, WORKED, "INFO ok\nZeroDivisionError: by zero\n"):
        expected = verdict(diagnose_log(text))
        assert expected
        assert verdict(diagnose_log(paste(text))) == expected


@pytest.mark.slow
@pytest.mark.parametrize("paste", PASTINGS.values(), ids=PASTINGS)
def test_nor_for_any_rule(paste):
    assert [rule_id for rule_id, text in CASES if ids(diagnose_log(paste(text)))[:1] != [rule_id]] == []


@pytest.mark.parametrize("width", [80, 100])
def test_lines_that_a_terminal_broke_are_joined(width):
    broken = [line[at : at + width] for line in CRASH.splitlines() for at in range(0, len(line), width)]
    assert diagnose_log("\n".join(broken)) == diagnose_log(CRASH)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "gzip"])
def test_encodings(tmp_path, encoding):
    text = f"café\n{CRASH}"
    path = tmp_path / "log"
    path.write_bytes(gzip.compress(text.encode()) if encoding == "gzip" else text.encode(encoding))
    assert ids(judge(read_files([str(path)]))) == ["cpu-op-missing"]


@pytest.mark.parametrize("damage", [b"\xff\n", bytes(101)])
def test_a_damaged_log_is_still_utf_8(tmp_path, damage):
    (tmp_path / "log").write_bytes(damage + "INFO ü → é\n".encode())
    assert "INFO ü → é" in "".join(read_blocks(str(tmp_path / "log")))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "is empty"),
        (b"Dear all, lunch is at noon.\n", "nothing that doctor can read"),
        (bytes(range(256)) * 9, "is not text"),
        (gzip.compress(CRASH.encode())[:-20], "can't read"),
    ],
)
def test_what_cannot_be_read_is_refused(tmp_path, content, complaint):
    (tmp_path / "log").write_bytes(content)
    with pytest.raises(BadInputError, match=complaint):
        read_files([str(tmp_path / "log")])


def test_facts_of_several_files_are_combined(tmp_path):
    (tmp_path / "log").write_text(CRASH)
    (tmp_path / "env").write_text(REPORT)
    assert ids(judge(read_files([str(tmp_path / "log"), str(tmp_path / "env")]))) == ["cuda-vllm-wrong-torch"]


CONFIG = "model: org/m\nport: 8100\nkv-transfer-config:\n  kv_connector: NixlConnector\n  kv_role: decode\n"


@pytest.mark.parametrize(
    "text",
    [
        CONFIG,
        CONFIG.replace("kv-transfer-config", "kv_transfer_config").replace("\n", "\r\n"),
        f"It is started with:\n```yaml\n{CONFIG}```\n",
        """kv-transfer-config: '{"kv_connector": "NixlConnector", "kv_role": "decode"}'\n""",
    ],
)
def test_a_config_file_is_read_as_its_command_line(tmp_path, text):
    (tmp_path / "serve.yaml").write_text(text)
    assert judge(read_files([str(tmp_path / "serve.yaml")])) == diagnose_log(COMMAND)


@pytest.mark.parametrize("text", [CONFIG.replace("  ", "\t"), CONFIG.replace("port: ", "port:\xa0")])
def test_a_config_file_that_is_not_yaml_is_named(text):
    (finding,) = diagnose_log(text)
    assert (finding.id, "line " in finding.evidence) == ("config-unreadable", True)


def test_a_config_file_gives_switches_and_values(tmp_path):
    (tmp_path / "serve.yaml").write_text("enforce-eager: true\ntrust-remote-code: false\ndtype: half\n")
    assert read_files([str(tmp_path / "serve.yaml")]).settings == {"--enforce-eager": "", "--dtype": "half"}


def test_a_start_in_the_middle_of_a_long_log_ends_the_shutdown_before_it():
    filler = f"INFO 03-01 10:00:00 [a.py:1] {'running ' * 40}\n" * 3000
    run = f"{SERVED}{filler}INFO:     Shutting down\n{filler}"
    assert ids(diagnose_log(run * 2 + SERVED + filler + "KeyError: 'x'\n"), "error") == ["unknown-error"]


@pytest.mark.slow
@pytest.mark.parametrize("line_end", ["\n", " "])
@pytest.mark.parametrize(
    ("fault", "rule_id"), [(CRASH, "cpu-op-missing"), ("KeyError: 'x'\n", "unknown-error")]
)
def test_a_fault_in_the_middle_of_a_long_log_is_found_in_bounded_memory(tmp_path, line_end, fault, rule_id):
    filler = f"INFO 03-01 10:00:00 [loggers.py:1] Engine 000: {'running ' * 40}{line_end}" * 2**16
    path = tmp_path / "log"
    path.write_text(filler + fault + filler)
    assert path.stat().st_size > 80 * WHOLE
    tracemalloc.start()
    try:
        facts = read_files([str(path)])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert ids(judge(facts)) == [rule_id]
    assert peak < path.stat().st_size / 4


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["a", " ", "(", "a.", "1", 'File "', "vllm serve ", "torch ", "UCX_A", "> "])
def test_a_huge_line_does_not_hide_what_follows(unit):
    assert ids(diagnose_log(unit * (WHOLE // len(unit)) + "\n" + CRASH))[0] == "cpu-op-missing"


FRAGMENTS = [
    "--kv-transfer-config ",
    "{",
    "}",
    '"kv_connector":',
    '"kv_role":',
    "[]",
    "torch==",
    "2.",
    "9",
    "\n",
]


@pytest.mark.slow
@given(st.lists(st.sampled_from([*FRAGMENTS, "vllm serve ", "Error: ", "\x1b[2J"]) | st.text(max_size=4)))
def test_no_text_crashes_doctor_or_reaches_the_terminal_raw(pieces):
    for finding in diagnose_log("".join(pieces)):
        assert "\x1b" not in finding.summary + finding.evidence + finding.fix


@pytest.mark.parametrize(
    ("prefill", "decode", "expected"),
    [
        ("--dtype half", "--dtype float16", []),
        ("--dtype half", "--dtype bfloat16", ["roles-disagree"]),
        ("--dtype $TYPE --block-size $SIZE", "--dtype $TYPE --block-size $SIZE", []),
        ("--kv-cache-dt fp8", "--kv_cache_dtype auto", ["roles-disagree"]),
        ("--attention-backend FLASH_ATTN", "--attention-backend TRITON_ATTN", ["roles-disagree"]),
        ("--max-num-seqs 8", "--max-num-seqs 64", []),
    ],
)
def test_roles_are_compared_by_what_shapes_kv(prefill, decode, expected):
    config = """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'"""
    assert ids(diagnose_log(f"vllm serve m {prefill} {config}\nvllm serve m {decode} {config}\n")) == expected
