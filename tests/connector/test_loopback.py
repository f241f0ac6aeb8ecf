import json
import subprocess

import pytest

from pdctl.engine.connector_copy import install_connector

pytestmark = pytest.mark.engine

MEET = """
import json, psutil, torch
from importlib.metadata import entry_points

for plugin in entry_points(group="vllm.general_plugins", name="pdctl_connector_loopback"):
    plugin.load()()
Store = torch.distributed.TCPStore
servers = [Store("127.0.0.1", 0, 1, True)]
servers.append(Store(host_name="127.0.0.1", port=0, is_master=True, multi_tenant=True))
servers.append(Store("127.0.0.1", servers[1].port, is_master=True, multi_tenant=True))
for server in servers:
    server.set("key", "value")
    assert Store("127.0.0.1", server.port).get("key") == b"value"
print(json.dumps([each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"]))
"""


def test_torchs_stores_work_and_listen_on_loopback_only(engine_python, tmp_path):
    env = {"PYTHONPATH": str(install_connector(tmp_path))}
    assert json.loads(subprocess.check_output([engine_python, "-c", MEET], env=env)) == ["127.0.0.1"] * 2
