"""Keeps the namespace true to the weights, through sleep, pauses and updates.

After anything that could be an update, or could follow one, the weights are checksummed before the
engine computes again. Each engine's package says when that is.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable

from kvtier.engine.identity.namespace import new_epoch, readable

log = logging.getLogger(__name__)


class WeightWatch(ABC):
    def __init__(
        self, namespace: dict[str, str], change_namespace: Callable[[dict[str, str]], None]
    ) -> None:
        self._namespace = namespace
        self._change_namespace = change_namespace
        self._checksum = self._read()
        self._names = {self._checksum: namespace["weights"]}  # by checksum
        self._epoch: str | None = None  # set while the engine's KV is for itself alone
        self._is_due = False
        self._was_called = False  # since the last check, something may have written weights
        self._is_unused = False  # the weights are new, and have computed nothing
        self._device_has_kv = False
        self._device_has_old_kv = False

    @abstractmethod
    def _read(self) -> str | None:
        """The checksum of the weights on all ranks, or None if they cannot be read."""

    @property
    @abstractmethod
    def _has_experts_elsewhere(self) -> bool:
        """Other data-parallel ranks hold a part of the weights, which `_read` does not cover."""

    def in_use(self, caches_prefixes: bool = True) -> None:
        """Call before a load is planned or a token computed. The weights are in place by then."""
        if self._is_due:
            self._compare(None)
        self._is_unused = False
        self._device_has_kv = caches_prefixes

    def _suspect(self) -> None:
        self._is_due = True
        self._was_called |= self._checksum is None

    def _device_is_empty(self) -> None:
        self._device_has_kv = False
        if self._device_has_old_kv:
            self._device_has_old_kv, self._is_unused = False, True
            self._publish()

    def _compare(self, name_of_files: str | None) -> None:
        """Named by their files, new weights share KV with an engine that started on them."""
        before, was_called = self._checksum, self._was_called
        self._checksum, self._is_due, self._was_called = self._read(), False, False
        now, name = self._checksum, self._names[before]
        if now is None:
            self._names[None] = name
            if was_called or before is not None:
                self._go_private("the weights may have changed, and cannot be read")
            return
        if name_of_files:
            self._names[now] = name_of_files
        elif now != before and self._has_experts_elsewhere:
            # This rank's part may be as it once was, and the others' not.
            self._names[now] = f"in memory, {readable(f'{name}, then {now}')}"
        if self._names.setdefault(now, f"in memory, {now}") != name or before is None:
            log.info("kvtier: the weights have changed, and KV is now shared under their name")
            self._epoch, self._is_unused = None, True
            self._device_has_old_kv |= self._device_has_kv
            self._publish()
        elif was_called and not name_of_files and self._has_experts_elsewhere:
            self._go_private("the experts of other data-parallel ranks may have changed")

    def _go_private(self, why: str) -> None:
        log.warning("kvtier: %s, so this engine shares no KV until it gets new weights", why)
        self._epoch = new_epoch()
        self._publish()

    def _publish(self) -> None:
        namespace = self._namespace | {"weights": self._names[self._checksum]}
        if self._device_has_old_kv:
            log.warning("kvtier: this engine shares no KV until its prefix cache has been reset")
        if self._epoch or self._device_has_old_kv:
            namespace["epoch"] = self._epoch or new_epoch()
        self._change_namespace(namespace)
