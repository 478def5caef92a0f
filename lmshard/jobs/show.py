"""What `show` prints: a document, or the batch that one rank saw at one step, traced to its source files and rows.

The steps come from the loader's own code, started at the step that is asked for, so nothing is replayed.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from lmshard.errors import LmshardError, counted
from lmshard.format.layout import Array
from lmshard.jobs.find.documents import first_entry_from
from lmshard.jobs.plans import open_run, read_state_file
from lmshard.options.commands import ShowOptions
from lmshard.read.batch import Batch, Batcher, Picks
from lmshard.read.dataset import Dataset
from lmshard.read.exclude import content_ids, match_exclusions, read_exclusions
from lmshard.read.loader import Shape, rank_steps
from lmshard.read.options import Data, SampleOptions
from lmshard.read.plan import Plan
from lmshard.read.plan_sequence import PlanSequence, decided_by_plan, open_sequence
from lmshard.read.ranks import resolve_rank
from lmshard.read.samples import Samples
from lmshard.read.sequence import Position, SampleSequence, advance
from lmshard.read.split import Split
from lmshard.read.state import PLAN_STATE_VERSION, LoadedState, read_state, resume, state_version

_FIRST_DOCUMENTS, _FIRST_TOKENS = 3, 200
_OTHER_EXCLUSIONS = "The run had another exclusion list. To see what it saw, pass that list with --exclude."


def read_first_documents(options: ShowOptions, warn: Callable[[str], None]) -> dict[str, Any]:
    """The start of each."""
    dataset, split = _dataset_and_split(options)
    count = len(dataset.documents(split))
    first = [read_document(options, number, warn, _FIRST_TOKENS) for number in range(min(count, _FIRST_DOCUMENTS))]
    return {"split": split, "count": count, "documents": first}


def read_document(
    options: ShowOptions, number: int, warn: Callable[[str], None], most: int | None = None
) -> dict[str, Any]:
    """With its first `most` tokens."""
    dataset, split = _dataset_and_split(options)
    documents = dataset.documents(split)
    if not -len(documents) <= number < len(documents):
        count = counted(len(documents), "piece" if dataset.packing else "document")
        raise LmshardError(
            f"The {split} split has {count}, and no number {number}. Give --doc 0 to {len(documents) - 1}."
        )
    document = documents[number]
    number %= len(documents)
    (excluded,) = match_exclusions(read_exclusions(options.exclude or []), [dataset], warn)
    entries = dataset.split(split).entries(number, number + 1)
    is_excluded = excluded is not None and excluded.holds(entries)[0]
    return {
        "split": split,
        "document": number,
        **({"packed": True} if dataset.packing else {}),
        **({"excluded": True} if is_excluded else {}),
        "source": document.source,
        "row": document.row,
        "content_id": str(content_ids(dataset)(int(entries["file"][0]))),
        "offset": document.offset,
        "fields": _fields_at(dataset, dataset.split(split), int(entries["start"][0])),
        "length": len(document.tokens),
        "trained": int(document.loss_mask.sum()),
        "tokens": document.tokens[:most].tolist(),
        "loss_mask": document.loss_mask[:most].astype(int).tolist(),
        **_decoded(dataset, document.tokens[:most], document.loss_mask[:most]),
    }


def read_steps(options: ShowOptions, warn: Callable[[str], None]) -> dict[str, Any]:
    rank, world_size = resolve_rank(options.rank, options.world_size)
    if options.plan and options.split != "val":
        return {"rank": rank, "world_size": world_size} | _planned_steps(options.plan, options, warn)
    if options.state:
        stored = read_state_file(options.state)
        if state_version(stored) == PLAN_STATE_VERSION:
            raise LmshardError(
                f"{options.state} is the state of a plan's run. Name that plan, and no dataset: "
                f"lmshard show PLAN.yaml --state {options.state}"
            )
        loaded = read_state(stored)
        state = loaded.saved
        as_saved = replace(options, seq_len=state.seq_len, seed=state.seed, shuffle=state.shuffle)
        opened = _open_sequence(as_saved, _sources_of(loaded, options.state, options.datasets), state.split)
        sequence, position, _ = resume(opened, loaded, strict=True)
        if [slot.exclusions for slot in sequence.slots] != [slot.exclusions for slot in loaded.slots]:
            warn(_OTHER_EXCLUSIONS)
    else:
        sequence = _open_sequence(options, Plan(options.plan) if options.plan else options.datasets[0], _split(options))
        position = Position.start(sequence.weights)
    for warning in sequence.warnings:
        warn(warning)
    shape = Shape(options.batch_size, sequence.row_length(options.seq_len))
    first = options.step or 0
    cursor = advance(position.cursor, first * world_size * shape.batch_size, shape.length, sequence.seq_len)
    steps = rank_steps(sequence, position._replace(cursor=cursor), rank, world_size, shape, balance=options.balance)
    shown = _shown(sequence, steps, first, options.steps)
    if not shown:
        raise LmshardError(f"The run ends before step {first}. Check --step, --epochs and --max-samples.")
    found = {"rank": rank, "world_size": world_size, "seq_len": shape.length, "steps": shown}
    if options.state:
        found["assumes"] = _assumed(sequence, position, world_size, shape)
    return found


def _planned_steps(path: str, options: ShowOptions, warn: Callable[[str], None]) -> dict[str, Any]:
    """Numbered as the run numbers them. A state gives the step, unless --step does."""
    if options.batch_size != 1:
        raise decided_by_plan("--batch-size", "Leave it out")
    run = open_run(path, options.state, warn)
    today = _open_sequence(options, run.today, "train")
    assert isinstance(today, PlanSequence)
    sequence, plan = today.under(run.plan), run.plan
    for warning in sequence.warnings + ([_OTHER_EXCLUSIONS] if today.other_exclusions(run.exclusions) else []):
        warn(warning)
    first = (run.step or 0) if options.step is None else options.step
    if first >= plan.steps:
        raise LmshardError(f"The plan's last step is {plan.steps - 1}, so it has no step {first}. Check --step.")
    plan.require_divisible(options.world_size, first, first + options.steps)
    stage, position = plan.stage_at(first), sequence.before_step(first)
    shape = Shape(stage.global_batch_size // options.world_size, stage.seq_len)
    steps = rank_steps(sequence, position, options.rank, options.world_size, shape, balance=options.balance)
    shown = _shown(sequence, steps, first, options.steps)
    for each in shown:
        stage = plan.stage_at(each["step"])
        each |= {"stage": stage.name, "seq_len": stage.seq_len}
    return {"seq_len": shown[0]["seq_len"], "steps": shown}


def _shown(
    sequence: SampleSequence, steps: Iterator[tuple[Picks, Position]], first: int, count: int
) -> list[dict[str, Any]]:
    batcher = Batcher(sequence.sources, ("input_ids", "targets"))
    return [
        {"step": step, "rows": list(_rows(sequence, picks, batcher(picks)[0]))}
        for step, (picks, _) in enumerate(itertools.islice(steps, count), first)
    ]


def _dataset_and_split(options: ShowOptions) -> tuple[Dataset, str]:
    dataset, split = Dataset(options.datasets[0]), _split(options)
    if split not in dataset.splits:
        raise LmshardError(f"{dataset.location} has no {split} split. Leave --split out.")
    return dataset, split


def _split(options: ShowOptions) -> str:
    return options.split or Dataset(options.datasets[0]).splits[0]


def _open_sequence(options: ShowOptions, data: Data, split: str) -> SampleSequence:
    loader_options = SampleOptions(
        data,
        options.seq_len,
        seed=options.seed,
        split=split,
        epochs=options.epochs,
        shuffle=options.shuffle,
        max_samples=options.max_samples,
        isolate_documents=options.isolate_documents,
        max_samples_per_source=options.max_samples_per_source,
        exclude=None if options.exclude is None else read_exclusions(options.exclude),
    )
    return open_sequence(loader_options)


def _assumed(sequence: SampleSequence, position: Position, world_size: int, shape: Shape) -> str:
    """A state says where a run stood, and nothing of what its trainer did next."""
    kept = f"steps of {world_size} x {shape.batch_size} rows of {shape.length:,} tokens"
    if len(sequence.sources) > 1:
        weights = (position.mixture.weights[sequence.slot_of(source)] for source in range(len(sequence.names)))
        kept += f", and the weights {', '.join(f'{name} {weight:g}' for name, weight in zip(sequence.names, weights))}"
    return (
        f"This assumes that after the state was saved the run kept {kept}, with no seek or change of data. For steps "
        "after a change, pass a state from after it."
    )


def _sources_of(loaded: LoadedState, state_path: str, paths: Sequence[str]) -> dict[str, float]:
    """The paths and weights of a state's sources. One of `paths` replaces the saved path that had its fingerprint."""
    known = {slot.fingerprint for slot in loaded.slots}
    named: dict[str, str] = {}
    for dataset in map(Dataset, paths):
        if known.isdisjoint(dataset.fingerprints):
            raise LmshardError(
                f"{state_path} was not saved on {dataset.location}. Name the dataset that it was saved on."
            )
        named |= dict.fromkeys(dataset.fingerprints, str(dataset.location))
    if not named and not loaded.saved.paths:
        raise LmshardError("Name the dataset that the state was saved on.")
    weights = {}
    for slot, weight in zip(loaded.slots, loaded.saved.initial_weights):
        if slot.has_left:
            continue
        if slot.fingerprint not in named and slot.fingerprint not in Dataset(slot.path).fingerprints:
            raise LmshardError(
                f"{slot.path} is no longer the dataset that {state_path} was saved on. Name a copy of that."
            )
        weights[named.get(slot.fingerprint, slot.path)] = weight
    return weights


