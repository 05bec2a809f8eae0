import sys

import pytest

from vlm_pipeline.runtime import cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems place threads themselves")
RK3588, THREE_TIERS = [414] * 4 + [1024] * 4, [280] * 4 + [850] * 3 + [1024]


@pytest.fixture
def board(tmp_path, monkeypatch):
    def board(capacities, allowed=None):
        affinity = [set(allowed or range(len(capacities)))]
        for cpu, capacity in enumerate(capacities):
            (folder := tmp_path / f"devices/system/cpu/cpu{cpu}").mkdir(parents=True)
            if capacity:
                (folder / "cpu_capacity").write_text(f"{capacity}\n")
        monkeypatch.setattr(cores, "SYSTEM", tmp_path)
        monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: affinity[-1])
        monkeypatch.setattr(cores.os, "sched_setaffinity", lambda _, cpus: affinity.append(cpus))
        for name in ("core_count", "_fast_cpus", "_has_little_cores"):
            monkeypatch.setattr(cores, name, getattr(cores, name).__wrapped__)
        return affinity

    return board


@pytest.mark.parametrize(
    ("capacities", "allowed", "count"),
    [(RK3588, None, 4), (THREE_TIERS, None, 4), (RK3588, [0, 1, 2], 3), (RK3588, [3, 4], 1), ([None] * 6, None, 6)],
)
def test_little_cores_are_not_counted(board, capacities, allowed, count):
    board(capacities, allowed)
    assert cores.core_count() == count


@pytest.mark.parametrize(("threads", "cpus"), [(1, range(4, 8)), (4, range(4, 8)), (8, range(8))])
def test_threads_go_on_the_big_cores_if_there_are_enough(board, threads, cpus):
    affinity = board(RK3588)
    with cores.on_fast_cores(threads):
        assert affinity[-1] == set(cpus)
    assert affinity[-1] == set(range(8))
