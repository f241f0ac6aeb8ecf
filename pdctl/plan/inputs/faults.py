"""What is wrong with single settings. None of it stops the planner, so a refusal can list all there is."""

from collections.abc import Iterator, Mapping

from pdctl.engine.capabilities import Capabilities
from pdctl.engine.environment import Engine
from pdctl.engine.model import Model
from pdctl.engine.setting_table import SETTINGS
from pdctl.engine.settings import EngineSettings
from pdctl.errors import BadInputError
from pdctl.masking import mask_text
from pdctl.plan.inputs.engine_key import key_faults
from pdctl.plan.inputs.owned import OWNED, conflicts, owned_in
from pdctl.plan.inputs.raw_connectors import CONNECTOR_FLAGS, MODULE, NAME, is_known, named_connectors
from pdctl.topology.limits import own_engines
from pdctl.topology.schema import Role, Topology

Faults = Iterator[BadInputError]
_PLUGIN_VARIABLES = ("PYTHONPATH", "VLLM_PLUGINS")


def setting_faults(topology: Topology, capabilities: Capabilities) -> Faults:
    """By pdctl's own table."""
    readable = {}
    for role in topology.roles:
        settings = topology.settings(role, capabilities)
        yield from (unreadable := settings.unreadable()).values()
        readable[role] = settings = settings.without(*unreadable)
        yield from _unsupported(topology, settings)
        owned = owned_in(settings, topology.model)
        yield from conflicts((each for each in owned if not each.may_agree), EngineSettings()).values()
    yield from key_faults(readable.values())
    if topology.unified is None:
        yield from _mismatches(readable)
        if any(settings.get("calculate-kv-scales") for settings in readable.values()):
            yield BadInputError(
                "with `calculate-kv-scales`, each engine finds its own scales, and no transfer carries them",
                "Use a checkpoint that has KV scales, or a `unified` role.",
            )


def _unsupported(topology: Topology, settings: EngineSettings) -> Faults:
    for name, row in SETTINGS.items():
        if row.unsupported and settings.meaning(name) is not None:
            yield BadInputError(
                f"{settings.sources[name]} has `{name}: {str(settings.written(name))[:20]}`, "
                f"but {row.unsupported}",
                "Use `replicas`, `data_parallel` and `tensor_parallel`. "
                f"To keep this layout, {own_engines(topology.roles, topology.platform)}.",
            )


def _mismatches(given: Mapping[Role, EngineSettings]) -> Faults:
    for name, row in SETTINGS.items():
        meanings = [settings.meaning(name) for settings in given.values() if row.must_match]
        # What only one role sets may yet agree with the plan.
        if meanings and meanings[0] != meanings[1] and not (row.is_planned and None in meanings):
            prefill, decode = (
                mask_text(str("none" if meaning is None else settings.written(name)))[:200]
                for settings, meaning in zip(given.values(), meanings, strict=True)
            )
            yield BadInputError(
                f"`{name}` must be the same for both roles, but prefill has {prefill} "
                f"and decode has {decode}",
                "Set it once, under `engine.args`.",
            )


def engine_faults(topology: Topology, engine: Engine, model: Model) -> Iterator[tuple[BadInputError, bool]]:
    """What the engine says that it lacks, each with whether that is certain. If not, it is only a warning."""
    capabilities = engine.capabilities
    for role in topology.roles:
        settings = topology.settings(role, capabilities)
        yield from ((fault, capabilities.is_installed) for fault in _flag_faults(settings, capabilities))
        # The engine was asked without the topology's variables, which may bring plugins.
        is_certain = capabilities.is_installed and not any(map(settings.get, _PLUGIN_VARIABLES))
        yield from ((fault, is_certain) for fault in _format_faults(settings, capabilities, model))
        for config in named_connectors(topology, settings):
            name, module = config[NAME], str(config[MODULE]) if config.get(MODULE) is not None else None
            if module in engine.missing_modules:
                problem = f"the engine's Python finds no module `{module}` for {name}"
                yield (
                    BadInputError(problem, "Install it there, or name its folder in engine.env.PYTHONPATH."),
                    True,
                )
            elif lack := capabilities.connector_fault(name, module):
                fix = f"Name one that it has, or give your own connector's `{MODULE}`."
                # The shipped table has no plugin's connectors, such as vllm-ascend's.
                if capabilities.is_installed or module or not is_known(config):
                    yield BadInputError(mask_text(lack), fix), is_certain


def own_modules(topology: Topology, role: Role) -> set[str]:
    """The modules outside vLLM that a role's connectors name. Only the engine's Python can find them."""
    names = {str(config.get(MODULE) or "") for config in named_connectors(topology, topology.settings(role))}
    return {name for name in names if name and not name.startswith("vllm.")}


def _flag_faults(settings: EngineSettings, capabilities: Capabilities) -> Faults:
    vllm, unreadable = f"vLLM {capabilities.version}", settings.unreadable()
    for key, value in settings.flags.items():
        name = key.partition(".")[0]
        if value is None or name in (*OWNED, *CONNECTOR_FLAGS, *unreadable):  # none of them is passed on
            continue
        where, flags = settings.sources[name], capabilities.matches(name)
        if len(flags) > 1:
            listed = " or ".join(f"`{flag}`" for flag in flags[:4])
            yield BadInputError(
                f"{where} has `{name}`, which {vllm} may read as {listed}", "Write it in full."
            )
        elif name in capabilities.flags:
            if key == name and (problem := capabilities.flags[name].fault(value)):
                yield BadInputError(f"{where}: {problem}", "Change its value, or remove it.")
        elif (retired_fix := SETTINGS[name].retired_fix if name in SETTINGS else None) and not flags:
            fix = f"{retired_fix[0].upper()}{retired_fix[1:]}."
            yield BadInputError(f"{where} has `{name}`, which {vllm} no longer has", fix)
        elif not flags:
            nearest = capabilities.nearest(name)
            fix = f"Did you mean `{nearest}`?" if nearest else "Remove it."
            yield BadInputError(f"{where} has `{name[:80]}`, which is no flag of {vllm}", fix)


def _format_faults(settings: EngineSettings, capabilities: Capabilities, model: Model) -> Faults:
    asked = settings.meaning("quantization")
    if asked and (lack := capabilities.quantization_fault(str(asked)[:80])):
        yield BadInputError(f"{settings.sources['quantization']}: {lack}", "Name another, or remove it.")
    # Either setting may have vLLM read the checkpoint as another format.
    is_read_as_it_is = asked != "humming" and not settings.written("hf-overrides")
    if (
        model.quant_method
        and is_read_as_it_is
        and (lack := capabilities.quantization_fault(model.quant_method))
    ):
        yield BadInputError(
            f"{lack}, which is the format of {model.name}",
            "Choose a checkpoint of this model in another format, or install the plugin that reads it.",
        )
