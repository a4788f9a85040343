"""One worker's share of the KV, with a lane to the pool and a lane from it."""

from collections.abc import Sequence

from msgspec.structs import replace

from kvtier.client import Client
from kvtier.device.base import Device, Fence
from kvtier.device.lane import Job, Lane
from kvtier.device.layout import Layout
from kvtier.device.pool import Pools
from kvtier.protocol import Load, Transfer, WorkerHello


class Shard:
    """Call it from the thread that queues the model's work. Only its start and stop wait."""

    def __init__(self, socket: str, hello: WorkerHello, layout: Layout, device: Device) -> None:
        self._layout = layout
        self._device = device
        self._pools = Pools(device)
        self._stores, self._loads = self._lanes = [
            Lane(Client(socket, hello), layout, self._pools, device.copier(to_device), to_device)
            for to_device in (False, True)
        ]
        for lane in self._lanes:
            lane.settled.wait()
        self._pools.lock_now()

    def start(self, transfers: Sequence[Transfer]) -> None:
        """They begin once the device has done all that was queued before this call."""
        self._pools.begin_serving()
        fence: Fence = self._device.fence() if transfers else None
        for transfer in transfers:
            ours = [piece for piece in transfer.pieces if self._layout.block_bytes[piece.group]]
            lane = self._loads if isinstance(transfer, Load) else self._stores
            lane.submit(Job(replace(transfer, pieces=ours), fence))

    def take_finished(self) -> list[Job]:
        return [lane.finished.popleft() for lane in self._lanes for _ in range(len(lane.finished))]

    def stop(self) -> None:
        for lane in self._lanes:
            lane.stop()
