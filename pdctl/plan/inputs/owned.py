"""Flags and variables that the plan decides. A topology may repeat them, but not contradict them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pdctl.engine.flag_values import canonical, vllm_number
from pdctl.engine.setting_table import PLACEMENT_FIX, SETTINGS
from pdctl.engine.settings import EngineSettings
from pdctl.errors import BadInputError
from pdctl.masking import mask_text
from pdctl.plan.platforms import PLATFORMS
from pdctl.units import GIB

_MASKS = [platform.mask_variable for platform in PLATFORMS.values() if platform.mask_variable]
# By name, what to write in each one's place.
OWNED = {name: row.owned_fix for name, row in SETTINGS.items() if row.owned_fix}
OWNED |= dict.fromkeys(_MASKS, PLACEMENT_FIX)


@dataclass(frozen=True)
class OwnedSetting:
    """What a topology says of one such setting. It is checked once the plan has a value of its own."""

    settings: EngineSettings  # the topology's
    name: str
    fix: str

    @property
    def may_agree(self) -> bool:
        """Whether any plan has a value for it."""
        return self.name in _MASKS or SETTINGS[self.name].is_planned

    def agrees_with(self, planned: EngineSettings) -> bool:
        value = self.settings.get(self.name)
        if self.name == "distributed-executor-backend":
            return (value, planned.get("tensor-parallel-size")) == ("uni", 1)
        if self.name == "VLLM_CPU_KVCACHE_SPACE":
            return bool((vllm_number(value) or 0) * GIB == planned.get("kv-cache-memory-bytes"))
        if value is None or (self.name in _MASKS and value == "-1"):  # `auto`; a mask that hides every device
            return value is None or not planned.get(self.name)
        return bool(canonical(value) == canonical(planned.get(self.name)))


def implied(platform: str, data_parallel: int) -> EngineSettings:
    """What holds for an engine, though its command need not show it."""
    ranks = {"data-parallel-size-local": data_parallel, "data-parallel-start-rank": 0}
    flags = {"device": platform, "data-parallel-backend": "mp", **ranks}
    return EngineSettings(flags, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})


def owned_in(settings: EngineSettings, model: str) -> Iterator[OwnedSetting]:
    """Without those that are off, or that ask for what the plan does anyway."""
    harmless = {"distributed-executor-backend": "mp", "model": model}
    for name in settings:
        if name in OWNED and not _is_off(value := settings.written(name)) and value != harmless.get(name):
            yield OwnedSetting(settings, name, OWNED[name])


def _is_off(value: object) -> bool:
    return value is None or value is False


def switched_off(settings: EngineSettings) -> list[str]:
    """vLLM has no way to turn some of them off, so they are left out."""
    return [name for name in settings if name in OWNED and _is_off(settings.written(name))]


def conflicts(owned: Iterable[OwnedSetting], planned: EngineSettings) -> dict[str, BadInputError]:
    """By where each was written, since one under `engine` may conflict with every engine's plan."""
    found = {}
    for each in owned:
        if not each.agrees_with(planned):
            ours, given = planned.written(each.name), f"{each.settings.sources[each.name]} has `{each.name}`"
            plan = "the plan" if ours is None else f"the plan's {ours!r}"
            found[given] = BadInputError(mask_text(f"{given}, which would defeat {plan}"), each.fix)
    return found
