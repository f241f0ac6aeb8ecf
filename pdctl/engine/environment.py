"""A vLLM environment, as far as it can be known without importing torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from pdctl.engine.capabilities import Capabilities, shipped
from pdctl.engine.speeds import Speeds

Build = Literal["cpu", "cuda", "xpu", "rocm", "ascend"]


@dataclass(frozen=True)
class Engine:
    python: str
    version: str  # vLLM's release, without a local part
    build: Build | None  # None where it can't be told
    server_module: str  # for `python -m`
    python_version: str = ""
    site_dirs: tuple[str, ...] = ()
    packages: Mapping[str, str] = field(default_factory=dict)  # normalised name: version
    architectures: frozenset[str] = frozenset()  # the models in vLLM's registry; empty if unknown
    ucx_transports: frozenset[str] | None = None  # what NIXL's own UCX offers; None if unknown
    library_dirs: tuple[str, ...] = ()  # for LD_LIBRARY_PATH, such as a private libnuma
    libiomp: str | None = None
    libgomp: str | None = None  # torch's own
    tcmalloc: str | None = None
    model_modules: Mapping[str, str] = field(default_factory=dict)  # the code of each of `architectures`
    capabilities: Capabilities = field(default_factory=shipped, repr=False)  # its own, once it has been asked
    missing_modules: frozenset[str] = frozenset()  # of those that the topology's connectors name
    speeds: Speeds | None = field(default=None, repr=False)  # of its kernels here, once they have been timed
    why_no_speeds: str = "no CPU build of vLLM was found"
