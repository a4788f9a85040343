import pytest

from kvtier.backends import memory, pool
from kvtier.errors import UserError

GB = 10**9
V2 = {
    "proc/self/cgroup": "0::/pod/box",
    "cgroup/pod/box/memory.max": "max",
    "cgroup/pod/box/memory.current": GB,
    "cgroup/pod/memory.max": 8 * GB,
    "cgroup/pod/memory.current": 3 * GB,
    "cgroup/pod/memory.stat": f"inactive_file {GB}",
}
V1 = {
    "proc/self/cgroup": "3:cpu:/elsewhere\n2:memory:/pod",
    "cgroup/memory/pod/memory.limit_in_bytes": 8 * GB,
    "cgroup/memory/pod/memory.usage_in_bytes": 3 * GB,
    "cgroup/memory/pod/memory.stat": f"total_active_file {GB}",
}


@pytest.mark.fault(8)
@pytest.mark.parametrize("files", [V1, V2])
def test_the_pool_has_to_fit_every_cgroup_above_the_server(tmp_path, monkeypatch, files):
    machine = {"proc/meminfo": "MemTotal: 99000000 kB\nMemAvailable: 90000000 kB"}
    for name, text in (files | machine).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    found = memory.measure(tmp_path / "proc", tmp_path / "cgroup", tmp_path / "node")
    monkeypatch.setattr(memory, "measure", lambda: found)
    assert (pool.affordable_size(None), pool.affordable_size(5 * GB)) == (1.5 * GB, 5 * GB)
    with pytest.raises(UserError, match=f"its cgroup has {6 * GB} "):
        pool.affordable_size(9 * GB)
