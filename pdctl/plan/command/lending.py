"""Which idle cores each engine may borrow, and the flags and variables that let it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from pdctl.connector import LENDING_VARIABLE
from pdctl.connector.token_gap import TokenGap, is_worth_a_pause
from pdctl.engine.versions import has_known_insides
from pdctl.host.machine import Host
from pdctl.plan.candidates.cores import cpus_of
from pdctl.plan.candidates.named_cores import region_of
from pdctl.plan.command.result import EngineConfig
from pdctl.plan.connectors.tmpfs import Tmpfs
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import Notes
from pdctl.plan.placement.result import Placed, Placement
from pdctl.plan.result import Lender

WORKER_CLASS = "pdctl_connector.lending_worker.LendingWorker"


@dataclass(frozen=True)
class Lending:
    """One engine's part."""

    config: EngineConfig
    lender: Lender | None = None
    borrow_cpus: tuple[int, ...] = ()
    sibling_cpus: tuple[int, ...] = ()


def plan_lending(
    placed: Placed, host: Host, configs: Mapping[str, EngineConfig], notes: Notes
) -> dict[str, Lending]:
    inputs, placements = placed.candidate.inputs, placed.placements
    spec = inputs.topology.lending
    unlent = {name: Lending(config) for name, config in configs.items()}
    is_asked_for = spec.mode == "always" or spec.token_gap not in ("auto", 0)
    if spec.mode == "never" or not (is_asked_for or (inputs.on_cpu and "prefill" in inputs.roles)):
        return unlent
    obstacle = _obstacle(placed, configs)
    borrowable = (
        {} if obstacle else {each.name: _borrowable(inputs, host, each, placements) for each in placements}
    )
    if not any(borrowable.values()):
        reason = (
            obstacle
            or "no engine has enough of a peer's cores on its own NUMA node, among those named for it"
        )
        notes.choose("lending", "off", reason)
        if is_asked_for:
            notes.warn(f"the `lending` section has no effect, since {reason}")
        return unlent

    _explain(host, placements, borrowable, notes)
    _explain_token_gap(spec.token_gap, placements, borrowable, configs, notes)
    wanted = {cpu for cpus in borrowable.values() for cpu in cpus}
    return unlent | {
        each.name: _lending(host, each, configs[each.name], borrowable[each.name])
        for each in placements
        if borrowable[each.name] or wanted.intersection(each.cpus)
    }


def _lending(host: Host, engine: Placement, config: EngineConfig, borrow_cpus: tuple[int, ...]) -> Lending:
    own, computing = set(engine.cpus), set(engine.rank_cpus[0])
    others = (own.intersection(core.cpus) - computing for core in host.cores if computing & set(core.cpus))
    sibling_cpus = tuple(min(cpus) for cpus in others if cpus)
    settings = {
        "path": config.connector.transfer.kv_dir,
        "role": engine.role,
        "cpus": engine.rank_cpus[0],
        "borrow_cpus": borrow_cpus,
        "sibling_cpus": sibling_cpus,
    }
    env = {**config.settings.env, LENDING_VARIABLE: json.dumps(settings, separators=(",", ":"))}
    if engine.role == "prefill" and borrow_cpus:
        # That kernel's barrier never yields, which is slow for two threads on a core.
        env = {"VLLM_CPU_ATTN_SPLIT_KV": "0", **env}
    config = replace(
        config, settings=replace(config.settings, env=env).with_flags({"worker-cls": WORKER_CLASS})
    )
    return Lending(config, "worker", borrow_cpus, sibling_cpus)


