"""What kvtier reads from SGLang's requests, beyond their plain fields."""

from typing import Any

from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.mem_cache.radix_cache import RadixKey


def is_health_check(request: Any) -> bool:
    return bool(request.rid.startswith(HEALTH_CHECK_RID_PREFIX))


def has_ended(request: Any) -> bool:
    """Between two steps, a live request is in one of the scheduler's lists."""
    return request.owner_list is None


def most_cached(request: Any) -> int:
    """It is less if the prompt's log-probabilities are asked for."""
    tokens = len(request.origin_input_ids) + len(request.output_ids)
    return int(request._compute_max_prefix_len(tokens))


def key_of(request: Any) -> Any:
    """As the tree knows it, with media's hashes in its tokens or its salt."""
    return RadixKey.from_req(request, request.full_untruncated_fill_ids)


def is_decided_by_key(request: Any) -> bool:
    is_stream = request.session is not None and request.session.streaming
    has_inputs = request.positional_embed_overrides is not None or request.token_type_ids
    looks_ahead = request.bidir_prefix_len >= 0
    return not (is_stream or has_inputs or looks_ahead or key_of(request).media_identity.boundaries)
