"""The rules' conditions on versions, hardware, settings and trends."""

from pdctl.doctor.checks import builds, connector, deployment, host, platforms, trends, ucx
from pdctl.doctor.checks.registry import CHECKS

__all__ = ["CHECKS", "builds", "connector", "deployment", "host", "platforms", "trends", "ucx"]
