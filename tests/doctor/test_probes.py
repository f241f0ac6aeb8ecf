"""A probe's printed command, its live run, and the reader that they share."""

import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

from pdctl.doctor.api import diagnose_log
from pdctl.doctor.catalog import all_rules
from pdctl.doctor.diagnosis import diagnose
from pdctl.doctor.facts import Facts
from pdctl.doctor.live.probing import run_here
from pdctl.doctor.live.quick import quick_facts
from pdctl.doctor.pasted.excerpt import read_log
from pdctl.doctor.probes import Probe
from pdctl.doctor.wording import fill
from pdctl.engine.inspection import inspect_engine
from tests.cli.in_process import run
from tests.doctor.samples import CRASH, SERVED, ids, traceback
from tests.doctor.test_live import HOST
from tests.engine.stand_ins import make_environment, write_files

NO_NMS = "RuntimeError: operator torchvision::nms does not exist"
SHADOWED = "ImportError: cannot import name 'LLM' from 'vllm' (unknown location)"
MISMATCH = "RuntimeError: NIXL compatibility hash mismatch"
NO_OP = "AttributeError: '_OpNamespace' '_C' object has no attribute 'silu_and_mul'"
ENGINE = (
    """vllm serve m --dtype {} --kv-transfer-config {{"kv_connector":"NixlConnector","kv_role":"kv_both"}}"""
)


def output(probe, text, status):
    return f"\npdctl-probe {probe}\n{text}\npdctl-probe exit {status}\n"


def by_id(findings):
    return {finding.id: finding for finding in findings}


def live_facts(python, log):
    facts = quick_facts(HOST, inspect_engine(python), None, None)
    return replace(facts, lines=tuple(read_log("pair/decode-0", [log])))


