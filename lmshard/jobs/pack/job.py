"""The pack job: lay a dataset's documents into rows of one length, as a new dataset.

The documents are divided into groups, and a task plans each group's rows from the index alone. Then a task for each
shard copies the tokens of its rows. An append does the same for the shards that the source has gained.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, get_args

from msgspec.structs import replace

from lmshard.display import Observer
from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.columns import Types, is_fields_file, widened
from lmshard.format.manifest import (
    Accounting,
    Contents,
    InputEntry,
    Manifest,
    Packing,
    ShardEntry,
    add_packing,
    fingerprint,
    read_manifest,
    state_with_checksum,
)
from lmshard.format.recipe import PackRecipe
from lmshard.format.writing import check_index, check_shard
from lmshard.jobs.copying import ExcludedFile, check_shards, excluded_from, reading_fields, warn_of_no_match
from lmshard.jobs.dataset import Written, commit, commit_append
from lmshard.jobs.pack.tasks import (
    CountExcluded,
    Group,
    GroupInShard,
    PlanGroup,
    SplitReference,
    TrainedLoss,
    WriteRows,
    named_pad_id,
    source_as_planned,
    source_manifest,
)
from lmshard.jobs.resume import Conflict, Outcome, Request, open_base, refuse_conflicts, run_plan, stored_recipe
from lmshard.options.commands import PackOptions, Strategy
from lmshard.options.declare import flag_of
from lmshard.read.dataset import Dataset
from lmshard.read.exclude import Excluded
from lmshard.read.split import SPLITS
from lmshard.runner.stages import Assignment, Stages, require_executor
from lmshard.runner.workspace import PARTS, BadInput, SharedInput
from lmshard.storage import Location

_STORED_AS_GIVEN = ("seq_len", "strategy", "overlong", "shard_tokens", "seed", "align", "max_docs_per_row")
_GROUP_ROWS = 4 << 20  # long documents make a group smaller, so that its pieces fit in memory
_PLANNING_BYTES_A_DOCUMENT = 64
_FEW_GROUPS = 2  # are planned by the driver, sooner than a worker would start
_SPLITS = ("val", "train")  # in the order of their shards
_MOST_LOST = 0.01  # of the trained tokens, unless --overlong is given

Groups = dict[str, list[Group]]  # by split


class _Portion(NamedTuple):
    """What one run packs of a source: all of it, or for an append the shards that are new."""

    path: str
    before: list[ShardEntry]  # which are packed already
    shards: list[ShardEntry]

    @classmethod
    def of(cls, dataset: Dataset, source: Manifest, packed: Manifest | None) -> "_Portion":
        done = 0
        if packed:
            as_packed = state_with_checksum(source, packed["options"]["dataset"])
            assert as_packed, "the plan has checked this"
            done = len(as_packed["shards"])
        return cls(dataset.location.pinned, source["shards"][:done], source["shards"][done:])

    @property
    def splits(self) -> list[str]:
        return [split for split in SPLITS if _in_split(self.shards, split)]


@dataclass(frozen=True)
class PackPlan:
    options: PackOptions
    recipe: PackRecipe
    inputs: list[InputEntry]
    excluded: bytes | None
    base: str | None = None  # the checksum of the manifest that is added to; `inputs` are then the new ones alone

    @property
    def request(self) -> Request:
        return Request(self.recipe, self.inputs, append=self.options.append, base=self.base)


def pack(options: PackOptions, observer: Observer) -> Outcome:
    require_executor(options)
    dataset, manifest = _open(options)
    if str(options.target.resolved()) == str(dataset.location.resolved()):
        raise LmshardError("pack does not write over the dataset that it reads. Choose another -o.")
    excluded = excluded_from(dataset, options.exclude, observer)
    # A detached run goes on in another working folder, and has the exclusions in its plan.
    options = dataclasses.replace(options, dataset=dataset.location.pinned, out=str(options.target), exclude=None)
    excluded_bytes = excluded.to_bytes() if excluded else None
    if packed := open_base(options, PackRecipe.command):
        old = packed.require_manifest("appending")
        new_inputs = manifest["inputs"][len(old["inputs"]) :]
        recipe = _inherited_recipe(options, packed, dataset)
        recipe = _with_exclusions(recipe, excluded, packed, bool(new_inputs), observer)
        _refuse_losses(recipe, dataset, old, excluded)
        return run_plan(PackPlan(options, recipe, new_inputs, excluded_bytes, old["checksum"]), build_packed, observer)
    if not options.overwrite:
        manifest = _as_it_was_packed(options.target, dataset, observer)
    recipe = _recipe(options, manifest, options.strategy, _pad_id(options, dataset, manifest))
    recipe = dataclasses.replace(recipe, exclude=excluded.digest if excluded else None)
    is_finished = (options.target / layout.MANIFEST).exists()
    if options.overwrite or not is_finished:
        _refuse_losses(recipe, dataset, None, excluded)
    if options.overwrite and options.executor == "local" and is_finished:
        _copied_files(dataset, manifest)  # if the source is damaged, OUT may be the only sound copy of it
        for shard in manifest["shards"]:
            check_shard(dataset.location, shard)
    return run_plan(PackPlan(options, recipe, manifest["inputs"], excluded_bytes), build_packed, observer)


def compare_strategies(options: PackOptions, observer: Observer) -> list[Packing]:
    """What each strategy would give, without reading a token. An append has one strategy, and only new documents."""
    dataset, manifest = _open(options)
    if packed := open_base(options, PackRecipe.command):
        recipes = [_inherited_recipe(options, packed, dataset)]
    else:
        strategies = [each for each in get_args(Strategy) if each != "concat" or not options.shapes_rows]
        recipes = [_recipe(options, manifest, strategy, dataset.pad_id) for strategy in strategies]
    portion = _Portion.of(dataset, manifest, packed.manifest if packed else None)
    check_index(dataset.location, {**manifest, "shards": portion.shards})
    excluded = excluded_from(dataset, options.exclude, observer)
    reports = [_report(recipe, portion, _preview_groups(recipe, portion, excluded)) for recipe in recipes]
    _warn_if_none_excluded(excluded, reports[0], dataset, packed.manifest if packed else None, observer)
    return reports


def build_packed(plan: PackPlan, stages: Stages) -> Manifest:
    """Check the source, plan the rows, write them and commit."""
    recipe = plan.recipe
    dataset, _ = _open(plan.options)
    source = source_as_planned(dataset, recipe.dataset)
    old = read_manifest(plan.options.target) if plan.base else None
    portion = _Portion.of(dataset, source, old)
    files = {} if old else _copied_files(dataset, source)
    check_shards(dataset.location, portion.shards, stages)
    excluded = Excluded.from_bytes(plan.excluded) if plan.excluded else None
    groups = _plan_groups(recipe, portion, excluded, stages)
    packing = _report(recipe, portion, groups)
    _warn_if_none_excluded(excluded, packing, dataset, old, stages.observer)
    if packing.get("excluded_tokens") == packing["input_tokens"] and not old:
        raise BadInput(f"--exclude leaves nothing of {dataset.location}. Check the list.")
    if not packing["rows"] and not old:
        raise BadInput(f"At --seq-len {recipe.seq_len} every document is dropped. Raise it, or pass --overlong split.")
    for split in portion.splits:
        if _rows(groups[split], recipe.seq_len):
            continue
        if old:
            stages.observer.warn("Every new document was dropped, so no row is added.")
        else:
            stages.observer.warn(f"Every document of the {split} split was dropped, so the packed dataset has none.")
    folder = str(stages.workspace.folder)
    types = stages.workspace.settle("fields", source.get("fields", {}))  # an append to the source may widen them
    writing = [task for split in groups for task in _writing(recipe, dataset, split, groups[split], folder, types)]
    with reading_fields(dataset.location, recipe.dataset, "packed") if types else nullcontext():
        shards = list(stages.run("write", writing, Written))

    contents: Contents = {
        "kind": source["kind"],
        "dtype": source["dtype"],
        "options": recipe.stored(),
        "tokenizer": source["tokenizer"],
        "engine": source["engine"],
        "accounting": _without_empty(source["accounting"], groups),
        "packing": packing,
        "choice": None,
        "inputs": source["inputs"],
    }
    if "unchecked_input" in source:
        contents["unchecked_input"] = source["unchecked_input"]
    if "validation_of" in source:  # a selection
        contents["validation_of"] = source["validation_of"]
    if all_types := widened(old.get("fields", {}) if old else {}, types):
        contents["fields"] = all_types
    if old:
        assert old["packing"]
        # Release 0.1.0 did not store these, but the lists of shards give them.
        old["packing"]["input_trained_tokens"] = _trained_tokens(portion.before)
        old["packing"]["packed_trained_tokens"] = _trained_tokens(old["shards"])
        contents["packing"] = add_packing(old["packing"], packing)
        return commit_append(plan.options.target, stages.workspace, old, contents, shards)
    return commit(plan.options.target, stages.workspace, contents, shards, files)


def _refuse_losses(recipe: PackRecipe, dataset: Dataset, old: Manifest | None, excluded: Excluded | None) -> None:
    """Call before OUT is touched, so that a stop leaves it as it was. An append counts only its own documents."""
    source = source_manifest(dataset)
    if recipe.overlong_given or recipe.overlong != "truncate" or not layout.has_masks(source["kind"]):
        return  # nothing is lost, or the user chose to lose it
    portion = _Portion.of(dataset, source, old)
    check_index(dataset.location, {**source, "shards": portion.shards})
    loss = _trained_loss(recipe, portion, excluded)
    wanted = _trained_tokens(portion.shards) - loss.excluded
    if loss.lost <= _MOST_LOST * wanted:
        return
    fitting = loss.longest + -loss.longest % recipe.align
    if old:
        remedy = (
            f"Pack all of it again with its first command's flags, --overwrite and --seq-len {fitting}, which fits "
            "the longest new document. Or accept the loss with --overlong truncate"
        )
    else:
        remedy = (
            f"Pass --seq-len {fitting}, which fits the longest document. Or say what to do with the long ones: "
            "--overlong truncate, drop or split"
        )
    raise LmshardError(
        f"At --seq-len {recipe.seq_len}, {loss.lost:,} of the {wanted:,} {'new ' if old else ''}trained tokens "
        f"({loss.lost / wanted:.1%}) would be cut or dropped, which is over {_MOST_LOST:.0%}. Nothing was written. "
        f"{remedy}."
    )


def _warn_if_none_excluded(
    excluded: Excluded | None, packing: Packing, dataset: Dataset, old: Manifest | None, observer: Observer
) -> None:
    if excluded is None or packing.get("excluded_documents"):
        return
    if old is None or excluded.names_any_beyond(len(old["inputs"])):  # a standing list may name only what is packed
        warn_of_no_match(excluded, dataset, observer, appending=old is not None)


def _without_empty(accounting: Accounting, groups: Groups) -> Accounting:
    """Megatron's files may list documents that have no tokens."""
    empty = sum(group.losses.get("empty_documents", 0) for of_split in groups.values() for group in of_split)
    if not empty:
        return accounting
    return {**accounting, "documents": accounting["documents"] - empty, "skipped": {"no_tokens": empty}}


