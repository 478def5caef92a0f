"""Which rows pass, in each format."""

import math
import operator
import random
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import pyarrow as pa
import pytest

from lmshard.inputs import hub
from lmshard.inputs.batches import BrokenFile, Reading
from lmshard.inputs.input import HubStream, Input
from lmshard.inputs.records import Records
from lmshard.where.parse import canonical
from tests.support import write
from tests.where.forms import FORMS, read, save, save_table

DAY = datetime(2024, 1, 31)
POOLS = {
    "n": [-2, 0, 1, 3, 100],
    "big": [2**53, 2**53 + 1, 2**63 - 1, -(2**62)],
    "score": [0.7, 0.1, -0.0, 1.0, 3.0, 2.5, 1e-7],
    "meta.weight": [0.7, 0.3, 3.0, -1.5],
    "lang": ["en", "de", "é", "EN", "10", "9"],
    "meta.site": ["a.org", "b.com", "en"],
    "when": [DAY, DAY + timedelta(hours=10), DAY - timedelta(microseconds=1), DAY + timedelta(days=400)],
    "ok": [True, False],
    "tags": [[], ["en"], ["en-US", "x"], ["x", None, "en"]],
}
SCHEMA = pa.schema(
    {
        "text": pa.large_string(),
        "n": pa.int8(),
        "big": pa.int64(),
        "score": pa.float32(),
        "meta": pa.struct({"weight": pa.float64(), "site": pa.string()}),
        "lang": pa.dictionary(pa.int32(), pa.string()),
        "when": pa.timestamp("ns"),
        "ok": pa.bool_(),
        "tags": pa.list_(pa.string()),
    }
)
NUMBERS = [0, 1, 3, -2, 0.7, 0.70000001, 2.5, 0.3, 1000, 2**53 + 1, float(2**53), 2**63, 10**30, 1e300, 1e-7]
SIGNS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def random_record(rng):
    record = {"text": "é😀 word"[: rng.randint(1, 7)]}
    for field, pool in POOLS.items():
        *parents, name = field.split(".")
        if rng.random() < 0.85:
            parent = record.setdefault(parents[0], {}) if parents else record
            parent[name] = rng.choice([*pool, None, *([math.nan] if name == "weight" else [])])
    return record


def getter(field):
    """The model of a field: None if it is missing, null or NaN."""

    def get(value):
        for name in field.split("."):
            value = None if value is None else value.get(name)
        return None if value != value else value

    return get


def random_test(rng):
    """A test as text, and as a function of a record that shares no code with lmshard."""
    negated = rng.random() < 0.5
    word = "not in" if negated else "in"
    sort = rng.choice(["number", "number", "text", "date", "null", "flag", "holds", "affix"])
    if sort == "null":
        field = rng.choice([*POOLS, "meta"])
        return f"{field} is {'not ' * negated}None", lambda r: (getter(field)(r) is None) != negated
    if sort == "flag":
        return rng.choice([("ok", lambda r: r.get("ok") is True), ("ok != True", lambda r: r.get("ok") is False)])
    if sort == "holds":
        item, field = rng.choice(["en", "x", "😀", ""]), rng.choice(["tags", "text", "meta.site"])
        return (
            f"{item!r} {word} {field}",
            lambda r: getter(field)(r) is not None and (item in getter(field)(r)) != negated,
        )
    if sort == "affix":
        field, method = rng.choice(["lang", "text", "meta.site"]), rng.choice(["startswith", "endswith"])
        affix = rng.choice(["e", "é", "1", "", ".org", ("a.", "😀", "n"), ()])
        return (
            f"{field}.{method}({affix!r})",
            lambda r: getter(field)(r) is not None and getattr(getter(field)(r), method)(affix),
        )
    if sort == "number":
        fields = [(name, getter(name)) for name in ("n", "big", "score", "meta.weight")]
        fields += [(f"len({k})", lambda r, k=k: None if r.get(k) is None else len(r[k])) for k in ("text", "tags")]
        values = [(repr(number), number) for number in NUMBERS]
    elif sort == "text":
        fields = [(name, getter(name)) for name in ("lang", "meta.site")]
        values = [(repr(text), text) for text in ("en", "de", "f", "é", "9", "a.org")]
    else:
        fields = [("when", getter("when"))]
        later = DAY + timedelta(hours=10)
        values = [("'2024-01-31'", DAY), ("'2024-01-31 10:00'", later), ("'2024-01-31T12:00:00.0+02:00'", later)]
    name, get = rng.choice(fields)
    if rng.random() < 0.3:
        chosen = rng.sample(values, rng.randint(0, 3))
        listed = [value for _, value in chosen]
        source = f"{name} {word} [{', '.join(text for text, _ in chosen)}]"
        return source, lambda r: get(r) is not None and (get(r) in listed) != negated
    constants = [(text, lambda r, value=value: value) for text, value in values]
    others = constants + fields * (sort == "number")
    sides = rng.choice([[(name, get), rng.choice(others)], [rng.choice(others), (name, get)]])
    if sides[1][0] == name and rng.random() < 0.5:
        sides.append(rng.choice(others))
    signs = rng.choices(list(SIGNS), k=len(sides) - 1)

    def holds(record):
        found = [side(record) for _, side in sides]
        return None not in found and all(SIGNS[sign](a, b) for sign, a, b in zip(signs, found, found[1:]))

    return sides[0][0] + "".join(f" {sign} {text}" for sign, (text, _) in zip(signs, sides[1:])), holds


