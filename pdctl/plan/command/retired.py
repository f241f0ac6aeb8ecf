"""Flags that older launch scripts have, and at which today's vLLM would stop."""

from packaging.version import InvalidVersion, Version

from pdctl.errors import BadInputError
from pdctl.plan.inputs import PlanInputs

_GONE_BY = Version("0.27.1")  # the oldest release that was checked to lack them all
_REMOVE = "remove it"
_RETIRED = {
    "disable-log-requests": "remove it, since requests are logged only with `enable-log-requests`",
    "enable-reasoning": "`reasoning-parser` alone does that",
    "task": "use `runner` and `convert`",
    "guided-decoding-backend": "use `structured-outputs-config: {backend: NAME}`",
    "cuda-graph-sizes": "use `cudagraph-capture-sizes`",
    "disable-mm-preprocessor-cache": "use `mm-processor-cache-gb: 0`",
    **dict.fromkeys(("rope-scaling", "rope-theta"), "put it in `hf-overrides`"),
    **dict.fromkeys(("speculative-model", "num-speculative-tokens"), "put it in `speculative-config`"),
    **dict.fromkeys(("swap-space", "preemption-mode", "num-scheduler-steps", "worker-use-ray"), _REMOVE),
    **dict.fromkeys(("max-seq-len-to-capture", "use-v2-block-manager", "tokenizer-pool-size"), _REMOVE),
    **dict.fromkeys(("disable-frontend-multiprocessing", "disable-async-output-proc"), _REMOVE),
}


def refuse_retired_flags(inputs: PlanInputs) -> None:
    try:
        is_recent = Version(inputs.engine.version) >= _GONE_BY
    except InvalidVersion:
        return
    given = [f for f in _RETIRED if any(args.get(f) is not None for args in inputs.user.args.values())]
    if given and is_recent:
        raise BadInputError(
            f"vLLM {inputs.engine.version} no longer has {' or '.join(f'`{flag}`' for flag in given)}",
            " ".join(f"`{flag}`: {_RETIRED[flag]}." for flag in given),
        )
