"""Settings that launch scripts often have, and at which today's vLLM would stop."""

from contextlib import suppress

from packaging.version import InvalidVersion, Version

from pdctl.errors import BadInputError
from pdctl.plan.inputs import PlanInputs

_OLDEST_CHECKED = Version("0.27.1")  # an earlier release may take them
_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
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


def refuse_what_vllm_rejects(inputs: PlanInputs) -> None:
    with suppress(InvalidVersion):
        if Version(inputs.engine.version) >= _OLDEST_CHECKED:
            _refuse_retired_flags(inputs)
            _refuse_expandable_segments(inputs)


def _refuse_retired_flags(inputs: PlanInputs) -> None:
    given = [f for f in _RETIRED if any(args.get(f) is not None for args in inputs.user.args.values())]
    if given:
        raise BadInputError(
            f"vLLM {inputs.engine.version} no longer has {' or '.join(f'`{flag}`' for flag in given)}",
            " ".join(f"`{flag}`: {_RETIRED[flag]}." for flag in given),
        )


def _refuse_expandable_segments(inputs: PlanInputs) -> None:
    user = inputs.user
    for role, args in user.args.items():
        has_connector = role != "unified" or user.connectors.stacks[role].caches
        is_exempt = args.get("enable-sleep-mode") or args.get("enable-cumem-allocator")
        value = {**inputs.site.inherited_env, **user.env[role]}.get(_ALLOCATOR, "")
        if (
            inputs.platform.name == "cuda"
            and has_connector
            and "expandable_segments:True" in value
            and not is_exempt
        ):
            raise BadInputError(
                f"vLLM takes no KV connector with expandable_segments in {_ALLOCATOR}",
                f"Remove it from {role}.env, engine.env or your shell, wherever it is set.",
            )
