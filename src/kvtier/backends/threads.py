"""Hands work to threads, and gathers the calls of threads into one."""

import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future, wait
from typing import Generic, TypeVar

from kvtier.protocol.mapping import populate

_POPULATE_BYTES = 64 << 20
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def run_all(threads: Executor, work: Callable[[_Item], object], items: Iterable[_Item]) -> None:
    """Unlike `map`, it raises only once all have ended: the caller then reuses their slots."""
    futures = [threads.submit(work, item) for item in items]
    wait(futures)
    for future in futures:
        future.result()


def populate_in_background(address: int, size: int) -> None:
    """So that no transfer pays for a first touch. In pieces, as a new thread waits for each."""

    def work() -> None:
        for start in range(0, size, _POPULATE_BYTES):
            populate(address + start, min(_POPULATE_BYTES, size - start))

    threading.Thread(target=work, daemon=True).start()


class Batcher(Generic[_Item, _Result]):
    """Makes one call of those that many threads make at about the same time."""

    def __init__(self, work: Callable[[list[_Item]], list[_Result]], most: int) -> None:
        self._work = work
        self._most = most
        self._waiting: queue.SimpleQueue[tuple[_Item, Future[_Result]]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def call(self, item: _Item) -> _Result:
        future: Future[_Result] = Future()
        self._waiting.put((item, future))
        return future.result()

    def _serve(self) -> None:
        while True:
            batch = [self._waiting.get()]
            while len(batch) < self._most and not self._waiting.empty():
                batch.append(self._waiting.get())
            try:
                results = self._work([item for item, _ in batch])
            except Exception as error:
                for _, future in batch:
                    future.set_exception(error)
            else:
                for (_, future), result in zip(batch, results, strict=True):
                    future.set_result(result)
