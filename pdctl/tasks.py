"""Structured waiting, which asyncio lacks before Python 3.11."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


async def cancel(tasks: Iterable["asyncio.Future[Any]"]) -> None:
    """Returns when they have ended."""
    pending = list(tasks)
    while pending:
        for task in pending:
            task.cancel()
        # Asked again where a library has swallowed the request.
        done, waiting = await asyncio.wait(pending, timeout=1)
        for task in done:
            if not task.cancelled():
                task.exception()
        pending = list(waiting)


async def first(main: Awaitable[T], *rivals: Awaitable[T]) -> T:
    """The result or error of whichever ends first. The others are cancelled."""
    tasks = [asyncio.ensure_future(each) for each in (main, *rivals)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        await cancel(tasks)


async def together(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """The results of all. The first error cancels the rest."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        for finished in asyncio.as_completed(tasks):
            await finished
        return [task.result() for task in tasks]
    finally:
        await cancel(tasks)
