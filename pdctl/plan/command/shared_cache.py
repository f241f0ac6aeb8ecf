"""Decode's KV cache as a pool on the tmpfs, where the other engines can read it."""

from dataclasses import replace

from pdctl.plan.command.config import DeploymentConfig
from pdctl.plan.notes import Notes

PRIVATE_COST = "prefill computes earlier answers again"
_SUBJECT = "decode's prefix cache"


def can_share(config: DeploymentConfig) -> bool:
    """Apart from the room that it takes."""
    return (
        config.connector.shares_caches
        and config.roles["decode"].args.get("enable-prefix-caching") is not False
    )


def shared(config: DeploymentConfig) -> DeploymentConfig:
    return replace(config, roles={**config.roles, "decode": replace(config.roles["decode"], has_pool=True)})


def share_if_free(config: DeploymentConfig, shortage: str | None, notes: Notes) -> DeploymentConfig:
    """`shortage` says why the tmpfs has no room, and the fix. No cache shrinks to make room."""
    if shortage:
        notes.choose(_SUBJECT, "private", f"{PRIVATE_COST}, since {shortage}")
        return config
    notes.choose(_SUBJECT, "shared", "prefill loads earlier answers from it, and does not compute them again")
    return shared(config)
