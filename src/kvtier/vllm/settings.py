"""The connector's settings, from vLLM's config."""

import os
from typing import Any

from kvtier.settings import SetUp, Topology, set_up
from kvtier.settings.foreign import places
from kvtier.vllm import CONNECTOR

# vLLM tells the replicas of a dense model that each is alone, so their number travels as a key.
_REPLICAS = "kvtier_replicas_on_node"


def adopt_offloading(arguments: Any) -> None:
    """Makes keys of these flags. vLLM would put its own connector in the place of all others."""
    if arguments.kv_offloading_size is not None:
        keys = _our_keys(arguments.kv_transfer_config)
        keys["kv_offloading_size"] = arguments.kv_offloading_size
        if arguments.kv_offloading_backend != "native":
            keys["kv_offloading_backend"] = arguments.kv_offloading_backend
        arguments.kv_offloading_size = None


def count_replicas(vllm_config: Any) -> None:
    replicas = vllm_config.parallel_config.data_parallel_size_local
    if replicas > 1:
        _our_keys(vllm_config.kv_transfer_config)[_REPLICAS] = replicas


def set_up_of(vllm_config: Any, enclosing: Any = None) -> SetUp:
    """`enclosing` is the config of a MultiConnector whose child has `vllm_config`."""
    keys, parallel = dict(_our_keys(vllm_config.kv_transfer_config)), vllm_config.parallel_config
    topology = Topology(parallel.world_size, keys.pop(_REPLICAS, 1) / parallel.nnodes_within_dp)
    siblings = _children(enclosing or vllm_config.kv_transfer_config)
    environ = places.environ_beside([each["kv_connector"] for each in siblings], os.environ)
    return set_up(keys=keys, environ=environ, topology=topology)


def _children(transfer: Any) -> list[dict[str, Any]]:
    is_multi = transfer.kv_connector == "MultiConnector"
    return transfer.kv_connector_extra_config["connectors"] if is_multi else []


def _our_keys(transfer: Any) -> dict[str, Any]:
    keys: dict[str, Any] = transfer.kv_connector_extra_config
    for child in _children(transfer):
        if child["kv_connector"] == CONNECTOR:
            keys = child.setdefault("kv_connector_extra_config", {})
    return keys
