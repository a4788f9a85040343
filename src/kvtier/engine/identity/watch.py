"""Keeps the namespace true to the weights, through sleep, pauses and updates.

After anything that could be an update, or could follow one, the weights are checksummed before the
engine computes again. Each engine's package says when that is.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable

from kvtier.engine.identity.namespace import name_in_memory, new_epoch, readable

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
        self._check_is_due = False
        self._may_be_written = False  # since the last check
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
        if self._check_is_due:
            self._check(None)
        self._is_unused = False
        self._device_has_kv = caches_prefixes

    def device_is_empty(self) -> None:
        self._device_has_kv = False
        if self._device_has_old_kv:
            self._device_has_old_kv, self._is_unused = False, True
            self._publish()

    def _check_later(self) -> None:
        self._check_is_due = True
        self._may_be_written |= self._checksum is None  # no checksum could show otherwise

    def _check(self, name_of_files: str | None) -> None:
        """Named by their files, new weights share KV with an engine that started on them."""
        before, may_be_written = self._checksum, self._may_be_written
        old_name = self._names[before]
        now = self._checksum = self._read()
        self._check_is_due = self._may_be_written = False
        if now is None:
            self._names[None] = old_name
            if may_be_written or before is not None:
                self._stop_sharing("the weights may have changed, and cannot be read")
            return
        if name_of_files:
            self._names[now] = name_of_files
        elif now != before and self._has_experts_elsewhere:
            # This rank's part may be as it once was, and the others' not.
            self._names[now] = name_in_memory(readable(f"{old_name}, then {now}"))
        elif now not in self._names:
            self._names[now] = name_in_memory(now)
        if self._names[now] != old_name or before is None:
            log.info("kvtier: the weights have changed, and KV is now shared under their name")
            self._epoch, self._is_unused = None, True
            self._device_has_old_kv |= self._device_has_kv
            self._publish()
        elif may_be_written and not name_of_files and self._has_experts_elsewhere:
            self._stop_sharing("the experts of other data-parallel ranks may have changed")

    def _stop_sharing(self, why: str) -> None:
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
