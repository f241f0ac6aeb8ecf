"""Prefill's and decode's logs together."""

import pytest

from pdctl.doctor.api import diagnose_log, read_files
from pdctl.doctor.judge import judge
from tests.doctor.samples import DECODE_FAULT, PREFILL_CRASH, SERVED, ids


@pytest.fixture
def both(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def findings(prefill, decode=DECODE_FAULT):
        (tmp_path / "prefill.log").write_text(prefill)
        (tmp_path / "decode.log").write_text(decode)
        return judge(read_files(["decode.log", "prefill.log"]))

    return findings


def test_a_transfer_fault_is_folded_under_the_crash_of_its_peer(both):
    (finding,) = both(PREFILL_CRASH)
    assert finding.id == "device-out-of-memory"
    assert "prefill.log went first, at 10:00:01; decode.log's transfer failed at 10:00:20" in finding.evidence
    assert "request cmpl-5f3a9c21" in finding.evidence
    assert "handshake_failed" in str(finding.consequences)


def test_a_crash_that_came_later_is_not_the_cause(both):
    findings = both(PREFILL_CRASH.replace("10:00:01", "10:05:00"))
    assert ids(findings) == ["nixl-handshake-failed", "device-out-of-memory"]
    assert "decode.log failed first" in findings[0].evidence


def test_a_peer_that_was_stopped_is_the_cause(both):
    assert ids(both("INFO 03-01 10:00:05 [core.py:1] Shutdown initiated\n"), "error") == ["peer-stopped"]
    assert "peer-stopped" not in ids(both("INFO 03-01 10:00:25 [core.py:1] Shutdown initiated\n"))


@pytest.mark.parametrize(
    ("time", "words"), [("10:00:10", "may have been killed"), ("10:00:30", "was running")]
)
def test_a_peer_without_an_error_is_judged_by_where_its_log_ends(both, time, words):
    assert words in both(f"INFO 03-01 {time} [a.py:1] all is well\n")[0].fix


def test_a_peer_that_starts_afterwards_was_down(both):
    assert "it was down" in both("INFO 03-01 10:00:30 [a.py:1] vLLM API server version 0.32.0\n")[0].fix


def test_a_crash_that_the_peer_has_recovered_from_is_not_the_cause(both):
    findings = both(PREFILL_CRASH + "INFO 03-01 10:00:10 [a.py:1] Application startup complete.\n")
    assert "nixl-handshake-failed" in ids(findings)


def test_one_side_alone_asks_for_the_other():
    assert diagnose_log(DECODE_FAULT)[0].fix.startswith("The other side may have died: read its log")


def test_an_environment_report_is_not_taken_for_the_peer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text(DECODE_FAULT)
    (tmp_path / "b").write_text("INFO 03-01 09:00:00 Automatically detected platform cuda.\ntorch==2.13.0\n")
    assert judge(read_files(["a", "b"]))[0].fix.startswith("The other side may have died")


def test_the_shutdown_of_one_side_does_not_silence_the_other(both):
    stopped = "INFO:     Application startup complete.\nINFO:     Shutting down\n"
    assert ids(both(PREFILL_CRASH, stopped), "error") == ["device-out-of-memory"]


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


@pytest.mark.parametrize(
    "text",
    [
        f"**Decode log:**\n{DECODE_FAULT}\n### Prefill\n{PREFILL_CRASH}",
        f"==> decode.log <==\n{DECODE_FAULT}==> prefill.log <==\n{PREFILL_CRASH}",
        prefixed("decode-1   | ", DECODE_FAULT) + prefixed("prefill-1  | ", PREFILL_CRASH),
        prefixed("[pod/decode-7/vllm] ", DECODE_FAULT) + prefixed("[pod/prefill-3/vllm] ", PREFILL_CRASH),
        prefixed("10:00:01.000 prefill-0 | ", PREFILL_CRASH)
        + prefixed("10:00:20.000 decode-0  | ", DECODE_FAULT),
    ],
    ids=["headings", "tail", "compose", "kubectl", "pdctl logs"],
)
def test_both_logs_can_be_in_one_text(text):
    (finding,) = diagnose_log(text)
    assert "went first" in finding.evidence


def test_an_error_that_the_peer_served_past_did_not_cause_the_fault():
    prefill = f"INFO 03-01 09:00:00 [a.py:1] up\n{SERVED}KeyError: 'a'\n"
    prefill += f"INFO 03-01 11:00:00 [a.py:1] on\n{SERVED.splitlines()[1]}\n"
    findings = diagnose_log(f"Prefill log:\n{prefill}Decode log:\n{DECODE_FAULT}")
    assert ids(findings) == ["nixl-handshake-failed", "unknown-error"]
    assert "so it was running" in findings[0].fix
