"""Which of an engine's workers share a machine, and so a server."""

import socket
from pathlib import Path
from typing import Any, NamedTuple

import torch
from vllm.distributed import parallel_state


class Place(NamedTuple):
    machine: int
    machines: int
    shards: list[int]  # those on this machine


def shard_of(parallel: Any) -> int:
    return int(parallel.rank % parallel.world_size)


def count_machines(parallel: Any, core: Any) -> int:
    """For the scheduler. Only the workers know where Ray has put them."""
    if parallel.distributed_executor_backend == "ray":
        return len(set(core.model_executor.collective_rpc(_host)))
    return int(parallel.nnodes_within_dp)


def place_of_worker(parallel: Any) -> Place:
    """All workers must call this."""
    hosts: list[Any] = [n // parallel.local_world_size for n in range(parallel.world_size)]
    if parallel.distributed_executor_backend == "ray":
        stages = _gather(
            parallel_state.get_pp_group(), _gather(parallel_state.get_tp_group(), _host())
        )
        hosts = [host for stage in stages for host in stage]
    machines, own = list(dict.fromkeys(hosts)), hosts[shard_of(parallel)]
    shards = [shard for shard, host in enumerate(hosts) if host == own]
    return Place(machines.index(own), len(machines), shards)


def _host(worker: Any = None) -> str:
    """Containers on one machine have its boot id, and names of their own."""
    return socket.gethostname() + Path("/proc/sys/kernel/random/boot_id").read_text()


def _gather(group: Any, value: Any) -> list[Any]:
    values = [None] * group.world_size
    torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values
