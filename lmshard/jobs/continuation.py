"""The continuation job, which takes a detached driver's place on Slurm.

It reads the stored plan, so it finds no input and resolves no tokenizer again.
"""

from typing import TypeVar

import msgspec

from lmshard.display import Observer
from lmshard.errors import LmshardError
from lmshard.format.recipe import PackRecipe, SelectRecipe
from lmshard.jobs.find.job import FindPlan, SearchOutcome, run_search
from lmshard.jobs.pack.job import PackPlan, build_packed
from lmshard.jobs.resume import Outcome, run_plan
from lmshard.jobs.select.job import build_selection
from lmshard.jobs.select.plan import SelectPlan
from lmshard.jobs.tokenize.job import build_dataset
from lmshard.jobs.tokenize.plan import TokenizePlan
from lmshard.options.commands import FIND_COMMAND
from lmshard.runner.stages import Handover
from lmshard.storage import Location
from lmshard.storage.location import waiting_out_outages

T = TypeVar("T")


@waiting_out_outages()
def carry_on(file: Location, observer: Observer) -> tuple[str | None, Outcome | SearchOutcome]:
    """OUT, and how far the run has got."""
    handover = _decode(file.read(), Handover)
    if handover.command == FIND_COMMAND:
        search = _decode(handover.plan, FindPlan)
        return search.options.out, run_search(search, None, observer, continuing=True)
    if handover.command == PackRecipe.command:
        packing = _decode(handover.plan, PackPlan)
        return packing.options.out, run_plan(packing, build_packed, observer, continuing=True)
    if handover.command == SelectRecipe.command:
        selection = _decode(handover.plan, SelectPlan)
        return selection.options.out, run_plan(selection, build_selection, observer, continuing=True)
    plan = _decode(handover.plan, TokenizePlan)
    return plan.options.out, run_plan(plan, build_dataset, observer, continuing=True)


def _decode(data: bytes | msgspec.Raw, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=shape)
    except msgspec.DecodeError:
        raise LmshardError(
            "Another version of lmshard began this detached run. Run its command again with that version, to resume."
        ) from None