def random_condition(rng, depth):
    sort = rng.choice(["test", "not", "and", "or"]) if depth else "test"
    if sort == "test":
        return random_test(rng)
    (left, first), (right, second) = random_condition(rng, depth - 1), random_condition(rng, depth - 1)
    if sort == "not":
        return f"not ({left})", lambda r: not first(r)
    combine = all if sort == "and" else any
    return f"({left}) {sort} ({right})", lambda r: combine([first(r), second(r)])


@pytest.mark.parametrize("seed", range(2))
def test_random_conditions_against_a_model(tmp_path, seed):
    rng = random.Random(seed)
    records = [random_record(rng) for _ in range(70)]
    paths = [save(tmp_path / form, records, SCHEMA) for form in FORMS]
    for number in range(60):
        source, holds = random_condition(rng, depth=number % 3)
        kept = [row for row, record in enumerate(records, 1) if holds(record)]
        reasons = {"filtered": 70 - len(kept)} if len(kept) < 70 else {}
        for path in paths:
            assert read(path, canonical(source)) == (kept, reasons), (path.name, source)


@pytest.mark.parametrize("form", ["a.parquet", "a.arrow"])
def test_arrow_types(tmp_path, form):
    zone = timezone(timedelta(hours=2))
    columns = {
        "text": pa.array(["a", "b", "c"], pa.string_view()),
        "day": pa.array([date(2023, 12, 31), date(2024, 1, 1), None]),
        "zoned": pa.array([datetime(2024, 1, 1, hour, tzinfo=zone) for hour in (1, 2, 1)], pa.timestamp("s", "+02:00")),
        "price": pa.array([Decimal("0.10"), Decimal("0.70"), None]),
        "half": pa.array([0.1, 0.7, math.nan]).cast(pa.float16()),
        "huge": pa.array([2**64 - 2, 2**64 - 1, 0], pa.uint64()),
        "raw": pa.array([b"\xff", b"en", None]),
        "floats": pa.array([[0.1], [0.7], None], pa.list_(pa.float32())),
        "map": pa.array([[("a", 1)], [("a", 2)], []], pa.map_(pa.string(), pa.int8())),
        "json": pa.array(['{"a": 1}', '{"a": 2}', "null"]).cast(pa.json_()),
        "a.b": pa.array([1, 2, 3]),
        "nothing": pa.nulls(3),
    }
    path = save_table(tmp_path / form, pa.table(columns))
    conditions = """text == 'b'; day >= '2024-01-01'; zoned == '2024-01-01'; price == 0.7; half == 0.7; half > 0.1;
        huge == 18446744073709551615; raw == 'en'; 0.7 in floats; map.a == 2; json.a == 2; A.B == 2;
        nothing > 1 or nothing is None and a.b == 2; json is not None and half is not None and huge > -1 and a.b > 1"""
    for where in conditions.split(";"):
        assert read(path, where) == ([2], {"filtered": 2}), where
    assert read(path, "raw.endswith('n') and text.startswith('b')") == ([2], {"filtered": 2})
    assert read(path, "huge.startswith('1')")[1] == read(path, "floats.endswith('1')")[1] == {"where_misfit": 1}
    assert read(path, "day > '2024'")[1] == read(path, "floats > 1")[1] == {"where_misfit": 1}


def test_a_nested_text_beside_the_field(tmp_path):
    records = [{"doc": {"body": f"text {n}", "n": n}} for n in range(3)]
    for form in ("a.jsonl", "a.parquet"):
        path = save(tmp_path / form, records)
        assert read(path, "doc.n == 1 and doc is not None", text_field="doc.body")[0] == [2]
        assert read(path, "doc.n == 1", columns=("doc",))[0] == [2]


