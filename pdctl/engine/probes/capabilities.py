"""vLLM's flags, connectors and quantization methods, with those that its plugins add."""

import argparse
import inspect
import json
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

ANY_DEVICE = "meta"  # torch's device that stands for no hardware
# A flag's kind is the first whose sample its type function takes.
SAMPLES = {"text": "some text", "json": "{}", "float": "1.5", "size": "1k", "int": "1024"}
WORDS = ("", "None", "auto")
CONNECTOR_PACKAGE = "vllm.distributed.kv_transfer"


def make_parser() -> Any:
    current_platform = import_module("vllm.platforms").current_platform
    # vLLM builds no parser without a device, such as on a login node or while an image is built.
    if not current_platform.device_type or "--any-device" in sys.argv:
        current_platform.device_type = ANY_DEVICE
    root = Path(import_module("vllm").__path__[0], "entrypoints")
    home = next(name for name in ("common", "launchers", "openai") if (root / name / "cli_args.py").exists())
    parser = import_module("vllm.utils.argparse_utils").FlexibleArgumentParser()
    return import_module(f"vllm.entrypoints.{home}.cli_args").make_arg_parser(parser)


def converted(action: Any, text: str) -> "list[Any]":
    """The value in a list, which is empty if the flag does not take it."""
    try:
        return [(action.type or str)(text)]
    except Exception:
        return []


def turns_off(parser: Any, action: Any, option: str) -> bool:
    if not isinstance(action, argparse.BooleanOptionalAction):
        return False
    values = argparse.Namespace()
    action(parser, values, [], option)
    return not getattr(values, action.dest)


def describe(parser: Any, action: Any) -> Any:
    options = [option for option, owner in parser._option_string_actions.items() if owner is action]
    negations = [option for option in options if turns_off(parser, action, option)]
    names = sorted((option for option in options if option not in negations), key=lambda o: o[:2] != "--")
    kind = next((kind for kind, sample in SAMPLES.items() if converted(action, sample)), "text")
    choices = list(action.choices or ())
    # The choices say nothing if they depend on the device, or if a value is rewritten before it meets them.
    if ANY_DEVICE in choices or converted(action, "Some_other-Text") not in ([], ["Some_other-Text"]):
        choices = []
    words = [w for w in WORDS for value in converted(action, w) if not choices or value in choices]
    flag = {
        "name": names[0].lstrip("-"),
        "aliases": [name.lstrip("-") for name in names[1:]],
        "kind": "switch" if action.nargs == 0 else kind,
        "choices": [str(choice) for choice in choices if choice is not None],
        "words": [word for word in words if word not in choices] if choices or kind != "text" else [],
        "nargs": action.nargs,
        "negations": [name.lstrip("-") for name in negations],
    }
    return {key: value for key, value in flag.items() if value}


def main() -> None:
    os.environ.pop("VLLM_PLUGINS", None)  # the answer is kept, so it must hold for any choice of them
    parser = make_parser()  # this loads the plugins
    quantization = import_module("vllm.model_executor.layers.quantization")
    factory = import_module(f"{CONNECTOR_PACKAGE}.kv_connector.factory").KVConnectorFactory
    root = Path(import_module(CONNECTOR_PACKAGE).__path__[0])
    files = [path.parent if path.stem == "__init__" else path.with_suffix("") for path in root.rglob("*.py")]
    override = "override_quantization_method"
    base = inspect.getattr_static(quantization.QuantizationConfig, override)
    answer = {
        "flags": [describe(parser, a) for a in parser._actions if a.option_strings and a.dest != "help"],
        "connectors": {
            name: inspect.getclosurevars(loader).nonlocals.get("module_path", "")
            for name, loader in factory._registry.items()
        },
        "connector_modules": sorted(".".join(path.relative_to(root).parts) for path in files if path != root),
        "quantization_methods": list(quantization.QUANTIZATION_METHODS),
        "has_quantization_overrides": any(
            inspect.getattr_static(config, override) is not base
            for config in getattr(quantization, "_CUSTOMIZED_METHOD_TO_QUANT_CONFIG", {}).values()
        ),
    }
    print("\npdctl-answer", json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
