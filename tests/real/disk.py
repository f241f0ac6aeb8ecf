"""Looking at a deployment's disk cache."""

import re
import time

from pdctl.connector.saver import busy_workers
from tests.deployment import wait_for


def disk_count(deployment, name):
    """One of the connector's `disk_` counters, summed over the engines."""
    pages = (deployment.http.get(each["url"] + "/metrics").text for each in deployment.status()["instances"])
    pattern = re.compile(rf"^vllm:tmpfs_disk_{name}_total{{.*}} (\S+)$", re.MULTILINE)
    return sum(float(value) for page in pages for value in pattern.findall(page))


def block_files(folder, owner="*"):
    return sorted(folder.glob(f"pdctl-kv-*/blocks/{owner}/*"))


def wait_for_writes(deployment):
    time.sleep(1)  # the last blocks reach the worker in the step after the answer
    wait_for(lambda: not busy_workers(deployment.kv_dir), what="the writes")
