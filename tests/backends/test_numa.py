import ctypes
import errno
import mmap
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvtier.backends import memory, numa, pool
from kvtier.errors import UserError
from kvtier.protocol.mapping import map_pool
from kvtier.settings import Settings
from kvtier.tools.doctor import host

GB = 10**9
RESERVE = 2  # the GB that the kernel keeps back from MemAvailable

# Each node's GB of memory. Of each, half is free and a quarter is page cache.
TWO_SOCKETS = {"sizes": {0: 512, 1: 512}, "cpus": "0-1"}
GH200 = {"sizes": {0: 512, 1: 128} | dict.fromkeys(range(2, 9), 0), "cpus": "0"}
GB200 = {"sizes": {0: 512, 1: 512, 2: 256, 10: 256}, "cpus": "0-1"}
NODE_WITHOUT_MEMORY = {"sizes": {0: 256, 1: 0, 2: 256, 3: 256}, "cpus": "0-3"}
CPUSET = {"sizes": dict.fromkeys(range(4), 256), "cpus": "0-3", "cpuset": "0,2-3"}
ONE_NODE = {"sizes": {0: 512}, "cpus": "0"}
NO_NUMA = {"sizes": {0: 512}, "cpus": None}


def meminfo(gigabytes, prefix=""):
    shares = {"MemTotal": 1, "MemFree": 1 / 2, "Active(file)": 1 / 8, "Inactive(file)": 1 / 8}
    return "".join(f"{prefix}{name}: {kb(gigabytes * s)} kB\n" for name, s in shares.items())


