"""`lmshard status`, and its report of how a run stands."""

from lmshard.cli.find import is_search_result, search_report
from lmshard.cli.flags import command
from lmshard.cli.reports import print_result, summary_rows
from lmshard.display import duration, short, table
from lmshard.errors import counted
from lmshard.jobs.perform import Result
from lmshard.options.commands import StatusOptions

_JOBS_SHOWN = 10
_UNFINISHED_STATES = {
    "running": "is running.",
    "failed": "has failed.",
    "stopped": "is unfinished, and nothing is running. The same command resumes it, unless it read a pipe.",
}


@command(StatusOptions, "Say how a run stands.")
def status(options: StatusOptions) -> None:
    """Say what is done, running and failed, from any machine that sees OUT.

    \b
    Example:
      lmshard status out
    """
    from lmshard.jobs.status import read_status

    result = read_status(options.out)
    print_result(result, search_report if is_search_result(result) else _report, options.json)


def _report(result: Result) -> list[str]:
    if result["state"] == "done":
        return table(f"{result['path']} is done: the dataset is complete.", summary_rows(result))
    counts = (
        f"{result['done']:,} done, {result['running']:,} running, {result['waiting']:,} waiting, "
        f"{len(result['failed']):,} failed"
    )
    rows = [("stage", f"{result['activity']} (of {result['command']})"), ("tasks", f"{result['tasks']:,}: {counts}")]
    if result["seconds_left"] is not None:
        rate = short(result["tokens_per_second"])
        rows.append(("rate", f"{rate} tokens/s, {duration(result['seconds_left'])} left in this stage"))
    if result["slurm_jobs"]:
        where = f" on {result['slurm_cluster']}" if result["slurm_cluster"] else ""
        rows.append(("slurm", " ".join(result["slurm_jobs"][:_JOBS_SHOWN]) + where))
    for waiting in result["slurm_waiting"]:
        jobs = " ".join(waiting["jobs"][:_JOBS_SHOWN])
        rows.append(("waiting", f"{jobs}: {waiting['reason']}. {waiting['advice'] or ''}".rstrip()))
    if result["slurm_error"]:
        rows.append(("slurm", f"Its jobs are unknown, so the state is judged by files. {result['slurm_error']}"))
    for task in result["failed"]:
        rows.append(("failed", f"{task['task']}, {counted(task['attempts'], 'time')}; see {task['log']}"))
    if result["error"]:
        rows.append(("error", result["error"]))
    subject = result["path"]
    if result["append"]:
        subject = f"An append to {subject}"
        rows.append(("dataset", "whole and readable, as it was before this append"))
    return table(f"{subject} {_UNFINISHED_STATES[result['state']]}", rows)
