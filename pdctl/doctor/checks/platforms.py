"""Builds against accelerators, their drivers and their toolkits."""

import re
from collections.abc import Iterator

from pdctl.doctor.facts import Facts
from pdctl.doctor.hits import Hit, seen
from pdctl.doctor.targets import is_final, release

_OLDEST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version
_CANN_FOLDER = re.compile(r"/(?:ascend-toolkit/|cann-)(latest|\d[\w.]{0,20})/")


def devices(facts: Facts) -> Iterator[Hit]:
    machine, vllm, torch = facts.machine, facts.targets.get("vllm"), facts.targets.get("torch")
    driver = release(machine.nvidia_driver)
    if torch and torch.cuda and driver and driver[0] < (oldest := _OLDEST_DRIVER.get(torch.cuda, 0)):
        evidence = f"driver {machine.nvidia_driver}; CUDA {torch.cuda} needs {oldest}\n{torch.evidence}"
        # A data-centre card may still run it, through NVIDIA's forward-compatibility package.
        yield seen("nvidia-driver-too-old", evidence, {"torch_cuda": str(torch.cuda)}, certain=False)
    kinds = machine.device_kinds
    if vllm and kinds is not None and vllm.build not in ("cpu", *kinds) and facts.platform != "ascend":
        evidence = f"{vllm.evidence}\nno {vllm.build} device was found"
        # WSL and some sandboxes offer a GPU without showing it on the PCI bus.
        yield seen("no-device-for-build", evidence, {"build": vllm.build}, certain=False)
    if closed := machine.closed_devices:
        evidence = "\n".join(f"{path} (group {group}) may not be opened" for path, group in closed[:3])
        yield seen("device-permission", evidence, {"group": closed[0][1]}, certain=False)
    if absent := machine.absent_devices:
        yield seen("device-node-missing", f"{', '.join(absent)} does not exist", certain=False)


def ascend_packages(facts: Facts) -> Iterator[Hit]:
    torch, npu, plugin = (facts.packages.get(name, "") for name in ("torch", "torch-npu", "vllm-ascend"))
    if npu and torch and release(npu) != release(torch):
        yield seen("torch-npu-mismatch", f"torch-npu {npu} beside torch {torch}")
    if plugin:
        if "dev" not in plugin and is_final(facts.vllm) and release(plugin) != release(facts.vllm):
            evidence = f"vllm-ascend {plugin} beside vLLM {facts.vllm}"
            values = {"matching": ".".join(map(str, release(plugin)))}
            yield seen("vllm-ascend-mismatch", evidence, values, certain=False)
    elif facts.installation:
        if facts.platform == "ascend":
            yield seen("vllm-ascend-missing", "the environment has no vllm-ascend")
    elif npu and not any("vllm_ascend" in line.text or "plugin ascend" in line.text for line in facts.lines):
        yield seen("vllm-ascend-not-shown", f"torch-npu {npu} is listed, and vllm-ascend is not")


def ascend_variables(facts: Facts) -> Iterator[Hit]:
    found = sorted(set(_CANN_FOLDER.findall(facts.env.get("LD_LIBRARY_PATH", ""))))
    if len(found) > 1:
        yield seen("cann-versions-mixed", f"LD_LIBRARY_PATH names CANN {' and '.join(found)}")
    if facts.platform == "ascend" and facts.installation and "ASCEND_HOME_PATH" not in facts.env:
        yield seen("cann-libraries-missing", "ASCEND_HOME_PATH is not set", certain=False)
    if facts.platform == "ascend" and facts.env.get("TORCH_DEVICE_BACKEND_AUTOLOAD") == "0":
        yield seen("backend-autoload-off", "TORCH_DEVICE_BACKEND_AUTOLOAD=0")


CHECKS = (devices, ascend_packages, ascend_variables)
