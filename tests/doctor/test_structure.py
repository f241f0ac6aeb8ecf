"""Findings that follow from a log's structure and the known facts, with no rule for the case."""

from dataclasses import replace

import pytest

from pdctl.doctor.api import diagnose_log
from pdctl.doctor.judge import judge
from pdctl.doctor.pasted.excerpt import read_log
from pdctl.doctor.pasted.report import read_facts
from pdctl.engine.versions import NEWEST
from tests.doctor.samples import SERVED, ids

DEAD = "RuntimeError: Engine core initialization failed. See root cause above.\n"
CUDART = "ImportError: libcudart.so.12: cannot open shared object file"
ABI = "ImportError: /env/site-packages/{}.so: undefined symbol: _ZN3c105ErrorC2E\n"


def raised(error, *frames):
    """Each frame is `FILE FUNCTION [STATEMENT]`, the outermost first. A relative file is installed."""
    lines = ["Traceback (most recent call last):"]
    for frame in frames:
        file, function, *statement = frame.split()
        path = file if file.startswith("/") else f"/env/lib/python3.12/site-packages/{file}"
        lines += [f'  File "{path}", line 3, in {function}', f"    {' '.join(statement) or 'step()'}"]
    return "\n".join([*lines, error, ""])


def first(log):
    return diagnose_log(log)[0]


@pytest.mark.parametrize(
    ("frames", "blamed"),
    [
        (["vllm/a.py f", "acme/b.py g", "torch/_ops.py h", "/usr/lib/python3.12/enum.py i"], "acme"),
        (["acme/b.py g", "vllm/a.py f", "pydantic/main.py h"], "vLLM"),
        (["vllm/a.py <module>", "torch/__init__.py <module>"], "torch"),
        (["vllm/a.py f", "/src/vllm/vllm-ascend/vllm_ascend/ops/triton/a.py g"], "vllm-ascend"),
        (["/src/vllm/vllm/v1/ray/a.py f", "/tmp/torchinductor_me/ab/c.py call"], "vLLM"),
        (["/home/ray/vllm/vllm/a.py f", "/build/zmq/backend/_zmq.py g"], "vLLM"),
        (["vllm/a.py f", "/home/me/vllm/examples/run.py callback"], "The run"),
    ],
)
def test_the_deepest_frame_outside_python_and_torch_is_blamed(frames, blamed):
    assert first(raised("KeyError: 7", *frames)).summary.startswith(f"{blamed} fail")


def test_another_package_comes_with_its_version_and_its_tracker():
    finding = first("vllm==0.20.0\nlmcache==0.4.1\n" + raised("KeyError: 7", "vllm/a.py f", "lmcache/b.py g"))
    assert "raised in lmcache 0.4.1, beside vLLM 0.20.0" in finding.evidence
    assert "LMCache/LMCache" in finding.fix and "vllm-project" not in finding.fix


def test_a_suspicion_of_vllm_does_not_account_for_another_packages_error():
    versions = "vllm==0.24.0\ntorch==2.11.0+cu128\nflashinfer-python==0.6.9\n"
    own, other = (first(versions + raised(CUDART, f"{name}/a.py <module>")) for name in ("vllm", "acme"))
    assert own.id == "cuda-major-mismatch"
    assert other.summary.startswith("acme was built for another CUDA")


def test_a_library_that_does_not_load_is_blamed_without_frames():
    assert first(ABI.format("flash_attn_2_cuda")).summary.startswith("flash-attn ")


def test_a_failed_import_names_its_probe_and_no_feature():
    finding = first(raised("OSError: odd", "vllm/lora/a.py <module>", "acme/b.py <module>"))
    assert (finding.probe, "adapter" in finding.fix) == ("import acme", False)


def test_an_accident_in_a_feature_names_the_feature():
    finding = first(raised("IndexError: 4", "vllm/v1/spec_decode/a.py f", "vllm/utils/b.py g"))
    assert "speculative decoding" in finding.summary and "--speculative-config" in finding.fix


