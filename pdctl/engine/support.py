"""Whether an engine can run a model's architecture."""

import re
import shlex
from pathlib import Path

from pdctl.engine.environment import Engine
from pdctl.engine.imports import missing_packages
from pdctl.engine.locate import installed_dir
from pdctl.engine.model import Model
from pdctl.engine.versions import OLDEST, is_after, last_release_with, torchvision_for
from pdctl.errors import BadInputError

_CPU_WHEELS = "https://download.pytorch.org/whl/cpu"
_HEAD = re.compile(r"(For[A-Z]\w+|Model)$")


def check_support(model: Model, engine: Engine) -> str | None:
    """Refuses a model that vLLM has no way to run. Returns a warning for one that a fallback may run."""
    if model.assumed or _registered_name(model, engine) in {"", *engine.architectures}:
        return None
    last = last_release_with(model.architecture)
    fix = "Choose another model, or a vLLM that lists this one as supported."
    if last and is_after(engine.version, last):
        problem = f"vLLM dropped {model.architecture}, the architecture of {model.name}, after {last}"
        newer = "a newer model" + (", such as Qwen3-VL or Gemma 3 for images" if model.is_multimodal else "")
        fix = f"Choose {newer}, or name an environment that has vLLM {last} with --python."
        if is_after(OLDEST, last):
            fix = f"Choose {newer}: pdctl needs vLLM {OLDEST} or later."
    elif engine.architectures:
        problem = (
            f"vLLM {engine.version} does not implement {model.architecture}, the architecture of {model.name}"
        )
    else:
        return None
    if engine.build == "ascend":
        return f"{problem}, so it runs only if vllm-ascend adds it"
    may_fall_back = model.has_own_code or not engine.site_dirs or _is_in_transformers(model, engine)
    if may_fall_back and not model.is_encoder_decoder:
        return f"{problem}, so it will try its Transformers backend"
    raise BadInputError(problem, fix)


def missing_package_error(model: Model, engine: Engine) -> BadInputError | None:
    missing = [] if model.assumed else missing_packages(engine, _registered_name(model, engine))
    if not missing:
        return None
    names = " and ".join(missing)
    install = f"{shlex.quote(engine.python)} -m pip install"
    if is_ours := Path(engine.python).is_relative_to(installed_dir()):  # it has no pip
        install = f"uv pip install --python {shlex.quote(engine.python)}"
    of_torch = [name for name in missing if name.startswith("torch")]
    if engine.build != "cpu" or not of_torch:
        fix = f"Run `{install} {' '.join(missing)}`."
    elif is_ours and of_torch == ["torchvision"]:
        fix = (
            "Run `pdctl install --force` as before, where it can reach PyTorch's CPU index, "
            "a mirror (--torch-index URL) or a folder with that wheel (PIP_FIND_LINKS)."
        )
    else:  # PyPI's are CUDA builds, and would bring their own torch
        version = torchvision_for(engine.version)
        pins = (f"{name}=={version}" if name == "torchvision" and version else name for name in of_torch)
        fix = f"Run `{install} --no-deps --index-url {_CPU_WHEELS} {' '.join(pins)}`."
    return BadInputError(
        f"vLLM's code for {model.architecture} imports {names}, which the engine lacks, even for text alone",
        fix,
    )


def _registered_name(model: Model, engine: Engine) -> str:
    """vLLM makes a pooling model out of any that it has, by changing the last layer."""
    stem = _HEAD.sub("", model.architecture)
    heads = ("ForCausalLM", "ForConditionalGeneration", "Model") if model.is_pooling else ()
    names = (model.architecture, *(stem + head for head in heads))
    return next(filter(engine.architectures.__contains__, names), model.architecture)


def _is_in_transformers(model: Model, engine: Engine) -> bool:
    tables = (Path(site, "transformers/models/auto/modeling_auto.py") for site in engine.site_dirs)
    return any(f'"{model.architecture}"'.encode() in table.read_bytes() for table in tables if table.exists())