def kb(gigabytes):
    return int(gigabytes * GB) // 1024


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes up /proc and /sys for a machine, and has kvtier read those."""

    def make(sizes, cpus, cpuset=None, policy="default"):
        total, with_memory = sum(sizes.values()), ",".join(str(n) for n in sizes if sizes[n])
        files = {
            "proc/meminfo": f"{meminfo(total)}MemAvailable: {kb(total * 3 / 4 - RESERVE)} kB",
            "proc/self/status": f"Name:\tkvtier\nMems_allowed_list:\t{cpuset or with_memory}",
        }
        if cpus:
            files["proc/self/numa_maps"] = f"55f5942cc000 {policy} file=/bin/python mapped=2 N0=2"
            files |= {"node/has_cpu": cpus, "node/has_memory": with_memory}
            for node, size in sizes.items():
                files[f"node/node{node}/meminfo"] = meminfo(size, f"Node {node} ")
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        found = memory.measure(tmp_path / "proc", tmp_path / "cgroup", tmp_path / "node")
        placement = numa.find(tmp_path / "proc", tmp_path / "node")
        monkeypatch.setattr(memory, "measure", lambda: found)
        monkeypatch.setattr(numa, "find", lambda: placement)

    return make


@pytest.fixture
def calls(monkeypatch):
    """The nodes of each mbind, which succeeds. No page may have been touched before it."""

    def interleave(address, size, nodes):
        resident = ctypes.create_string_buffer(size // mmap.PAGESIZE)
        assert not ctypes.CDLL(None).mincore(*map(ctypes.c_ulong, (address, size)), resident)
        assert not any(resident.raw)
        asked.append(nodes)

    asked = []
    monkeypatch.setattr(numa, "interleave", interleave)
    return asked


@pytest.fixture
def refused(monkeypatch):
    def interleave(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(numa, "interleave", interleave)


@pytest.fixture
def kernel():
    """The real placement, where the kernel takes a policy and none is set yet."""
    placement = numa.find()
    if not Path("/proc/self/numa_maps").exists() or placement.inherited:
        pytest.skip("needs a kernel with NUMA, and no policy of numactl's")
    mapping, address = map_pool(-1, mmap.PAGESIZE)
    try:
        numa.interleave(address, len(mapping), placement.pool)
    except PermissionError:
        pytest.skip("mbind is refused: a container needs the SYS_NICE capability")
    return placement


def make_pool():
    os.close(pool.Pool(1 << 20).fd)


def doctor():
    (finding,) = host.numa(Settings())
    return finding


@pytest.mark.parametrize(
    ("tree", "nodes", "said"),
    [
        (TWO_SOCKETS, {0, 1}, "interleaved over NUMA nodes 0,1"),
        (GH200, {0}, "on NUMA node 0; not on NUMA node 1 (no CPUs)"),
        (GB200, {0, 1}, "over NUMA nodes 0,1; not on NUMA nodes 2,10 (no CPUs)"),
        (NODE_WITHOUT_MEMORY, {0, 2, 3}, "over NUMA nodes 0,2,3"),
        (CPUSET, {0, 2, 3}, "over NUMA nodes 0,2,3; not on NUMA node 1 (outside the cpuset)"),
        (GH200 | {"cpuset": "1"}, {1}, "on NUMA node 1; not on NUMA node 0 (outside the cpuset)"),
        (ONE_NODE, {0}, "will hold the whole pool"),
        (NO_NUMA, None, "will hold the whole pool"),
    ],
)
def test_the_pool_is_interleaved_over_nodes_with_cpus(machine, calls, caplog, tree, nodes, said):
    machine(**tree)
    make_pool()
    assert calls == ([nodes] if nodes else []) and not caplog.records
    assert doctor().level == "ok" and doctor().text.endswith(said)


@pytest.mark.parametrize(
    "policy",
    [
        "bind:1",
        "bind=static|balancing:0-1",
        "interleave:0-1",
        "weighted interleave:0-1",
        "prefer:1",
        "prefer (many):0-1",
        "local",
    ],
)
def test_the_operators_policy_is_left_alone(machine, calls, policy):
    machine(**TWO_SOCKETS, policy=policy)
    make_pool()
    assert doctor().level == "ok" and doctor().text.endswith(f": {policy}")
    assert not calls


@pytest.mark.parametrize(
    ("tree", "gigabytes"),
    [
        (TWO_SOCKETS, 1024),
        (GH200, 512),
        (GB200, 1024),
        (NODE_WITHOUT_MEMORY, 768),
        (CPUSET, 768),
        (NO_NUMA, 512),
        (TWO_SOCKETS | {"policy": "bind:1"}, 512),
        (TWO_SOCKETS | {"policy": "prefer:1"}, 1024),
        (GH200 | {"policy": "local"}, 512),
        (GH200 | {"policy": "interleave:0-1"}, 640),
    ],
)
def test_only_the_pools_nodes_count_as_memory(machine, tree, gigabytes):
    machine(**tree)
    available = (gigabytes * 3 / 4 - RESERVE) * GB
    assert memory.measure()[:2] == (gigabytes * GB, available)
    assert pool.affordable_size(None) == available / 4


def test_a_pool_that_would_need_the_gpus_memory_is_refused(machine):
    machine(**GH200)
    with pytest.raises(UserError, match=rf"\(NUMA node 0 only\) has {382 * GB} "):
        pool.affordable_size(600 * GB)


@pytest.mark.parametrize(("tree", "nodes"), [(TWO_SOCKETS, "0,1"), (GH200, "0")])
def test_a_refusal_costs_one_line_with_the_fix(machine, refused, caplog, tree, nodes):
    machine(**tree)
    make_pool()
    (line,), finding = caplog.messages, doctor()
    assert finding.level == "warn" and line == f"{finding.text}. {finding.advice}"
    for text in ("Operation not permitted", "--cap-add SYS_NICE", f"--interleave={nodes}."):
        assert text in line


@pytest.mark.parametrize("tree", [ONE_NODE, TWO_SOCKETS | {"cpuset": "1"}])
def test_a_refusal_on_one_node_is_not_mentioned(machine, refused, caplog, tree):
    machine(**tree)
    make_pool()
    assert not caplog.records and doctor().level == "ok"


def test_an_unknown_architecture_is_a_refusal(machine, monkeypatch):
    machine(**TWO_SOCKETS)
    monkeypatch.setattr(numa, "_SYS_MBIND", {})
    assert doctor().level == "warn" and "architecture" in doctor().text


def test_a_real_servers_pool_is_interleaved(kernel, lab):
    lines = Path(f"/proc/{lab.server().pid}/numa_maps").read_text().splitlines()
    (line,) = (line for line in lines if "interleave" in line)
    mode, _, nodes = line.split()[1].partition(":")
    assert "kvtier-pool" in line and (mode, numa._parse(nodes)) == ("interleave", kernel.pool)


def test_the_real_kernel_sees_each_word_of_the_mask(kernel):
    """It drops nodes that do not exist, and refuses a mask that has no others."""
    mapping, address = map_pool(-1, mmap.PAGESIZE)
    with pytest.raises(OSError, match="Invalid argument"):
        numa.interleave(address, len(mapping), {960 + min(kernel.pool)})


def test_a_real_inherited_policy_is_found(kernel):
    set_mempolicy = {"x86_64": 238, "aarch64": 237}[os.uname().machine]
    node = min(kernel.pool)
    script = f"""
import ctypes
from kvtier.backends import numa
mask = ctypes.c_ulong(1 << {node})
arguments = {set_mempolicy}, 2, ctypes.addressof(mask), 65  # what numactl --membind does
ctypes.CDLL(None).syscall(*map(ctypes.c_ulong, arguments))
print(numa.find().inherited, *numa.find().pool)
"""
    shown = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert shown.split() == [f"bind:{node}", str(node)]