def test_every_rule_names_a_real_probe():
    values = {"module": "vllm", "library": "libz.so.1", "namespace": "_C", "op": "add"}
    names = [each.probe for rule in all_rules() for each in (rule, *rule.cases) if each.probe]
    assert names
    assert [name for name in names if not Probe.named(fill(name, values))] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("log", "files", "rule_id", "status"),
    [
        (NO_NMS, {"torchvision.py": "raise OSError"}, "torchvision-mismatch", "confirmed"),
        (
            NO_NMS,
            {"torchvision.py": "import os; os.kill(os.getpid(), 9)"},
            "torchvision-mismatch",
            "confirmed",
        ),
        (NO_NMS, {"torchvision.py": ""}, "torchvision-mismatch", "dropped"),
        (NO_NMS, {}, "torchvision-mismatch", "dropped"),
        ("RuntimeError: NIXL is not available", {}, "nixl-missing", "confirmed"),
        ("ModuleNotFoundError: No module named 'ray'", {}, "module-missing", "confirmed"),
        ("ModuleNotFoundError: No module named 'ray'", {"ray.py": "1 / 0"}, "module-missing", "dropped"),
        ("OSError: libabsent.so.3: cannot open shared object file", {}, "library-missing", "confirmed"),
        ("OSError: libm.so.6: cannot open shared object file", {}, "library-missing", "dropped"),
        (SHADOWED, {"../../../work/vllm/__init__.py": "1 / 0"}, "package-shadowed", "confirmed"),
        (SHADOWED, {}, "package-shadowed", "dropped"),
    ],
)
def test_a_probe_gives_one_answer_live_and_pasted(tmp_path, monkeypatch, log, files, rule_id, status):
    (tmp_path / "my env/work").mkdir(parents=True)
    python = make_environment(tmp_path / "my env", {"vllm/__init__.py": "", **files})
    monkeypatch.chdir(tmp_path / "my env/work")
    live = by_id(diagnose(live_facts(python, log), run_here))[rule_id]
    assert (live.status, live.probe_command) == (status, "")

    command = diagnose_log(log, inspect_engine(python))[0].probe_command
    shell = subprocess.run(["sh", "-c", command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    pasted = by_id(diagnose_log(f"{log}\n$ {command}\n{shell.stdout}"))[rule_id]
    assert (pasted.status, pasted.probe_command) == (status, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wanted", "status", "shown"),
    [
        ("vllm<0.20", "confirmed", "acme 1.0 requires vllm<0.20, not 0.32.0"),
        ("vllm<0.20; extra == 'old'", "suspected", "acme 1.0, vllm 0.32.0"),
    ],
)
def test_an_unknown_error_asks_once_for_the_versions(tmp_path, wanted, status, shown):
    metadata = {
        "acme-1.0.dist-info/METADATA": f"Name: Acme\nVersion: 1.0\nRequires-Dist: {wanted}\n",
        "vllm-0.32.0.dist-info/METADATA": "Name: vllm\nVersion: 0.32.0\n",
    }
    log = traceback("KeyError: 7", "step", file="/env/site-packages/acme/a.py")
    command = diagnose_log(log)[0].probe_command
    env = {"PATH": f"{Path(sys.executable).parent}:/bin", "PYTHONPATH": str(write_files(tmp_path, metadata))}
    printed = textwrap.indent(command, "    ")
    shell = subprocess.run(["sh", "-c", printed], capture_output=True, text=True, env=env)
    (finding,) = diagnose_log(f"{log}$ {printed}\n{shell.stdout}")
    assert (finding.status, finding.probe_command) == (status, "")
    assert shown in finding.probe_result and "beside vLLM 0.32.0" in finding.evidence


@pytest.mark.parametrize(
    ("log", "probe", "text", "status"),
    [
        ("Illegal instruction", "cpu", "Flags:   fpu sse2 lahf_lm", "confirmed"),
        ("Illegal instruction", "cpu", "Flags:   fpu sse2 lahf_lm avx2", "suspected"),
        ("Illegal instruction", "cpu", "Flags:   fp asimd", "suspected"),
        ("Bus error", "shm", "shm   65536   0   65536   0% /dev/shm", "confirmed"),
        ("Bus error", "shm", "tmpfs   9000000   0   9000000   0% /dev/shm", "suspected"),
    ],
)
def test_a_bare_signal_is_tested_against_the_machine(log, probe, text, status):
    assert f"pdctl-probe {probe};" in diagnose_log(log)[0].probe_command
    assert diagnose_log(log + output(probe, text, 0))[0].status == status


def test_a_probes_output_names_the_cause_behind_a_symptom():
    (asking,) = diagnose_log(CRASH)
    assert asking.status == "suspected"
    warning = "WARNING Failed to import from vllm._C with ImportError('libnuma.so.1: cannot open')"
    (finding,) = diagnose_log(CRASH + output(asking.probe, f"{warning}\n{NO_OP}", 1))
    assert (finding.id, finding.severity, finding.status) == ("libnuma-missing", "error", "confirmed")
    assert not finding.probe_command


def test_a_probe_that_fails_for_one_cause_does_not_confirm_another():
    versions = "vllm==0.32.0+cpu\ntorch==2.12.0+cpu\n"
    pasted = output("op _C.silu_and_mul", "ImportError: libnuma.so.1: cannot open shared object file", 1)
    findings = by_id(diagnose_log(versions + CRASH + pasted))
    assert (findings["libnuma-missing"].status, findings["wrong-torch-version"].status) == (
        "confirmed",
        "suspected",
    )


def test_a_dropped_cause_gets_no_fix_and_the_error_stays():
    first, dropped = diagnose_log(NO_NMS + output("import torchvision", "", 0))
    assert (first.severity, NO_NMS in first.evidence) == ("error", True)
    assert (dropped.id, dropped.severity, dropped.commands) == ("torchvision-mismatch", "info", ())


@pytest.mark.parametrize(
    "pasted",
    [
        output("op _C.silu_and_mul", "sh: 1: python: not found", 127),
        output("op _C.silu_and_mul", "ModuleNotFoundError: No module named 'torch'", 1),
        "\npdctl-probe op _C.silu_and_mul\n",
        output("import torch", "", 0),
    ],
)
def test_an_output_that_shows_nothing_leaves_the_question_open(pasted):
    (finding,) = diagnose_log(CRASH + pasted)
    assert (finding.id, finding.status, bool(finding.probe_command)) == ("cpu-op-missing", "suspected", True)


def test_both_roles_settings_are_compared_over_two_hosts():
    def tested(*dtypes):
        return diagnose_log(MISMATCH + "".join(output("roles", ENGINE.format(each), 0) for each in dtypes))[0]

    assert (tested("half", "bfloat16").status, tested("half", "float16").status) == ("confirmed", "suspected")
    assert "--dtype is bfloat16 and half" in tested("half", "bfloat16").probe_result
    assert "each host" in tested("half").probe_result


@pytest.mark.slow
def test_live_roles_are_those_of_the_deployment_with_the_error():
    argv = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    with (
        subprocess.Popen([*argv, *ENGINE.format("half").split()], stdin=subprocess.PIPE) as one,
        subprocess.Popen([*argv, ENGINE.format("bfloat16"), ""], stdin=subprocess.PIPE) as other,
    ):
        facts = Facts(deployments=({"name": "pair", "instances": [{"pid": one.pid}, {"pid": other.pid}]},))
        probe, finding = Probe("roles", ""), diagnose_log(MISMATCH)[0]
        for log, status in (("pair/decode-0", "confirmed"), ("other/decode-0", "suspected")):
            assert probe.read(run_here(probe, replace(finding, evidence=f"in {log}"), facts))[0] == status


@pytest.mark.slow
def test_nothing_is_imported_on_a_logs_word_or_from_the_current_folder(tmp_path, monkeypatch):
    trace = f"open({str(tmp_path / 'ran')!r}, 'w')"
    python = make_environment(tmp_path / "env", {"vllm/__init__.py": "", "stray.py": trace})
    monkeypatch.chdir(write_files(tmp_path / "work", {"torchvision.py": trace}))
    log = f"pdctl probe: import of stray failed\n{NO_NMS}\nModuleNotFoundError: No module named 'stray'"
    facts = live_facts(python, log)
    assert run_here(Probe("import", "stray"), diagnose_log(log)[0], facts) is None
    assert by_id(diagnose(facts, run_here))["torchvision-mismatch"].status == "dropped"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name",
    ["import os; os.abort()", "import a.b", "module a.b", "library /tmp/a.so", "op load_library.x", "sh"],
)
def test_a_subject_is_a_plain_name(name):
    assert Probe.named(name) is None


def test_one_command_is_printed_and_none_for_a_run_that_worked():
    findings = diagnose_log(f"{NO_NMS}\n{SHADOWED}")
    assert len(ids(findings, "error")) == 2
    assert [bool(each.probe_command) for each in findings] == [True, False]
    assert not any(each.probe_command for each in diagnose_log(f"{NO_NMS}\n{SERVED}"))


def test_an_output_may_come_in_a_file_of_its_own_as_windows_saves_it(tmp_path, home):
    (tmp_path / "log").write_text("ModuleNotFoundError: No module named 'ray'")
    assert "echo pdctl-probe module ray" in run("doctor", tmp_path / "log").stdout
    (tmp_path / "out").write_bytes(output("module ray", "None", 0).replace("\n", "\r\n").encode("utf-16"))
    assert "Confirmed: Python does not find ray" in run("doctor", tmp_path / "log", tmp_path / "out").stdout
