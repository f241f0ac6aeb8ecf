"""Everything before the first engine starts: check, claim, fetch, and start a supervisor."""

import ipaddress
import os
import pickle
import random
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pdctl.connector.guard import KEY_VARIABLE
from pdctl.doctor.api import preflight
from pdctl.engine.locate import find_python
from pdctl.engine.support import missing_package_error
from pdctl.errors import BadInputError, PdctlError
from pdctl.plan.inputs.model_checks import may_load_other_code
from pdctl.plan.result import Plan
from pdctl.proxy.credentials import read_credentials
from pdctl.proxy.limits import unknown_clients
from pdctl.proxy.settings import API_KEY_VARIABLE, read_api_key
from pdctl.runtime.handoff import Handoff, Report, Source, describe, ports_of
from pdctl.runtime.inputs import Inputs, fetch, gather, survey
from pdctl.runtime.instance.engine_key import create_key
from pdctl.runtime.status import Status, TransferStatus
from pdctl.runtime.store import logs
from pdctl.runtime.store.state_file import (
    Origin,
    Record,
    boot_id,
    folder_of,
    identify,
    load,
    private,
    take_lock,
)
from pdctl.runtime.system import environment, ports, storage
from pdctl.runtime.system.cleanup import sweep
from pdctl.topology.schema import Topology

_PORT_ATTEMPTS = 8


@dataclass(frozen=True)
class Launched:
    """A supervisor that stops when this process ends, unless it was detached."""

    record: Record
    plan: Plan
    supervisor: "subprocess.Popen[bytes]"

    def detach(self) -> None:
        assert self.supervisor.stdin
        self.supervisor.stdin.write(b"detach")
        self.supervisor.stdin.close()

    def reap(self) -> None:
        self.supervisor.communicate()


def launch(topology: Topology, source: Source | None = None, report: Report = lambda _: None) -> Launched:
    with ExitStack() as always, ExitStack() as on_failure:
        lock = _claim_name(topology.name)
        always.callback(os.close, lock)
        reservations = ports.Reservations()
        always.callback(reservations.hold, ())
        credentials = read_credentials(topology.proxy)
        inputs, plan = _reserve(gather(topology, report), reservations)
        listener = always.enter_context(ports.listen(plan.proxy.host, plan.proxy.port))
        record = _new_record(plan, inputs)
        if source:
            has_key_variable = bool(credentials.keys) and topology.proxy.api_key_file is None
            record.origin = Origin(
                str(Path.cwd()), source.path, source.model, [*source.overrides], has_key_variable
            )
        on_failure.callback(sweep, record)
        record.save()
        storage.prepare_scratch(record)
        python = environment.create(storage.environment_dir(record))
        descriptors = (lock, listener.fileno(), *reservations.descriptors.values())
        supervisor = _spawn(python, record, descriptors, create_key(plan))
        on_failure.callback(supervisor.communicate)
        _send(supervisor, (plan, record))
        if topology.supervisor.spare and not plan.spares:
            report(f"Starting without spares, which were not checked with vLLM {inputs.engine.version}")
        record.status.warnings += _check(inputs, plan)
        record.status.warnings += access_warnings(listener, topology.proxy.api_key_file)
        record.status.warnings += unknown_clients(topology.proxy.clients, credentials.keys.values())
        storage.prepare(plan, record)
        if (fetched := fetch(inputs, report)) is not inputs:
            inputs, plan = fetched, fetched.plan()
        logs.begin_run(record.name)  # only now, so that a refusal leaves the last run's logs
        _early_log(record).replace(logs.path_of(record.name, logs.SUPERVISOR))
        record.owner = identify(supervisor.pid) or record.owner
        record.status.pid = supervisor.pid
        record.save()
        _send(supervisor, Handoff(inputs, plan, record, source, listener.fileno(), reservations, credentials))
        on_failure.pop_all()
    return Launched(record, plan, supervisor)


def launch_again(record: Record, report: Report = lambda _: None) -> Launched:
    """Start a failed deployment as `up` did, from its topology as that is now."""
    origin = record.origin
    if origin is None:
        raise PdctlError(f"{record.name} has failed", "Start it with `pdctl up --topology FILE`.")
    with suppress(OSError):  # then a relative path is reported as missing
        os.chdir(origin.folder)
    source = Source(origin.path, origin.model, tuple(origin.overrides))
    topology = source.load()
    if topology.name != record.name:
        raise BadInputError(
            f"the topology of {record.name} now names {topology.name}", "Start it with `pdctl up`."
        )
    if origin.has_key_variable and not read_api_key(topology.proxy.api_key_file):
        raise BadInputError(
            f"{record.name} took its API key from {API_KEY_VARIABLE}, which is not set here",
            "Set it, and run the command again.",
        )
    return launch(topology, source, report)


