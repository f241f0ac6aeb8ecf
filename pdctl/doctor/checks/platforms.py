"""Builds against accelerators, their drivers and their toolkits."""

import re

from pdctl.doctor.checks.registry import Seen, check
from pdctl.doctor.facts import Facts
from pdctl.doctor.targets import is_final, release

_OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version


@check
def nvidia_driver_too_old(facts: Facts) -> Seen | None:
    torch, driver = facts.targets.get("torch"), release(facts.machine.nvidia_driver)
    if not (torch and torch.cuda and driver) or driver[0] >= _OLDEST_DRIVER.get(torch.cuda, 0):
        return None
    evidence = f"driver {facts.machine.nvidia_driver}; CUDA {torch.cuda} needs {_OLDEST_DRIVER[torch.cuda]}"
    # A data-centre card may still run it, through NVIDIA's forward-compatibility package.
    return Seen(f"{evidence}\n{torch.evidence}", {"torch_cuda": str(torch.cuda)}, certain=False)


@check
def no_device_for_build(facts: Facts) -> Seen | None:
    vllm, kinds = facts.targets.get("vllm"), facts.machine.device_kinds
    if not vllm or kinds is None or vllm.build in ("cpu", *kinds) or facts.platform == "ascend":
        return None
    # WSL and some sandboxes offer a GPU without showing it on the PCI bus.
    return Seen(f"{vllm.evidence}\nno {vllm.build} device was found", {"build": vllm.build}, certain=False)


@check
def gpus_unused(facts: Facts) -> Seen | None:
    return Seen(", ".join(facts.machine.gpus)) if facts.platform == "cpu" and facts.machine.gpus else None


@check
def torch_npu_mismatch(facts: Facts) -> Seen | None:
    npu, torch = facts.packages.get("torch-npu", ""), facts.packages.get("torch", "")
    if not (npu and torch) or release(npu) == release(torch):
        return None
    return Seen(f"torch-npu {npu} beside torch {torch}", {"matching": ".".join(npu.split(".")[:2])})


@check
def vllm_ascend_mismatch(facts: Facts) -> Seen | None:
    plugin = facts.packages.get("vllm-ascend", "")
    if not plugin or "dev" in plugin or not is_final(facts.vllm) or release(plugin) == release(facts.vllm):
        return None
    values = {"matching": ".".join(map(str, release(plugin)))}
    return Seen(f"vllm-ascend {plugin} beside vLLM {facts.vllm}", values, certain=False)


@check
def vllm_ascend_not_shown(facts: Facts) -> Seen | None:
    if "torch-npu" not in facts.packages or "vllm-ascend" in facts.packages or facts.installation:
        return None
    if any("vllm_ascend" in line.text or "plugin ascend" in line.text for line in facts.lines):
        return None
    return Seen(f"torch-npu {facts.packages['torch-npu']} is listed, and vllm-ascend is not")


@check
def vllm_ascend_missing(facts: Facts) -> Seen | None:
    if facts.installation and facts.platform == "ascend" and "vllm-ascend" not in facts.packages:
        return Seen("the environment has no vllm-ascend")
    return None


@check
def cann_versions_mixed(facts: Facts) -> Seen | None:
    pattern = r"/(?:ascend-toolkit/|cann-)(latest|\d[\w.]{0,20})/"
    found = sorted(set(re.findall(pattern, facts.env.get("LD_LIBRARY_PATH", ""))))
    return Seen(f"LD_LIBRARY_PATH names CANN {' and '.join(found)}") if len(found) > 1 else None


@check
def cann_libraries_missing(facts: Facts) -> Seen | None:
    if facts.installation and facts.platform == "ascend" and "ASCEND_HOME_PATH" not in facts.env:
        return Seen("ASCEND_HOME_PATH is not set", certain=False)
    return None


@check
def backend_autoload_off(facts: Facts) -> Seen | None:
    if facts.platform == "ascend" and facts.env.get("TORCH_DEVICE_BACKEND_AUTOLOAD") == "0":
        return Seen("TORCH_DEVICE_BACKEND_AUTOLOAD=0")
    return None
