"""`pdctl up` with the stand-in engine, on a real kernel with two sockets. One boot serves every test."""

import pytest

from tests.deployment import merged
from tests.numa import placement
from tests.numa.guest import observe_in_guest
from tests.numa.placement import bytes_by_node, moment_of, workers_of
from tests.standin.environment import make_engine, make_model

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

# Enough for service cores even when a role has half of each socket, and for several copy threads.
CORES = 14
MOUNT = "/mnt/kv"
TOOLS = ["numactl", "taskset", "mount", "umount"]
NIXL = {"transfer": {"connector": "nixl"}}
ACROSS_NODES = {
    "prefill": {"cpus": "0-6,14-20", "tensor_parallel": 2},
    "decode": {"cpus": "7-13,21-27", "tensor_parallel": 2},
}
DATA_ACROSS_NODES = {role: {"cpus": spec["cpus"], "data_parallel": 2} for role, spec in ACROSS_NODES.items()}
CASES = {
    # The reverse of pdctl's own choice, bound by numactl, on a tmpfs that pdctl mounts.
    "named": {
        "topology": {
            "prefill": {"socket": 1},
            "decode": {"socket": 0},
            "transfer": {"tmpfs": {"path": MOUNT}},
        },
        "then": ["restart"],
    },
    # pdctl's own choice, bound through libnuma, in /dev/shm.
    "automatic": {"openmp": "gnu", "topology": {}, "tools": []},
    "ranks": {"topology": ACROSS_NODES, "then": ["heal"]},
    # vLLM titles these workers alike, so only their EngineCores tell them apart.
    "data ranks": {"topology": DATA_ACROSS_NODES, "then": ["heal"]},
    "nixl": {"topology": NIXL},
    "nixl ranks": {"openmp": "gnu", "topology": {**ACROSS_NODES, **NIXL}, "then": ["reload"]},
    "replicas": {
        "topology": {"prefill": None, "decode": None, "unified": {"replicas": 2, "kv_cache": "4MiB"}}
    },
}
MOMENTS = [(case, moment) for case in CASES for moment in ("start", *CASES[case].get("then", ()))]
every_moment = pytest.mark.parametrize(("case", "moment"), MOMENTS)


def node_of(cpu):
    return cpu // CORES


@pytest.fixture(scope="module")
def seen(tmp_path_factory, engine_python):
    folder = tmp_path_factory.mktemp("guest")
    pythons = {"intel": make_engine(folder / "intel", engine_python), "gnu": make_engine(folder / "gnu")}
    base = {
        "model": make_model(folder / "model"),
        # Two real cores run all of the guest's, so no thread may spin.
        "engine": {"env": {"STANDIN_FAULTS": "/tmp", "OMP_WAIT_POLICY": "passive"}},
        "prefill": {"kv_cache": "4MiB"},
        "decode": {"kv_cache": "4MiB"},
        "proxy": {"routing": "always"},
    }
    cases = {
        name: {
            "python": pythons[case.get("openmp", "intel")],
            "topology": merged(base, case["topology"]),
            "tools": case.get("tools", TOOLS),
            "prompt": list(range(1000)),
            "then": case.get("then", ()),
        }
        for name, case in CASES.items()
    }
    return observe_in_guest(cases, folder, engine_python, CORES)


@pytest.mark.parametrize(
    ("case", "nodes"),
    [
        ("named", [[1], [0]]),
        ("automatic", [[0], [1]]),
        ("ranks", [[0, 1], [0, 1]]),
        ("data ranks", [[0, 1], [0, 1]]),
        ("replicas", [[0], [1]]),
    ],
)
def test_the_ranks_are_planned_on_their_nodes(seen, case, nodes):
    instances = seen[case]["instances"]
    assert [each["rank_nodes"] for each in instances] == nodes
    assert [[node_of(cores[0]) for cores in each["rank_cpus"]] for each in instances] == nodes


@every_moment
def test_it_is_ready_and_its_answer_is_the_same(seen, case, moment):
    now = moment_of(seen[case], moment)
    assert (now["status"]["state"], now["status"]["transfer"]["verified"]) == ("ready", case != "replicas")
    assert now["answer"]["text"] == moment_of(seen["replicas"])["answer"]["text"]


@every_moment
def test_each_compute_thread_has_a_planned_core_of_its_own(seen, case, moment):
    placement.assert_one_compute_thread_a_core(seen[case], moment_of(seen[case], moment))


@every_moment
def test_the_api_servers_and_the_proxy_keep_off_the_compute_cores(seen, case, moment):
    placement.assert_services_keep_off_the_compute_cores(seen[case], moment_of(seen[case], moment))


@every_moment
def test_each_ranks_memory_is_on_its_node(seen, case, moment):
    placement.assert_each_ranks_memory_is_on_its_node(
        seen[case], moment_of(seen[case], moment), node_of, 2**24
    )


@pytest.mark.parametrize(("case", "moment"), [each for each in MOMENTS if "nixl" in each[0]])
def test_each_ranks_polling_thread_has_a_core_on_its_node(seen, case, moment):
    for instance in seen[case]["instances"]:
        workers = workers_of(moment_of(seen[case], moment), instance)
        for worker, node in zip(workers, instance["rank_nodes"], strict=True):
            (poller,) = [
                each for each in worker["threads"] if set(each["cpus"]) <= set(instance["poll_cpus"])
            ]
            assert poller["seconds"] > 0 and list(map(node_of, poller["cpus"])) == [node]


def test_a_large_host_gives_the_proxy_a_core_of_its_own(seen):
    run = seen["automatic"]
    assert not {cpu for each in run["instances"] for cpu in each["cpus"]} & set(run["proxy_cpus"])


@pytest.mark.parametrize("case", ["named", "automatic"])
def test_several_threads_copy_from_prefills_node_to_decodes(seen, case):
    prefill, decode = seen[case]["instances"]
    (worker,) = workers_of(moment_of(seen[case]), decode)
    copiers = [each["cpus"] for each in worker["threads"] if each["name"].startswith(("kv-load", "kv-copy"))]
    assert len(copiers) > 1 and all(cpus == decode["rank_cpus"][0] for cpus in copiers)
    assert (
        list(bytes_by_node(line for line in worker["numa_maps"] if ".pool " in line)) == prefill["rank_nodes"]
    )
    # The stand-in's decode cache is its one shared mapping with no file.
    cache = bytes_by_node(line for line in worker["numa_maps"] if " file=/dev/zero" in line)
    assert list(cache) == decode["rank_nodes"]


def test_the_tmpfs_is_mounted_for_the_run_alone(seen):
    run = seen["named"]
    assert f" {MOUNT} tmpfs " in moment_of(run)["mounts"] and MOUNT not in run["mounts_after"]
    assert f" file={MOUNT}/" in str(workers_of(moment_of(run), run["instances"][0]))


@pytest.mark.parametrize("case", CASES)
def test_down_leaves_nothing(seen, case):
    assert seen[case]["leftovers"] == []