def test_cells(tmp_path):
    lines = [
        "text,n,ok,tags",
        "[1],007,TRUE,\"['en-US', 'x']\"",
        "b, 1e1 ,0,en-US",
        "c,,,",
        "d,NaN,false,[]",
        "e,n/a,1,en",
    ]
    path = write(tmp_path / "a.csv", "\n".join(lines))
    for where, kept in {
        "n != 'n/a' and n >= 7": [1, 2],
        "n != 'n/a' and n != 7": [2],
        "n == '007'": [1],
        "n is None": [3],
        "ok": [1, 5],
        "ok == False": [2, 4],
        "'en' in tags": [2, 5],
        "len(text) == 3 and len(tags) == 2": [1],
    }.items():
        assert read(path, where) == (kept, {"filtered": 5 - len(kept)}), where
    assert read(path, "n > 7") == ([2], {"filtered": 3, "where_misfit": 1})


@pytest.mark.parametrize("form", ["a.jsonl", "a.csv", "a.parquet"])
def test_dates_that_would_sort_wrongly_as_text(tmp_path, form):
    path = save(tmp_path / form, [{"text": "a", "day": day} for day in ("2025", "2023-12", "", "31/01/2020")])
    assert read(path, "day >= '2024-01-01'") == ([1], {"filtered": 2, "where_misfit": 1})
    iso = save(tmp_path / f"iso-{form}", [{"text": "a", "day": "2024-03-05"}])
    for written in ("31/01/2024", "2024-2-1", "2024/02/01", "1.2.2024"):
        assert read(iso, f"day < '{written}'") == ([], {"where_misfit": 1})
    slashed = save(tmp_path / f"slashed-{form}", [{"text": "a", "day": "2024/01/05"}])
    assert read(slashed, "day < '2024/02/01'") == ([1], {})


def test_plain_text_and_wet(tmp_path):
    pages = [b"long enough", b"\xff", b"no", "ééé".encode()]
    header = (
        b"WARC/1.0\r\nWARC-Type: conversion\r\nWARC-Target-URI: http://%d.org\r\nContent-Length: %d\r\n\r\n%b\r\n\r\n"
    )
    wet = write(tmp_path / "a.wet", b"".join(header % (n, len(page), page) for n, page in enumerate(pages)))
    text = write(tmp_path / "a.txt", b"|".join(pages))
    assert read(wet, "len(text) > 2") == read(text, "len(text) > 2", separator="|") == ([1, 4], {"filtered": 2})
    assert read(wet, "'1.org' in url or '2.org' in url") == ([3], {"filtered": 2, "invalid_utf8": 1})


@pytest.mark.parametrize("form", ["a.jsonl", "a.json", "wrapped.json", "a.csv", "a.arrow"])
def test_a_fault_in_a_rejected_record_is_none(tmp_path, form):
    path = save(tmp_path / form, [{"text": text, "n": n} for n, text in enumerate(["good", "BAD", "BAD", " "])])
    write(path, path.read_bytes().replace(b"BAD", b"\xff\xfe!"))
    assert read(path, "n == 0 and len(text) > 1") == ([1], {"filtered": 3})
    assert read(path, "n != 1") == ([1], {"filtered": 1, "invalid_utf8": 1, "blank": 1})


def test_odd_lines(tmp_path):
    lines = [
        b'{"n": 1, "text": "a", "other": "\xff"}',
        b'{"n": 0, "text": 5}',
        b"",
        b'{"n": 0, "text": "\\ud800", "x": NaN}',
        b'{"N": 1, "text": "b", "x": NaN}',
        b'{"n": 0, "text": ',
        b"null",
        b"[1]",
        b'{"n": 0}',
    ]
    reasons = {"filtered": 3, "broken_json": 1, "null": 1, "not_an_object": 1}
    assert read(write(tmp_path / "a.jsonl", b"\n".join(lines)), "n == 1") == ([1, 5], reasons)


@pytest.mark.slow
def test_a_hub_stream(monkeypatch):
    import datasets

    columns = {"messages": ["a", "b", "c"], "score": pa.array([0.1, 0.7, None], pa.float32()), "when": [DAY] * 3}
    data = datasets.Dataset(pa.table(columns))
    monkeypatch.setattr(hub, "_stream", lambda *_: data.to_iterable_dataset())
    item = Input("hf://a", None, "", stream=HubStream("a", None, "train", "", 0, 1))

    def kept(where):
        batches = Records(item, Reading(columns=("messages",), where=where))
        return [pair for batch in batches for pair in zip(batch.rows, batch.values)]

    assert kept("score >= 0.7 and when == '2024-01-31'") == [(2, {"messages": "b"})]
    with pytest.raises(BrokenFile, match=r"messages, score, when\. Did you mean 'score'"):
        kept("scor > 1")
