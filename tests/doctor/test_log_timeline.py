"""What an error means depends on when it was logged."""

import pytest

from pdctl.doctor.api import diagnose_log
from tests.doctor.samples import SERVED, ids, traceback

STOP = "(EngineCore pid=7) INFO 03-01 10:00:00 [core.py:1] EngineCore: trigger received signal=SIGTERM\n"
DONE = "Processed prompts: 100%|####| 2/2\n"
DEAD = "ERROR Engine core proc EngineCore_DP0 died unexpectedly, shutting down client.\n"
CONNECTOR = "INFO Creating v1 connector with name: NixlConnector and engine_id: a\n"
DECODE = "INFO non-default args: {'kv_transfer_config': KVTransferConfig(kv_role='kv_consumer')}\n"


def statistics(count=1, prompt=0.0, generated=0.0, running=0, waiting=0, kv=5.0, more="", engine=0):
    line = (
        f"INFO [loggers.py:1] Engine {engine:03}: Avg prompt throughput: {prompt} tokens/s, Avg generation "
        f"throughput: {generated} tokens/s, Running: {running} reqs, Waiting: {waiting} reqs, {more}"
        f"GPU KV cache usage: {kv}%\n"
    )
    return line * count


def verdict(log):
    return [(finding.id, finding.severity) for finding in diagnose_log(log)]


@pytest.mark.parametrize(
    "log",
    [
        SERVED + STOP + DEAD + "Worker proc VllmWorker-0 died unexpectedly, exit code: -9\n",
        SERVED + "^C" + traceback("RuntimeError: NCCL error: remote process exited", "all_reduce"),
        DONE + DEAD,
        DONE + "Segmentation fault (core dumped)\n",
        DONE + traceback("AttributeError: 'NoneType' object has no attribute 'close'", "__del__"),
    ],
)
def test_errors_after_the_end_are_one_note(log):
    assert verdict(log) == [("shutdown-noise", "info")]


@pytest.mark.parametrize(
    "before",
    [
        SERVED + DEAD + "INFO:     Shutting down\n",
        SERVED + STOP + "$ vllm serve org/model\n",
        SERVED + STOP + "INFO 03-01 11:00:00 [a.py:1] an hour later\n",
        DONE + "Processed prompts:   0%|    | 0/2\n",
        DONE,
        "(APIServer pid=1) INFO:     Application startup complete.\n"
        "(APIServer pid=2) INFO:     Application startup complete.\n"
        "(APIServer pid=1) INFO:     Shutting down\n",
    ],
    ids=["death first", "new run", "much later", "next batch", "more work", "other server"],
)
def test_an_earlier_end_does_not_excuse_an_error(before):
    log = before + traceback("torch.OutOfMemoryError: CUDA out of memory.", "generate")
    assert verdict(log) == [("device-out-of-memory", "error")]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (statistics(3, running=2), [("engine-hangs", "error")]),
        (statistics(3, running=2) + STOP, [("engine-hangs", "error")]),
        (statistics(generated=9, running=2) + statistics(running=2), [("engine-hangs", "warning")]),
        (CONNECTOR + statistics(3, waiting=1), [("kv-wait-endless", "error")]),
        ((statistics(running=1) + statistics(generated=9, engine=1)) * 3, [("engine-hangs", "error")]),
        (statistics(3, generated=9, running=8, more="Preemptions: 4, "), [("kv-cache-preempts", "warning")]),
        (statistics(5), []),
        (statistics(3, running=2) + statistics(generated=9), []),
        ("".join(statistics(running=1, kv=used) for used in (10, 20, 30)), []),
        (statistics(3, running=2) + STOP + SERVED, []),
        (
            'INFO: 127.0.0.1:1 - "GET /health HTTP/1.1" 200 OK\n'.join([statistics(running=1)] * 4),
            [("engine-hangs", "error")],
        ),
    ],
    ids=[
        *("hang", "hang then stop", "one line", "kv wait", "one of two engines", "preemptions"),
        *("idle", "recovered", "long prefill", "restarted", "health checks"),
    ],
)
def test_trends_outweigh_an_earlier_answer(lines, expected):
    assert verdict(SERVED + lines) == expected


@pytest.mark.parametrize(
    ("start", "rate", "expected"),
    [
        (DECODE, 0.0, ["decode-recomputes"]),
        (DECODE, 98.0, []),
        (DECODE.replace("consumer", "producer"), 0.0, []),
    ],
)
def test_only_a_decode_that_receives_nothing_recomputes(start, rate, expected):
    lines = statistics(2, prompt=500, more=f"External prefix cache hit rate: {rate}%, ")
    assert ids(diagnose_log(start + SERVED + lines)) == expected


def test_a_hang_at_start_is_named_only_where_the_log_ends():
    nccl = "INFO vLLM is using nccl==2.27.5\n"
    assert (ids(diagnose_log(nccl)), ids(diagnose_log(nccl + SERVED))) == (["start-hangs"], [])


def test_a_message_that_the_server_outlived_asks_for_nothing():
    (finding,) = diagnose_log("WARNING libGL.so.1: cannot open shared object file\n" + SERVED)
    assert (finding.severity, finding.commands) == ("info", ())
    assert finding.fix.startswith("Nothing to do")


