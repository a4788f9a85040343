"""When SGLang's weights may have changed. Its linker hears only of a flush, if there is one."""

from collections.abc import Callable, Iterator

import torch

from kvtier.engine.identity import checksum, weights
from kvtier.engine.identity.watch import WeightWatch
from kvtier.sglang.compat.engine import Engine
from kvtier.sglang.identity import FILE_FORMATS
from kvtier.sglang.ranks import Ranks


class SglangWeightWatch(WeightWatch):
    """Every rank has one, as all take part in a checksum."""

    def __init__(
        self,
        namespace: dict[str, str],
        change_namespace: Callable[[dict[str, str]], None],
        engine: Engine,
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
        self._check_later()
        self._may_be_written |= is_written

    def reloaded(self, path: str, load_format: str | None, since: float) -> None:
        """`path` is empty if that failed."""
        name = None
        if path and load_format in (None, *FILE_FORMATS) and self._file_bytes is not None:
            name = weights.of_reloaded(path, self._file_bytes, since)
        self._check(name)

    def flushed(self) -> None:
        """Whoever writes weights by other means must do this, for SGLang's own cache."""
        self._check_later()
        if self._engine.has_whole_weights:
            self._check(None)  # now, so that no request waits for it

    @property
    def _has_experts_elsewhere(self) -> bool:
        return self._shares_layers

    def _read(self) -> str | None:
        return self._checksums.read()


class Checksums:
    def __init__(self, engine: Engine, ranks: Ranks) -> None:
        self._engine = engine
        self._ranks = ranks
        # As they are at first: MLA's first step gives some layers a second, earlier name.
        self._order = {id(layer): place for place, layer in enumerate(engine.model.modules())}

    def read(self) -> str | None:
        """Of all ranks. None if any cannot read its own."""
        return checksum.of_all_ranks(self._ranks.gather(checksum.of_rank(self._tensors())))

    def _tensors(self) -> Iterator[torch.Tensor]:
        layers = self._engine.model.modules()
        for layer in sorted(layers, key=lambda layer: self._order.get(id(layer), -1)):
            yield from layer.parameters(recurse=False)
            yield from checksum.saved_buffers(layer)
            if hasattr(layer, "quant_method"):  # it may repack its parameters into attributes
                yield from (each for each in vars(layer).values() if isinstance(each, torch.Tensor))