def access_warnings(listener: socket.socket, api_key_file: str | None) -> list[str]:
    host = listener.getsockname()[0]
    if read_api_key(api_key_file) or ipaddress.ip_address(host).is_loopback:
        return []
    return [
        f"the proxy listens on {host} without an API key, so anyone who can reach it can use the model: "
        f"set {API_KEY_VARIABLE} or proxy.api_key_file"
    ]


def _claim_name(name: str) -> int:
    path = folder_of(name) / "lock"
    deadline = time.monotonic() + 60
    # The lock may also be with a janitor, who is soon done.
    while (lock := take_lock(path, patience=0.2)) is None:
        if ((record := load(name)) and record.is_running) or time.monotonic() > deadline:
            raise PdctlError(
                f"the deployment {name} is already running",
                f"Stop it with `pdctl down {name}`, or give this one another name: --set name={name}-2",
            )
    try:
        if (record := load(name)) and (problems := sweep(record)):
            raise PdctlError(f"the last run of {name} left something behind: {problems[0]}")
    except BaseException:
        os.close(lock)
        raise
    return lock


def _reserve(inputs: Inputs, reservations: ports.Reservations) -> tuple[Inputs, Plan]:
    """Plan again where another `up` takes a port between our look and our claim."""
    for attempts_left in reversed(range(_PORT_ATTEMPTS)):
        plan = inputs.plan()
        try:
            reservations.hold(ports_of(plan))
            break
        except ports.PortTakenError:
            if not attempts_left:
                raise
        reservations.hold(())
        time.sleep(random.uniform(0, 0.1))
        inputs = replace(inputs, site=survey(plan.name))
    return inputs, plan


def _check(inputs: Inputs, plan: Plan) -> list[str]:
    """Doctor's quick checks. Raises the first error, and returns the warnings."""
    if (missing := missing_package_error(inputs.model, inputs.engine)) and not may_load_other_code(
        inputs.topology
    ):
        raise missing
    findings = preflight(inputs.topology, inputs.host, inputs.engine, plan)
    for finding in findings:
        if finding.severity == "error":
            raise PdctlError(f"{finding.summary}\n{finding.cause}", finding.fix)
    return [
        f"{each.summary} (pdctl doctor --explain {each.id})"
        for each in findings
        if each.severity == "warning"
    ]


def _new_record(plan: Plan, inputs: Inputs) -> Record:
    status = Status(
        name=plan.name,
        state="starting",
        url=ports.url_of(plan.proxy.host, plan.proxy.port, plan.proxy.settings.scheme),
        model=plan.served_model,
        transfer=TransferStatus(plan.transfer.connector, ucx_tls=plan.transfer.ucx_tls),
        instances=list(map(describe, plan.instances)),
        pid=os.getpid(),
        started_at=time.time(),
        max_model_len=plan.max_model_len,
        vllm_version=inputs.engine.version,
        python=inputs.engine.python,
        warnings=list(plan.warnings),
    )
    owner = identify(os.getpid())
    assert owner
    return Record(status, secrets.token_hex(8), boot_id(), owner, ports_of(plan))


def _spawn(
    python: Path, record: Record, descriptors: Sequence[int], engine_key: str
) -> "subprocess.Popen[bytes]":
    # `python -m` would let the user's folder shadow any module, vllm too. The whole run inherits this.
    env = {**os.environ, "PYTHONSAFEPATH": "1", KEY_VARIABLE: engine_key}
    # Else a reload would take the supervisor's Python for the one that has vLLM.
    if not env.get("PDCTL_PYTHON") and find_python(None) == sys.executable:
        env["PDCTL_PYTHON"] = sys.executable
    _early_log(record).unlink(missing_ok=True)
    # In a session of its own, so that a terminal's signals reach only the command.
    with open(_early_log(record), "ab", opener=private) as crash_log:
        return subprocess.Popen(
            [python, "-m", "pdctl.runtime.supervisor"],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=crash_log,
            pass_fds=descriptors,
            start_new_session=True,
        )


def _early_log(record: Record) -> Path:
    """The supervisor's log, until the run begins."""
    return folder_of(record.name) / "starting.log"


def _send(supervisor: "subprocess.Popen[bytes]", message: object) -> None:
    assert supervisor.stdin
    with suppress(BrokenPipeError):  # its end is seen, and reported, while `up` waits for it
        pickle.dump(message, supervisor.stdin)
        supervisor.stdin.flush()
