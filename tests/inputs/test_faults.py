"""Bad input is named, and never gives a short dataset."""

import bz2
import gzip
import io
import json
import lzma
import os
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from lmshard.errors import LmshardError
from lmshard.inputs import records
from lmshard.inputs.batches import Reading
from lmshard.inputs.discover import Finder
from lmshard.inputs.records import Records
from tests.inputs.test_forms import columnar
from tests.support import decoded, jsonl, library_texts, pack, rows, run, run_json, write, write_jsonl

GOOD = jsonl(library_texts(300))
CODECS = {
    "gz": gzip.compress,
    "zst": zstandard.ZstdCompressor(write_checksum=True).compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
}
SKIP = ("--on-error", "skip", "--max-errors", "100%")


@pytest.mark.parametrize("damage", ["last bytes", "second half", "second stream", "flipped"])
@pytest.mark.parametrize("codec", CODECS)
def test_damaged_compression(tokenize, tmp_path, codec, damage):
    whole = CODECS[codec](GOOD)
    data = {
        "last bytes": whole[:-3],
        "second half": whole[: len(whole) // 2],
        "second stream": whole + b"?" + whole[1:],
        "flipped": whole[:-30] + bytes([whole[-30] ^ 1]) + whole[-29:],
    }[damage]
    error = tokenize.error(write(tmp_path / f"a.jsonl.{codec}", data), *SKIP)
    assert f"a.jsonl.{codec}" in error
    assert "Fetch the file again" in error


def long_file(form="jsonl"):
    """Several batches long, and stored as it is, so that a changed letter shows in nothing but the checksum."""
    texts = [f"line {number} " + "word " * 200 for number in range(3000)]
    data = jsonl(texts) if form == "jsonl" else "\n".join(["text", *texts]).encode()
    sound = gzip.compress(data, compresslevel=0)
    return sound, sound.replace(b"line 1 ", b"lime 1 ")


@pytest.mark.parametrize("limit", [{"max_docs": 5}, {"max_tokens": 3000}])
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("b.jsonl.gz", {"unit_bytes": 10**8}), ("b.jsonl.gz", {"block_bytes": 9000}), ("b.csv.gz", {}), ("b.jsonl", {})],
)
def test_damage_before_a_limit_is_found_at_the_end_of_the_file(tokenize, tmp_path, name, sizes, limit):
    sound, damaged = long_file(name.split(".")[1])
    sources = [
        write_jsonl(tmp_path / "a.jsonl", ["first"]),
        tmp_path / name,
        write(tmp_path / "c.jsonl.gz", sound[:99]),
    ]
    os.utime(write(sources[1], damaged), (1e9, 1e9))
    with pytest.raises(LmshardError, match=f"{name}: the gzip data is damaged"):
        tokenize.sized(sources, sizes, val_tokens=0, **limit)
    os.utime(write(sources[1], sound), (1e9, 1e9))
    data = tokenize.sized(sources, sizes, out=tokenize.out, val_tokens=0, **limit)
    assert decoded(data)[2].startswith("line 1 ")
    assert "unchecked_input" not in data.manifest


@pytest.mark.parametrize("codec", CODECS)
def test_a_limit_hides_no_cut_in_any_compression(tokenize, tmp_path, codec):
    source = write(tmp_path / f"a.jsonl.{codec}", (CODECS[codec](GOOD) * 40)[:-3])
    assert "truncated" in tokenize.error(source, "--max-docs", 2)


@pytest.mark.parametrize("is_pipe", [False, True])
def test_a_checksum_that_is_out_of_reach_is_reported(tokenize, tmp_path, monkeypatch, is_pipe):
    source = tmp_path / "a.jsonl.gz"
    if is_pipe:
        os.mkfifo(source)
        threading.Thread(target=write, args=(source, gzip.compress(jsonl(["word " * 200] * 5000))), daemon=True).start()
    else:
        write(source, long_file()[0])
        monkeypatch.setattr(records, "_MOST_CHECKED_BYTES", 100_000)
    data = tokenize(source, "--max-docs", 5, "--val-tokens", 0)
    assert data.manifest["unchecked_input"] == str(source)
    assert f"unchecked  {source}" in tokenize.result.stdout
    assert run_json("inspect", pack(data, tmp_path / "packed", "--seq-len", 64).path)["unchecked_input"] == str(source)


