"""Set-ups that take short turns on the same hardware, so that all meet the same machine."""

import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pdctl.bench.experiments.testbed import Testbed
from pdctl.bench.loadgen.server import BenchServer
from pdctl.bench.metrics.neighbours import watching
from pdctl.bench.progress import BenchProgress
from pdctl.connector import STEP_FILE_VARIABLE
from pdctl.engine.connector_copy import PACKAGE, install_connector
from pdctl.engine.versions import has_known_insides
from pdctl.plan.result import LOOPBACK
from pdctl.topology.schema import MAX_NAME_LENGTH, Topology

PAUSE_SECONDS = 1.2  # vLLM's processes spin for a second after their last message
T = TypeVar("T")


def in_turn(setups: Iterable[T], number: int) -> list[T]:
    """The order of a round. Going back and forth cancels a steady drift, and saves a start in each round."""
    return list(setups)[:: -1 if number % 2 else 1]


def with_args(unsplit: Topology, args: Mapping[str, object], env: Mapping[str, str] = {}) -> Topology:
    role = unsplit.unified
    assert role
    role = role.model_copy(update={"args": {**role.args, **args}, "env": {**role.env, **env}})
    return unsplit.model_copy(update={"unified": role})


def with_steps(unsplit: Topology, tokens: int) -> Topology:
    args = {"max-num-batched-tokens": tokens}
    # vLLM wants a token for each sequence. It lowers its own default, but refuses the user's.
    if (unsplit.settings("unified").get("max-num-seqs") or 0) > tokens:
        args["max-num-seqs"] = tokens
    return with_args(unsplit, args)


def _with_step_file(unsplit: Topology, file: Path) -> Topology:
    inherited = {**os.environ, **unsplit.settings("unified").env}.get("PYTHONPATH")
    path = ":".join(filter(None, (str(install_connector()), inherited)))
    env = {"PYTHONPATH": path, STEP_FILE_VARIABLE: str(file)}
    return with_args(unsplit, {"scheduler-cls": f"{PACKAGE}.step_size.scheduler"}, env)


@dataclass(frozen=True)
class Setup:
    label: str
    topology: Topology
    step_tokens: int | None = None  # of an unsplit one, in place of its own

    @property
    def standalone(self) -> Topology:
        """What a user would start to get the same."""
        return with_steps(self.topology, self.step_tokens) if self.step_tokens else self.topology

    def stepped(self, tokens: int) -> "Setup":
        return Setup(f"{self.label} with {tokens}-token steps", self.topology, tokens)


@dataclass(frozen=True)
class _Deployment:
    topology: Topology
    server: BenchServer
    step_file: Path
    running: ExitStack


class Lineup:
    """A set-up starts at its first turn, and stays up until another needs its memory."""

    def __init__(
        self, testbed: Testbed, progress: BenchProgress, warm_up: Callable[[BenchServer], None]
    ) -> None:
        self.others: list[float] = []  # for each turn, the share of the cores that other work took
        self._testbed, self._progress, self._warm_up = testbed, progress, warm_up
        self._up: list[_Deployment] = []  # the latest to have had a turn comes last
        self._starts = 0

    @contextmanager
    def turn(self, setup: Setup) -> Iterator[BenchServer]:
        topology = setup.topology if self._takes_step_file(setup.topology) else setup.standalone
        if not self._up or self._up[-1].topology != topology:
            if not any(each.topology == topology for each in self._up):
                self._start(setup.label, topology)
            self._up.sort(key=lambda each: each.topology == topology)
            time.sleep(PAUSE_SECONDS if self._up[:-1] else 0)
        deployment = self._up[-1]
        draft = deployment.step_file.with_suffix(".new")
        draft.write_text(str(setup.step_tokens or ""))
        draft.replace(deployment.step_file)
        status = deployment.server.deployment
        with watching({cpu for each in status.instances for cpu in each.cpus} if status else (), self.others):
            yield deployment.server

    def stop(self, setup: Setup) -> None:
        self._stop([each for each in self._up if each.topology in (setup.topology, setup.standalone)])

    def close(self) -> None:
        self._stop(self._up[:])

    def _stop(self, deployments: list[_Deployment]) -> None:
        with ExitStack() as stopping:
            for each in deployments:
                self._up.remove(each)
                stopping.push(each.running)

    def _takes_step_file(self, topology: Topology) -> bool:
        """Else each step size is a deployment of its own."""
        is_plain = topology.unified and not topology.settings("unified").get("scheduler-cls")
        return bool(is_plain) and has_known_insides(self._testbed.vllm_version)

    def _start(self, label: str, topology: Topology) -> None:
        while self._up and not self._testbed.has_room(topology):
            self._stop(self._up[:1])
        self._progress.start(f"Starting {label}")
        self._starts += 1
        with ExitStack() as running:
            file = Path(running.enter_context(tempfile.TemporaryDirectory()), "step")
            file.touch()
            served = _with_step_file(topology, file) if self._takes_step_file(topology) else topology
            if self._up:  # one of them may have its name and its port
                name = f"{served.name[: MAX_NAME_LENGTH - 5]}-{self._starts}"
                with socket.create_server((LOOPBACK, 0)) as free:
                    proxy = served.proxy.model_copy(update={"port": free.getsockname()[1]})
                served = served.model_copy(update={"name": name, "proxy": proxy})
            server = running.enter_context(self._testbed.serve(served))
            self._warm_up(server)
            self._up.append(_Deployment(topology, server, file, running.pop_all()))
