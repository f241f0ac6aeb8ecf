"""The flags that say what `bench` measures: a running deployment, a topology, or a URL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

import typer

from pdctl.cli.bench_options import ApiKeyFile, count
from pdctl.cli.options import NameArgument, PythonOption, SetOption, TopologyOption
from pdctl.errors import BadInputError

if TYPE_CHECKING:
    from pdctl.bench.loadgen.server import BenchServer
    from pdctl.bench.progress import BenchProgress
    from pdctl.runtime.status import Status
    from pdctl.topology.schema import Topology


@dataclass(frozen=True)
class BenchTarget:
    name: NameArgument = None
    topology: TopologyOption = None
    url: Annotated[
        str | None, typer.Option("--url", "--base-url", metavar="URL", help="Any OpenAI-style server.")
    ] = None
    model: Annotated[
        str | None,
        typer.Option(
            "--model", "--served-model-name", metavar="MODEL", help="Instead of the file's or the URL's."
        ),
    ] = None
    overrides: SetOption = None
    python: PythonOption = None
    host: Annotated[str | None, typer.Option("--host", metavar="HOST", help="Instead of --url.")] = None
    port: Annotated[int | None, count("--port", help="Instead of --url.", most=65535)] = None
    backend: Annotated[str | None, typer.Option(metavar="NAME", help="openai, or openai-chat.")] = None
    endpoint: Annotated[str | None, typer.Option(metavar="PATH", help="Instead of /v1/completions.")] = None
    headers: Annotated[
        list[str] | None, typer.Option("--header", metavar="NAME=VALUE", help="Send this header too.")
    ] = None
    api_key_file: ApiKeyFile = None

    def with_vllms_address(self) -> "BenchTarget":
        """Turns --host, --port and --backend into the URL and the endpoint that they stand for."""
        from pdctl.bench.loadgen.server import CHAT, COMPLETIONS
        from pdctl.runtime.system.ports import url_of

        url, backend = self.url, self.backend
        if self.host is not None or self.port is not None:
            if url is not None:
                raise BadInputError("there are two addresses", "give --url, or --host and --port")
            url = url_of(self.host or "127.0.0.1", self.port or 8000)
        endpoints = {None: None, "openai": COMPLETIONS, "vllm": COMPLETIONS, "openai-chat": CHAT}
        if backend not in endpoints:
            raise BadInputError(f"there is no backend {backend!r}", "choose openai, vllm or openai-chat")
        # A deployment is always asked for completions.
        implied = endpoints[backend] if url is not None or backend == "openai-chat" else None
        return replace(self, url=url, endpoint=self.endpoint or implied)

    def check(self, *, needs_topology: bool) -> None:
        if sum(way is not None for way in (self.name, self.url, self.topology)) > 1:
            raise BadInputError("more than one thing to measure", "give a deployment's name, or -t, or --url")
        if self.topology is None:
            if needs_topology or self.overrides or self.python:
                raise BadInputError(
                    "--compare, --connector, --set and --python need a topology", "add -t FILE"
                )
            if self.model and self.url is None:
                raise BadInputError(
                    "a running deployment has its own model", "drop --model, or add -t or --url"
                )
        elif self.api_key_file:
            raise BadInputError("a topology brings its own key", "use --set proxy.api_key_file=FILE")
        if self.endpoint and self.url is None:
            raise BadInputError("--endpoint and --backend openai-chat go with --url", "add --url URL")

    def read_topology(self) -> "Topology":
        from pdctl.topology.load import load_topology

        return load_topology(self.topology, self.model, self.overrides or (), self.python)

    @contextmanager
    def server(self, progress: "BenchProgress", timeout: float = 600) -> Iterator["BenchServer"]:
        from pdctl.bench.experiments.testbed import idle_machine
        from pdctl.bench.loadgen.connect import connect, make_headers, server_of, split_url
        from pdctl.runtime.client import find_status, running_statuses

        headers = self.headers or ()
        if self.topology is not None:
            topology = self.read_topology()
            machine = idle_machine(topology, headers)
            progress.start(f"Starting {topology.name}")
            with machine.serve(topology) as server:
                yield server
        elif self.url is None:
            own = find_status(self.name)
            yield server_of(own, make_headers(self._key_for(own), headers))
        else:
            progress.start("Connecting")
            # A URL may be that of a deployment here. Only such a server is sent pdctl's own key.
            base = split_url(self.url)[0].replace("//localhost:", "//127.0.0.1:")
            status = next((status for status in running_statuses() if status.url == base), None)
            all_headers = make_headers(self._key_for(status), headers)
            yield connect(self.url, self.model, all_headers, self.endpoint, timeout, status)

    def _key_for(self, deployment: "Status | None") -> str | None:
        """A key that the user has given comes before the deployment's own."""
        from pdctl.proxy.settings import read_api_key
        from pdctl.runtime.client import find
        from pdctl.runtime.keys import first_key

        key = read_api_key(self.api_key_file) if self.api_key_file or deployment else None
        if not key and self.url is not None:
            key = os.environ.get("OPENAI_API_KEY")
        return key or (first_key(find(deployment.name)) if deployment else None)
