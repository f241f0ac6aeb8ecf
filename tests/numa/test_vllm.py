"""Real vLLM serves `two-socket` on a real kernel with two sockets. Emulation makes the times meaningless."""

from pathlib import Path

import pytest
import yaml

from pdctl.doctor.api import diagnose_log
from tests.deployment import merged
from tests.numa import placement
from tests.numa.guest import ROOT, observe_in_guest
from tests.numa.placement import moment_of, workers_of
from tests.real.pairs import prompt_of
from tests.real.tiny import make_tiny_model, reference_answer

pytestmark = [pytest.mark.engine, pytest.mark.long, pytest.mark.timeout(7200)]

CORES, KV_BYTES = 6, 64 * 2**20
MOUNT = "/mnt/kv"
PROMPT = prompt_of(300)


@pytest.fixture(scope="module")
def model(tmp_path_factory, engine_python):
    return make_tiny_model(engine_python, tmp_path_factory.mktemp("guest") / "model")


def run_in_guest(model, python, change, **options):
    topology = {
        "model": model,
        "fallback": "fail",
        "engine": {"args": {"dtype": "float32"}, "env": {"VLLM_ENGINE_READY_TIMEOUT_S": "3000"}},
        "prefill": {"kv_cache": "64MiB"},
        "decode": {"kv_cache": "64MiB"},
        "transfer": {"tmpfs": {"path": MOUNT}},
        "proxy": {"routing": "always"},
        "supervisor": {"start_timeout": 3000},
    }
    shipped = yaml.safe_load((ROOT / "configs/two-socket.yaml").read_text())
    case = {"python": python, "topology": merged(merged(shipped, topology), change), "prompt": PROMPT}
    case["tools"] = ["numactl", "taskset", "mount", "umount", "lscpu", "sh"]
    return observe_in_guest({"real": case | options}, Path(model).parent, python, CORES)["real"]


@pytest.fixture(scope="module")
def run(model, engine_python):
    """It tries both libraries. Prefill has Intel's, so its worker is a fork. Decode's is spawned early."""
    (gnu_openmp,) = Path(engine_python).parents[1].glob("lib/*/site-packages/torch/lib/libgomp*")
    return run_in_guest(model, engine_python, {"decode": {"env": {"LD_PRELOAD": str(gnu_openmp)}}})


def assert_all_came_from_spares(run):
    for name in run["moments"]:
        for tree in run["moments"][name]["processes"].values():
            assert tree[0]["title"].startswith("python -m"), "a spare gives the server this title"
    assert not [line for log in run["logs"].values() for line in log.splitlines() if " spare" in line]


def test_both_kinds_of_spare_start_their_engines(run):
    assert_all_came_from_spares(run)


def test_an_engine_heals_from_its_spare_while_the_survivor_borrows_its_cores(model, engine_python):
    run = run_in_guest(model, engine_python, {"lending": {"mode": "always"}}, survives=True)
    healed, (prefill, decode) = moment_of(run, "heal"), (each["rank_cpus"][0] for each in run["instances"])
    assert_all_came_from_spares(run)
    assert [each["restarts"] for each in healed["status"]["instances"]] == [0, 1]
    assert healed["answer"]["text"] == reference_answer(engine_python, model, PROMPT, 8)["text"]
    assert run["borrowing"] == {"idle": prefill + decode, "restarting": prefill + decode[1:]}
    placement.assert_one_compute_thread_a_core(run, healed)
    placement.assert_each_ranks_memory_is_on_its_node(run, healed, lambda cpu: cpu // CORES, KV_BYTES)
    assert run["after_janitor"] == [] and MOUNT not in run["mounts_after"]
    assert not [each for each in diagnose_log(run["logs"]["decode-0"]) if each.severity == "error"]


def test_the_answer_is_the_models_own_and_came_through_the_mounted_tmpfs(run, model, engine_python):
    now, expected = moment_of(run), reference_answer(engine_python, model, PROMPT, 8)
    assert now["answer"]["text"] == expected["text"]
    assert now["answer"]["logprobs"]["token_logprobs"] == pytest.approx(expected["logprobs"], abs=0.01)
    transfer = now["status"]["transfer"]
    assert (transfer["connector"], transfer["verified"]) == ("tmpfs", True)
    assert transfer["bytes"] > 0 and (transfer["failed_loads"], transfer["fallbacks"]) == (0, 0)
    assert f" {MOUNT} tmpfs " in now["mounts"] and MOUNT not in run["mounts_after"]
    assert run["leftovers"] == []


def test_each_planned_core_has_one_compute_thread_and_it_computes(run):
    now = moment_of(run)
    placement.assert_one_compute_thread_a_core(run, now)
    placement.assert_services_keep_off_the_compute_cores(run, now)
    for instance, library in zip(run["instances"], ("libiomp5", "libgomp"), strict=True):
        (worker,), (cores,) = workers_of(now, instance), instance["rank_cpus"]
        busy = {
            thread["cpus"][0]
            for thread in worker["threads"]
            if thread["seconds"] and len(thread["cpus"]) == 1
        }
        assert busy == set(cores) and len(cores) == CORES - 1
        assert ("libiomp5" in str(worker["numa_maps"])) == (library == "libiomp5")


def test_weights_and_kv_lie_on_the_planned_nodes(run):
    assert [instance["rank_nodes"] for instance in run["instances"]] == [[0], [1]]
    placement.assert_each_ranks_memory_is_on_its_node(run, moment_of(run), lambda cpu: cpu // CORES, KV_BYTES)
    assert f" file={MOUNT}/" in str(workers_of(moment_of(run), run["instances"][0]))


def test_an_engine_across_both_nodes_starts_from_its_spare_with_local_memory(model, engine_python):
    unified = {"replicas": 1, "tensor_parallel": 2, "kv_cache": "128MiB"}
    change = {"prefill": None, "decode": None, "transfer": None, "proxy": None, "fallback": None}
    run = run_in_guest(model, engine_python, change | {"unified": unified})
    now = moment_of(run)
    assert_all_came_from_spares(run)
    assert run["instances"][0]["rank_nodes"] == [0, 1]
    assert now["answer"]["text"] == reference_answer(engine_python, model, PROMPT, 8)["text"]
    placement.assert_one_compute_thread_a_core(run, now)
    placement.assert_each_ranks_memory_is_on_its_node(run, now, lambda cpu: cpu // CORES, KV_BYTES // 2)
