"""The supervisor's process, as `launch` starts it."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

from pdctl.runtime.handoff import Handoff
from pdctl.runtime.instance.spare import Spares
from pdctl.runtime.reconciler.events import StopRequested
from pdctl.runtime.supervisor import control
from pdctl.runtime.supervisor.loop import Supervisor
from pdctl.runtime.system import processes
from pdctl.runtime.system.cleanup import sweep
from pdctl.tasks import first


async def _supervise(handoff: Handoff, spares: Spares, janitor: int) -> None:
    supervisor = Supervisor(handoff, spares)
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, supervisor.post, StopRequested())

    def on_parent_gone() -> None:
        loop.remove_reader(sys.stdin)
        if not os.read(sys.stdin.fileno(), 64):
            supervisor.post(StopRequested(at_once=True))

    loop.add_reader(sys.stdin, on_parent_gone)
    try:
        await first(supervisor.run(), control.serve(supervisor))
    finally:
        # The loop can't close before a reload's thread ends, and that may be waiting for a download.
        children = psutil.Process().children()
        handoff.record.shared_files += processes.shared_files(children)
        for child in children:
            with suppress(psutil.Error):
                if child.pid != janitor:
                    child.kill()


def main() -> None:
    try:
        # The spares import while `up` makes its checks and fetches the model. They end with this process.
        plan, record = pickle.load(sys.stdin.buffer)
        spares = Spares(record)
        spares.keep(plan, is_paced=False)
        handoff: Handoff = pickle.load(sys.stdin.buffer)
    except EOFError:  # `up` was interrupted, and clears up itself
        return
    record = handoff.record
    with suppress(OSError):
        os.sched_setaffinity(0, handoff.plan.proxy.cpus)
    janitor = subprocess.Popen(
        [sys.executable, "-m", "pdctl.runtime.system.cleanup", record.name, record.token],
        stdin=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        asyncio.run(_supervise(handoff, spares, janitor.pid))
    except Exception as error:
        record.status.state, record.status.error = "failed", f"the supervisor crashed: {error!r}"
        record.status.fix = f"Please report this, with the output of `pdctl logs --name {record.name} pdctl`."
        raise
    finally:
        record.status.warnings += sweep(record)
        record.try_save()
        janitor.kill()
        janitor.wait()


if __name__ == "__main__":
    main()
