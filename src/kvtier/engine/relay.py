"""How a scheduler talks to the servers of an engine that spans machines.

Its messages ride with each step to one worker on each machine, and the answers ride back with that
worker's results. So kvtier needs no network of its own.
"""

from typing import NamedTuple

from kvtier.protocol import Message, SchedulerHello, ToClient
from kvtier.protocol.client import Lost


class Orders(NamedTuple):
    """For every machine. With a `hello`, each first connects anew."""

    generation: int  # of the connections
    roll_call: int  # a new number has each say whether its server is there
    hello: SchedulerHello | None
    messages: list[Message]


class Report(NamedTuple):
    machine: int
    generation: int
    roll_call: int
    usable: bool
    messages: list[ToClient | Lost]
