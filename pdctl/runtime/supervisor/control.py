"""The supervisor's side of its private socket: one JSON request, progress lines, then one result."""

import asyncio
import json
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from pdctl.errors import PdctlError
from pdctl.runtime.handoff import Report
from pdctl.runtime.supervisor import rollout
from pdctl.runtime.supervisor.loop import Supervisor


async def serve(supervisor: Supervisor) -> asyncio.AbstractServer:
    return await asyncio.start_unix_server(partial(_answer, supervisor), supervisor.record.control_socket)


async def _answer(supervisor: Supervisor, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    def send(**message: Any) -> None:
        if not writer.is_closing():
            writer.write(json.dumps(message).encode() + b"\n")

    def report(line: str) -> None:
        supervisor.say(line)
        send(progress=line)

    with suppress(ConnectionError, json.JSONDecodeError, asyncio.CancelledError):
        try:
            await _obey(supervisor, json.loads(await reader.readline()), report)
            send(status=asdict(supervisor.status()))
        except PdctlError as error:
            send(error=error.message, fix=error.fix, exit_code=error.exit_code)
        await writer.drain()
    writer.close()


async def _obey(supervisor: Supervisor, request: dict[str, Any], report: Report) -> None:
    match request["command"]:
        case "status":
            pass
        case "stop":
            supervisor.stop(at_once=request["at_once"])
        case "restart":
            supervisor.check_operable()
            await supervisor.operate(rollout.restart(supervisor.fleet, request["instance"], report))
        case "reload":
            supervisor.check_operable()
            await supervisor.operate(rollout.reload(supervisor.fleet, supervisor.source, report))
        case unknown:
            raise PdctlError(f"the running supervisor is too old for `{unknown}`", "Restart the deployment.")
