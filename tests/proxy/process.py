"""`pdctl proxy` as a real process, and certificates for it."""

import asyncio
import os
import re
import subprocess
import sys
from contextlib import asynccontextmanager

from tests.proxy.rig import until


def make_certificate(folder, name="tls", *options):
    """A self-signed certificate for this host, and its key."""
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    subprocess.run(
        [
            *(
                "openssl",
                "req",
                "-x509",
                "-newkey",
                "ec",
                "-pkeyopt",
                "ec_paramgen_curve:P-256",
                "-days",
                "2",
            ),
            *("-subj", f"/CN={name}", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"),
            *("-out", certificate, "-keyout", key, *(options or ["-nodes"])),
        ],
        check=True,
        capture_output=True,
    )
    return certificate, key


@asynccontextmanager
async def proxy_process(*arguments, open_files=None):
    """The process has `url`, `port`, and its lines in `log`."""
    limit = ["prlimit", f"--nofile={open_files}"] if open_files else []
    process = await asyncio.create_subprocess_exec(
        *(*limit, sys.executable, "-m", "pdctl", "proxy", "--port", "0", *map(str, arguments)),
        stderr=asyncio.subprocess.PIPE,
        env={name: value for name, value in os.environ.items() if name != "PDCTL_API_KEY"},
    )
    process.log = []

    async def read_log():
        async for line in process.stderr:
            process.log.append(line.decode())

    reading = asyncio.create_task(read_log())
    try:
        await until(lambda: reading.done() or "listening on http" in "".join(process.log))
        found = re.search(r"listening on (http\S+:(\d+))", "".join(process.log))
        assert found, process.log
        process.url, process.port = found[1], int(found[2])
        yield process
        assert "Traceback" not in "".join(process.log), process.log
    finally:
        if process.returncode is None:
            process.kill()
        await asyncio.gather(process.wait(), reading)
