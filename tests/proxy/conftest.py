import asyncio
import inspect

import pytest
import uvloop

from pdctl.proxy.request import lease
from pdctl.proxy.upstreams import checker


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs `async def` tests on the proxy's own event loop."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    uvloop.run(asyncio.wait_for(test(**arguments), 120))
    return True


@pytest.fixture(autouse=True)
def quick_releases(monkeypatch):
    monkeypatch.setattr(lease, "HEAD_START", 0.01)


@pytest.fixture
def quick_checks(monkeypatch):
    monkeypatch.setattr(checker, "INTERVAL_SECONDS", 0.03)