def invalid_parquet():
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": pa.array([b"ok", b"\xff"]).view(pa.string())}), sink)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.parquet", columnar(pq.ParquetWriter)[:-20], ["cut short"]),
        ("a.parquet", b"", ["not a whole parquet"]),
        ("a.arrow", columnar(pa.ipc.new_stream)[:-8], ["cut short"]),
        ("a.arrow", columnar(pa.ipc.new_stream)[:-30], ["cut short"]),
        ("a.arrow", columnar(pa.ipc.new_file)[:-9], ["cut short"]),
        ("a.parquet", GOOD, ["not a whole parquet", "--format"]),
        ("a.jsonl.gz", b"", ["empty"]),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", ["git lfs pull"]),
        ("a.jsonl.gz", b"<!DOCTYPE html>\n<html><body>Sign in</body></html>", ["line 1", "HTML"]),
        ("a.txt", b"<html><head><title>404 Not Found</title></head></html>", ["HTML"]),
        ("a.jsonl", b"PK\x03\x04\0\0\0", ["archive"]),
        ("a.jsonl", '{"text": "a"}\n'.encode("utf-16-le"), ["binary data", "--encoding utf-16-le"]),
        ("a.txt", "cut".encode("utf-16")[:-1], ["cannot be read as utf-16"]),
        ("a.jsonl", GOOD + b'{"text": "caf\xe9"}\n', ["line 301", "--encoding", "--on-error skip"]),
        ("a.json", b'[{"text": "a"},\n{"text": "caf\xe9"}]', ["line 2", "--encoding"]),
        ("a.csv", b'text\n"a\nb"\ncaf\xe9\n', ["line 4", "--encoding"]),
        ("a.txt", b"a\nb\ncaf\xe9", ["line 3", "--encoding"]),
        ("a.parquet", invalid_parquet(), ["row 2", "UTF-8"]),
        ("a.jsonl", GOOD + b'\n{"text": "cut', ["line 302", "not valid JSON"]),
        ("a.jsonl", b'{"text": "a"}{"text": "b"}\n\n', ["line 1", "not valid JSON"]),
        ("a.jsonl", b'{"text": "a"}\r{"text": "b"}\r', ["line 1", "LF line ends"]),
        ("a.json", b'[{"text": "a"},\n {"text": "b"}', ["line 2", "cut short"]),
        ("a.json", b'[{"text": "a"},\n\n {"text": b}, {"text": "long enough to go on"}]', ["line 3", "broken"]),
        ("a.jsonl", GOOD + b'{"text": 5}\n', ["line 301", "a number"]),
        ("a.jsonl", GOOD + b"[1]\n", ["line 301", "not an object"]),
        ("a.jsonl", b'{"body": "a", "meta": {"id": 1}}\n', ["body, meta.id", "--text-field"]),
        ("a.jsonl", b'{"Text": "a", "TEXT": "b"}\n', ["Text, TEXT"]),
        ("a.parquet", columnar(pq.ParquetWriter, name="body"), ["id, body"]),
        ("a.csv", b"id,body\n1,a\n", ["id, body"]),
        ("a.csv", b"id,type,body\n1,text,a\n2,text,b\n", ["id, type, body"]),
        ("a.csv", b"id,text\n1,a, b\n", ["line 2", "3 cells"]),
        ("a.csv", b'id,text\n1,"open\n2,b\n', ["line 2", "quoting"]),
        ("a.jsonl", GOOD + b'{"text": "a", "n": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", ["line 301", "nested"]),
        ("a.json", b'[{"text": ' + b"[" * 100_000, ["nested"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_bad_file_among_good_ones(tokenize, tmp_path, name, data, expected):
    error = tokenize.error(write(tmp_path / "good.jsonl", GOOD), write(tmp_path / name, data))
    assert str(tmp_path / name) in error
    assert [words for words in expected if words not in error] == []


def test_the_line_is_right_deep_in_a_divided_file(tokenize, tmp_path):
    error = tokenize.error(write(tmp_path / "a.jsonl", GOOD * 20 + b"broken\n" + GOOD * 5 + b"also\n"))
    assert "a.jsonl, line 6001:" in error


def test_a_record_past_the_size_limit(tokenize, tmp_path, monkeypatch):
    monkeypatch.setattr("lmshard.inputs.lines.MAX_RECORD_BYTES", 200_000)
    path = write_jsonl(tmp_path / "a.jsonl", ["a", "x" * 900_000, "b"])
    assert "line 2: the record is larger than the limit" in tokenize.error(path)
    assert rows(tokenize(path, *SKIP, "--val-tokens", 0)) == [1, 3]


def test_what_is_repaired_or_skipped_is_counted(tokenize, tmp_path):
    lines = rb'{"text": "a\ud800b \ud83d\ude00"}|{"text": ""}|{"text": " \n"}|'
    lines += rb'{"text": null}|{"content": "x"}|{"text": "c", "n": "\udc00"}'
    array = b"[" + lines.replace(b"|", b",") + b"]"
    for path in (write(tmp_path / "a.jsonl", lines.replace(b"|", b"\n")), write(tmp_path / "a.json", array)):
        data = tokenize(path, "--val-tokens", 0, "--max-errors", "20%")
        assert (decoded(data), rows(data)) == (["a\ufffdb 😀", "c"], [1, 6])
        accounting = data.manifest["accounting"]
        assert (accounting["records"], accounting["notes"]) == (6, {"lone_surrogate": 1})
        assert accounting["skipped"] == {"blank": 2, "null": 1, "missing_field": 1}
        assert "1 record that lacked the field" in tokenize.result.stderr


def test_skipping_lists_each_bad_record(tokenize, tmp_path):
    path = write(tmp_path / "a.jsonl", b"{broken\n" + GOOD * 10 + b'{"text": 1}\n{"text": "\xff"}\n' + GOOD)
    out = tmp_path / "out"
    assert "line 1" in tokenize.error(path, out=out)
    assert "3 of 3,303 records are bad" in tokenize.error(path, "--on-error", "skip", "--max-errors", "0.05%", out=out)
    data = tokenize(path, "--on-error", "skip", "--val-tokens", 0, out=out)
    assert decoded(data) == library_texts(300) * 11
    listed = [json.loads(line) for line in (out / "bad_records.jsonl").read_text().splitlines()]
    expected = [(str(path), 1, "broken_json"), (str(path), 3002, "not_text"), (str(path), 3003, "invalid_utf8")]
    assert [(entry["file"], entry["line"], entry["reason"]) for entry in listed] == expected
    assert data.manifest["accounting"]["skipped"] == {"broken_json": 1, "invalid_utf8": 1, "not_text": 1}
    run("verify", out)


def test_a_field_is_not_looked_for_in_plain_text(tokenize, tmp_path):
    assert "--format" in tokenize.error(write(tmp_path / "export.dat", "row id,body\n1,a\n"), "--text-field", "body")
    assert tokenize.texts(tmp_path / "export.dat", "--text-field", "body", "--format", "csv") == ["a"]


def test_no_documents_at_all(tokenize, tmp_path):
    assert "2 blank" in tokenize.error(write_jsonl(tmp_path / "a.jsonl", ["", " "]))
    assert "the input has no records" in tokenize.error(write(tmp_path / "empty.jsonl", ""))


@pytest.mark.parametrize("codec", CODECS)
def test_a_small_file_of_many_short_lines_is_read_in_small_batches(tmp_path, codec):
    (item,) = Finder(print).find([str(write(tmp_path / "a", CODECS[codec](b'{"text":"a"}\n' * 400_000)))])
    sizes = [len(batch.values) for batch in Records(item, Reading())]
    assert (sum(sizes), max(sizes) < 50_000) == (400_000, True)
