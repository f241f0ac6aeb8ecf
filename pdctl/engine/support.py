"""Whether an engine can run a model's architecture."""

from pathlib import Path

from pdctl.engine.environment import Engine
from pdctl.engine.model import Model
from pdctl.errors import BadInputError


def check_support(model: Model, engine: Engine) -> str | None:
    """Refuses a model that vLLM has no way to run. Returns a warning for one that a fallback may run."""
    if model.assumed or not engine.architectures or model.architecture in {"", *engine.architectures}:
        return None
    problem = (
        f"vLLM {engine.version} does not implement {model.architecture}, the architecture of {model.name}"
    )
    if engine.build == "ascend":
        return f"{problem}, so it runs only if vllm-ascend adds it"
    if not model.is_encoder_decoder and (model.has_own_code or _is_in_transformers(model, engine)):
        return f"{problem}, so it will try its Transformers backend"
    raise BadInputError(problem, "Choose another model, or a vLLM that lists this one as supported.")


def _is_in_transformers(model: Model, engine: Engine) -> bool:
    tables = (Path(site, "transformers/models/auto/modeling_auto.py") for site in engine.site_dirs)
    return any(f'"{model.architecture}"'.encode() in table.read_bytes() for table in tables if table.exists())