def test_a_crash_is_blamed_by_faulthandlers_frames():
    log = "Fatal Python error: Segmentation fault\nCurrent thread 0x7f (most recent call first):\n"
    log += "".join(f'  File "/env/site-packages/{name}/a.py", line 1 in f\n' for name in ("acme", "vllm"))
    assert first(log).summary.endswith("native code of acme")


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        (
            "subprocess.CalledProcessError: Command 'x' died with <Signals.SIGSEGV: 11>.\n"
            "RuntimeError: Error raised in subprocess:\nacme: no licence server\n",
            "acme: no licence server",
        ),
        ("RuntimeError: NCCL error: unhandled\nLast error:\nno route to rank 3\n", "no route to rank 3"),
        ("a.c:1 UCX  ERROR the moon is down\nnixlBackendError: NIXL_ERR_BACKEND\n", "the moon is down"),
        ("RuntimeError: call aclnnA failed\nEZ9999: Inner Error!\nEZ9999: k is odd\n", "k is odd"),
        ("RuntimeError: NPU function error, error code is 561103\nEZ1001: k is odd\n", "k is odd"),
        ("triton.compiler.errors.CompilationError: at 1:4:\nx = f(y)\n^\ny is odd\n", "y is odd"),
        (
            "ERROR NIXL transfer failure: handshake_failed\n" + raised("KeyError: 7", "vllm/a.py f"),
            "KeyError: 7",
        ),
        ("RuntimeError: Worker failed with error 'k is odd', please check the stack trace\n", "k is odd"),
        ("ValidationError: 1 validation error for A\nValue error, k is odd [type=value_error]\n", "k is odd"),
        ("E0101 10:00:00.1 7 a.cpp:8] the port is down\n", "the port is down"),
    ],
)
def test_the_innermost_message_is_the_finding(log, reason):
    (finding,) = diagnose_log(log + DEAD)
    assert finding.summary.endswith(reason)


@pytest.mark.parametrize(("inner", "shown"), [("KeyError: 7", "no such rope type"), ("OSError: odd", "odd")])
def test_only_a_failed_look_up_yields_to_the_exception_that_handles_it(inner, shown):
    outer = raised("ValueError: the model has no such rope type", "vllm/a.py f")
    log = raised(inner, "vllm/a.py f") + "During handling of the above exception, another occurred:\n" + outer
    assert first(log).summary.endswith(shown)


def test_the_thread_for_usage_statistics_crashes_no_engine():
    log = "Exception in thread Thread-1 (_report_usage_worker):\n" + raised("OSError: odd", "vllm/u.py f")
    log += "ERROR EngineCore failed to start.\n" + raised("KeyError: 7", "vllm/a.py f")
    assert first(log).summary.endswith("KeyError: 7")


def test_a_childs_notice_does_not_hide_its_traceback():
    log = "RuntimeError: Error raised in subprocess:\nloading\n" + raised("KeyError: 7", "acme/a.py f")
    assert first(log).summary == "acme failed: KeyError: 7"


@pytest.mark.parametrize(
    ("error", "frames", "expected"),
    [
        ("IndexError: 3", ["vllm/a.py inject_kv_into_layer"], "example-connector-crash"),
        ("RuntimeError: CUDA out of memory.", ["vllm/a.py inject_kv_into_layer"], "device-out-of-memory"),
        (
            "OSError: the disk was taken out of its bay",
            ["vllm/a.py inject_kv_into_layer raise e"],
            "unknown-error",
        ),
        ("IndexError: 3", ["vllm/a.py inject_kv_into_layer", "acme/b.py g"], "unknown-error"),
    ],
)
def test_an_exceptions_words_outweigh_the_names_of_its_frames(error, frames, expected):
    assert ids(diagnose_log(raised(error, *frames))) == [expected]


