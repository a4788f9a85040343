"""Speaks for the scheduler to this machine's server, in an engine that spans machines."""

from msgspec.structs import replace

from kvtier import protocol
from kvtier.engine.relay import Orders, Report
from kvtier.engine.scheduler.client import SchedulerClient


class Delegate:
    def __init__(self, socket: str, engine: str, machine: int, shards: int) -> None:
        """`engine` and `shards` are the id and the number of this machine's workers."""
        self._socket = socket
        self._engine = engine
        self._machine = machine
        self._shards = shards
        self._client: SchedulerClient | None = None
        self._generation = self._roll_call = 0
        self._reported: tuple[int, int, bool] | None = None

    def forward(self, orders: Orders) -> None:
        self._generation, self._roll_call = orders.generation, orders.roll_call
        if orders.hello is not None:
            hello = replace(orders.hello, engine=self._engine, shards=self._shards)
            if self._client is None:
                self._client = SchedulerClient(self._socket, hello)
            else:
                self._client.restart(hello)
        assert self._client is not None
        for message in orders.messages:
            # The first machine alone counts tokens and stalls, so that a fleet's sums are right.
            if self._machine == 0 or not isinstance(message, protocol.Started | protocol.Stalled):
                self._client.send(message)
            elif isinstance(message, protocol.Started):
                self._client.send(protocol.Started(message.ticket, {}))

    def report(self) -> Report | None:
        if self._client is None:
            return None
        messages = self._client.poll(expecting=True)
        state = self._generation, self._roll_call, self._client.usable
        if not messages and state == self._reported:
            return None
        self._reported = state
        return Report(self._machine, *state, messages)

    def close(self) -> None:
        if self._client is not None:
            self._client.close()
