"""All that one engine is started with."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pdctl.connector.spare_tree import Process
from pdctl.paths import cache_dir
from pdctl.plan.command.adapters import with_runtime_updates
from pdctl.plan.result import Instance, Plan
from pdctl.runtime.instance.engine_key import with_key
from pdctl.runtime.store.state_file import Record


@dataclass(frozen=True)
class Command:
    """Two that are equal can use the same spare."""

    name: str
    python: tuple[str, ...]  # with what binds it in front
    arguments: tuple[str, ...] = field(compare=False, repr=False)  # -m MODULE, and the flags
    env: Mapping[str, str] = field(repr=False)  # added to the supervisor's
    cpus: tuple[int, ...]
    memory_nodes: tuple[int, ...]  # to bind to, where `python` does not
    keeper: Process | None

    @property
    def scratch(self) -> Path:
        return Path(self.env["TMPDIR"])


def command_of(instance: Instance, plan: Plan, record: Record) -> Command:
    instance = with_key(with_runtime_updates(instance))
    argv = instance.argv
    split = argv.index("-m")
    # What an engine leaves in TMPDIR goes with it, so torch must keep its compile cache elsewhere.
    folders = {
        "TMPDIR": str(Path(record.scratch or "", instance.name)),
        "TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR") or str(cache_dir() / "inductor"),
    }
    nodes = instance.memory_nodes if plan.may_bind_memory and not instance.binds_memory else ()
    env, keeper = {**folders, **instance.env}, plan.spares.get(instance.name)
    return Command(instance.name, argv[:split], argv[split:], env, instance.cpus, nodes, keeper)