def _copied_files(dataset: Dataset, manifest: Manifest) -> dict[str, bytes]:
    """Each is checked as it is read."""
    names = (name for name in manifest["files"] if not layout.is_bad_records_file(name) and not is_fields_file(name))
    return {name: dataset.read_file(name) for name in names}


def _open(options: PackOptions) -> tuple[Dataset, Manifest]:
    dataset = Dataset(options.dataset)
    manifest = source_manifest(dataset)
    if manifest["packing"]:
        raise LmshardError(f"{dataset.location} is packed already. Pack the dataset that `lmshard tokenize` wrote.")
    return dataset, manifest


def _pad_id(options: PackOptions, dataset: Dataset, manifest: Manifest) -> int:
    if options.pad_token is not None:
        return named_pad_id(options.pad_token, dataset)
    pad_id = manifest["tokenizer"]["pad_id"]
    if pad_id is None:
        raise LmshardError("This tokenizer has no pad, EOS or BOS token. Name one of its tokens with --pad-token.")
    return pad_id


def _recipe(options: PackOptions, source: Manifest, strategy: Strategy, pad_id: int) -> PackRecipe:
    if options.seq_len is None:
        raise LmshardError("There is no packed dataset to append to yet, and so no length to take. Pass --seq-len.")
    if strategy == "concat":
        overlong = "split"
    else:  # the second piece of a conversation would be an answer without its question
        overlong = options.overlong or ("truncate" if layout.has_masks(source["kind"]) else "split")
    return PackRecipe(
        dataset=source["checksum"],
        pad_token=pad_id,
        seq_len=options.seq_len,
        strategy=strategy,
        overlong=overlong,
        shard_tokens=options.shard_tokens,
        seed=options.seed,
        group_documents=options.group_documents,
        tokenize=source["options"].get("tokenize", source["options"]),
        tokenized_alike=source["options"].get("tokenized_alike", True),
        overlong_given=options.overlong is not None,
        align=options.align,
        max_docs_per_row=options.max_docs_per_row,
    )


