"""What the user has asked of sbatch."""

import os
import re
import shlex
from collections.abc import Sequence

from lmshard.options.commands import RunOptions

_CLUSTERS = re.compile(r"(?:-M|--clusters?(?:=|$))(.*)")


def sbatch_flags(options: RunOptions) -> list[str]:
    named = {
        "partition": options.slurm_partition,
        "account": options.slurm_account,
        "time": options.slurm_time,
        "mem": options.slurm_mem,
        "cpus-per-task": options.slurm_cpus,
    }
    flags = [f"--{name}={value}" for name, value in named.items() if value is not None]
    return flags + [word for option in options.slurm_option for word in shlex.split(option)]


def clusters_asked_for(flags: Sequence[str]) -> str:
    """The value of --clusters: a name, several with commas, "all", or "" for this machine's own cluster."""
    clusters = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS") or ""
    for flag, following in zip(flags, [*flags[1:], ""]):
        if match := _CLUSTERS.fullmatch(flag):
            clusters = match[1] or following
    return clusters
