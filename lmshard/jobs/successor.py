"""The Slurm job that takes a detached driver's place. It finds no input and resolves no tokenizer again."""

from pathlib import Path

import msgspec

from lmshard.jobs.pack.job import PackPlan, run_pack_plan
from lmshard.jobs.tokenize.job import run_plan
from lmshard.jobs.tokenize.plan import Plan
from lmshard.runner.driver import Handover, Outcome
from lmshard.runner.observer import Observer


def carry_on(path: Path, observer: Observer) -> Outcome:
    handover = msgspec.json.decode(path.read_bytes(), type=Handover)
    if handover.command == "pack":
        return run_pack_plan(msgspec.json.decode(handover.plan, type=PackPlan), handover.run, observer, successor=True)
    return run_plan(msgspec.json.decode(handover.plan, type=Plan), handover.run, observer, successor=True)