def _trained_tokens(shards: list[ShardEntry]) -> int:
    return sum(shard["trained"] for shard in shards)


def _in_split(shards: list[ShardEntry], split: str) -> list[ShardEntry]:
    return [shard for shard in shards if (shard["number"] == 0) == (split == "val")]


# What `pack --append` decides before it runs: that the source is the right one, and the recipe.


def _inherited_recipe(options: PackOptions, packed: Dataset, dataset: Dataset) -> PackRecipe:
    """The recipe of `packed`, for the source as it is now."""
    source = source_manifest(dataset)
    recipe = stored_recipe(PackRecipe, packed)
    if state_with_checksum(source, recipe.dataset) is None:
        raise LmshardError(
            f"{dataset.location} is not the dataset that {packed.location} was packed from, nor that dataset with "
            "more appended. Name that one, or choose another -o."
        )
    conflicts = [
        Conflict.of(flag_of(name), getattr(recipe, name), getattr(options, name))
        for name in _STORED_AS_GIVEN
        if name in options.given and getattr(options, name) != getattr(recipe, name)
    ]
    if options.pad_token is not None and named_pad_id(options.pad_token, dataset) != recipe.pad_token:
        conflicts.append(Conflict("--pad-token", f"the id {recipe.pad_token}", repr(options.pad_token)))
    refuse_conflicts(packed.location, conflicts)
    overlong_given = recipe.overlong_given or options.overlong is not None
    return dataclasses.replace(recipe, dataset=source["checksum"], overlong_given=overlong_given)


