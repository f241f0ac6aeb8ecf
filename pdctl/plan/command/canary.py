"""What the canary is told about a deployment, by `up` and through the flags of `pdctl proxy`."""

from pdctl.plan.connectors import CONNECTORS
from pdctl.plan.result import Plan
from pdctl.proxy.proof.canary import CanaryFacts
from pdctl.topology.schema import PlatformName

# A step that the topology makes larger than this is not crossed, since it would delay each start by minutes.
_LONGEST_CPU_STEP, _LONGEST_DEVICE_STEP = 4096, 32768


def canary_facts(plan: Plan) -> CanaryFacts:
    connector = CONNECTORS[plan.transfer.connector]
    return CanaryFacts(
        max_model_len=plan.max_model_len,
        block_size=plan.block_size,
        dtype=plan.dtype,
        protocol=connector.proxy_protocol,
        counts_transfers=connector.counts_transfers,
        decode_ranks=min(
            (each.tensor_parallel for each in plan.instances if each.role == "decode"), default=1
        ),
        lease_seconds=plan.lease_seconds,
    )


def step_to_cross(step_tokens: int | None, platform: PlatformName) -> int | None:
    longest = _LONGEST_CPU_STEP if platform == "cpu" else _LONGEST_DEVICE_STEP
    return step_tokens if step_tokens and step_tokens <= longest else None
