"""The fix fits the case at hand."""

import pytest

from pdctl.doctor.api import diagnose_log
from pdctl.doctor.facts import Facts
from pdctl.doctor.wording import fill_fix
from tests.doctor.samples import SERVED, traceback

OOM = "torch.OutOfMemoryError: CUDA out of memory."
NO_TRITON = "TypeError: 'function' object is not subscriptable\n"
FAULT = "RuntimeError: CUDA error: an illegal memory access was encountered\n"


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (traceback(OOM, "load_model"), "more devices"),
        (SERVED + traceback(OOM, "forward"), "--max-num-batched-tokens"),
        (f"{OOM} Process 4 has 60.10 GiB memory in use. Of that, this process has 9 GiB", "End that process"),
        ("INFO Automatically detected platform cpu.\n" + NO_TRITON, "triton-cpu"),
        ("INFO Automatically detected platform xpu.\n" + NO_TRITON, "Install triton-xpu"),
        ("vllm==0.11.0\nValueError: Unsupported connector type: PyNcclConnector", "LMCacheConnectorV1"),
        ("docker run --ipc=host image\nRuntimeError: insufficient shared memory", "On the host"),
        ("docker run --ipc=host image\nBus error (core dumped)", "download the model again"),
        (SERVED + "socket.gaierror: [Errno -2] Name or service not known", "DNS server"),
        ("LD_LIBRARY_PATH=/opt/hpcx/ucx/lib\nnixlBackendError: NIXL_ERR_BACKEND", "Take it off"),
    ],
)
def test_facts_choose_among_the_causes_of_one_message(log, words):
    assert words in diagnose_log(log)[0].fix
    assert diagnose_log(log)[0].cause != diagnose_log(log.splitlines()[-1].replace("Process 4", ""))[0].cause


@pytest.mark.parametrize(
    "shown",
    [
        "vllm serve org/model --enforce-eager\n",
        "INFO non-default args: {'model': 'org/model', 'enforce_eager': True}\n",
        "INFO Initializing a V1 LLM engine (v0.20.0) with config: model='m', enforce_eager=True, seed=0\n",
        "```yaml\nmodel: org/model\nenforce-eager: true\n```\n",
    ],
)
def test_a_flag_that_is_set_is_named_as_such(shown):
    already = " Already set, and not enough: --enforce-eager."
    advice = diagnose_log(FAULT)[0].fix.splitlines()[0]
    assert diagnose_log(shown + FAULT)[0].fix.splitlines()[0] == advice + already


def test_what_a_message_recommends_is_not_taken_for_set():
    log = FAULT + "For debugging consider passing CUDA_LAUNCH_BLOCKING=1\nINFO config: enforce_eager=False\n"
    assert "Already" not in diagnose_log(log)[0].fix


def test_a_command_that_was_run_is_not_printed():
    error = "RuntimeError: Cannot re-initialize CUDA in forked subprocess\n"
    assert diagnose_log(error)[0].commands
    assert not diagnose_log("export VLLM_WORKER_MULTIPROC_METHOD=spawn\n" + error)[0].commands


@pytest.mark.parametrize(
    ("fix", "settings", "done"),
    [
        ("Use `--dtype half`, or use a newer card.", {"--dtype": "float16"}, "--dtype half"),
        ("Use `--dtype half`, or use a newer card.", {"--dtype": "auto"}, ""),
        ("Lower `--max-model-len`.", {"--max-model-len": "9"}, ""),
        ("Grow it (`--ipc=host`, or a volume). Wait.", {"--ipc": "host"}, "--ipc=host"),
        ("Set A_B=1 and A_C=2.", {"A_B": "1"}, "A_B=1"),
        ("Set A_B=1 and A_C=2.", {"A_B": "1", "A_C": "2"}, "A_B=1, A_C=2"),
        ('Set `"kv_buffer_device": "cpu"`.', {"kv_buffer_device": "cpu"}, '"kv_buffer_device": "cpu"'),
    ],
)
def test_a_fix_keeps_its_words_and_names_what_is_done(fix, settings, done):
    already = f" Already set, and not enough: {done}." if done else ""
    assert fill_fix(fix, {}, Facts(flags=settings)) == fix + already


def test_a_library_that_the_platform_does_not_need_is_a_note():
    warning = "WARNING Failed to import from vllm._C with ImportError('libcuda.so.1: cannot open')"
    severities = {
        platform: diagnose_log(f"INFO Automatically detected platform {platform}.\n{warning}")[0].severity
        for platform in ("xpu", "cuda")
    }
    assert severities == {"xpu": "info", "cuda": "warning"}