def _with_exclusions(
    recipe: PackRecipe, excluded: Excluded | None, packed: Dataset, grows: bool, observer: Observer
) -> PackRecipe:
    """A list applies to the new documents alone, since old rows keep their bytes."""
    if excluded is None:
        if grows and recipe.exclude:
            observer.warn(
                f"{packed.location} was packed with --exclude, and does not keep that list, so this append takes every "
                "new document. If some should stay out, give a list to the loader now, and to each later append."
            )
        return recipe
    of_old = excluded.of_first(len(packed.sources))
    if (of_old.digest if of_old else None) == recipe.exclude:
        return dataclasses.replace(recipe, exclude=excluded.digest)
    if of_old:
        observer.warn(
            f"--exclude names documents of inputs that {packed.location} was packed from before. An append leaves "
            "those rows as they are. To be sure that none of them is trained on, give the list to the loader too."
        )
    return dataclasses.replace(recipe, exclude=fingerprint([recipe.exclude, excluded.digest]))


def _as_it_was_packed(out: Location, dataset: Dataset, observer: Observer) -> Manifest:
    """For a run without --append, which would otherwise hear only that the dataset differs."""
    source = source_manifest(dataset)
    if not (out / layout.MANIFEST).exists():
        return source
    before = state_with_checksum(source, read_manifest(out)["options"].get("dataset", ""))
    if before is None or before is source:
        return source
    if len(before["inputs"]) < len(source["inputs"]):
        raise LmshardError(
            f"{dataset.location} has grown since {out} was packed from it. Pass --append to add rows for the new "
            "documents, or --overwrite to pack all of it again."
        )
    observer.warn(
        f"{dataset.location} was annotated after {out} was packed. To have the fields there, annotate it too."
    )
    return before


