"""When SGLang's weights may have changed. Its linker hears only of a flush, if there is one."""

import logging
from collections.abc import Callable, Iterator

import torch

from kvtier.engine.identity import watch, weights
from kvtier.engine.identity.checksum import checksum
from kvtier.engine.identity.namespace import readable
from kvtier.sglang import compat
from kvtier.sglang.identity import FILE_FORMATS
from kvtier.sglang.ranks import Ranks

log = logging.getLogger(__name__)


class WeightWatch(watch.WeightWatch):
    """Every rank has one, as all take part in a checksum."""

    def __init__(
        self,
        namespace: dict[str, str],
        change_namespace: Callable[[dict[str, str]], None],
        engine: compat.Engine,
        checksums: "Checksums",
        file_bytes: int | None,
        shares_layers: bool,
    ) -> None:
        """`file_bytes` is given if the weights are named by their files."""
        self._engine = engine
        self._checksums = checksums
        self._file_bytes = file_bytes
        self._shares_layers = shares_layers
        super().__init__(namespace, change_namespace)

    def may_change(self, is_written: bool) -> None:
        self._suspect()
        self._was_called |= is_written

    def reloaded(self, path: str, load_format: str | None, since: float) -> None:
        """`path` is empty if that failed."""
        name = None
        if path and load_format in (None, *FILE_FORMATS) and self._file_bytes is not None:
            name = weights.of_reloaded(path, self._file_bytes, since)
        self._compare(name)

    def device_is_empty(self) -> None:
        self._device_is_empty()

    def flushed(self) -> None:
        """Whoever writes weights by other means must do this, for SGLang's own cache."""
        self._suspect()
        if self._engine.has_whole_weights:
            self._compare(None)  # now, so that no request waits for it

    @property
    def _has_experts_elsewhere(self) -> bool:
        return self._shares_layers

    def _read(self) -> str | None:
        return self._checksums.read()


class Checksums:
    def __init__(self, engine: compat.Engine, ranks: Ranks) -> None:
        self._engine = engine
        self._ranks = ranks
        # As they are at first: MLA's first step gives some layers a second, earlier name.
        self._order = {id(layer): place for place, layer in enumerate(engine.model.modules())}

    def read(self) -> str | None:
        """Of all ranks. None if any cannot read its own."""
        try:
            with torch.inference_mode():
                own = checksum(self._tensors())
        except Exception as error:  # the other ranks are waiting for this one
            log.warning("kvtier: cannot read the weights in memory: %r", error)
            own = ""
        checksums = self._ranks.gather(own)
        return readable(" ".join(checksums)) if all(checksums) else None

    def _tensors(self) -> Iterator[torch.Tensor]:
        layers = self._engine.model.modules()
        for layer in sorted(layers, key=lambda layer: self._order.get(id(layer), -1)):
            yield from layer.parameters(recurse=False)
            buffers, scratch = layer.named_buffers(recurse=False), layer._non_persistent_buffers_set
            yield from (buffer for name, buffer in buffers if name not in scratch)
            if hasattr(layer, "quant_method"):  # it may repack its parameters into attributes
                yield from (each for each in vars(layer).values() if isinstance(each, torch.Tensor))
