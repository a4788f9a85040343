"""One worker's share of the KV, with a lane to the pool and a lane from it."""

import logging
import threading
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from kvtier.engine.copiers.base import NO_FENCE, Device, Fence, describe
from kvtier.engine.copiers.copier import Copier
from kvtier.engine.copiers.selftest import Choice, self_test
from kvtier.engine.layout import Layout
from kvtier.engine.transfer import Load, Transfer
from kvtier.engine.worker.lane import Lane, LaneJob
from kvtier.engine.worker.pool import Pools
from kvtier.errors import UserError
from kvtier.protocol import WorkerHello
from kvtier.protocol.client import RETRY_SECONDS, Client

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.004  # a request that arrives meanwhile is held up for this long
_LEAST_SELF_TEST_DEADLINE = 10.0  # a stall at start must not cost the cache for good


def open_shard(
    socket: str,
    hello: WorkerHello,
    layout: Layout,
    open_device: Callable[[], Device],
    copy_path: str,
    deadline: float,
) -> "Shard | UncachedShard":
    """Nothing is copied for an engine until the self-test has passed."""
    try:
        device = open_device()
        choice = self_test(device, layout, copy_path, max(deadline, _LEAST_SELF_TEST_DEADLINE))
    except UserError:
        raise
    except Exception as error:  # a binding may raise anything, and none may end the engine
        log.error("kvtier: serving without the cache: %s", describe(error))
        return UncachedShard(socket, replace(hello, trouble=describe(error)))
    log.info("kvtier: %s", choice.summary)
    return Shard(socket, hello, layout, device, choice, deadline)


class Shard:
    """Call it from the thread that queues the model's work. Only its start and stop take long."""

    def __init__(
        self,
        socket: str,
        hello: WorkerHello,
        layout: Layout,
        device: Device,
        choice: Choice,
        deadline: float,
    ) -> None:
        self.summary = choice.summary
        self._layout = layout
        self._device = device
        self._pools = Pools(device)
        self._job_ended = threading.Event()
        copiers = (
            Copier(device, choice.stores, to_device=False),
            Copier(device, choice.loads, to_device=True),
        )
        self._stores, self._loads = self._lanes = [
            Lane(socket, hello, layout, self._pools, copier, deadline, self._job_ended)
            for copier in copiers
        ]
        for lane in self._lanes:
            lane.has_started.wait()
        self._pools.lock_now()

    @property
    def load_hung(self) -> bool:
        """While it is, the `stuck` blocks of finished loads must not be used."""
        return self._loads.hung

    def begin_serving(self) -> None:
        """The engine has captured its graphs. Its first step says as much."""
        self._pools.begin_serving()

    def start(self, transfers: Sequence[Transfer], fence: Fence | None = None) -> None:
        """They begin after the fence: by default, all that was queued before this call."""
        self.begin_serving()
        if not transfers:
            return
        fence = fence or self._device.fence()
        for transfer in transfers:
            ours = [chunk for chunk in transfer.chunks if self._layout.block_bytes[chunk.group]]
            lane = self._loads if isinstance(transfer, Load) else self._stores
            lane.submit(LaneJob(replace(transfer, chunks=ours), fence))

    def wait_for_a_job(self) -> None:
        """Briefly, for an engine with nothing to compute. Its polling would slow the copies."""
        self._job_ended.clear()
        if not any(lane.finished for lane in self._lanes):
            self._job_ended.wait(_IDLE_SECONDS)

    def take_finished(self) -> list[LaneJob]:
        jobs = []
        for lane in self._lanes:
            while lane.finished:
                jobs.append(lane.finished.popleft())
        return jobs

    def stop(self) -> None:
        self._pools.end_serving()
        for lane in self._lanes:
            lane.stop()


class UncachedShard:
    """Has no exact way to copy. It fails every transfer, and lets the server know why."""

    load_hung = False

    def __init__(self, socket: str, hello: WorkerHello) -> None:
        self.summary = hello.trouble
        self._client = Client(socket, hello)
        self._failed: list[LaneJob] = []
        self._stopped = threading.Event()
        threading.Thread(target=self._stay_connected, name="kvtier-lane", daemon=True).start()

    def begin_serving(self) -> None:
        pass

    def start(self, transfers: Sequence[Transfer], fence: Fence | None = None) -> None:
        self._failed += [LaneJob(transfer, NO_FENCE) for transfer in transfers]

    def wait_for_a_job(self) -> None:
        pass

    def take_finished(self) -> list[LaneJob]:
        failed, self._failed = self._failed, []
        return failed

    def stop(self) -> None:
        self._stopped.set()

    def _stay_connected(self) -> None:
        while not self._stopped.is_set():
            self._client.stay_connected()
            self._stopped.wait(RETRY_SECONDS)
        self._client.close()
