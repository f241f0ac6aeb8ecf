"""How many LoRA adapters an engine has room for.

Older CPU kernels take -1, which means no adapter, as an index, and so apply the last slot to the base model.
vLLM gives each load the first free slot, and frees none when an adapter is unloaded. So the last slot stays
empty for as long as an engine has made fewer loads than it has slots.
"""

from collections.abc import Mapping

from pdctl.engine.flag_values import vllm_number
from pdctl.engine.settings import EngineSettings
from pdctl.engine.versions import Feature, supports
from pdctl.errors import BadInputError
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.notes import count
from pdctl.topology.schema import Role

LAST_SLOT = f"on CPUs, vLLM before {Feature.CPU_LORA_MASK.first} applies its last LoRA slot to the base model"
_SLOTS_AT_A_TIME = 8  # so that few changes to the adapters change the command, which takes a restart
_VLLM_RANK = 16
_WIDTHS_PER_LAYER = 20  # the inputs and outputs of a Llama layer's seven matrices, in hidden sizes


def slot_count(inputs: Inputs, role: Role) -> int:
    settings = inputs.user.settings[role]
    if not settings.get("enable-lora"):
        return 0
    if settings.get("max-loras") or not _needs_spare(inputs):
        return int(settings.get("max-loras") or 1)
    roomy = (_adapter_count(settings) // _SLOTS_AT_A_TIME + 1) * _SLOTS_AT_A_TIME
    return min(roomy, vllm_number(settings.get("max-cpu-loras")) or roomy)  # vLLM refuses more than that


def adapter_limit(inputs: Inputs, role: Role) -> int | None:
    """The loads that an engine may make in its life, or None for any number."""
    slots = slot_count(inputs, role)
    return slots - 1 if slots and _needs_spare(inputs) else None


def slot_parameters(inputs: Inputs) -> int:
    """An estimate, for the role with the most. vLLM allocates every slot at start."""
    ranks = (
        slot_count(inputs, role) * (vllm_number(settings.get("max-lora-rank")) or _VLLM_RANK)
        for role, settings in inputs.user.settings.items()
    )
    return max(ranks) * inputs.model.layers * inputs.model.hidden_size * _WIDTHS_PER_LAYER


def check_slots(inputs: Inputs) -> None:
    for role, settings in inputs.user.settings.items():
        limit, adapters = adapter_limit(inputs, role), _adapter_count(settings)
        if limit is not None and adapters > limit:
            flag = "max-loras" if settings.get("max-loras") else "max-cpu-loras"
            raise BadInputError(
                f"{count(adapters, 'adapter')} would fill `{flag}: {limit + 1}`, and {LAST_SLOT}",
                f"Remove `{flag}`, or make it at least {adapters + 1}.",
            )


def _needs_spare(inputs: Inputs) -> bool:
    return inputs.on_cpu and not supports(inputs.engine.version, Feature.CPU_LORA_MASK)


def _adapter_count(settings: EngineSettings) -> int:
    named, by_modality = settings.get("lora-modules"), settings.get("default-mm-loras")
    listed = len(named) if isinstance(named, list | tuple) else bool(named)
    return listed + (len(by_modality) if isinstance(by_modality, Mapping) else 0)
