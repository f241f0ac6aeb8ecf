"""Real deployments to measure: the one that runs, or ones started for the purpose."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from pdctl.bench.loadgen.connect import connect, make_headers, server_of, split_url
from pdctl.bench.loadgen.server import BenchServer
from pdctl.engine.hub import read_model
from pdctl.engine.inspection import inspect_engine
from pdctl.engine.locate import find_python
from pdctl.engine.versions import assumed_engine
from pdctl.errors import PdctlError
from pdctl.host.detect import detect
from pdctl.plan.result import Plan
from pdctl.proxy.settings import read_api_key
from pdctl.runtime.client import deployed, find_status, running_statuses
from pdctl.runtime.inputs import Inputs, survey
from pdctl.topology.schema import Topology


def running_server(
    name: str | None, api_key_file: str | None = None, headers: Sequence[str] = ()
) -> BenchServer:
    return server_of(find_status(name), make_headers(read_api_key(api_key_file), headers))


def server_at(
    url: str,
    model: str | None,
    api_key_file: str | None,
    headers: Sequence[str],
    endpoint: str | None,
    timeout: float,
) -> BenchServer:
    """A URL may be that of a deployment here. Only such a server is sent pdctl's own key."""
    base = split_url(url)[0].replace("//localhost:", "//127.0.0.1:")
    status = next((status for status in running_statuses() if status.url == base), None)
    key = read_api_key(api_key_file) if api_key_file or status else None
    all_headers = make_headers(key or os.environ.get("OPENAI_API_KEY"), headers)
    return connect(url, model, all_headers, endpoint, timeout, status)


def idle_machine(topology: Topology, headers: Sequence[str] = ()) -> "ThisMachine":
    """For a command that starts the topology, or variants of it."""
    if any(status.name == topology.name for status in running_statuses()):
        raise PdctlError(
            f"{topology.name} is running, and this needs its hardware",
            f"stop it with `pdctl down {topology.name}`, or measure it as it is with `pdctl bench`",
        )
    return ThisMachine(topology, make_headers(read_api_key(topology.proxy.api_key_file), headers))


class ThisMachine:
    """The Testbed of real engines. It reads the machine once, since `tune` plans hundreds of layouts."""

    def __init__(self, topology: Topology, headers: Mapping[str, str] | None = None) -> None:
        self.host = detect()
        python = find_python(topology.engine.python)
        engine = inspect_engine(python) if python else assumed_engine(None)
        model = read_model(topology.model, topology.engine.env)
        self._inputs = Inputs(topology, self.host, engine, model, survey(topology.name))
        self._headers = headers

    def plan(self, topology: Topology) -> Plan:
        return replace(self._inputs, topology=topology).plan()

    @contextmanager
    def serve(self, topology: Topology) -> Iterator[BenchServer]:
        with deployed(topology) as status:
            yield server_of(status, self._headers)
