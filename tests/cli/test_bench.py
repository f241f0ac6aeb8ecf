import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from pdctl.errors import PdctlError
from pdctl.runtime.client import find_status
from tests.cli.in_process import run as pdctl
from tests.deployment import Deployment, free_port, wait_for
from tests.proxy.mock_engine import timed_engine
from tests.proxy.process import make_certificate
from tests.runtime.conftest import deploy, faults, standin  # noqa: F401

pytestmark = pytest.mark.usefixtures("home")

SMALL = ("--random-input-len", 300, "--random-output-len", 4, "--num-prompts", 4)
VLLM_KEYS = """date backend endpoint_type label model_id tokenizer_id num_prompts request_rate burstiness
    max_concurrency duration completed failed total_input_tokens total_output_tokens request_throughput
    request_goodput output_throughput total_token_throughput max_output_tokens_per_s max_concurrent_requests
    rtfx latencies queue_times mean_ttft_ms median_tpot_ms std_itl_ms p99_e2el_ms"""


def json_of(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    "args",
    [
        ["name", "--url", "URL"],
        ["--compare"],
        ["--sweep"],
        ["--workload", "nope"],
        ["--dataset-name", "sharegpt"],
        ["--goodput", "ttft:1", "speed:2"],
        ["--request-rate", "nan"],
        ["--num-prompts", "999999999"],
        ["--duration", "soon"],
        ["--time-scale", "2"],
        ["--turns", "3"],
        ["--workload", "agent", "--turns", "0"],
        ["--workload", "agent", "--turns", "201"],
        ["--workload", "agent", "--think-time", "-1"],
        ["--html", "no/such/folder/a.html"],
        ["--dataset-path", "absent.csv"],
        ["report", "absent.json"],
        ["kv", "--connector", "nixl"],
        ["--sweep", "--workload", "disturbed", "--goodput", "itl:1"],
        ["--metric-percentiles", "101"],
        ["--backend", "tgi"],
        ["--url", "URL", "--port", "PORT"],
    ],
    ids=" ".join,
)
def test_bad_input_is_refused_before_anything_is_sent(args):
    with timed_engine() as engine:
        address = {"URL": engine.url, "PORT": engine.url.rpartition(":")[2]}
        result = pdctl("bench", *(address.get(word, word) for word in args))
    assert (result.returncode, engine.connections) == (2, 0)


def test_conversations_take_their_turns_and_think_time_from_flags():
    flags = ["--workload", "multi-turn", "--turns", 2, "--think-time", 0, "--num-prompts", 4, "--json"]
    with timed_engine() as engine:
        run = json_of(pdctl("bench", "--url", engine.url, "--backend", "openai-chat", *flags))
    assert [group["completed"] for group in run["groups"].values()] == [2, 2]
    assert (run["version"], len(engine.bodies[-1]["messages"])) == (1, 3)


@pytest.mark.slow
def test_json_has_vllms_keys_and_can_be_reported(tmp_path):
    saved = tmp_path / "out" / "a.json"
    flags = ["--goodput", "ttft:60000", "itl:60000", "--label", "[red]a\x1b[2J", "--result-dir", saved.parent]
    with timed_engine(faults={3: "drop"}) as engine:
        run = json_of(
            pdctl("bench", "--url", engine.url, *SMALL, *flags, "--result-filename", "a.json", "--json")
        )
    assert set(VLLM_KEYS.split()) <= run.keys()
    assert (run["failed"], run["attainment"], list(run["targets"])) == (1, 0.75, ["ttft", "itl"])

    shown = pdctl("bench", "report", saved, saved)
    assert "[red]a (2)" in shown.stdout
    assert "\x1b" not in shown.stdout + shown.stderr
    assert "the stream was cut" in shown.stderr
    assert max(map(len, shown.stdout.splitlines())) <= 80


@pytest.mark.slow
def test_it_fails_if_every_request_does():
    with timed_engine(faults=dict.fromkeys(range(9), 500)) as engine:
        result = pdctl("bench", "--url", engine.url, *SMALL)
    assert result.returncode == 1
    assert "4 failed: HTTP 500" in result.stderr


@pytest.mark.slow
def test_ctrl_c_prints_the_results_so_far():
    with timed_engine() as engine:
        flags = ["--url", engine.url, "--request-rate", "20", "--duration", "10m", "--max-concurrency", "1"]
        argv = [sys.executable, "-m", "pdctl", "bench", *flags, "--json"]
        with subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
            wait_for(lambda: len(engine.bodies) > 5)
            process.send_signal(signal.SIGINT)
            run = json.load(process.stdout)
    assert (process.returncode, run["interrupted"], run["failed"]) == (130, True, 0)
    assert run["completed"] >= 3


def test_a_command_line_for_vllms_tool_works():
    with timed_engine() as engine:
        address = ["--backend", "openai-chat", "--host", "127.0.0.1", "--port", engine.url.rpartition(":")[2]]
        flags = ["--dataset-name", "random", *SMALL, "--metric-percentiles", "50,99.9", "--json"]
        run = json_of(pdctl("bench", *address, *flags))
    assert (run["format"], run["version"], run["backend"]) == ("pdctl-bench", 1, "openai-chat")
    assert run["median_ttft_ms"] == run["p50_ttft_ms"] <= run["p99.9_ttft_ms"] <= run["max_ttft_ms"]


