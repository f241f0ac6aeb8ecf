"""Made-up machines and deployments, for drawing."""

import random
import time
from collections import Counter

from pdctl.cli.top.cores import CoreUse
from pdctl.cli.top.traffic import KeyUse, Latency, Traffic
from pdctl.cli.top.watcher import Rates, Snapshot
from pdctl.host.machine import Core
from pdctl.runtime.status import InstanceStatus, Status, TransferStatus

STAGES = ("decode", "decode", "prefill", "decode", "transfer", "queue")


def scene(cores=256, engines=32, sockets=2, nodes=6, name="nightly-batch"):
    """The first half of the engines are prefills. The last decode is idle, and prefill-0 has its cores."""
    chance, size, half = random.Random(1), cores // engines, engines // 2
    names = [f"{role}-{index}" for role in ("prefill", "decode") for index in range(half)]
    instances = [
        InstanceStatus(
            each, each.split("-")[0], "", list(range(at * size, (at + 1) * size)), [0], [], "ready"
        )
        for at, each in enumerate(names)
    ]
    for each in instances[:-1]:
        each.running, each.waiting, each.kv_use = (
            chance.randrange(1, 40),
            chance.randrange(3),
            chance.random(),
        )
    users = [*names[:-1], names[0], None]
    uses = [
        CoreUse(
            Core((cpu,), cpu * nodes // cores * sockets // nodes, cpu * nodes // cores),
            users[min(cpu // size, engines)],
            chance.uniform(0.45, 1),
        )
        for cpu in range(cores)
    ]
    rates = {each: Rates(1800.0, 2.0) if "prefill" in each else Rates(0, 571.0, 9e7) for each in names}
    first, gap = (tuple(mean * chance.uniform(0.6, 1.4) for _ in range(120)) for mean in (0.84, 0.078))
    clients = [name, "web", "ci", *(f"key-{number}" for number in range(40))]
    requests = [
        {"id": f"{name if at == 1 else 'a' * 20}{at:012x}", "client": clients[at % 3], "model": name}
        | {"stage": STAGES[at % 6], "engine": names[-2], "began": at}
        | {"prompt_tokens": chance.randrange(30_000), "answer_tokens": chance.randrange(900)}
        for at in range(100)
    ]
    traffic = Traffic(
        "",
        Latency(0.84, 1.9, first),
        Latency(0.078, 0.096, gap),
        [KeyUse(each, 30 // at, 200 // at, 9000 / at, 800 / at) for at, each in enumerate(clients, 1)],
        [(names[at], names[half + at], 1800 / (at + 1)) for at in range(half)],
        Counter(each["stage"] for each in requests),
        requests,
    )
    status = Status(
        "team", "ready", "http://127.0.0.1:8000", f"org/{name}", TransferStatus("tmpfs"), instances
    )
    status.started_at = time.time() - 9000
    return Snapshot(status, uses, rates, traffic, 100.0)