def _obstacle(placed: Placed, configs: Mapping[str, EngineConfig]) -> str | None:
    inputs, shapes = placed.candidate.inputs, placed.candidate.shapes.values()

    def has_lasting_threads(config: EngineConfig) -> bool:
        preloaded = {**inputs.site.inherited_env, **config.settings.env}.get("LD_PRELOAD", "")
        will_be_installed = not inputs.engine.packages and inputs.arch == "x86_64"
        return "libiomp" in preloaded or "libomp" in preloaded or will_be_installed

    connector, flags = placed.candidate.connector, [config.settings for config in configs.values()]
    obstacles = {
        "the engines compute on accelerators": not inputs.on_cpu,
        "unified engines are all busy at the same times": "unified" in inputs.roles,
        "NIXL polls without a pause, and moves the worker's main thread": connector.uses_nixl,
        "it needs the tmpfs connector": not connector.transfer.kv_dir,
        "tensor parallelism fixes the number of threads at the start": any(
            s.tensor_parallel > 1 for s in shapes
        ),
        "data-parallel ranks would all borrow the same cores": any(s.data_parallel > 1 for s in shapes),
        "engines already share cores": bool(placed.shared_cpus),
        "GNU's OpenMP ends and restarts its threads; put LLVM's libomp in LD_PRELOAD to lend": not all(
            map(has_lasting_threads, configs.values())
        ),
        f"pdctl was not checked against the insides of vLLM {inputs.engine.version}": not has_known_insides(
            inputs.engine.version
        ),
        "the topology sets worker-cls": any(args.get("worker-cls") for args in flags),
    }
    return next((text for text, applies in obstacles.items() if applies), None)


def _borrowable(
    inputs: Inputs, host: Host, engine: Placement, placements: Sequence[Placement]
) -> tuple[int, ...]:
    """Peers' service cores are listed, though never lent, so that their `replicas` changes nothing here."""
    topology = inputs.topology
    peers = [each for each in placements if each is not engine]
    cores, node = list(host.cores), engine.ranks[0].memory_node
    # Where each node has both roles, an engine has no need to go further.
    if any(each.role != engine.role and each.ranks[0].memory_node == node for each in peers):
        peers = [each for each in peers if each.ranks[0].memory_node == node]
    if topology.lending.mode == "auto":
        regions = {role: region_of(topology, role, host, Notes()) for role in inputs.roles}
        peers = [each for each in peers if each.role == engine.role or not regions[each.role].exact]
        home = next(core for core in cores if engine.cpus[0] in core.cpus)
        named = set(cpus_of(regions[engine.role].cores))
        cores = [
            c for c in cores if (c.node, c.kind) == (home.node, home.kind) and named.intersection(c.cpus)
        ]
    theirs = {cpu for each in peers for cpu in each.cpus}
    return tuple(sorted(min(cpus) for core in cores if (cpus := theirs.intersection(core.cpus))))


def _explain(
    host: Host, placements: Sequence[Placement], borrowable: Mapping[str, Sequence[int]], notes: Notes
) -> None:
    notes.choose("lending", "on", "a busy engine uses the cores of an idle one, until that has work again")
    node_of = {cpu: core.node for core in host.cores for cpu in core.cpus}
    if any(node_of[cpu] != node_of[each.cpus[0]] for each in placements for cpu in borrowable[each.name]):
        notes.warn(
            "engines borrow cores across NUMA nodes, far from their weights. Nobody has measured that: "
            "compare it with `lending.mode: auto`"
        )


def _explain_token_gap(
    gap: TokenGap,
    placements: Sequence[Placement],
    borrowable: Mapping[str, Sequence[int]],
    configs: Mapping[str, EngineConfig],
    notes: Notes,
) -> None:
    prefills, decodes = ([each for each in placements if each.role == role] for role in ("prefill", "decode"))
    offers = [
        (set(decode.rank_cpus[0]).intersection(borrowable[prefill.name]), prefill.rank_cpus[0])
        for prefill, decode in product(prefills, decodes)
    ]
    obstacles = {
        "lending.token_gap is 0": not gap,
        "no prefill may borrow a decode's cores": not any(lent for lent, _ in offers),
        "decode does not run pdctl's scheduler": any(
            configs[each.name].settings.get("scheduler-cls") != Tmpfs.decode_scheduler for each in decodes
        ),
        "a decode has too few cores for a prefill to gain from its pauses": not any(
            is_worth_a_pause(gap, *offer) for offer in offers
        ),
    }
    if reason := next((text for text, applies in obstacles.items() if applies), None):
        notes.choose("token gap", "unpaced", reason)
        if gap not in ("auto", 0):
            notes.warn(f"lending.token_gap has no effect, since {reason}")
    elif gap == "auto":
        notes.choose("token gap", gap, "while prefill has work, streams slow to about a reader's pace")
    else:
        notes.choose("token gap", f"{gap * 1000:g} ms", "decode slows to this while prefill has work")