@pytest.mark.parametrize("earlier", ["KeyError: 1", "OSError: [Errno 24] Too many open files"])
def test_an_error_that_only_failed_a_request_is_not_the_cause_of_a_later_crash(earlier):
    crash = "ERROR EngineCore encountered a fatal error.\n" + raised("KeyError: 7", "vllm/a.py f")
    log = SERVED + raised(earlier, "vllm/b.py g") + SERVED.splitlines(keepends=True)[1] + crash
    assert first(log).summary.endswith("KeyError: 7")


@pytest.mark.parametrize(
    ("caller", "provider", "summary"),
    [
        ("acme", "vllm.utils", "acme expects another release of vLLM"),
        ("vllm", "vllm.utils", "vLLM expects another release of its own files"),
        ("vllm", "os", "vLLM expects another release of Python, or another operating system"),
    ],
)
def test_a_missing_name_gives_both_sides_of_the_mismatch(caller, provider, summary):
    assert (
        first(raised(f"ImportError: cannot import name 'a' from '{provider}'", f"{caller}/a.py f")).summary
        == summary
    )


@pytest.mark.parametrize(
    ("error", "words"),
    [
        ("ValueError: the lease must be longer than a second", "on purpose, and"),
        ("ValueError: not enough values to unpack (expected 3, got 2)", "a bug in vLLM"),
        ("OSError: the disk was taken out of its bay", "does not know"),
    ],
)
def test_a_refusal_is_told_from_an_accident(error, words):
    assert words in first(raised(error, "vllm/a.py f")).cause


def test_an_error_that_did_not_stop_the_engine_beginning_is_not_the_cause():
    log = (
        "ModuleNotFoundError: No module named 'acme'\nINFO Initializing a V1 LLM engine\nKeyError: 7\n" + DEAD
    )
    assert ids(diagnose_log(log), "error") == ["unknown-error"]


@pytest.mark.parametrize(
    ("fact", "error", "rule_id"),
    [
        (
            "INFO Automatically detected platform cuda.",
            "OSError: libmpi.so.12: cannot open",
            "oneapi-mismatch",
        ),
        ("INFO Automatically detected platform cpu.", "LLVM ERROR: Cannot select", "triton-gpu-unsupported"),
        (
            "Flags: fpu avx2 amx_bf16",
            "RuntimeError: could not create a primitive",
            "dtype-unsupported-on-cpu",
        ),
        (
            "GPU 0: NVIDIA B200",
            "ValueError: a is only supported on compute capability 9",
            "gpu-too-old-for-feature",
        ),
        ("NUMA node(s): 1", "VLLM_CPU_KVCACHE_SPACE=4\nworker died (-9)", "node-out-of-memory"),
    ],
)
def test_a_known_fact_rules_a_cause_out(fact, error, rule_id):
    assert first(error).id == rule_id
    findings = diagnose_log(f"{fact}\n{error}")
    assert ids(findings, "error") and rule_id not in ids(findings)


@pytest.mark.parametrize(("torch", "is_advised"), [("2.11.0+cpu", True), ("2.13.0+cpu", False), ("", False)])
def test_a_version_is_advised_only_if_another_is_known_to_be_installed(torch, is_advised):
    finding = first(f"vllm==0.32.0+cpu\ntorch=={torch}\n" + ABI.format("vllm/_C"))
    assert ("torch==2.13.0" in finding.fix) == is_advised


@pytest.mark.parametrize(("vllm", "is_newest"), [("0.20.0", False), (NEWEST, True)])
def test_an_upgrade_is_doubted_on_the_newest_release(vllm, is_newest):
    assert ("the release before" in first(f"vllm=={vllm}\nKeyError: 'layers.0.weight'").fix) == is_newest


