import pytest

from kvtier.engine.copiers.base import CopyError
from kvtier.settings import Settings
from kvtier.tools.doctor import copies, gpus
from tests.support.late_gpu import LateGpu


@pytest.fixture
def examine(monkeypatch):
    def examine(*doubles):
        def open_gpu(index):
            if doubles[index] is None:
                raise CopyError("out of memory")
            return doubles[index].device()

        monkeypatch.setattr(gpus, "count", lambda: len(doubles))
        monkeypatch.setattr(gpus, "open_gpu", open_gpu)
        monkeypatch.setattr(copies, "_TRIAL_BYTES", 1 << 20)
        return [f"{f.level} {f.text}" for f in copies.check(Settings(timeout=60))]

    return examine


def test_every_path_is_tried_on_every_gpu_with_every_kind_of_page(examine):
    doubles = [LateGpu(kernels=True), LateGpu(kernels=True)]
    lines = examine(*doubles)
    assert len(lines) == 8 and all(line.startswith("ok GPU") for line in lines)
    assert sum("one pinned copy" in line for line in lines) == 2
    assert sum(line.count("%, ") for line in lines) == 2 * 3 * 3
    for double in doubles:
        tried = {(b.path, b.to_device, b.pages[0][2]) for b in double.batches}
        for path in ("batch", "kernel", "plain"):
            for size in (8192, 65536, 41984, 8448):
                assert {(path, True, size), (path, False, size)} <= tried


def test_a_fault_is_named_with_its_gpu_and_path_and_the_rest_is_still_tried(examine):
    one_path, all_paths, no_kernel = LateGpu(kernels=True), LateGpu(), LateGpu(kernels=True)
    no_kernel.uses_host_pointers = False
    one_path.fault = lambda b: "wrong" if (b.path, b.pages[0][2]) == ("kernel", 8448) else None
    all_paths.fault = lambda batch: "error"
    lines = examine(one_path, None, all_paths, no_kernel)
    beginnings = [
        f"FAIL GPU {one_path.index} (late double), kernel: a load gave wrong bytes",
        "FAIL GPU 1 cannot be tested: out of memory",
        f"FAIL GPU {all_paths.index} (late double), plain:",
        f"FAIL GPU {all_paths.index} (late double), batch:",
        f"FAIL GPU {all_paths.index} (late double): no path is exact",
        f"warn GPU {no_kernel.index} (late double), batch: cannot be used",
        f"warn GPU {no_kernel.index} (late double), kernel: cannot be used",
    ]
    problems = [line for line in lines if not line.startswith("ok")]
    assert all(map(str.startswith, problems, beginnings)) and len(problems) == len(beginnings)
    assert not any("CPU" in line for line in lines)
