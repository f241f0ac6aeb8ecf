"""A time limit that never hides a cancellation."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

Result = TypeVar("Result")


async def within(seconds: float, work: Awaitable[Result]) -> Result:
    """Raises the built-in TimeoutError, which is an OSError.

    Before Python 3.12, `asyncio.wait_for` drops a cancellation that comes just as the work ends, and
    3.10 has no `asyncio.timeout`.
    """
    task = asyncio.ensure_future(work)
    try:
        done, _ = await asyncio.wait([task], timeout=seconds)
    finally:
        task.cancel()
    if not done:
        raise TimeoutError("timed out")
    return task.result()