@pytest.mark.parametrize(
    "notice",
    [
        "ERROR: ld.so: object '/a.so' from LD_PRELOAD cannot be preloaded: ignored.\n",
        "$ VLLM_CPU_KVCACHE_SPACE=8 uv run vllm serve org/model\n",
        "a.c:1 UCX  WARN  transport 'rc' is not available\n",
        "[W101 10:00:00.1 utils.cpp:5] Warning: numa_migrate_pages failed. errno: 1\n",
        raised(CUDART, "acme/a.py <module>"),
    ],
)
@pytest.mark.parametrize("work", [SERVED, "Processed prompts: 100%|#| 2/2\n"])
def test_a_run_that_worked_gets_no_fix(notice, work):
    (finding,) = diagnose_log(notice + work)
    assert (finding.severity, finding.commands) == ("info", ())
    assert finding.fix.startswith("Nothing to do")


@pytest.mark.parametrize(
    "sign",
    [
        '{"choices": [{"text": " the the the the the the the the the the the"}]}',
        "ChatCompletionMessage(content='!!!!!!!!!!!!!!!!!!!!')",
        "INFO Avg generation throughput: 9.0 tokens/s, Running: 1 reqs, Corrupted: 3 reqs",
        "INFO Avg generation throughput: 0.0 tokens/s, Running: 1 reqs",
        'INFO:     127.0.0.1:1 - "POST /v1/completions HTTP/1.1" 500 Internal Server Error',
    ],
)
def test_garbage_a_stall_or_a_failed_request_is_not_a_run_that_worked(sign):
    findings = diagnose_log(f"$ VLLM_CPU_KVCACHE_SPACE=8 uv run vllm serve m\n{SERVED}{sign}\n")
    assert [finding.id for finding in findings if finding.fix.startswith("Nothing to do")] == []
    assert len(findings) == 2


def test_a_rule_of_dashes_in_an_answer_is_no_garbage():
    assert diagnose_log(SERVED + '{"text": "The table follows. ------------ It has two rows."}') == []


def test_an_unknown_error_stands_when_its_probe_drops_the_account_of_it():
    facts = read_facts(read_log("", [raised("OSError: odd", "acme/b.py <module>")]))
    (finding,) = judge(replace(facts, ruled_out=frozenset({"unknown-error"})))
    assert (finding.severity, finding.probe) == ("error", "versions acme")
    assert "does not know" in finding.cause and "tracker of acme" in finding.fix


@pytest.mark.parametrize(
    "message",
    [
        "ValueError: max_num_seqs (64) exceeds available Mamba cache blocks (40).",
        "AssertionError: Conv transfer requires DS conv state layout. Set VLLM_SSM_CONV_STATE_LAYOUT=DS",
        "ValueError: User-specified max_model_len (4096) is greater than the derived max_model_len (2048).",
        "ConnectionError: Could not find any running Ray instance.",
        "CMake Error at CMakeLists.txt:1 (cmake_minimum_required): CMake 3.26 or higher is required.",
        "a-1-cp38-cp38-linux_x86_64.whl is not a supported wheel on this platform, and so it failed.",
    ],
)
def test_a_message_that_states_its_cause_needs_no_rule(message):
    assert first(message).summary.endswith(message)


def test_a_release_is_not_advised_to_one_who_has_it():
    log = raised(
        "AssertionError", "vllm/a.py f assert block_size * BLOCKS_PER_KV_BLOCK == KV_CACHE_BLOCK_SIZE"
    )
    assert ["0.33.0" in first(f"vllm=={each}\n{log}").fix for each in ("0.32.0", "0.33.0")] == [True, False]


def test_a_command_that_vllm_would_refuse_is_no_fault_of_a_run_that_worked():
    command = """vllm serve m --kv-transfer-config '{"kv_connector": "NixlConnector"}'\n"""
    assert ids(diagnose_log(command)) == ids(diagnose_log(command + SERVED), "info") == ["kv-role-wrong"]


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (CUDART, "cuda-runtime-missing"),
        (ABI.format("mooncake/engine"), "extension-abi"),
        ("ImportError: libacme.so.1: cannot open shared object file", "library-missing"),
    ],
)
def test_a_connectors_package_that_does_not_load_is_not_called_missing(error, cause):
    assert ids(diagnose_log(f"Please install mooncake to use this connector.\n{error}\n")) == [cause]
