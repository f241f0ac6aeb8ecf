"""The `kubernetes` section of the topology file, which only `pdctl export` reads."""

from typing import Literal

from pdctl.topology.section import Section


class KubernetesSpec(Section):
    layout: Literal["pod", "split"] = "pod"
    """`pod` puts both roles in one pod; `split` gives each role its own."""
    pdctl_image: str | None = None
    """An image that holds pdctl."""
