"""The real error is shown, and nothing is guessed."""

import pytest

from pdctl.doctor.api import diagnose_log
from pdctl.doctor.catalog import all_rules
from pdctl.engine.environment import Engine
from tests.doctor.samples import traceback

WRAPPERS = (
    "subprocess.CalledProcessError: Command '['cmake', '.']' returned non-zero exit status 1.\n"
    "error: subprocess-exited-with-error\nERROR: Failed building wheel for vllm\n"
)


@pytest.mark.parametrize(
    "reason",
    [
        "CMake Error at cmake/a.cmake:3 (message):\nThe frobnicator is absent",
        "csrc/a.cpp:10:5: error: 'foo' was not declared in this scope",
        "a.cpp:(.text+0x1): undefined reference to `foo'",
    ],
)
def test_a_tool_speaks_before_the_call_that_failed(reason):
    (finding,) = diagnose_log(f"{reason}\n{WRAPPERS}")
    assert (finding.id, finding.evidence, finding.commands) == ("unknown-error", reason, ())
    assert "Failed building wheel" in str(finding.consequences)


def test_a_tool_speaks_before_the_exception_that_quotes_it():
    log = "RuntimeError: Error building extension 'x'\na.cu(3): error: identifier \"y\" is undefined\n"
    assert diagnose_log(log)[0].evidence.startswith("a.cu(3)")


def test_a_wrapper_alone_asks_for_the_whole_output():
    (finding,) = diagnose_log(WRAPPERS)
    assert "whole output" in finding.fix


def test_the_exception_comes_with_its_innermost_frames():
    (finding,) = diagnose_log(traceback("KeyError: 7", "a", "b", "c", "d"))
    assert finding.evidence.splitlines() == ["KeyError: 7", *(f"at vllm/model.py:12 in {f}" for f in "dcb")]


def test_frames_of_another_process_are_not_mixed_in():
    own = traceback("KeyError: 7", "a", prefix="(Worker_TP0 pid=1) ").splitlines()
    other = traceback("KeyError: 8", "b", prefix="(Worker_TP1 pid=2) ").splitlines()
    log = "\n".join(line for pair in zip(own, other, strict=True) for line in pair)
    assert diagnose_log(log)[0].evidence == "KeyError: 7\nat vllm/model.py:12 in a"


@pytest.mark.parametrize("file", ["/env/vllm_ascend/worker/model_runner.py", "/env/triton/runtime/jit.py"])
def test_a_banner_or_a_broad_file_name_names_no_family(file):
    log = "INFO Platform plugin ascend is activated\n" + traceback("KeyError: 7", "run", file=file)
    (finding,) = diagnose_log(log)
    assert (finding.id, finding.family) == ("unknown-error", "general")


def test_no_command_is_printed_without_a_rule():
    wordings = [each for rule in all_rules() if rule.is_fallback for each in (rule, *rule.cases)]
    assert wordings
    assert [each.commands for each in wordings if each.commands] == []


@pytest.mark.parametrize(
    ("name", "is_shown"), [("vllm/a.py", True), ("b.py", False), ("vllm/../b.py", False)]
)
def test_a_live_engine_shows_its_own_source_and_no_other_file(tmp_path, name, is_shown):
    (tmp_path / "vllm").mkdir()
    (tmp_path / name).write_text("\n" * 10 + "if size > limit:\n    raise KeyError(size)\n")
    engine = Engine("python", "0.32.0", "cpu", "module", site_dirs=(str(tmp_path),))
    evidence = diagnose_log(traceback("KeyError: 7", "run", file=tmp_path / name), engine)[0].evidence
    assert evidence.endswith("a.py:11: if size > limit:\na.py:12: raise KeyError(size)") == is_shown
    assert ("limit" in evidence) == is_shown
