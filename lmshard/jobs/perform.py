"""Run the job that a command's options ask for, and give its result as plain data.

The command line and the Python functions both come here, in a process that is lmshard's own. A job is registered by the
type of its options, and is imported only when it runs, so that --help is quick.
"""

import os
import time
from functools import singledispatch
from typing import TYPE_CHECKING, Any

from lmshard.display import Observer
from lmshard.format.layout import MANIFEST
from lmshard.options.commands import (
    AnnotateOptions,
    ExportOptions,
    FindOptions,
    PackOptions,
    SelectOptions,
    TokenizeOptions,
    VerifyOptions,
)
from lmshard.options.declare import Options
from lmshard.storage import locate

if TYPE_CHECKING:
    from lmshard.jobs.find.job import SearchOutcome
    from lmshard.jobs.resume import Outcome

Result = dict[str, Any]  # what --json prints


@singledispatch
def perform(options: Options, observer: Observer) -> Result:
    raise NotImplementedError(f"No job is registered for {type(options).__name__}.")


def carry_on(handover: str, observer: Observer) -> Result:
    """Take a detached run through its next stage."""
    began = time.monotonic()
    from lmshard.jobs import continuation
    from lmshard.jobs.find.job import SearchOutcome

    out, outcome = continuation.carry_on(locate(handover), observer)
    if isinstance(outcome, SearchOutcome):
        return _search_result(outcome, began)
    return _result(outcome, out, began)


@perform.register
def _tokenize(options: TokenizeOptions, observer: Observer) -> Result:
    began = time.monotonic()
    if _will_encode_here(options):
        from lmshard.tokenizer.engine import preload

        preload(options.tokenizer, options.trust_remote_code)  # it loads while the rest is imported
    from lmshard.jobs.tokenize.job import plan_run, tokenize

    if options.dry_run:
        from lmshard.jobs.tokenize.estimate import estimate

        return estimate(plan_run(options, observer))
    return _result(tokenize(options, observer), options.out, began)


def _will_encode_here(options: TokenizeOptions) -> bool:
    """Most likely. A dry run times the loading, and an append may have another tokenizer than the options say."""
    if options.executor != "local" or options.engine != "auto" or options.dry_run or options.append:
        return False
    return options.overwrite or not os.path.exists(f"{options.out}/{MANIFEST}")


@perform.register
def _select(options: SelectOptions, observer: Observer) -> Result:
    began = time.monotonic()
    from lmshard.jobs.select.job import select

    return _result(select(options, observer), options.out, began)


@perform.register
def _annotate(options: AnnotateOptions, observer: Observer) -> Result:
    from lmshard.jobs.annotate import annotate

    return annotate(options, observer)


@perform.register
def _pack(options: PackOptions, observer: Observer) -> Result:
    began = time.monotonic()
    from lmshard.jobs.pack.job import compare_strategies, pack

    if options.dry_run:
        return {"strategies": compare_strategies(options, observer)}
    return _result(pack(options, observer), options.out, began)


@perform.register
def _find(options: FindOptions, observer: Observer) -> Result:
    began = time.monotonic()
    from lmshard.jobs.find.job import find

    return _search_result(find(options, observer), began)


@perform.register
def _export(options: ExportOptions, observer: Observer) -> Result:
    from lmshard.jobs.export import export

    return {"path": options.out, "format": options.format, **export(options, observer)._asdict()}


@perform.register
def _verify(options: VerifyOptions, observer: Observer) -> Result:
    from lmshard.jobs.verify import verify

    return verify(options, observer)


def _search_result(outcome: "SearchOutcome", began: float) -> Result:
    result: Result = {
        "path": str(outcome.files.hits) if outcome.files else None,
        "report": str(outcome.files.report) if outcome.files else None,
        "state": outcome.state,
        "seconds": round(time.monotonic() - began, 2),
    }
    return result | (outcome.findings or {"slurm_jobs": outcome.slurm_jobs})


def _result(outcome: "Outcome", out: str | None, began: float) -> Result:
    from lmshard.jobs.summary import summarize

    result = {"path": out, "state": outcome.state, "seconds": round(time.monotonic() - began, 2)}
    if outcome.manifest is None:
        return result | {"slurm_jobs": outcome.slurm_jobs}
    summary = summarize(outcome.manifest)
    if outcome.is_append:
        result["added"] = summary["appends"][-1] if outcome.state == "finished" else None
    return result | summary
