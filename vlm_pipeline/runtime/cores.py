"""The processor cores that this process may use. A step waits for its slowest thread, so little cores are left out."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

SYSTEM = Path("/sys")
FAST_SHARE = 0.6  # of the fastest core's capacity. A Cortex-A55 has up to half an A76's, and a middle core more


@cache
def core_count() -> int:
    """Fast physical cores, within a container's quota."""
    if sys.platform == "win32":
        import psutil

        return psutil.cpu_count(logical=False) or 1
    elif sys.platform == "darwin":
        return int(sysctl("hw.perflevel0.physicalcpu") or sysctl("hw.physicalcpu") or 1)
    elif sys.platform == "linux":
        cores = len(
            {_read(f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in _fast_cpus()}
        )
        quota, _, period = _read("fs/cgroup/cpu.max").partition(" ")
        return max(1, min(cores, round(int(quota) / int(period)))) if quota.isdigit() else cores
    else:
        return os.cpu_count() or 1


@contextmanager
def on_fast_cores(threads: int = 1) -> Iterator[None]:
    """Keeps this thread there, and those that it starts, if there are enough. Other systems see to it themselves."""
    if sys.platform == "linux" and _has_little_cores():
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, fast if len(fast := allowed & _fast_cpus()) >= threads else allowed)
        try:
            yield
        finally:
            os.sched_setaffinity(0, allowed)
    else:
        yield


def sysctl(name: str) -> str:
    """One of macOS's facts. Empty if it does not know it."""
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True, check=False).stdout.strip()


if sys.platform == "linux":

    @cache
    def _fast_cpus() -> set[int]:
        capacities = {
            cpu: int(_read(f"devices/system/cpu/cpu{cpu}/cpu_capacity") or 0) for cpu in os.sched_getaffinity(0)
        }
        return {cpu for cpu, capacity in capacities.items() if capacity >= FAST_SHARE * max(capacities.values())}

    @cache
    def _has_little_cores() -> bool:
        return _fast_cpus() != os.sched_getaffinity(0)


def _read(name: str) -> str:
    try:
        return (SYSTEM / name).read_text(encoding="ascii")
    except OSError:
        return ""
