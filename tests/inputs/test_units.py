"""However a file is divided, it gives the same documents and rows."""

import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmshard.inputs import stream
from lmshard.inputs.batches import Reading
from lmshard.inputs.discover import Finder
from lmshard.inputs.input import parquet_cuts, plan_units, unit_size
from lmshard.inputs.records import Records
from tests.support import jsonl, write


def read(path, size, cuts=1):
    """The documents and events with their rows, and how many units had any."""
    documents, events, base, busy = [], [], 0, 0
    for _, unit in plan_units(Finder(print).find([str(path)]), size, cuts):
        last = 0
        for batch in Records(unit.inputs[0], Reading(), unit):
            documents += [(base + row, text) for row, text in zip(batch.rows, batch.values)]
            events += [(base + event.row, event.reason) for event in batch.events]
            last = batch.last_row
        base, busy = base + last, busy + bool(last)
    return documents, sorted(events), busy


@pytest.mark.parametrize("seed", range(8))
def test_json_lines(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(stream, "CHUNK", rng.choice([1, 7, 64, 1 << 16]))
    lines, documents, events = [], [], []
    for row in range(1, rng.randint(2, 40)):
        text = "x" + "".join(rng.choices('ab \n"\\é\u2028😀', k=rng.choice([0, 5, 90])))
        line, reason = rng.choice(
            [(None, None)] * 5
            + [("", None), ("{", "broken_json"), ('{"content": "c"}', "missing_field"), ('{"text": null}', "null")]
        )
        if line is None or row == 1:
            line, reason = (
                json.dumps({"n": rng.choice([1, float("nan")]), "text": text}, ensure_ascii=rng.random() < 0.5),
                None,
            )
            documents.append((row, text))
        events += [(row, reason)] * bool(reason)
        lines.append(line)
    data = (rng.choice(["", "\ufeff"]) + rng.choice(["\n", "\r\n"]).join(lines) + rng.choice(["", "\n"])).encode()
    path = write(tmp_path / "a.jsonl", data)
    for size in (rng.randint(1, 9) if stream.CHUNK > 7 else 150, rng.randint(10, 99), len(lines[0]) + 1, len(data)):
        assert read(path, size)[:2] == (documents, events)


@pytest.mark.parametrize("seed", range(10))
def test_parquet(tmp_path, seed):
    rng = random.Random(seed)
    texts = [None if rng.random() < 0.1 else f"text {n}" for n in range(rng.randint(1, 700))]
    pq.write_table(
        pa.table({"text": pa.array(texts, pa.string())}),
        tmp_path / "a.parquet",
        row_group_size=rng.choice([7, 300, 1000]),
    )
    for size, cuts in ((100, 1), (211, 8), (1000, 3), (10**6, 1)):
        documents, events, _ = read(tmp_path / "a.parquet", size, cuts)
        assert documents == [(row, text) for row, text in enumerate(texts, 1) if text]
        assert events == [(row, "null") for row, text in enumerate(texts, 1) if not text]


@pytest.mark.parametrize(
    "encode",
    [gzip.compress, lambda data: data.decode().encode("utf-16"), lambda data: b"[%s]" % b",".join(data.splitlines())],
)
def test_a_file_that_only_looks_divisible_is_read_once(tmp_path, texts, encode):
    documents, _, busy = read(write(tmp_path / "a.jsonl", encode(jsonl(texts[:50]))), 500)
    assert (documents, busy) == (list(enumerate(texts[:50], 1)), 1)


@pytest.mark.parametrize("name", ["a.jsonl", "one-row-group.parquet"])
def test_one_large_file_has_work_for_every_worker(tmp_path, texts, name):
    many = [f"{n} {text}" for n in range(30) for text in texts]
    pq.write_table(pa.table({"text": many}), tmp_path / "one-row-group.parquet", compression="none")
    write(tmp_path / "a.jsonl", jsonl(many))
    inputs = Finder(print).find([str(tmp_path / name)])
    assert read(tmp_path / name, unit_size(inputs, 5), parquet_cuts(inputs, 5))[2] >= 5