def _rows(sequence: SampleSequence, picks: Picks, batch: Batch) -> Iterator[dict[str, Any]]:
    picked = zip(picks.sources.tolist(), picks.samples.tolist(), picks.offsets.tolist())
    for at, (source, sample, offset) in enumerate(picked):
        row = {"sample_id": sample, **{field: values[at].tolist() for field, values in batch.items()}}
        if sample >= 0:
            samples = sequence.sources[source]
            pieces = list(_pieces(samples, sample, offset, batch["input_ids"][at]))
            row |= {"dataset": str(samples.dataset.location), "offset": offset, "pieces": pieces}
        yield row


def _pieces(samples: Samples, sample: int, offset: int, ids: Array) -> Iterator[dict[str, Any]]:
    dataset, split = samples.dataset, samples.split
    if not dataset.has_documents:
        return
    starts, stops = samples.extents(np.array([sample]), offset, len(ids))
    start, stop = int(starts[0]), int(stops[0])
    if start == stop:  # the row is all padding
        return
    pieces = split.pieces([start], stop - start)
    excluded = samples.excluded.holds(pieces.entries) if samples.excluded else np.zeros(len(pieces.entries), bool)
    content_id = content_ids(dataset)
    ranges = zip(pieces.starts.tolist(), pieces.ends.tolist())
    for entry, (piece_start, piece_end), is_excluded in zip(pieces.entries, ranges, excluded):
        if not 0 <= entry["file"] < len(dataset.sources):
            raise split.damaged_index(next(split.tokens.spans(start, stop))[0])
        first = max(0, piece_start)
        last = min(stop - start, piece_end)
        packed_offset = int(entry["offset"]) if dataset.packing else 0
        mask = np.ones(last - first, bool) if split.mask is None else split.mask[start + first : start + last]
        yield {
            "source": dataset.sources[entry["file"]],
            "row": int(entry["row"]),
            "content_id": str(content_id(int(entry["file"]))),
            "offset": packed_offset + first - piece_start,
            "start": first,
            "end": last,
            "fields": _fields_at(dataset, split, start + piece_start),
            **({"text": "", "excluded": True} if is_excluded else _decoded(dataset, ids[first:last], mask)),
        }


def _fields_at(dataset: Dataset, split: Split, token: int) -> dict[str, Any]:
    """Those stored for the document that begins at this token, as JSON has them: a date is text, and NaN is null."""
    if not (dataset.manifest and dataset.manifest.get("fields")):  # which spares loading pyarrow
        return {}
    values = dataset.fields.of_document(split, first_entry_from(split, token))
    return msgspec.json.decode(msgspec.json.encode(values), type=dict[str, Any])


def _decoded(dataset: Dataset, tokens: Array, mask: Array) -> dict[str, Any]:
    """The text and, if there are masks, its trained and untrained spans.

    Each span is cut where the decoded prefix before it ends, since a span decoded alone can lose its leading space.
    """
    if not dataset.has_tokenizer:
        return {"text": " ".join(map(str, tokens.tolist()))}
    text = dataset.decode(tokens)
    if dataset.split("train").mask is None:
        return {"text": text}
    starts = [0, *(np.flatnonzero(np.diff(mask)) + 1).tolist()]
    cuts = [len(dataset.decode(tokens[:start])) for start in starts] + [len(text)]
    runs = [{"text": text[a:b], "trained": bool(mask[start])} for start, a, b in zip(starts, cuts, cuts[1:])]
    return {"text": text, "runs": runs}
