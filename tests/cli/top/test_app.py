import asyncio
import json
import os
import signal
import subprocess
import sys

import pytest
from textual.widgets import Log

from pdctl.cli.top.app import Lines, TopApp
from pdctl.cli.top.watcher import Watcher
from pdctl.runtime import client
from pdctl.runtime.store import logs
from tests.cli.in_process import run
from tests.runtime.conftest import deploy, faults, standin  # noqa: F401


async def sees(app, *parts):
    for _ in range(1200):
        frame = app.screen.query_one(Lines)
        lines = [frame.render_line(row).text for row in range(24)]
        page = "\n".join([*lines, *(line for log in app.screen.query(Log) for line in log.lines)])
        if all(part in page for part in parts):
            return page
        await asyncio.sleep(0.05)
    raise AssertionError(f"{parts} never showed:\n{page}")


@pytest.mark.slow
async def test_it_follows_a_deployment_through_a_lost_proxy_a_reload_and_down(deploy, monkeypatch):  # noqa: F811
    pair = deploy().up()
    monkeypatch.setenv("PDCTL_HOME", str(pair.home))
    app = TopApp(Watcher(client.find(None)), 0.2)
    async with app.run_test(size=(80, 24)) as pilot:
        assert len(list(pair.stream("a b c", 5))) == 5
        await sees(app, f"{pair.name}  ready", "(no key)")
        assert "socket 0" in (frame := pair.pdctl("top", "--once", "-d", 0.2).stdout) and "(no key)" in frame

        logs.Log(pair.name, "decode-0").write(["[bold]as written\x1b]0;title\x07"])
        await pilot.press("up", "l")
        assert "\x1b" not in await sees(app, " decode-0 ", "[bold]as written")
        await pilot.press("tab")
        await sees(app, " proxy ", "status=200")
        await pilot.press("escape")

        os.kill(pair.status()["proxy"]["pid"], signal.SIGKILL)
        pair.change({"proxy": {"routing": "auto"}})
        while pair.status()["proxy"]["restarts"] < 1 or pair.status()["state"] != "ready":
            await asyncio.sleep(0.05)
        assert (await asyncio.to_thread(pair.pdctl, "reload")).returncode == 0
        stream = pair.stream("a b c", 2000)
        next(stream)
        await sees(app, "› decode-0", "Requests  1 decode")
        stream.close()
        await asyncio.to_thread(pair.down)
        await sees(app, f"{pair.name}  stopped")
        await pilot.press("q")
    assert app.return_code == 0


@pytest.mark.parametrize("interval", ["0", "nan", "1e9"])
def test_an_interval_out_of_range_is_refused(interval):
    result = run("top", "--interval", interval)
    assert result.returncode == 2 and "from 0.2 to 60" in result.stderr


@pytest.mark.slow
def test_no_other_command_imports_textual():
    code = "import json, sys, pdctl.cli.main as m; m.build_app(); print(json.dumps(list(sys.modules)))"
    modules = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert [name for name in modules if name.startswith(("textual", "pdctl.cli.top"))] == ["pdctl.cli.top"]
