"""The rules' conditions on versions, hardware and settings."""

from pdctl.doctor.checks import builds, connector, deployment, host, platforms, ucx
from pdctl.doctor.checks.registry import CHECKS

__all__ = ["CHECKS", "builds", "connector", "deployment", "host", "platforms", "ucx"]
