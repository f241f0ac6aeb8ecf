"""What the canary is told about a deployment, by `up` and through the flags of `pdctl proxy`."""

from pdctl.plan.connectors import CONNECTORS
from pdctl.plan.result import Plan, Transfer
from pdctl.proxy.proof.canary import CanaryFacts
from pdctl.topology.schema import PlatformName

# A step that the topology makes larger than this is not crossed, since it would delay each start by minutes.
_LONGEST_CPU_STEP, _LONGEST_DEVICE_STEP = 4096, 32768


def canary_facts(plan: Plan) -> CanaryFacts:
    return CanaryFacts(
        max_model_len=plan.max_model_len,
        block_size=plan.block_size,
        dtype=plan.dtype,
        protocol=CONNECTORS[plan.transfer.connector].proxy_protocol,
        counts_transfers=_counts_transfers(plan.transfer),
        decode_ranks=min(
            (each.tensor_parallel for each in plan.instances if each.role == "decode"), default=1
        ),
        lease_seconds=plan.lease_seconds,
    )


def step_to_cross(step_tokens: int | None, platform: PlatformName) -> int | None:
    longest = _LONGEST_CPU_STEP if platform == "cpu" else _LONGEST_DEVICE_STEP
    return step_tokens if step_tokens and step_tokens <= longest else None


def proxy_flags_for_engines(plan: Plan) -> list[str]:
    """What `pdctl proxy` must be told of a plan's engines. With one role a host, the hosts' flags add up."""
    flags = [word for instance in plan.instances for word in (f"--{instance.role}", instance.url)]
    steps = [each.step_tokens for each in plan.instances if each.role == "prefill"]
    if steps:
        flags += prove_flags(plan.dtype, step_to_cross(steps[0], plan.platform), plan.lease_seconds)
    if any(instance.role == "decode" for instance in plan.instances):
        flags.append(ranks_flag(plan.transfer, canary_facts(plan).decode_ranks))
    return flags


def flags_of_one_role(plan: Plan) -> list[str]:
    is_prefill, protocol = plan.instances[0].role == "prefill", canary_facts(plan).protocol
    return [*proxy_flags_for_engines(plan), *([f"--connector={protocol}"] if is_prefill else [])]


def prove_flags(dtype: str, step_tokens: int | None, lease_seconds: int) -> list[str]:
    """With `ranks_flag`, they make `pdctl proxy` run the canary that `up` would."""
    step = [f"--prove-step-tokens={step_tokens}"] if step_tokens else []
    return ["--prove", f"--prove-dtype={dtype}", *step, f"--lease-seconds={lease_seconds}"]


def ranks_flag(transfer: Transfer, decode_ranks: int) -> str:
    return f"--prove-ranks={decode_ranks if _counts_transfers(transfer) else 0}"


def _counts_transfers(transfer: Transfer) -> bool:
    return CONNECTORS[transfer.connector].counts_transfers and not transfer.may_be_bypassed
