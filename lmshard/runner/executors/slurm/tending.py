"""Look after a run's waiting jobs, so that trouble with one never costs the others."""

from collections.abc import Callable

from lmshard.errors import LmshardError
from lmshard.runner.executors.slurm.client import QueuedJob, Slurm

RELEASES = 2  # of one job


class Tender:
    def __init__(self, slurm: Slurm, warn: Callable[[str], None], releases: dict[str, int]) -> None:
        """`releases` counts them by job, and is kept up to date."""
        self._slurm = slurm
        self._warn = warn
        self._releases = releases
        self._warned: set[str] = set()

    def tend(self) -> list[QueuedJob]:
        """The jobs that are in the queue and may yet run."""
        jobs = self._slurm.live_jobs()
        if any(job.meaning.outlook == "failed launch" for job in jobs):
            jobs = self._slurm.live_jobs(each_element=True)
        # A job that may use several partitions shows one's reason, though another is taking its elements.
        some_element_runs = any(job.in_array and job.state == "RUNNING" for job in jobs)
        hopeful = []
        for job in jobs:
            outlook, advice = job.meaning
            if outlook == "never" and not some_element_runs:
                raise LmshardError(f"Slurm will never start job {job.id} ({job.reason}). {advice}")
            if outlook == "may clear" and advice not in self._warned:
                self._warned.add(advice)
                self._warn(f"Slurm job {job.id} is waiting ({job.reason}), and the run waits for it. {advice}")
            if outlook != "failed launch" or self._unblock(job):
                hopeful.append(job)
        return hopeful

    def _unblock(self, job: QueuedJob) -> bool:
        """False for a job that stays held."""
        count = self._releases.get(job.id, 0)
        self._releases[job.id] = count + 1
        if count < RELEASES:
            if count == 0:
                self._warn(f"Slurm could not start job {job.id} ({job.reason}). Releasing it to try again.")
            self._slurm.release(job)
            return True
        if not job.in_array:  # nothing would replace a detached run's driver
            return False
        if count == RELEASES:
            self._warn(f"Slurm still cannot start job {job.id}. Cancelling it: its tasks go into the next array.")
        self._slurm.cancel(job)
        return True
