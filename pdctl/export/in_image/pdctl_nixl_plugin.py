"""A vLLM plugin that keeps NIXL's threads on the container's CPUs.

On CPU, vLLM moves a worker's main thread to the last core of every NUMA node before it starts NIXL. In a
cpuset without such a core that fails, and with one, the thread that computes shares it with the thread that
polls. Here NIXL starts on the cores that the launcher set aside, and the main thread then goes back.
"""

import os
from typing import Any

POLL_CPUS = "PDCTL_POLL_CPUS"


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.platforms import current_platform

    poll_cpus = [[int(cpu)] for cpu in os.environ.get(POLL_CPUS, "").split(",") if cpu]
    create_connector = KVConnectorFactory.create_connector

    def create_and_move_back(*args: Any, **kwargs: Any) -> Any:
        before = os.sched_getaffinity(0)
        try:
            return create_connector(*args, **kwargs)
        finally:
            os.sched_setaffinity(0, before)

    type(current_platform).discover_numa_topology = staticmethod(lambda: poll_cpus)
    KVConnectorFactory.create_connector = staticmethod(create_and_move_back)
