"""One way to run the topology, before anything is known to fit."""

from collections.abc import Mapping
from dataclasses import dataclass

from pdctl.engine.versions import Feature, supports
from pdctl.plan.candidates.role_cores import RoleCores
from pdctl.plan.candidates.role_devices import Devices
from pdctl.plan.connectors.base import KvConnector, Shapes
from pdctl.plan.inputs.result import Inputs
from pdctl.plan.inputs.user_settings import RoleSettings
from pdctl.plan.notes import Notes
from pdctl.topology.schema import Role


@dataclass(frozen=True)
class Candidate:
    inputs: Inputs
    shares: RoleCores | Mapping[Role, Devices] | None  # None where the host is not known
    dtype: str
    shapes: Shapes
    connector: KvConnector
    settings: RoleSettings  # the topology's, with those that the connector demands
    whole_prompt_tokens: int | None  # where no prompt may be cut: the longest that a step takes
    notes: Notes

    @property
    def longest_context(self) -> int:
        """What the user asked for, or else all that the model and a step can take."""
        positions = self.inputs.model.max_positions
        return self.inputs.user.max_model_len or min(positions, self.whole_prompt_tokens or positions)

    @property
    def leaves_length_to_vllm(self) -> bool:
        return self.inputs.model.assumed and not (self.inputs.user.max_model_len or self.whole_prompt_tokens)

    def shares_experts_on_cpus(self, role: Role) -> bool:
        may_have_experts = self.inputs.model.expert_share or self.inputs.model.assumed
        return bool(self.inputs.on_cpu and may_have_experts) and self.shapes[role].data_parallel > 1

    @property
    def prefix_cache_fault(self) -> str | None:
        inputs, model = self.inputs, self.inputs.model
        if not (inputs.on_cpu and model.has_state_layers):
            return None
        if model.latent_size:
            return "vLLM's CPU code can't run latent attention beside state layers"
        if model.state is None or model.state.kind == "Mamba2":
            return "vLLM's CPU code for Mamba2 crashes on a prompt longer than a block"
        has_v1_runner = supports(inputs.engine.version, Feature.MODEL_RUNNER_CHOICE)
        runs_v2 = not has_v1_runner or inputs.user.common("VLLM_USE_V2_MODEL_RUNNER") == "1"
        if runs_v2 and self.connector.keeps_pools and not self.connector.stages:
            return "vLLM's V2 model runner copies states to where the cache was before it moved to the tmpfs"
        return None
