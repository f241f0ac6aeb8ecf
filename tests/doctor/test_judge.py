import shlex

import pytest

from pdctl.doctor.api import diagnose_log
from pdctl.engine.environment import Engine
from tests.doctor.samples import CRASH, SERVED, ids

DEAD = "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.\n"


def test_consequences_are_folded_under_their_cause():
    (finding,) = diagnose_log(CRASH)
    assert finding.id == "cpu-op-missing"
    assert any("WorkerProc failed" in text for text in finding.consequences)


def test_the_setting_behind_an_error_is_evidence_and_no_consequence():
    (finding,) = diagnose_log("UCX_TLS=ze_ipc,tcp\nUCX  WARN  transport 'ze_ipc' is not available\n")
    assert (finding.evidence.splitlines()[-1], finding.consequences) == ("UCX_TLS=ze_ipc,tcp", ())


def test_versions_turn_a_symptom_into_its_cause():
    (finding,) = diagnose_log(CRASH + "vllm==0.32.0+cpu\ntorch==2.11.0+cpu\n")
    assert (finding.id, finding.severity) == ("wrong-torch-version", "error")
    assert "torch==2.13.0+cpu" in finding.commands[0]


def test_the_same_versions_alone_are_only_a_warning():
    assert ids(diagnose_log("vllm==0.32.0+cpu\ntorch==2.11.0+cpu\n"), "warning") == ["wrong-torch-version"]


def test_the_engine_supplies_what_its_log_does_not_say():
    engine = Engine("/my env/bin/python", "0.32.0", "cpu", "module")
    assert ids(diagnose_log("ValueError: No available memory for the cache blocks.", engine))[0].startswith(
        "cpu-"
    )
    fix = diagnose_log("RuntimeError: operator torchvision::nms does not exist", engine)[0].commands[0]
    assert engine.python in shlex.split(fix)


def test_an_unknown_error_is_the_first_real_one():
    log = f"ERROR EngineCore failed to start.\nKeyError: 'a'\nTypeError: b\n{DEAD}"
    (finding,) = diagnose_log(SERVED + log)
    assert (finding.id, finding.severity, finding.evidence) == ("unknown-error", "error", "KeyError: 'a'")


def test_a_harmless_warning_does_not_hide_an_unknown_error():
    log = "ERROR Failed to import Triton kernels.\nModuleNotFoundError: No module named 'yaml'\n"
    assert ids(diagnose_log(log), "error") == ["module-missing"]


def test_the_search_for_other_platforms_is_not_taken_for_a_cause():
    probe = "DEBUG XPU platform is not available because: No module named 'intel_extension_for_pytorch'\n"
    assert ids(diagnose_log(probe + "RuntimeError: Failed to infer device type")) == ["no-platform"]


def test_a_traceback_that_was_cut_short_is_still_a_failure():
    log = 'Traceback (most recent call last):\n  File "/env/a.py", line 1, in <module>\n    import b\n'
    assert ids(diagnose_log(log), "error") == ["unknown-error"]


@pytest.mark.parametrize(
    "log",
    [
        "library.LibraryError_Odd: Odd",
        "socket.timeout: x",
        "free(): invalid pointer",
        "ERROR 01-01 10:00:00 [a.py:1] assert a < b",
    ],
)
def test_an_error_in_an_unusual_form_is_not_taken_for_health(log):
    assert ids(diagnose_log(log), "error") == ["unknown-error"]


def test_a_crash_after_serving_is_an_error():
    assert ids(diagnose_log(SERVED + "RuntimeError: CUDA out of memory.\n" + DEAD), "error") == [
        "device-out-of-memory"
    ]


def test_a_crash_is_not_excused_by_another_engine_that_started():
    assert ids(diagnose_log(CRASH + SERVED), "error") == ["cpu-op-missing"]


@pytest.mark.parametrize(
    "log",
    [
        "WARNING 01-01 10:00:00 Failed to import from vllm._C: ImportError('libcuda.so.1: cannot open')\n"
        + SERVED,
        "ERROR 01-01 10:00:00 [a.py:1] Cannot use FA version 2: compute capability is below 8\n" + SERVED,
        "ERROR Failed to load plugin x\nModuleNotFoundError: No module named 'x'\n" + SERVED,
        "[W101 10:00:00.1 utils.cpp:5] Warning: numa_migrate_pages failed. errno: 1\n" + SERVED,
        "ERROR 01-01 10:00:00 [a.py:1] Error retrieving safetensors: Repo id must be in a form, retrying 1\n",
        "E0000 00:00:1.1 1 cuda_dnn.cc:1] Unable to register cuDNN factory: already registered\n",
        "ERROR 01-01 10:00:00 [a.py:1] Error retrieving safetensors: Repo id must be in a form.\n",
        "sys.c:1 UCX  ERROR shmget(size=2097152 flags=0xfb0) for a pool failed: Operation not permitted\n",
        "Processed prompts: 100%\n[ERROR] TBE Subprocess[a] raise error[], main process disappeared!\n",
        "get_mempolicy: Operation not permitted\n" + SERVED,
        "torch==2.8.0\ntorchaudio==2.11.0\n" + SERVED,
        SERVED + "INFO Received request a1: prompt: 'RuntimeError: CUDA out of memory', params: x\n",
        SERVED + "ERROR ValueError: This model's maximum context length is 8 tokens.\n",
        SERVED + "ERROR:    Exception in ASGI application\nasyncio.exceptions.CancelledError\n" + SERVED[40:],
        SERVED + "ERROR:    Exception in ASGI application\nasyncio.exceptions.CancelledError\n",
        SERVED + "INFO:     Shutting down\nKeyboardInterrupt\n" + DEAD,
        SERVED
        + "Exception ignored in: <function X.__del__>\nTraceback (most recent call last):\nTypeError: x\n",
    ],
)
def test_a_run_that_worked_has_no_error(log):
    assert ids(diagnose_log(log), "error") == []


def test_pasted_text_is_quoted_in_a_fix():
    config = '{"kv_connector":"NixlConnector","kv_role":"kv_both","kv_connector_extra_config":%s}'
    extra = '{"shared_storage_path":"/a b; $(touch x) \\u001b[2J{python}"}'
    fix = diagnose_log(f"vllm serve m --kv-transfer-config '{config % extra}'")[0].fix
    assert " '/a b; $(touch x) {python}' " in fix


def test_secrets_are_masked_in_evidence():
    assert "hunter2" not in diagnose_log("OSError: bad login with HF_TOKEN=hunter2")[0].evidence
