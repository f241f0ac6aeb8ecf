"""What must hold of a deployment that `observe` looked at, by the kernel's account and not pdctl's."""

import re
from collections import Counter

PAGE = 4096


def moment_of(run, name="start"):
    assert name in run["moments"], run["error"]
    return run["moments"][name]


def workers_of(moment, instance):
    """By rank."""
    workers = [each for each in moment["processes"][instance["name"]] if "::Worker" in each["title"]]
    assert len(workers) == instance["tensor_parallel"] * instance["data_parallel"]
    return sorted(workers, key=lambda worker: (worker["parent"], worker["title"]))


def bytes_by_node(lines):
    totals = Counter()
    for line in lines:
        for node, pages in re.findall(r" N(\d+)=(\d+)", line):
            totals[int(node)] += int(pages) * PAGE
    return totals


def assert_one_compute_thread_a_core(run, moment):
    for instance in run["instances"]:
        for worker, cores in zip(workers_of(moment, instance), instance["rank_cpus"], strict=True):
            threads = [thread for thread in worker["threads"] if not thread["is_spare"]]
            assert [thread["cpus"] for thread in threads if thread["is_main"]] == [cores[:1]]
            # Helpers inherit the main thread's core, so only the other cores can be counted.
            alone = Counter(thread["cpus"][0] for thread in threads if len(thread["cpus"]) == 1)
            assert [alone[core] for core in cores[1:]] == [1] * len(cores[1:]), (instance["name"], threads)
            allowed = {*cores, *instance["poll_cpus"]}
            assert all(set(thread["cpus"]) <= allowed for thread in threads), (instance["name"], threads)
    assert not [line for log in run["logs"].values() for line in log.splitlines() if "OMP: Warning" in line]
    for status in moment["status"]["instances"]:
        assert (status["stray_threads"], status["stacked_threads"], status["idle_cpus"]) == (0, 0, [])


def assert_services_keep_off_the_compute_cores(run, moment):
    for instance in run["instances"]:
        others = [each for each in moment["processes"][instance["name"]] if "::Worker" not in each["title"]]
        used = {cpu for process in others for thread in process["threads"] for cpu in thread["cpus"]}
        assert used == set(instance["service_cpus"]) and used
    assert moment["proxy_cpus"] == run["proxy_cpus"]


def assert_each_ranks_memory_is_on_its_node(run, moment, node_of, at_least):
    for instance in run["instances"]:
        for worker, cores in zip(workers_of(moment, instance), instance["rank_cpus"], strict=True):
            node, lines = node_of(cores[0]), worker["numa_maps"]
            # A library's pages are everyone's, and lie wherever they were first read.
            private = [line for line in lines if " anon=" in line and " file=" not in line]
            # Pinned threads get local pages anyway, while their node has room. The policy shows the binding.
            assert f"bind:{node}" == Counter(line.split()[1] for line in private).most_common(1)[0][0]
            held = bytes_by_node(private)
            assert held[node] > at_least and held[node] > 0.99 * held.total(), (instance["name"], held)
            if instance["role"] == "prefill" and (pool := [line for line in lines if ".pool " in line]):
                held = bytes_by_node(pool)
                assert set(held) == {node} and held[node] > 0.9 * instance["kv_cache_bytes"]
    assert not any(status["misplaced_memory"] for status in moment["status"]["instances"])
