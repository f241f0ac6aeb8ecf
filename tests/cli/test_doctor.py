import json

import pytest

from tests.cli.in_process import run
from tests.doctor.samples import CRASH, SERVED

pytestmark = pytest.mark.usefixtures("home")


def test_an_error_exits_1_and_fits_80_columns():
    done = run("doctor", "-", input=CRASH)
    assert done.returncode == 1
    assert "[cpu-op-missing]" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80


@pytest.mark.slow
def test_a_log_can_be_piped_to_the_real_command(pdctl):
    done = pdctl("doctor", "-", input=CRASH)
    assert (done.returncode, "[cpu-op-missing]" in done.stdout) == (1, True)


def test_json_is_one_document(tmp_path):
    (tmp_path / "log").write_text(CRASH)
    (finding,) = json.loads(run("doctor", tmp_path / "log", "--json").stdout)["findings"]
    assert {"id", "severity", "summary", "evidence", "cause", "fix"} <= set(finding)


def test_a_run_that_worked_exits_0():
    done = run("doctor", "-", input=SERVED)
    assert (done.returncode, done.stdout) == (
        0,
        "No errors, no warnings. The log shows a server that answered requests, and not whether the answers "
        "were right.\n",
    )


def test_an_unknown_error_is_shown_as_text():
    done = run("doctor", "-", input="KeyError: [bold red]x[/] \x1b]0;title\x07\n")
    assert done.returncode == 1
    assert "does not know why" in done.stdout
    assert "[bold red]x[/]" in done.stdout
    assert "\x1b" not in done.stdout


@pytest.mark.parametrize(
    "args", [["absent.log"], ["-"], ["--explain", "shm-to-small"], ["-", "--python", "x"]]
)
def test_bad_input_exits_2_with_a_fix(args):
    done = run("doctor", *args, input="")
    assert (done.returncode, done.stdout) == (2, "")
    assert "fix: " in done.stderr


def test_text_that_the_locale_lacks_is_escaped():
    result = run("doctor", "-", input="RuntimeError: caf\u00e9 closed\n", encoding="ascii")
    assert (result.returncode, result.stderr) == (1, "")
    assert r"caf\xe9 closed" in result.stdout


def test_a_path_with_spaces_stays_whole_in_a_fix():
    path = "/mnt/" + "my kv cache/" * 8
    config = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
    config["kv_connector_extra_config"] = {"shared_storage_path": path}
    log = f"vllm serve m --kv-transfer-config '{json.dumps(config)}'\n"
    log += "ImportError: /my env/libgomp.so.1: cannot allocate memory in static TLS block\n"
    printed = run("doctor", "-", input=log).stdout
    assert f"'{path}'" in printed
    assert "export LD_PRELOAD='/my env/libgomp.so.1'" in printed


def test_a_hung_server_is_not_called_one_that_worked():
    stall = (
        "INFO Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 0.0 tokens/s, Running: 1 reqs"
    )
    assert run("doctor", "-", input=SERVED + stall).stdout.endswith("requests that are not being served.\n")


def test_explain():
    assert "--shm-size" in run("doctor", "--explain", "shm-too-small").stdout


def test_report():
    done = run("doctor", "-", "--report", input=CRASH + "VLLM_HOST_IP=10.9.8.7\n")
    assert "**error** `cpu-op-missing`" in done.stdout
    assert "VLLM_HOST_IP=ADDRESS" in done.stdout


def test_a_python_without_vllm_is_a_finding():
    done = run("doctor", "--python", "/bin/true", "--json")
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["id"]) == (1, "no-engine")