def test_a_known_error_after_the_engine_died_does_not_hide_the_first():
    log = traceback("KeyError: 'w'", "load") + "ERROR EngineCore failed to start.\n"
    assert ids(diagnose_log(log + "OSError: [Errno 98] Address already in use\n"))[0] == "unknown-error"


FALLBACK = "WARNING --some-flag is not supported by the V1 Engine. Falling back to V0.\n"
V0_ERROR = traceback("KeyError: 3", "run", file="/env/vllm/worker/model_runner.py")
ENGINE = "INFO Initializing a V1 LLM engine (v0.20.0)\nINFO GPU KV cache size: 9,000 tokens\n"
TAKEN = "ValueError: Free memory on device (2/80 GiB) on startup is less than desired\n"


def test_an_earlier_notice_is_the_first_link():
    (finding,) = diagnose_log(FALLBACK + V0_ERROR)
    assert (finding.id, finding.severity) == ("fell-back-to-v0", "error")
    assert finding.summary.startswith("--some-flag")
    assert finding.consequences[0] == "KeyError: 3"


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (FALLBACK + SERVED, []),
        (FALLBACK + "OSError: [Errno 98] Address already in use\n", ["port-taken"]),
        (V0_ERROR + FALLBACK, ["unknown-error"]),
        (FALLBACK + SERVED + STOP + "$ vllm serve m\n" + V0_ERROR, ["unknown-error"]),
        (ENGINE * 2 + TAKEN, ["second-engine-on-device"]),
        (ENGINE * 2 + SERVED, []),
        (ENGINE + SERVED + STOP + ENGINE + TAKEN, ["device-memory-taken"]),
    ],
)
def test_a_notice_counts_only_with_its_own_kind_of_error_later_in_the_run(log, expected):
    assert ids(diagnose_log(log)) == expected


LAUNCH = "(APIServer pid=1) INFO non-default args: {'model': 'm'}\n"
OOM = traceback("torch.OutOfMemoryError: CUDA out of memory.", "f", file="/env/vllm/worker/model_runner.py")
PORT = "OSError: [Errno 98] Address already in use\n"
UNKNOWN = traceback("KeyError: 'z'", "step")
OUT_OF_MEMORY = ("device-out-of-memory", "error")


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (LAUNCH + OOM + DEAD + LAUNCH + SERVED, [("device-out-of-memory", "warning")]),
        (LAUNCH + UNKNOWN + DEAD + LAUNCH + SERVED, [("unknown-error", "warning")]),
        (LAUNCH + PORT + LAUNCH.replace("=1", "=2") + OOM, [OUT_OF_MEMORY, ("port-taken", "warning")]),
        (LAUNCH + PORT + LAUNCH + UNKNOWN + DEAD, [("unknown-error", "error"), ("port-taken", "warning")]),
        (LAUNCH + PORT + SERVED + UNKNOWN + DEAD, [("unknown-error", "error"), ("port-taken", "warning")]),
        ((LAUNCH + OOM + DEAD) * 3 + LAUNCH, [OUT_OF_MEMORY]),
        (LAUNCH + OOM + DEAD + LAUNCH + DEAD, [OUT_OF_MEMORY]),
        (LAUNCH + SERVED + OOM + DEAD + LAUNCH + SERVED, [OUT_OF_MEMORY]),
        (LAUNCH + ENGINE + SERVED + LAUNCH + ENGINE + OOM, [OUT_OF_MEMORY]),
        (LAUNCH + OOM + DEAD + ENGINE + UNKNOWN, [OUT_OF_MEMORY]),
        (LAUNCH + "RuntimeError: NIXL is not available\n" + SERVED + DEAD, [("nixl-missing", "error")]),
    ],
    ids=[
        *("mended", "unknown and mended", "another error", "another without a rule", "crash long after"),
        *("crash loop", "later cause not shown", "crash while serving", "container restarted"),
        *("a late rank", "a transfer fault from the start"),
    ],
)
def test_a_start_up_error_that_the_log_got_past_is_not_the_cause(log, expected):
    assert verdict(log) == expected


def test_a_fall_back_does_not_explain_a_known_error_by_its_file():
    assert verdict(FALLBACK + OOM) == [OUT_OF_MEMORY]


@pytest.mark.parametrize(
    ("status", "expected"), [(400, ("request-rejected", "info")), (500, ("unknown-error", "error"))]
)
def test_an_exception_for_a_bad_request_is_no_fault_of_the_server(status, expected):
    answer = f'INFO:     127.0.0.1:1 - "POST /v1/chat/completions HTTP/1.1" {status}\n'
    assert verdict(SERVED + UNKNOWN + answer) == [expected]


def test_ctrl_c_at_start_is_no_dead_engine_unless_it_died_first():
    interrupt = traceback("KeyboardInterrupt", "load")
    assert ids(diagnose_log(LAUNCH + interrupt + DEAD)) == ["interrupted-while-starting"]
    assert ids(diagnose_log(LAUNCH + DEAD + interrupt)) == ["engine-died"]


@pytest.mark.parametrize(("count", "expected"), [(0, []), (10, ["unknown-error"])])
@pytest.mark.parametrize("line", ["Failed requests:        {}", "Requests: 90 passed, {} failed"])
def test_a_count_of_no_failures_is_no_error(line, count, expected):
    assert ids(diagnose_log(line.format(count))) == expected
