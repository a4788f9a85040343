"""Holds the remote store to the age limit. The cache itself does so for RAM and disk."""

import asyncio

from kvtier.core.tiers.ages import SWEEPS_PER_LIMIT
from kvtier.server.node import Node


async def expire_remote(node: Node) -> None:
    remote, limit = node.remote, node.settings.max_age
    if remote is None or limit is None:
        return
    period = limit / SWEEPS_PER_LIMIT
    while True:
        pause = period
        try:
            await asyncio.to_thread(remote.expire, period)
        except Exception as error:
            node.runners[-1].report(remote.describe(error))
            pause = min(period, 10.0)
        await asyncio.sleep(pause)
