"""The pack job: plan the rows in groups of documents, write them in shards, commit."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.manifest import Contents, Manifest, Packing, fingerprint
from lmshard.jobs.commit import Written, commit
from lmshard.jobs.pack.placement import STRATEGIES
from lmshard.jobs.pack.tasks import Group, PlanGroup, Source, WriteRows
from lmshard.options.jobs import PackOptions, RunOptions
from lmshard.read.dataset import Dataset
from lmshard.runner.driver import Outcome, check_run, drive
from lmshard.runner.observer import Observer
from lmshard.runner.stages import Stages, Step
from lmshard.runner.workspace import PARTS, BadInput, Request

_GROUP_ROWS = 4 << 20  # long documents make a group smaller, so that its pieces fit in memory


class PackPlan(Struct, frozen=True):
    options: PackOptions  # with every default decided
    checksum: str
    pad_id: int


def pack(options: PackOptions, run: RunOptions, observer: Observer) -> Outcome:
    check_run(run)
    dataset, manifest = _open(options)
    out = Path(os.path.abspath(os.path.expanduser(options.out)))
    if out.resolve() == dataset.path.resolve():
        raise LmshardError("pack does not write over the dataset that it reads. Choose another -o.")
    if options.strategy == "concat" and options.overlong not in (None, "split"):
        raise LmshardError(
            "--strategy concat cuts the stream wherever a row ends, and loses nothing. Leave out --overlong."
        )
    pad_id = (
        manifest["tokenizer"]["pad_id"]
        if options.pad_token is None
        else dataset.tokenizer.token_to_id(options.pad_token)
    )
    if pad_id is None:
        cause = (
            f"{options.pad_token!r} is no token of this tokenizer"
            if options.pad_token
            else "This tokenizer has no pad, EOS or BOS token"
        )
        raise LmshardError(f"{cause}. Name one of its tokens with --pad-token.")
    options = replace(options, dataset=str(dataset.path), out=str(out), overlong=_overlong(options, manifest))
    return run_pack_plan(PackPlan(options, manifest["checksum"], pad_id), run, observer)


def run_pack_plan(plan: PackPlan, run: RunOptions, observer: Observer, successor: bool = False) -> Outcome:
    request = Request(_recipe(plan), _open(plan.options)[1]["inputs"])
    return drive(Path(plan.options.out), request, plan, _build, run, observer, successor)


def compare_strategies(options: PackOptions) -> list[Packing]:
    """What each strategy would give, from the index alone."""
    dataset, manifest = _open(options)
    reports = []
    for strategy in STRATEGIES:
        its_options = replace(options, dataset=str(dataset.path), strategy=strategy)
        plan = PackPlan(
            replace(its_options, overlong=_overlong(its_options, manifest)),
            manifest["checksum"],
            manifest["tokenizer"]["pad_id"] or 0,
        )
        groups = {split: [work.placed()[0] for work in _groups(plan, dataset, split, "")] for split in dataset.splits}
        reports.append(_report(plan, manifest, groups))
    return reports


def _open(options: PackOptions) -> tuple[Dataset, Manifest]:
    dataset = Dataset(options.dataset)
    manifest = dataset.require_manifest("packing")
    if manifest["packing"]:
        raise LmshardError(f"{dataset.path} is packed already. Pack the dataset that `lmshard tokenize` wrote.")
    return dataset, manifest


def _overlong(options: PackOptions, manifest: Manifest) -> str:
    if options.strategy == "concat":
        return "split"
    return options.overlong or ("truncate" if layout.has_masks(manifest["kind"]) else "split")


def _recipe(plan: PackPlan) -> dict[str, Any]:
    named = ("seq_len", "strategy", "overlong", "shard_tokens", "seed", "group_documents")
    return {"command": "pack", "dataset": plan.checksum, "pad_token": plan.pad_id} | {
        name: getattr(plan.options, name) for name in named
    }


def _groups(plan: PackPlan, dataset: Dataset, name: str, folder: str) -> Iterator[PlanGroup]:
    options, split = plan.options, dataset.split(name)
    documents, source = len(split.index), Source(options.dataset, plan.checksum, name)
    count = min(
        documents,
        max(-(-documents // options.group_documents), -(-len(split.tokens) // (options.seq_len * _GROUP_ROWS))),
    )
    for number in range(count):
        first, last = documents * number // count, documents * (number + 1) // count
        yield PlanGroup(
            source, first, last, options.seq_len, options.strategy, options.overlong or "", options.seed, folder
        )


def _build(plan: PackPlan, stages: Stages) -> Manifest:
    dataset, source = _open(plan.options)
    folder = str(stages.workspace.folder)
    works = [work for split in ("val", "train") for work in _groups(plan, dataset, split, folder)]
    recipe = fingerprint(_recipe(plan))  # a run that found nothing to pack may be followed by one with other options
    steps = [
        Step(work, (work.last - work.first) * 64, f"{recipe}-{number}", here=len(works) <= 2)
        for number, work in enumerate(works)
    ]
    groups: dict[str, list[Group]] = {"val": [], "train": []}
    for group, work in zip(stages.run("plan", steps, Group), works):
        groups[work.source.split].append(group)
    packing = _report(plan, source, groups)
    if not packing["rows"]:
        raise BadInput(
            f"At --seq-len {plan.options.seq_len} every document is dropped. Raise it, or pass --overlong split."
        )
    for split in dataset.splits:
        if not _rows(groups[split], plan.options.seq_len):
            stages.observer.warn(f"Every document of the {split} split was dropped, so the packed dataset has none.")
    shards = list(stages.run("write", _write_steps(plan, groups, folder, dataset.dtype.itemsize), Written))

    contents: Contents = {
        "kind": source["kind"],
        "dtype": source["dtype"],
        "options": _recipe(plan) | {"tokenize": source["options"]},
        "tokenizer": source["tokenizer"],
        "engine": source["engine"],
        "accounting": source["accounting"],
        "packing": packing,
        "choice": None,
        "inputs": source["inputs"],
    }
    files = {name: (dataset.path / name).read_bytes() for name in source["files"] if name != layout.BAD_RECORDS}
    return commit(stages.workspace, contents, shards, files)


def _rows(groups: list[Group], seq_len: int) -> int:
    return -(-sum(group.size for group in groups) // seq_len)


def _write_steps(plan: PackPlan, groups: dict[str, list[Group]], folder: str, token_bytes: int) -> list[Step]:
    """Validation is shard 0, whatever its size. Each plan is freed by the last task to need it."""
    seq_len, steps = plan.options.seq_len, []
    for split, first_key in (("val", 0), ("train", 1)):
        rows = _rows(groups[split], seq_len)
        each = max(1, rows if split == "val" else plan.options.shard_tokens // seq_len)
        needs: list[list[tuple[Group, int, int, int]]] = [[] for _ in range(-(-rows // each))]
        base, size = 0, each * seq_len
        for group in (group for group in groups[split] if group.pieces):
            first, last = base // size, (base + group.size - 1) // size
            for shard in range(first, last + 1):
                needs[shard].append((group, base - shard * size, first_key + first, first_key + last))
            base += group.size
        source = Source(plan.options.dataset, plan.checksum, split)
        for shard, mine in enumerate(needs):
            count, plans = min(each, rows - shard * each), [(group.name, group.pieces, at) for group, at, _, _ in mine]
            work = WriteRows(source, folder, first_key + shard, plans, count, seq_len, plan.pad_id)
            frees = [(f"{PARTS}/{group.name}", first, last) for group, _, first, last in mine]
            steps.append(Step(work, count * seq_len * token_bytes, str(work.key), frees))
    return steps


def _report(plan: PackPlan, source: Manifest, groups: dict[str, list[Group]]) -> Packing:
    seq_len, every = plan.options.seq_len, [group for some in groups.values() for group in some]
    rows, packed = sum(_rows(some, seq_len) for some in groups.values()), sum(group.packed_tokens for group in every)
    losses: Counter[str] = sum((Counter(group.losses) for group in every), Counter())
    return {
        "strategy": plan.options.strategy,
        "seq_len": seq_len,
        "pad_id": plan.pad_id,
        "rows": rows,
        "fill": packed / max(1, rows * seq_len),
        "input_tokens": source["accounting"]["tokens"],
        "packed_tokens": packed,
        "padded_tokens": rows * seq_len - packed,
        "cut_tokens": losses["cut_tokens"],
        "dropped_tokens": losses["dropped_tokens"],
        "split_documents": losses["split_documents"],
        "truncated_documents": losses["truncated_documents"],
        "dropped_documents": losses["dropped_documents"],
        "untrainable_documents": losses["untrainable_documents"],
    }
