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


def prove_flags(transfer: Transfer, dtype: str, step_tokens: int | None, decode_ranks: int) -> list[str]:
    """They make `pdctl proxy` run the canary that `up` would."""
    ranks = decode_ranks if _counts_transfers(transfer) else 0
    step = [f"--prove-step-tokens={step_tokens}"] if step_tokens else []
    return ["--prove", f"--prove-dtype={dtype}", f"--prove-ranks={ranks}", *step]


def _counts_transfers(transfer: Transfer) -> bool:
    return CONNECTORS[transfer.connector].counts_transfers and not transfer.may_be_bypassed