@pytest.mark.slow
def test_compare_gives_each_layout_its_turns(deploy, tmp_path):  # noqa: F811
    (tmp_path / "key").write_text("open-sesame\n")
    idle = deploy({"proxy": {"api_key_file": str(tmp_path / "key")}})
    flags = ["--workload", "disturbed", "--random-input-len", 300, "--duration", 0.1, "--repeats", 2]
    flags += ["--goodput", "itl:0.001"]  # which no step size holds

    result = idle.pdctl("bench", "--compare", "-t", idle.file, *flags, "--result-filename", tmp_path / "a")

    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "a").read_text())
    shares = [(run["label"], run["breakdown"]["split_share"], run["failed"]) for run in report["runs"]]
    one_round = [("split", 1, 0), ("replicas", 0, 0), ("one engine", 0, 0)]
    assert shares == one_round + one_round[::-1]
    assert "as one engine, no step size met your targets, so it keeps its own" in report["warnings"]
    assert report["ratios"]["replicas"]["median first token"]["rounds"] == 2
    assert report["verdict"] in " ".join(result.stdout.split())
    assert "streams: ITL max" in result.stdout
    assert idle.leftovers() == []


@pytest.mark.slow
def test_a_deployment_with_its_own_certificate_is_measured_and_explained(deploy, tmp_path, monkeypatch):  # noqa: F811
    certificate, key = make_certificate(tmp_path)
    pair = deploy({"proxy": {"tls_cert_file": str(certificate), "tls_key_file": str(key)}}).up()
    monkeypatch.setenv("PDCTL_HOME", str(pair.home))
    for target in ([], ["--url", pair.url]):
        result = pdctl("bench", *target, *SMALL)
        assert result.returncode == 0, result.stderr
        assert "really split" in result.stdout
        assert " ".join(result.stdout.split("\n\n")[-1].split()).startswith(
            "With 4 at a time, a typical answer"
        )
    monkeypatch.setenv("PDCTL_HOME", str(tmp_path / "another"))  # where it is no deployment
    stranger = pdctl("bench", "--url", pair.url, *SMALL)
    assert (stranger.returncode, "CERTIFICATE_VERIFY_FAILED" in stranger.stderr) == (1, True)


@pytest.fixture(scope="class")
def running(standin, tmp_path_factory):  # noqa: F811
    folder, (python, model) = tmp_path_factory.mktemp("pair"), standin
    (folder / "key").write_text("open-sesame\n")
    topology = {
        "model": model,
        "fallback": "split",
        "engine": {"env": {"STANDIN_FAULTS": str(folder)}},
        "prefill": {"kv_cache": "4MiB"},
        "decode": {"kv_cache": "4MiB"},
        "proxy": {"routing": "always", "api_key_file": str(folder / "key")},
    }
    deployment = Deployment(folder, python, topology)
    try:
        yield deployment.up()
    finally:
        deployment.down()


@pytest.mark.slow
@pytest.mark.xdist_group("bench-pair")
class TestOnOnePair:
    """These share a running stand-in, which also plays the deployments that `-t` would start."""

    @pytest.fixture
    def pair(self, running, home, monkeypatch):
        monkeypatch.setenv("PDCTL_HOME", str(running.home))
        monkeypatch.setattr("pdctl.bench.experiments.kv.MEMCPY_POOL_BYTES", 2**20)
        return running

    @pytest.fixture
    def key(self, pair):
        return "--api-key-file", pair.topology["proxy"]["api_key_file"]

    @pytest.fixture
    def idle(self, pair):
        return "-t", pair.file, "--set", "name=idle", "--set", f"proxy.port={free_port()}"

    @pytest.fixture
    def events(self, pair, monkeypatch):
        events = []

        @contextmanager
        def deployed(topology):
            if topology.transfer.connector == "nixl":
                raise PdctlError("NIXL is not installed")  # as the checks before a start find
            events.append(f"start {topology.transfer.connector}")
            yield find_status(pair.name)
            events.append("stop")

        monkeypatch.setattr("pdctl.bench.experiments.testbed.deployed", deployed)
        return events

    def test_the_first_token_is_broken_down(self, key):
        result = pdctl("bench", *SMALL, *key, "--json")
        parts = json_of(result)["breakdown"]
        assert (parts["routed"], parts["split_share"]) == ({"split": 4}, 1)
        assert parts["transfer_ms"] > 0
        assert "open-sesame" not in result.stdout + result.stderr

    def test_the_hand_over_grows_with_the_prompt(self, key):
        report = json_of(pdctl("bench", "kv", "--tokens", 256, "--tokens", 1024, *key, "--json"))
        small, large = report["handovers"]
        assert (report["version"], small["samples"]) == (1, 3)
        assert large["bytes"] / small["bytes"] == pytest.approx(4, rel=0.3)

    def test_a_topology_that_runs_is_not_started_again(self, pair):
        refused = pdctl("bench", "kv", "-t", pair.file)
        assert (refused.returncode, f"pdctl down {pair.name}" in refused.stderr) == (1, True)

    def test_a_topology_is_started_measured_with_its_own_key_and_stopped(self, idle, events):
        run = json_of(pdctl("bench", *idle, *SMALL, "--json"))
        assert (run["completed"], run["breakdown"]["split_share"]) == (4, 1)
        assert events == ["start auto", "stop"]

    def test_kv_starts_each_connector_that_the_engine_has(self, idle, events):
        report = json_of(pdctl("bench", "kv", *idle, "--tokens", 256, "--json"))
        assert [row["connector"] for row in report["handovers"]] == ["tmpfs"]
        assert [warning.split()[0] for warning in report["warnings"]] == ["nixl", "mooncake"]
        assert events == ["start tmpfs", "stop"]
