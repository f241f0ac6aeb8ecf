"""Conditions that a pattern can't express. A check reads one subject's facts, and yields the rules that fire.

Of several hits for one rule, the first is shown.
"""

from pdctl.doctor.checks import builds, connector, deployment, host, platforms, trends, triton, ucx

CHECKS = [
    check
    for module in (builds, connector, deployment, host, platforms, trends, triton, ucx)
    for check in module.CHECKS
]
