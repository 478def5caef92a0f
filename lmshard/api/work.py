"""Do what some options ask for, in this process, which must be lmshard's own. The result is plain data.

Each job is imported when it is asked for, so that --help is quick.
"""

import time
from typing import TYPE_CHECKING, Any

from lmshard.observer import Observer
from lmshard.options.commands import ExportOptions, PackOptions, TokenizeOptions, VerifyOptions
from lmshard.storage import locate

if TYPE_CHECKING:
    from lmshard.jobs.run import Outcome

AnyOptions = TokenizeOptions | PackOptions | ExportOptions | VerifyOptions
Result = dict[str, Any]  # what --json prints


def perform(options: AnyOptions, observer: Observer) -> Result:
    if isinstance(options, TokenizeOptions):
        return _tokenize(options, observer)
    if isinstance(options, PackOptions):
        return _pack(options, observer)
    if isinstance(options, ExportOptions):
        from lmshard.jobs.export.job import export

        return {"path": options.out, "format": options.format, **export(options, observer)._asdict()}
    from lmshard.examine.verify import verify

    return verify(options, observer)


def carry_on(handover: str, observer: Observer) -> Result:
    """Take a detached run through its next stage."""
    began = time.monotonic()
    from lmshard.jobs import successor

    file = locate(handover)
    out = file.parent.parent.parent  # above the run's folder and the work folder
    return _result(successor.carry_on(file, observer), str(out), began)


def _tokenize(options: TokenizeOptions, observer: Observer) -> Result:
    began = time.monotonic()
    from lmshard.jobs.tokenize.estimate import estimate
    from lmshard.jobs.tokenize.job import plan_run, tokenize

    if options.dry_run:
        return estimate(plan_run(options, observer))
    return _result(tokenize(options, observer), options.out, began)


def _pack(options: PackOptions, observer: Observer) -> Result:
    began = time.monotonic()
    from lmshard.jobs.pack.job import compare_strategies, pack

    if options.dry_run:
        return {"strategies": compare_strategies(options, observer)}
    return _result(pack(options, observer), options.out, began)


def _result(outcome: "Outcome", out: str | None, began: float) -> Result:
    from lmshard.examine.overview import summarize
    from lmshard.jobs.tokenize.copy_share import copy_share

    result = {"path": out, "state": outcome.state, "seconds": round(time.monotonic() - began, 2)}
    if outcome.manifest is None:
        return result | {"slurm_jobs": outcome.slurm_jobs}
    summary = summarize(outcome.manifest)
    if outcome.is_append:
        result["added"] = summary["appends"][-1] if outcome.state == "finished" else None
        summary["copy_share"] = outcome.manifest.get("copy_share")  # an append reads no old shard, however small
    else:
        summary["copy_share"] = copy_share(locate(str(out)), outcome.manifest)
    return result | summary
