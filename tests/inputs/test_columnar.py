"""A damaged parquet or Arrow file is refused by name, and never gives fewer rows."""

import faulthandler
import io
import os
import random
import signal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmshard.inputs.batches import BrokenFile, Reading
from lmshard.inputs.discover import Finder
from lmshard.inputs.records import Records
from tests.support import write

TEXTS = [f"text {n} é" * (n % 3 + 1) for n in range(60)]
TABLE = pa.table({"text": TEXTS, "messages": [[{"role": "user", "content": text}] for text in TEXTS]})


def saved(writer):
    sink = io.BytesIO()
    with writer(sink, TABLE.schema) as opened:
        opened.write_table(TABLE, 16)
    return sink.getvalue()


def rows_in(path, columns=None):
    (item,) = Finder(print).find([str(path)])
    try:
        return max((batch.last_row for batch in Records(item, Reading(columns=columns))), default=0)
    except BrokenFile:
        return None


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream])
def test_a_flipped_bit_in_an_arrow_file(tmp_path, writer, seed):
    rng, whole = random.Random(seed), saved(writer)
    outcomes = set()
    for _ in range(150):
        data = bytearray(whole)
        data[rng.randrange(8, len(data))] ^= 1 << rng.randrange(8)
        outcomes.add(rows_in(write(tmp_path / "a.arrow", bytes(data)), rng.choice([None, ("messages", "text")])))
    assert outcomes == {60, None}


@pytest.mark.parametrize("count", [0, 5, 20])
def test_row_counts_that_disagree(tokenize, tmp_path, count):
    whole = saved(pq.ParquetWriter)
    footer = len(whole) - 8 - int.from_bytes(whole[-8:-4], "little")
    refused = 0
    for at in range(footer, len(whole) - 9):
        if whole[at : at + 2] == bytes([0x16, 2 * 16]):  # Thrift's i64 of 16: a count of rows or of values
            path = write(tmp_path / "a.parquet", whole[: at + 1] + bytes([2 * count]) + whole[at + 2 :])
            assert rows_in(path) in (60, None)
            if pq.ParquetFile(path).metadata.row_group(1).num_rows == count:
                refused += "a.parquet: the parquet file is damaged" in tokenize.error(path, "--text-field", "text")
    assert refused == 1


@pytest.mark.parametrize(
    ("how", "advice"),
    [(signal.SIGABRT, ["damaged", "memory"]), (signal.SIGSEGV, ["damaged"]), (signal.SIGKILL, ["memory"])],
)
def test_a_worker_that_dies_names_its_file(tokenize, tmp_path, monkeypatch, how, advice):
    def die(*_, **__):
        faulthandler.disable()
        os.kill(os.getpid(), how)

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", die)
    error = tokenize.error(write(tmp_path / "a.parquet", saved(pq.ParquetWriter)), "--kind", "text")
    assert f"killed by {how.name} while it read {tmp_path}/a.parquet" in error
    assert [word for word in ("damaged", "memory") if word in error] == advice


def test_rows_that_repeat_a_huge_value_are_read_a_few_at_a_time(tmp_path, monkeypatch):
    value = random.Random(0).randbytes(4 << 20).hex()
    column = pa.DictionaryArray.from_arrays([0] * 100_000, [value])
    pq.write_table(pa.table({"text": column}), tmp_path / "a.parquet", store_schema=False)
    asked = []
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", lambda _, rows, *rest, **flags: asked.append(rows) or [])
    rows_in(tmp_path / "a.parquet")
    assert 0 < max(asked) * len(value) <= 512 << 20