# The plan stage of packing: divide the documents into groups, and have each group's rows planned.


def _plan_groups(recipe: PackRecipe, portion: _Portion, excluded: Excluded | None, stages: Stages) -> Groups:
    folder = stages.workspace.folder
    tasks = _planning(recipe, portion, str(folder))
    # A run that found nothing to pack may be followed by one with other options, which must not reuse its tasks.
    key = fingerprint(dataclasses.replace(recipe, tokenize=None, overlong_given=False).stored())

    def assignments(of_stage: Iterable[PlanGroup | CountExcluded]) -> list[Assignment]:
        weights = [(work.last - work.first) * _PLANNING_BYTES_A_DOCUMENT for work in tasks]
        return [
            Assignment(task, weight, f"{key}-{number}", here=len(tasks) <= _FEW_GROUPS)
            for number, (task, weight) in enumerate(zip(of_stage, weights))
        ]

    if excluded:
        file = ExcludedFile.write(folder, excluded)
        tasks = [replace(work, excluded=file) for work in tasks]
        if recipe.strategy == "concat":
            tasks = _after_exclusions(tasks, list(stages.run("count", assignments(map(CountExcluded, tasks)), int)))
    return _by_split(tasks, list(stages.run("plan", assignments(tasks), Group)))


def _preview_groups(recipe: PackRecipe, portion: _Portion, excluded: Excluded | None) -> Groups:
    """The result of `_plan_groups`, with nothing written."""
    tasks = _planning(recipe, portion, folder="")
    if excluded and recipe.strategy == "concat":
        tasks = _after_exclusions(tasks, [work.excluded_tokens(excluded) for work in tasks])
    return _by_split(tasks, [work.preview(excluded) for work in tasks])


def _trained_loss(recipe: PackRecipe, portion: _Portion, excluded: Excluded | None) -> TrainedLoss:
    losses = [work.trained_loss(excluded) for work in _planning(recipe, portion, folder="")]
    return TrainedLoss(
        lost=sum(loss.lost for loss in losses),
        excluded=sum(loss.excluded for loss in losses),
        longest=max((loss.longest for loss in losses), default=0),
    )


