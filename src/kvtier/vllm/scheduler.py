"""The connector in the scheduler: follows each request from arrival to its last store."""

import itertools
import logging
from collections import Counter
from typing import Any

from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.request import RequestStatus

from kvtier.protocol import SchedulerHello, Source, Stalled, Started
from kvtier.settings import Settings
from kvtier.vllm import compat, handoff, namespace, support
from kvtier.vllm.adapters import Adapters
from kvtier.vllm.events import Events
from kvtier.vllm.loads import Loads
from kvtier.vllm.lookups import Lookups
from kvtier.vllm.metadata import Orders, Receipts, engine_id
from kvtier.vllm.pace import Pace
from kvtier.vllm.stores import Stores
from kvtier.vllm.track import Track

log = logging.getLogger(__name__)

_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
_STALL_REPORT_SECONDS = 0.1


class SchedulerSide:
    """All of it runs on the engine's loop, so none of it waits."""

    def __init__(
        self, settings: Settings, vllm_config: Any, kv_cache_config: Any, manager: Any, alone: bool
    ) -> None:
        assert settings.socket is not None
        transfer, events = vllm_config.kv_transfer_config, vllm_config.kv_events_config
        publishes = bool(events and events.enable_kv_cache_events)
        groups = support.groups_of(vllm_config, kv_cache_config, manager)
        hello = SchedulerHello(
            engine=engine_id(vllm_config),
            name=transfer.engine_id[:512],
            model=str(vllm_config.model_config.served_model_name)[:512],
            role=transfer.kv_role,
            namespace=namespace.of_engine(vllm_config, settings.weights_id),
            groups=groups,
            shards=vllm_config.parallel_config.world_size,
            wants_removals=publishes,
        )
        _, self._hash_tokens = resolve_kv_cache_block_sizes(kv_cache_config, vllm_config)
        self._lookahead = vllm_config.num_prefill_lookahead_tokens
        self._config = vllm_config
        self._alone = alone
        self._blocks = manager.block_pool
        self._recurrent = any(group.recurrent for group in groups)
        self._keep_partial_loads = len(groups) == 1 and groups[0].window is None
        self._adapters = Adapters(settings.timeout)
        self._tickets = itertools.count()
        self._tracks: dict[str, Track] = {}
        self._batch_size = 0
        self._deferred = False  # in this step, a request waits for an answer
        self.tokens: Counter[Source] = Counter()  # by source, since they were last taken
        self.pace = Pace()
        self.events = Events(self._hash_tokens)
        self.lookups = Lookups(
            settings.socket, hello, manager, self._hash_tokens, self._lookahead, self.events
        )
        self.loads = Loads(self.lookups, self.pace)
        self.stores = Stores(
            self.lookups, manager, hello.shards, self.events if publishes else None
        )
        if vllm_config.weight_transfer_config is not None:
            # After an update, trainers often reset only the device's cache.
            compat.on_device_reset(manager, self.begin_private_epoch)

    def arrive(self, request: Any) -> None:
        left_to_decoder = max(1, self._lookahead)
        cacheable = support.is_cacheable(self._config, request)
        role = handoff.of_request(request, self._alone, left_to_decoder)
        if not cacheable:
            role = handoff.Handoff(foreign=role.foreign)
        elif role.offers and self._recurrent:
            # Recurrent state cannot be wound back, so the prefiller must stop where it hands over.
            compat.shorten_prompt(request, left_to_decoder, self._hash_tokens, self._config)
        adapter = self._adapters.identify(request.lora_request) if request.lora_request else None
        may_load = cacheable and not role.foreign
        track = Track(request, next(self._tickets), role, adapter, may_load, cacheable)
        self._tracks[request.request_id] = track
        self.lookups.add(track)

    def may_load(self, request: Any) -> bool:
        track = self._tracks.get(request.request_id)
        if track is not None and (track.loaded or not track.may_load):
            return False
        long_enough = request.num_tokens >= self.lookups.geometry.chunk_tokens
        return self.lookups.usable and bool(long_enough or request.kv_transfer_params)

    def offer_load(self, request: Any, local: int) -> int | None:
        track = self._tracks.get(request.request_id)
        if track is None:
            return 0
        self.lookups.poll(expecting=True)
        tokens = self.loads.offer(track, local, self._batch_size)
        self._deferred |= tokens is None
        return tokens

    def track(self, request: Any) -> Track:
        return self._tracks[request.request_id]

    def end_step(self, output: Any) -> Orders:
        self.lookups.poll(expecting=bool(self.stores.pending))
        states = output.kv_connector_block_state.boundary_state_offloads
        for request_id in output.preempted_req_ids or ():
            if track := self._tracks.get(request_id):
                track.running = False
        for request_id, scheduled in output.num_scheduled_tokens.items():
            if track := self._tracks.get(request_id):
                if not track.running:
                    self._start(track, output.has_sync_kv_loads)
                computed = track.request.num_computed_tokens + scheduled
                self.stores.offer(track, computed, states.get(request_id, ()))
        waiting = self._deferred or bool(self.loads.under_way)
        self.pace.step_scheduled(output.total_num_scheduled_tokens, waiting)
        if self.pace.stalled > (_STALL_REPORT_SECONDS if waiting else 0) and self.lookups.usable:
            self.lookups.connection.send(Stalled(self.pace.stalled))
            self.pace.stalled = 0
        self._deferred, self._batch_size = False, len(output.num_scheduled_tokens)
        return Orders(self.loads.take_orders(), self.stores.take_orders(), self._keep_partial_loads)

    def receive(self, receipts: Receipts) -> None:
        """A hung load may yet write its blocks, so nobody else gets them until it has ended."""
        self.stores.receive(receipts)
        self._blocks.touch([self._blocks.blocks[n] for n in receipts.stuck])
        self._blocks.free_blocks([self._blocks.blocks[n] for n in receipts.unstuck])

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Returns the parameters for the decoder, if there is one."""
        track = self._tracks.pop(request.request_id, None)
        if track is None:
            return None
        track.finished, track.completed = True, request.status in _COMPLETED
        if track.running and request.status != RequestStatus.FINISHED_ERROR:
            self.lookups.poll()
            # Steps in flight may have guessed tokens, and the last token never gets KV.
            computed = request.num_computed_tokens - request.num_in_flight_tokens
            self.stores.offer(track, min(computed, request.num_tokens - 1))
        self.stores.finish(track)
        if track.handoff.offers and track.completed:
            return handoff.params_for_decoder(track.handoff, track.tail_offered)
        return None

    def begin_private_epoch(self) -> None:
        """The weights may have changed, and the other engines' KV is still good for them."""
        log.warning("kvtier: the cache was reset, so this engine now shares no KV with others")
        for track in self._tracks.values():
            track.may_store &= not (track.running or track.loaded)
        self.lookups.begin_private_epoch()

    def _start(self, track: Track, unchecked_loads: bool) -> None:
        """The request computes its first step, or the first since it was preempted."""
        request = track.request
        tokens = {} if track.counted else self._sources(track)
        self.tokens.update(tokens)
        self.lookups.tell(track, Started(track.ticket, tokens, track.declined))
        # Another connector's load in this very step may yet turn out to have failed.
        track.may_store &= not (unchecked_loads and request.num_computed_tokens)
        track.offered_to = track.backfill_to = request.num_computed_tokens
        track.running = track.counted = True
        track.loaded, track.asked_for = False, 0

    def _sources(self, track: Track) -> dict[Source, int]:
        request, stats = track.request, track.request.prefill_stats
        cached = request.num_computed_tokens
        device = min(cached, stats.num_local_cached_tokens) if stats else cached
        tokens: dict[Source, int] = {
            "device": device,
            "computed": request.num_prompt_tokens - cached,
        }
        if track.loaded and track.offer and cached > device:
            tokens |= track.offer.sources(cached)
        else:
            tokens["handoff"] = cached - device
        if track.loaded and stats:
            stats.set(
                request.num_prompt_tokens, device, cached - device
            )  # less, if the load failed
        return {source: count for source, count in tokens.items() if count}
