"""The API key of a deployment's engines, which keeps the host's other users out of them.

`up` chooses it for the whole run. The supervisor has it in its environment, and other commands read its file.
"""

import os
import secrets
from contextlib import suppress
from dataclasses import replace

from pdctl.connector.guard import KEY_VARIABLE
from pdctl.engine.connector_copy import install_connector
from pdctl.engine.versions import SERVER_MODULE
from pdctl.errors import BadInputError
from pdctl.plan.inputs.engine_key import GUARD
from pdctl.plan.inputs.engine_key import KEY_VARIABLE as VLLM_VARIABLE
from pdctl.plan.result import Instance, Plan
from pdctl.runtime.store.state_file import private
from pdctl.runtime.system.storage import key_file


def create_key(plan: Plan) -> str:
    """The topology's, or else a random one."""
    key = plan.instances[0].env.get(VLLM_VARIABLE) or secrets.token_hex(32)
    with open(key_file(plan.name), "w", opener=private) as file:
        file.write(f"{key}\n")
    return key


def key_headers(name: str) -> dict[str, str]:
    """For calling the engines of deployment `name`. Those of earlier releases have no key."""
    with suppress(FileNotFoundError):
        return {"Authorization": f"Bearer {key_file(name).read_text().strip()}"}
    return {}


def running_key() -> str:
    """Only in the supervisor."""
    return os.environ[KEY_VARIABLE]


def check_key_is_kept(*instances: Instance) -> None:
    """The proxy sends one key to all engines, so old and new ones can't differ in it."""
    if any(each.env.get(VLLM_VARIABLE, "") not in ("", running_key()) for each in instances):
        raise BadInputError(
            "the engines' API key can't change while they run", "Run `pdctl down`, and then `pdctl up`."
        )


def with_key(instance: Instance) -> Instance:
    """At the start and not in the plan, which is printed and exported."""
    check_key_is_kept(instance)
    path = instance.env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
    env = {
        KEY_VARIABLE: running_key(),
        "PYTHONPATH": ":".join(filter(None, [path, str(install_connector())])),
    }
    # Releases with an older server module write this variable into their compile cache, for all to read.
    if SERVER_MODULE in instance.launcher:
        env[VLLM_VARIABLE] = running_key()
    return replace(
        instance,
        # vLLM adds up repeats of this flag, so the topology's own middleware stays.
        launcher=(*instance.launcher, *GUARD),
        settings=instance.settings.without(VLLM_VARIABLE).with_env(env),
    )
