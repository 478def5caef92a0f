"""`lmshard seen`, and its report."""

from collections.abc import Sequence

from lmshard.cli.flags import command
from lmshard.cli.reports import print_result
from lmshard.display import tell_warning
from lmshard.errors import counted, safe
from lmshard.jobs.perform import Result
from lmshard.options.commands import SeenOptions

_DOCUMENTS_SHOWN = 30
_NUMBERS_SHOWN = 12


@command(SeenOptions, "Say at which steps of a plan some documents were served.")
def seen(options: SeenOptions) -> None:
    """Say which steps of a plan served each document of a list, such as `find` writes. A step counts if any of its rows
    held any part of the document.

    \b
    Examples:
      lmshard seen run.yaml leaked.jsonl --step 120000
      lmshard seen run.yaml leaked.jsonl --state loader.json
    """
    from lmshard.jobs import seen as job

    print_result(job.seen(options.plan, options.list, options.step, options.state, tell_warning), _report, options.json)


def _report(result: Result) -> list[str]:
    listed = counted(result["listed"], "listed document")
    were = "was" if 1 in (result["served"], result["listed"]) else "were"
    lines = [f"{result['served']:,} of {listed} {were} served before step {result['step']:,}."]
    if records := result["records"]:
        noun = "record" if len(records) == 1 else "records"
        lines.append(f"The served documents overlap at least test {noun} {_numbers(records)}.")
    served = sorted((each for each in result["documents"] if each["steps"]), key=lambda each: each["steps"])
    for each in served[:_DOCUMENTS_SHOWN]:
        noun = "step" if len(each["steps"]) == 1 else "steps"
        lines.append(safe(f"  {each['source']}, row {each['row']}: {noun} {_numbers(each['steps'])}"))
    if len(served) > _DOCUMENTS_SHOWN:
        lines.append(f"  and {len(served) - _DOCUMENTS_SHOWN:,} more, which --json lists")
    return lines


def _numbers(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - _NUMBERS_SHOWN:,} more" if len(numbers) > _NUMBERS_SHOWN else ""
    return ", ".join(map(str, numbers[:_NUMBERS_SHOWN])) + more
