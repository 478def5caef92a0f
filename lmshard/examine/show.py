"""A document, or the batch that one rank saw at one step, with every piece traced to its source."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format.layout import Array
from lmshard.read.dataset import Dataset
from lmshard.read.fields import Batcher
from lmshard.read.mixture import Mixture
from lmshard.read.ranks import resolve_rank
from lmshard.read.samples import Windows
from lmshard.read.sequence import Cursor, SampleSequence, advance
from lmshard.read.state import Position, check_state, load_state
from lmshard.read.steps import steps_from


class StepQuery(NamedTuple):
    step: int
    steps: int
    rank: int
    world_size: int
    batch_size: int
    seq_len: int | None
    seed: int
    split: str
    shuffle: bool | str
    epochs: int | None
    max_samples: int | None
    isolate_documents: bool | None
    state: str | None


def show_document(dataset: Dataset, split: str, number: int) -> dict[str, Any]:
    documents = dataset.documents(split)
    if not -len(documents) <= number < len(documents):
        remedy = f"Give --doc 0 to {len(documents) - 1}" if len(documents) else "Choose the other with --split"
        raise LmshardError(f"The {split} split has {len(documents):,} documents, and no number {number}. {remedy}.")
    document = documents[number]
    return {
        "split": split,
        "document": number % len(documents),
        "source": document.source,
        "row": document.row,
        "offset": document.offset,
        "tokens": document.tokens.tolist(),
        "loss_mask": document.loss_mask.astype(int).tolist(),
        **_decoded(dataset, document.tokens, document.loss_mask),
    }


def show_steps(paths: Sequence[str], query: StepQuery) -> dict[str, Any]:
    rank, world_size = resolve_rank(query.rank, query.world_size)
    sequence, position = _from_state(paths, query) if query.state else _from_start(paths, query)
    length = sequence.row_length(query.seq_len)
    cursor = advance(position.cursor, query.step * world_size * query.batch_size, length, sequence.seq_len)
    steps = steps_from(sequence, position._replace(cursor=cursor), rank, world_size, query.batch_size, length)
    batcher, shown = Batcher(sequence.sources, ("input_ids", "targets")), []
    for step, (picks, _) in enumerate(itertools.islice(steps, query.steps), query.step):
        batch, rows = batcher(picks), []
        for at, (source, sample, offset) in enumerate(zip(*(column.tolist() for column in picks[:3]))):
            row = {"sample_id": sample, **{field: values[at].tolist() for field, values in batch.items()}}
            if sample >= 0:
                windows = sequence.sources[source]
                pieces = list(_pieces(windows, sample, offset, length, batch["input_ids"][at]))
                row |= {"dataset": str(windows.dataset.path), "offset": offset, "pieces": pieces}
            rows.append(row)
        shown.append({"step": step, "rows": rows})
    if not shown:
        raise LmshardError(f"The run ends before step {query.step}. Check --step, --epochs and --max-samples.")
    return {"rank": rank, "world_size": world_size, "seq_len": length, "steps": shown}


def _from_start(paths: Sequence[str], query: StepQuery) -> tuple[SampleSequence, Position]:
    if len(paths) != 1:
        raise LmshardError("Name one dataset. For a mixture, pass a saved loader state with --state.")
    sequence = SampleSequence(
        paths[0],
        query.seq_len,
        query.seed,
        query.split,
        query.epochs,
        query.shuffle,
        query.max_samples,
        query.isolate_documents,
    )
    return sequence, Position(Cursor(), Mixture.fresh(sequence.weights))


def _from_state(paths: Sequence[str], query: StepQuery) -> tuple[SampleSequence, Position]:
    """A mixture's state knows where its sources were. A dataset that is named stands in for the one it equals."""
    try:
        state = json.loads(Path(query.state or "").read_bytes())
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "it is not JSON")
        raise LmshardError(
            f"Cannot read {query.state} ({cause}). Save it with json.dump(loader.state_dict(), file)."
        ) from None
    check_state(state)
    named = {dataset.fingerprint: str(dataset.path) for dataset in map(Dataset, paths)}
    if stranger := next((path for fingerprint, path in named.items() if fingerprint not in state["datasets"]), None):
        raise LmshardError(f"{query.state} was not saved on {stranger}. Name the dataset that it was saved on.")
    if not named and not state["paths"]:
        raise LmshardError("Name the dataset that the state was saved on.")
    places = [named.get(fingerprint) or state["paths"][at] for at, fingerprint in enumerate(state["datasets"])]
    data = dict(zip(places, state["initial_weights"]))
    sequence = SampleSequence(
        data,
        state["seq_len"],
        state["seed"],
        state["split"],
        query.epochs,
        state["shuffle"],
        query.max_samples,
        query.isolate_documents,
    )
    return sequence, load_state(sequence, state)


def _pieces(windows: Windows, sample: int, offset: int, length: int, ids: Array) -> Iterator[dict[str, Any]]:
    dataset, split = windows.dataset, windows.split
    if dataset.manifest is None:
        return
    start, stop = (int(edge[0]) for edge in windows.extents(np.array([sample]), offset, length))
    for base, entries in split.overlapping(start, stop):
        for entry in entries:
            first, last = max(start, base + int(entry["start"])), min(stop, base + int(entry["end"]))
            mask = np.ones(last - first, bool) if split.mask is None else split.mask[first:last]
            yield {
                "source": dataset.sources[entry["file"]],
                "row": int(entry["row"]),
                "offset": first - base - int(entry["start"]) + (int(entry["offset"]) if dataset.seq_len else 0),
                "start": first - start,
                "end": last - start,
                **_decoded(dataset, ids[first - start : last - start], mask),
            }


def _decoded(dataset: Dataset, tokens: Array, mask: Array) -> dict[str, Any]:
    """The text and, if there are masks, its runs. Decoding prefixes keeps the spaces that a run would lose alone."""
    text = dataset.decode(tokens)
    if dataset.split("train").mask is None:
        return {"text": text}
    starts = [0, *(np.flatnonzero(np.diff(mask)) + 1).tolist()]
    cuts = [len(dataset.decode(tokens[:start])) for start in starts] + [len(text)]
    runs = [{"text": text[a:b], "trained": bool(mask[start])} for start, a, b in zip(starts, cuts, cuts[1:])]
    return {"text": text, "runs": runs}
