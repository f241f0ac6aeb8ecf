"""A Markdown report for a bug tracker, without secrets, user names or addresses."""

import getpass
import ipaddress
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress

from pdctl import __version__
from pdctl.doctor.facts import Facts
from pdctl.doctor.finding import Finding
from pdctl.masking import mask_env, mask_text
from pdctl.text import printable

_PACKAGES = re.compile(r"vllm|torch|triton|nixl|transformers|flashinfer|numpy|mooncake|lmcache")
_SETTINGS = ("VLLM_", "UCX_", "NIXL_", "OMP_", "ZE_", "ASCEND_", "CUDA_", "HIP_", "TORCH_", "PYTORCH_", "LD_")
_HOME = re.compile(r"((?:/home|/Users|/users|\\Users)[/\\]{1,2})[^/\\\s:'\"]{1,64}")
_LOGIN = re.compile(r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){0,8}")
_ADDRESS = re.compile(
    r"(?<![\w.])(?<!==)\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)|(?<![\w:])[0-9a-f:]{3,39}(?![\w:])", re.I
)
_MAC = re.compile(r"\b(?:[0-9a-f]{2}:){5}[0-9a-f]{2}\b", re.IGNORECASE)
_URL_HOST = re.compile(r"(\b(?:tcp|https?)://(?:\*\*\*@)?)([A-Za-z][\w.-]{0,250})")
_NAMED_HOST = re.compile(
    r"((?:_HOST|_ADDR|\bhost|_host|hostname)(?:=['\"]?|['\"]: ?['\"])"
    r"|\] \[(?=[\w.-]{1,64}:\d{1,9} {0,9}:\w\]))[A-Za-z][\w.-]*"
)
_PUBLIC_DOMAINS = (".localhost", ".github.com", ".huggingface.co", ".pytorch.org", ".vllm.ai", ".nvidia.com")


def bug_report(findings: Sequence[Finding], facts: Facts) -> str:
    parts = [f"## pdctl doctor {__version__}", "### Findings" if findings else "No findings."]
    for finding in findings:
        body = [finding.summary, "", finding.evidence, *finding.consequences, ""]
        body += [f"Cause: {finding.cause}", f"Fix: {finding.fix}"]
        body += [f"Probe ({finding.status}): {finding.probe_result}"] if finding.probe_result else []
        parts += [f"**{finding.severity}** `{finding.id}`", _fenced("\n".join(body))]
    if setup := "\n".join(_setup(facts)):
        parts += ["### Set-up", _fenced(setup)]
    return "\n\n".join(parts)


def anonymise(text: str) -> str:
    text = _HOME.sub(r"\1USER", mask_text(text))
    text = _URL_HOST.sub(
        lambda match: match[0] if f".{match[2]}".endswith(_PUBLIC_DOMAINS) else f"{match[1]}HOST", text
    )
    text = _NAMED_HOST.sub(r"\1HOST", _LOGIN.sub("USER@HOST", text))
    text = _ADDRESS.sub(_address, _MAC.sub("ADDRESS", text))
    names = {socket.gethostname(): "HOST"}
    with suppress(OSError, KeyError):
        names[getpass.getuser()] = "USER"
    for name, mask in names.items():
        if len(name) > 2 and name not in ("root", "localhost", "vllm"):
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", mask, text)
    return text


def _address(match: re.Match[str]) -> str:
    try:
        address = ipaddress.ip_address(match[0])
    except ValueError:
        return match[0]
    return match[0] if address.is_loopback or address.is_unspecified else "ADDRESS"


def _fenced(text: str) -> str:
    """In a fence that nothing inside can close, so that no pasted text is read as Markdown."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{printable(anonymise(text))}\n{fence}"


def _setup(facts: Facts) -> Iterator[str]:
    machine = facts.machine
    transports = facts.installation.ucx_transports if facts.installation else None
    fields = {
        "platform": facts.platform,
        "Python": facts.python_version,
        "architecture": machine.arch,
        "CPU": machine.cpu_model,
        "sockets": machine.sockets,
        "NUMA nodes": machine.numa_nodes,
        "devices": ", ".join(machine.gpus),
        "NVIDIA driver": machine.nvidia_driver,
        "glibc": machine.glibc,
        "UCX transports": ", ".join(sorted(transports or ())),
    }
    yield from (f"{name}: {value}" for name, value in fields.items() if value)
    yield from (f"{name} build: {target.build}" for name, target in facts.targets.items())
    yield from (
        f"{name}=={version}" for name, version in sorted(facts.packages.items()) if _PACKAGES.search(name)
    )
    settings = mask_env({name: value for name, value in facts.env.items() if name.startswith(_SETTINGS)})
    yield from (f"{name}={value[:500]}" for name, value in sorted(settings.items()))
