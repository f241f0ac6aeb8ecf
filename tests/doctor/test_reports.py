"""Public reports, from the folder of outside samples."""

import pytest
import yaml

from pdctl.doctor.api import diagnose_log, read_files
from pdctl.doctor.judge import judge
from tests.doctor.samples import ids

# By family: the rule that states the labelled cause of report 01, 03, 05 and so on.
FAILURES = {
    "ascend": "cann-libraries-missing nnal-missing mooncake-library-missing",
    "build-mismatch": "no-platform cuda-runtime-missing cuda-major-mismatch",
    "connector-config": "connector-unknown no-connector connector-lacks-hybrid-support",
    "driver": "nvidia-driver-too-old kernel-image-missing",
    "isa": "illegal-instruction libstdcxx-too-old illegal-instruction",
    "kv-memory": "cpu-kv-cache-too-small device-memory-taken",
    "nixl-ucx": "nixl-missing nixl-wrong-peer parallel-sizes-do-not-pair ucx-no-gpu-support "
    "block-sizes-differ ucx-no-gpu-support",
    "numa-threads": "numa-binding-forbidden node-out-of-memory",
    "shm": "shm-too-small shm-too-small shm-too-small",
    "torch-op": "openmp-symbol-missing cpu-op-missing cpu-op-missing",
    "triton": "triton-placeholder-called no-c-compiler triton-no-driver",
    "xpu": "dri-by-path-missing xpu-not-visible oneapi-mismatch",
}
# Those that the first release got wrong, and words that the right answer holds.
MISSED = {
    "benign-21": ("extension-not-needed", "info", "Nothing to do"),
    "benign-23": ("shutdown-noise", "info", "Nothing to do"),
    "build-mismatch-21": ("python-headers-missing", "error", "CMake 3.26"),
    "build-mismatch-22": ("fell-back-to-v0", "error", "--otlp-traces-endpoint made"),
    "connector-config-21": ("connector-for-other-engine", "error", "Run the V1 engine"),
    "nixl-ucx-21": ("nixl-handshake-failed", "error", "may have died"),
    "nixl-ucx-25": ("kv-wait-endless", "error", "restart decode"),
    "torch-op-22": ("system-headers-missing", "error", "first on PATH"),
    "triton-21": ("triton-no-driver", "error", "triton-xpu"),
}
# Those that no rule was written for: the traceback's structure must give the answer.
BY_STRUCTURE = {
    "build-mismatch-41": ("nixl was built for another CUDA", "nixl_ep", "nixl-cu13"),
    "isa-41": ("compiled with avx but CPU does not support it", "NIXL's wheel"),
    "nixl-ucx-42": ("in the KV connector", "handshake", "tensor-parallel size"),
    "torch-op-41": ("vllm-ascend calls the op", "triton-ascend"),
}
# The rule that comes first, and words that the findings must hold.
REFERENCE = {
    "xeon-1s.env.txt": ("cuda-vllm-wrong-torch", "probably", "flashinfer", "one socket", "fallback: split"),
    "xeon-1s.command.txt": ("nixl-ignores-storage-path", "TmpfsConnector", "kv_rank", "reject", "root"),
    "arc-b60.no-ze-ipc.log": ("ze-ipc-unavailable", "No working card-to-card path", "UCX_TLS=sm,self,tcp"),
    "arc-b60.copy-fails.log": ("ze-ipc-copy-fails", "0x70000003 (ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)"),
    "desktop-hybrid.env.txt": ("cuda-vllm-wrong-torch", "platform: cpu"),
    "desktop-hybrid.crash.log": ("old-cpu-worker", "Vision", "9089", "1B or 3B", "No heartbeat"),
    "missing-cpu-op.log": ("cpu-op-missing", "not of torch", "libnuma", "import vllm._C", "`uv run`"),
    "kunpeng-ascend.env.txt": ("torchaudio-mismatch", "too new", "CANN 8.2", "AUTOLOAD", "show vllm-ascend"),
    "example-connector-crash.log": ("example-connector-crash", "2,048"),
}


def diagnose(path):
    return diagnose_log(yaml.safe_load(path.read_text())["input"])


@pytest.mark.parametrize("family", FAILURES)
def test_failures(shared, family):
    rule_ids = FAILURES[family].split()
    paths = [shared / f"failures/{family}-{2 * number + 1:02}.yaml" for number in range(len(rule_ids))]
    assert [diagnose(path)[0].id for path in paths] == rule_ids


@pytest.mark.parametrize("name", MISSED)
def test_earlier_misses(shared, name):
    first = diagnose(shared / f"failures/missed/{name}.yaml")[0]
    assert (first.id, first.severity) == MISSED[name][:2]
    assert MISSED[name][2] in first.summary + first.fix


@pytest.mark.parametrize("name", BY_STRUCTURE)
def test_misses_that_have_no_rule(shared, name):
    (finding,) = diagnose(shared / f"failures/new/{name}.yaml")
    assert [word for word in BY_STRUCTURE[name] if word not in str(finding)] == []
    assert finding.commands == ()


@pytest.mark.parametrize("name", REFERENCE)
def test_reference_cases(shared, name):
    rule_id, *words = REFERENCE[name]
    findings = judge(read_files([str(shared / "reference" / name)]))
    assert findings[0].id == rule_id
    assert ids(findings, "error") == ([] if name == "xeon-1s.command.txt" else [rule_id])
    assert [word for word in words if word not in str(findings)] == []


def test_runs_that_worked_have_only_notes(shared):
    verdicts = [diagnose(path) for path in shared.glob("failures/benign-*.yaml")]
    verdicts += [
        judge(read_files([str(shared / "reference" / n)])) for n in ("healthy-cpu.log", "arc-b60.env.txt")
    ]
    assert len(verdicts) > 2
    assert {finding.severity for findings in verdicts for finding in findings} <= {"info"}
