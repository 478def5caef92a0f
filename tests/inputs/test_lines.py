"""Any bytes, however they are cut into chunks, units or blocks, give the same lines, records and rows."""

import io
import itertools
from unittest.mock import patch

from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from lmshard.inputs.batches import BrokenFile, Reading
from lmshard.inputs.discover import find_again
from lmshard.inputs.input import Unit
from lmshard.inputs.json import BlockRecords
from lmshard.inputs.lines import OVERLONG, BlockCutter, line_batches, lines_in_range
from lmshard.inputs.records import Records

PIECES = [b"\n", b"\r\n", b"\r", b"\xef\xbb\xbf", "\u2028".encode(), b"{", b'{"text": null}\n', b'{"content": "c"}\n']
PIECES += [b'{"text": "a"}', '{"text": "é"}\n'.encode(), b'{"text": "b", "n": NaN}\n', b'{"text": "\\ud800"}\n']
DATA = st.lists(st.sampled_from(PIECES) | st.binary(max_size=9), min_size=2, max_size=20).map(b"".join)
CUTS = st.lists(st.integers(0, 200), max_size=12)
SIZES = st.lists(st.integers(1, 40), min_size=1, max_size=4)
FIXED = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def ranges(data, cuts):
    return list(itertools.pairwise(sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})))


def chunks(data, cuts):
    return (chunk for start, stop in ranges(data, cuts) for chunk in (data[start:stop], b""))


def blocks(stream, sizes):
    cutter, sizes = BlockCutter(stream), itertools.cycle(sizes)
    while not cutter.is_at_end:
        size = next(sizes)
        yield cutter.position, size, b"".join(cutter.block(size))


def numbered(sources):
    """The texts and events of consecutive units or blocks, with the rows that they have in the file."""
    texts, events, base = [], [], 0
    try:
        for batches in map(list, sources):
            texts += [(base + row, text) for batch in batches for row, text in zip(batch.rows, batch.values)]
            events += [event._replace(row=base + event.row) for batch in batches for event in batch.events]
            base += batches[-1].last_row if batches else 0
    except BrokenFile as error:
        return str(error)
    return texts, sorted(events), base


@FIXED
@given(DATA, CUTS, CUTS, SIZES)
def test_a_range_has_the_lines_that_begin_in_it(data, chunk_cuts, unit_cuts, sizes):
    lines = io.BytesIO(data).readlines()
    starts = list(itertools.accumulate(map(len, lines), initial=0))

    def beginning_in(start, stop):
        return b"".join(line for at, line in zip(starts, lines) if start <= at < stop)

    with patch("lmshard.inputs.lines.BATCH_BYTES", 20):
        assert list(itertools.chain(*line_batches(chunks(data, chunk_cuts)))) == lines
    for start, stop in ranges(data, unit_cuts):
        stream = chunks(data[max(0, start - 1) :], chunk_cuts)
        assert b"".join(lines_in_range(stream, start, stop)) == beginning_in(start, stop)
    cut = list(blocks(chunks(data, chunk_cuts), sizes))
    assert [block for *_, block in cut] == [beginning_in(start, start + size) for start, size, _ in cut]
    assert b"".join(block for *_, block in cut) == data


@FIXED
@given(DATA, st.integers(1, 12))
def test_only_a_line_over_the_limit_is_dropped(data, step):
    with patch("lmshard.inputs.lines.MAX_RECORD_BYTES", 12):
        found = list(itertools.chain(*line_batches(chunks(data, range(0, len(data), step)))))
    assert found == [OVERLONG if len(line) > 12 else line for line in io.BytesIO(data)]


@FIXED
@given(DATA, CUTS, SIZES, st.sampled_from([1, 7, 1 << 16]))
@example(b'\xef\xbb\xbf\xef\xbb\xbf{"text": "a"}', [], [1], 1)
def test_units_and_blocks_give_the_records_of_the_whole_file(tmp_path_factory, data, cuts, sizes, chunk):
    path = tmp_path_factory.getbasetemp() / "cut.jsonl"
    path.write_bytes(data)
    item, reading = find_again(str(path)), Reading(format="jsonl")
    assume(
        not data.startswith((b"ARROW1", b"PAR1", b"\xff", b"\xfe", b"\0", b"\x1f", b"BZh", b"(", b"\xfd"))
    )  # not text
    assume(data != b"\xef\xbb\xbf")  # which is one blank line or none, and holds no record either way
    whole = numbered([Records(item, reading)])

    def in_blocks():
        text = Records(item, reading).json_lines()
        for *_, block in blocks(text.chunks, sizes):
            yield BlockRecords(text._replace(chunks=iter([block])), reading, "a.jsonl")

    with patch("lmshard.inputs.stream.CHUNK", chunk):
        assert numbered(Records(item, reading, Unit([item], *span)) for span in ranges(data, cuts)) == whole
        assert numbered(in_blocks()) == whole