def _planning(recipe: PackRecipe, portion: _Portion, folder: str) -> list[PlanGroup]:
    tasks = []
    for split in _SPLITS:
        before, shards = _in_split(portion.before, split), _in_split(portion.shards, split)
        if not shards:
            continue
        documents = sum(shard["documents"] for shard in shards)
        by_documents = -(-documents // recipe.group_documents)
        by_rows = -(-sum(shard["tokens"] for shard in shards) // (recipe.seq_len * _GROUP_ROWS))
        count = min(documents, max(by_documents, by_rows))
        first_document = sum(shard["documents"] for shard in before)
        first_token = sum(shard["tokens"] for shard in before)
        edges = [first_document + documents * number // count for number in range(count + 1)]
        source = SplitReference(portion.path, recipe.dataset, split)
        tasks += [PlanGroup(source, first, last, recipe, folder, first_token) for first, last in pairwise(edges)]
    return tasks


def _after_exclusions(tasks: list[PlanGroup], excluded_tokens: list[int]) -> list[PlanGroup]:
    """`concat` goes on in the row where the group before ended, which depends on all that was left out until then."""
    so_far = dict.fromkeys(_SPLITS, 0)
    moved = []
    for work, tokens in zip(tasks, excluded_tokens):
        moved.append(replace(work, origin=work.origin + so_far[work.source.split]))
        so_far[work.source.split] += tokens
    return moved


def _by_split(tasks: list[PlanGroup], planned: list[Group]) -> Groups:
    groups: Groups = {split: [] for split in _SPLITS}
    for work, group in zip(tasks, planned):
        groups[work.source.split].append(group)
    return groups


# The write stage, and the counts for the manifest.


def _rows(groups: list[Group], seq_len: int) -> int:
    return -(-sum(group.size for group in groups) // seq_len)


def _writing(
    recipe: PackRecipe, dataset: Dataset, split: str, groups: list[Group], folder: str, types: Types
) -> list[Assignment]:
    """A task for each shard of a split. Each group's plan is freed by the last task to need it."""
    seq_len = recipe.seq_len
    rows = _rows(groups, seq_len)
    if split == "val":  # which is shard 0, whatever its size
        first_task, shard_rows = 0, max(1, rows)
    else:
        first_task, shard_rows = 1, max(1, recipe.shard_tokens // seq_len)
    shard_size = shard_rows * seq_len
    shards = range(-(-rows // shard_rows))
    needed: list[list[GroupInShard]] = [[] for _ in shards]
    frees: list[list[SharedInput]] = [[] for _ in shards]
    position = 0
    for group in groups:
        if not group.pieces:
            continue
        first = position // shard_size
        last = (position + group.size - 1) // shard_size
        for shard in range(first, last + 1):
            needed[shard].append(GroupInShard(group.name, group.pieces, position - shard * shard_size))
            frees[shard].append(SharedInput(f"{PARTS}/{group.name}", first_task + first, first_task + last))
        position += group.size

    source = SplitReference(dataset.location.pinned, recipe.dataset, split)
    dtype = source_manifest(dataset)["dtype"]
    assignments = []
    for shard in shards:
        its_rows = min(shard_rows, rows - shard * shard_rows)
        work = WriteRows(
            source, folder, first_task + shard, needed[shard], its_rows, seq_len, recipe.pad_token, dtype, types
        )
        assignments.append(Assignment(work, its_rows * seq_len * dataset.dtype.itemsize, str(work.task), frees[shard]))
    return assignments


def _report(recipe: PackRecipe, portion: _Portion, groups: Groups) -> Packing:
    rows = sum(_rows(of_split, recipe.seq_len) for of_split in groups.values())
    every_group = [group for of_split in groups.values() for group in of_split]
    packed = sum(group.packed_tokens for group in every_group)
    losses: Counter[str] = Counter()
    for group in every_group:
        losses.update(group.losses)
    packing: Packing = {
        "strategy": recipe.strategy,
        "seq_len": recipe.seq_len,
        "pad_id": recipe.pad_token,
        "rows": rows,
        "fill": packed / max(1, rows * recipe.seq_len),
        "input_tokens": sum(shard["tokens"] for shard in portion.shards),
        "packed_tokens": packed,
        "padded_tokens": rows * recipe.seq_len - packed,
        "cut_tokens": losses["cut_tokens"],
        "dropped_tokens": losses["dropped_tokens"] + losses["excluded_tokens"],
        "split_documents": losses["split_documents"],
        "truncated_documents": losses["truncated_documents"],
        "dropped_documents": losses["dropped_documents"] + losses["excluded_documents"],
        "untrainable_documents": losses["untrainable_documents"],
        "input_trained_tokens": _trained_tokens(portion.shards),
        "packed_trained_tokens": _trained_tokens(portion.shards) - losses["trained_tokens"],
    }
    if recipe.align > 1:
        packing["align"], packing["alignment_tokens"] = recipe.align, losses["alignment_tokens"]
    if recipe.max_docs_per_row:
        packing["max_docs_per_row"] = recipe.max_docs_per_row
    if losses["excluded_documents"]:
        packing["excluded_documents"] = losses["excluded_documents"]
        packing["excluded_tokens"] = losses["excluded_tokens"]
    return packing
