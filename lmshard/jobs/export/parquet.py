"""The parquet export: a table row for each document, or for each packed row."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lmshard.format.layout import IGNORE, Array
from lmshard.jobs.export.kept import KeptShard
from lmshard.jobs.export.split_export import SplitExport

_TABLE_TOKENS = 1 << 22


def write_parquet(export: SplitExport) -> None:
    import pyarrow.parquet as pq

    for shard in export.shards():
        tables = _tables(export, shard)
        first = next(tables)
        name = export.name(shard.number, ".parquet", joiner="-")
        with export.files.writing(name) as file, pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)


def _tables(export: SplitExport, shard: KeptShard) -> Iterator[Any]:
    """One shard, in tables of a few million tokens that never divide a packed row."""
    import pyarrow as pa

    index = shard.entries()
    row_tokens = export.dataset.seq_len or 1
    table_tokens = max(1, _TABLE_TOKENS // row_tokens) * row_tokens
    sources = pa.array(export.dataset.sources, pa.string())
    cuts = np.flatnonzero(np.diff(index["start"] // table_tokens)) + 1
    for entries in np.split(index, cuts):
        yield pa.table(_columns(export, shard.at, entries, sources))


def _columns(export: SplitExport, at: int, entries: Array, sources: Any) -> dict[str, Any]:
    """A table row is a document or, padding left out, a packed row."""
    import pyarrow as pa

    def lists(edges: Array, values: Any) -> Any:
        return pa.ListArray.from_arrays(pa.array(edges, pa.int32()), values)

    dataset, split = export.dataset, export.split
    lengths = entries["end"] - entries["start"]
    edges = np.append(0, np.cumsum(lengths))
    places = np.repeat(entries["start"] - edges[:-1], lengths) + np.arange(edges[-1])  # of the tokens, in the shard
    about = {"source": sources.take(entries["file"].copy()), "row": pa.array(entries["row"].copy())}
    ids = split.tokens.file(at)[places]
    mask = None if split.mask is None else split.mask.file(at)[places]
    labels = ids.astype(np.int32)
    if mask is not None:
        labels[~mask] = IGNORE
    if dataset.seq_len:
        labels[edges[:-1]] = IGNORE  # or the end of one document would be trained to give the start of the next
        opens_row = np.diff(entries["start"] // dataset.seq_len, prepend=-1) != 0
        first_pieces = np.append(np.flatnonzero(opens_row), len(entries))
        of_pieces = {"seq_lengths": pa.array(lengths), **about}
        about = {name: lists(first_pieces, values) for name, values in of_pieces.items()}
        edges = edges[first_pieces]
    if choice := dataset.require_manifest("this format")["choice"]:
        about["subject"] = [choice["subjects"][str(code)] for code in entries["subject"].tolist()]
        about["choice_token_ids"] = [choice["letter_ids"][:count] for count in entries["choices"].tolist()]
    columns = {"input_ids": lists(edges, pa.array(ids).cast(pa.int32()))}
    if mask is not None:
        columns["loss_mask"] = lists(edges, pa.array(mask))
    if mask is not None or dataset.seq_len:
        about["labels"] = lists(edges, pa.array(labels))
    return columns | about
