"""How many CPUs this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The least that affinity, control groups and Slurm allow."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    slurm = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or ""
    if slurm.isdecimal():
        limits.append(int(slurm))
    return max(1, min([*limits, *_quotas(cgroups, membership)]))


def _quotas(cgroups: Path, membership: Path) -> Iterator[int]:
    groups = {Path()}
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(name.lstrip("/"))
                groups |= {own, *own.parents}
    for group in groups:
        with suppress(OSError, ValueError):  # version 2; "max" is no number
            quota, period = map(int, (cgroups / group / "cpu.max").read_text().split())
            yield math.ceil(quota / period)
        with suppress(OSError, ValueError):  # version 1
            quota = int((cgroups / "cpu" / group / "cpu.cfs_quota_us").read_text())
            period = int((cgroups / "cpu" / group / "cpu.cfs_period_us").read_text())
            if quota > 0:
                yield math.ceil(quota / period)
