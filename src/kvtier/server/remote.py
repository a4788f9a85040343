"""The work on the remote store that is no part of a request."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from kvtier.core.tiers.ages import SWEEPS_PER_LIMIT
from kvtier.server.node import Node

_TIDY_SECONDS = 300.0
_LENDER_SECONDS = 1.0
_RETRY_SECONDS = 10.0
_Result = TypeVar("_Result")


async def maintain_remote(node: Node) -> None:
    """Runs the store's periodic work. The cache itself holds RAM and disk to the age limit."""
    remote, limit = node.remote, node.settings.max_age
    async with asyncio.TaskGroup() as chores:
        if remote:
            chores.create_task(_repeat(node, remote.tidy, _TIDY_SECONDS))
        if remote and limit:
            period = limit / SWEEPS_PER_LIMIT
            chores.create_task(_repeat(node, partial(remote.expire, period), period))
        if node.lender:
            chores.create_task(_repeat(node, node.lender.check, _LENDER_SECONDS))


async def call_remote(node: Node, work: Callable[[], _Result]) -> _Result:
    """It may take minutes, so it is given up only if the store stops answering."""
    tier = node.cache.storage.remote
    assert tier is not None
    future = asyncio.wrap_future(node.runners[tier.number].call(work))
    try:
        while True:
            await asyncio.wait([future], timeout=node.settings.timeout)
            if future.done():
                return future.result()
            if not tier.readable:
                raise TimeoutError("it does not answer")
            if not tier.is_checking:
                tier.check(node.clock.now())
    finally:
        future.cancel()


async def _repeat(node: Node, chore: Callable[[], None], period: float) -> None:
    runner = node.runners[-1]
    while True:
        pause = period
        try:
            await asyncio.wrap_future(runner.call(chore))
        except Exception as error:
            runner.report(runner.backend.describe(error))
            pause = min(period, _RETRY_SECONDS)
        await asyncio.sleep(pause)
