"""What holds through every attempt at a plan."""

from dataclasses import dataclass

from pdctl.engine.environment import Engine
from pdctl.engine.model import Model
from pdctl.engine.versions import Feature, check_version, supports
from pdctl.plan.command.user_settings import UserSettings, read_user_settings
from pdctl.plan.notes import Notes
from pdctl.plan.platforms import PLATFORMS
from pdctl.plan.platforms.base import Platform
from pdctl.plan.result import Site
from pdctl.topology.schema import PlatformName, Topology


@dataclass(frozen=True)
class PlanInputs:
    topology: Topology
    platform: Platform
    engine: Engine
    model: Model
    user: UserSettings
    site: Site
    arch: str
    whole_prompt_tokens: int | None = None  # where no prompt may be cut: the longest that a step takes
    cpu_flags: frozenset[str] = frozenset()  # empty where the host is not known
    tmpfs_shortage: str | None = None  # an earlier attempt found the tmpfs too small

    @property
    def is_pooling(self) -> bool:
        """Whether the engines give embeddings or scores, and no text."""
        args = next(iter(self.user.args.values()))
        if (runner := args.get("runner")) not in (None, "auto"):
            return bool(runner == "pooling")
        return self.model.is_pooling or args.get("convert") not in (None, "auto", "none")

    @property
    def has_basic_latent_kernel(self) -> bool:
        """Without AMX, vLLM's CPU code for latent attention has no chunked prefill or prefix cache."""
        return bool(self.on_cpu and self.model.latent_size) and "amx_tile" not in self.cpu_flags

    @property
    def on_cpu(self) -> bool:
        return self.platform.name == "cpu"

    @property
    def leaves_length_to_vllm(self) -> bool:
        is_guessed = self.model.assumed and not (self.user.max_model_len or self.whole_prompt_tokens)
        return is_guessed and supports(self.engine.version, Feature.AUTO_MODEL_LENGTH)

    @property
    def may_share(self) -> bool:
        return self.topology.oversubscribe or self.topology.fallback == "split"


def gather_inputs(
    topology: Topology,
    platform: PlatformName,
    engine: Engine,
    model: Model,
    site: Site,
    arch: str,
    notes: Notes,
) -> PlanInputs:
    if too_new := check_version(engine.version):
        notes.warn(too_new)
    if not engine.packages:
        notes.assume(f"no engine was inspected, so the flags are those of vLLM {engine.version}")
    if engine.build not in (platform, None):
        notes.warn(
            f"the installed vLLM is a {engine.build} build, which can't run on {platform}: "
            f"run `pdctl install --platform {platform}`"
        )
    if model.assumed:
        notes.assume(
            f"the config of {model.name} could not be read, so its sizes are a guess "
            f"({model.parameters / 1e9:.2g} billion parameters)"
        )
    return PlanInputs(topology, PLATFORMS[platform], engine, model, read_user_settings(topology), site, arch)
