"""Real vLLM serves `two-socket` on a real kernel with two sockets. Emulation makes the times meaningless."""

from pathlib import Path

import pytest
import yaml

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


@pytest.fixture(scope="module")
def run(model, engine_python):
    (gnu_openmp,) = Path(engine_python).parents[1].glob("lib/*/site-packages/torch/lib/libgomp*")
    topology = merged(
        yaml.safe_load((ROOT / "configs/two-socket.yaml").read_text()),
        {
            "model": model,
            "fallback": "fail",
            "engine": {"args": {"dtype": "float32"}, "env": {"VLLM_ENGINE_READY_TIMEOUT_S": "3000"}},
            # One boot tries both libraries: prefill gets pdctl's own choice, which is Intel's.
            "prefill": {"kv_cache": "64MiB"},
            "decode": {"kv_cache": "64MiB", "env": {"LD_PRELOAD": str(gnu_openmp)}},
            "transfer": {"tmpfs": {"path": MOUNT}},
            "proxy": {"routing": "always"},
            "supervisor": {"start_timeout": 3000},
        },
    )
    case = {"python": engine_python, "topology": topology, "prompt": PROMPT}
    case["tools"] = ["numactl", "taskset", "mount", "umount", "lscpu", "sh"]
    return observe_in_guest({"real": case}, Path(model).parent, engine_python, CORES)["real"]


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
