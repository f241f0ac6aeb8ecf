"""The supervisor's side of its private socket: one JSON request, progress lines, then one result."""

import asyncio
import json
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from pdctl.doctor.slow.report import explain
from pdctl.errors import PdctlError
from pdctl.runtime.handoff import Report
from pdctl.runtime.reconciler.events import ReloadRequested, RestartRequested, StopRequested
from pdctl.runtime.supervisor.loop import TICK_SECONDS, Supervisor
from pdctl.runtime.system.storage import ensure_scratch
from pdctl.tasks import first


async def serve(supervisor: Supervisor) -> None:
    """For ever. It listens again whenever a cleaner of temporary files has removed the socket."""
    path = supervisor.record.control_socket
    while True:
        with suppress(OSError, PdctlError):
            ensure_scratch(supervisor.record)
            with closing(await asyncio.start_unix_server(partial(_answer, supervisor), path)):
                while path.exists():
                    await asyncio.sleep(TICK_SECONDS)
            continue
        await asyncio.sleep(TICK_SECONDS)


async def _answer(supervisor: Supervisor, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    def send(**message: Any) -> None:
        if not writer.is_closing():
            writer.write(json.dumps(message).encode() + b"\n")

    with suppress(ConnectionError, json.JSONDecodeError, asyncio.CancelledError):
        try:
            request = json.loads(await reader.readline())
            more = await first(_obey(supervisor, request, lambda line: send(progress=line)), _hang_up(reader))
            send(status=asdict(supervisor.status()), **more)
        except PdctlError as error:
            send(error=error.message, fix=error.fix, exit_code=error.exit_code)
        await writer.drain()
    writer.close()


async def _hang_up(reader: asyncio.StreamReader) -> dict[str, Any]:
    await reader.read()
    return {}


async def _obey(supervisor: Supervisor, request: dict[str, Any], report: Report) -> dict[str, Any]:
    """Returns what the answer has beside the status."""
    timeout = request.get("drain_timeout")
    match request["command"]:
        case "status":
            pass
        case "stop":
            supervisor.post(StopRequested(request["at_once"]))
        case "restart":
            await supervisor.command(RestartRequested, report, target=request["instance"], timeout=timeout)
        case "reload":
            await supervisor.command(ReloadRequested, report, timeout=timeout)
        case "keys":
            if request.get("read_again"):
                await supervisor.apply_keys()
            return supervisor.access()
        case "slow":
            return {"slow": asdict(explain(await supervisor.watch()))}
        case unknown:
            raise PdctlError(f"the running supervisor is too old for `{unknown}`", "Restart the deployment.")
    return {}
