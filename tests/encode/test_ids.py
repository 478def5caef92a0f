"""--kind tokens."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import files, ids, run, write, write_jsonl

TOKENS = ("--kind", "tokens", "--val-tokens", 0)


def masks(data):
    return [document.loss_mask.astype(int).tolist() for document in data.documents()]


@pytest.mark.parametrize("kind", ["text", "chat"])
def test_an_export_comes_back_as_it_was(tokenize, dataset, chat_dataset, tmp_path, kind):
    data = dataset if kind == "text" else chat_dataset
    run("export", data.path, "-o", tmp_path / "table", "--format", "parquet")
    back = tokenize(*sorted(tmp_path.glob("table/train-*")), *TOKENS)
    assert (ids(back), masks(back)) == (ids(data), masks(data))
    assert (back.manifest["kind"], back.manifest["format_version"]) == (kind, 1)
    assert "kind       tokens" in run("inspect", back.path).stdout
    run("verify", back.path, "--against-source", 20)


def test_each_format_gives_the_same_shards(tokenize, tmp_path):
    lists = [[n, 699 - n, 3] for n in range(50)]
    pq.write_table(pa.table({"t": pa.array(lists, pa.list_(pa.uint16(), 3))}), tmp_path / "a.parquet")
    sources = [
        tmp_path / "a.parquet",
        write_jsonl(tmp_path / "a.jsonl", [{"t": tokens} for tokens in lists]),
        write(tmp_path / "a.json", json.dumps([{"t": tokens} for tokens in lists])),
        write(tmp_path / "a.csv", "n,t\n" + "".join(f'1,"{tokens}"\n' for tokens in lists)),
    ]
    first, *others = (tokenize(source, "--ids-field", "t", "--val-tokens", 20, "--shuffle") for source in sources)
    assert sorted(ids(first) + ids(first, "val")) == lists
    assert all(files(other) == files(first) for other in others)


def test_masks_padding_and_framing(tokenize, tmp_path):
    records = [
        {"input_ids": [5, 6, 7, 0], "labels": [-100, 6, 7, 0], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1], "assistant_masks": [True, True, False]},
        {"input_ids": [5, 6], "labels": [-100, -100]},
        {"input_ids": [], "labels": []},
    ]
    data = tokenize(write_jsonl(tmp_path / "a.jsonl", records), *TOKENS, "--eos", "--bos-token", "<s>")
    assert (ids(data), masks(data)) == ([[3, 5, 6, 7, 0]] * 2, [[0, 0, 1, 1, 1], [0, 0, 1, 0, 0]])
    accounting = data.manifest["accounting"]
    assert (accounting["skipped"], accounting["notes"]) == (
        {"no_tokens": 1, "nothing_trained": 1},
        {"padding_removed": 1},
    )


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [1, 700]}, "holds 700, and the tokenizer's ids are 0 to 699"),
        ({"input_ids": [1, 2], "labels": [1, 2]}, "has labels or a mask"),
        ({"input_ids": [-100, 2]}, "holds -100"),
        ({"input_ids": [1, 65537]}, "holds 65537"),
        ({"input_ids": [1, 2**70]}, "whole numbers"),
        ({"input_ids": [1.5]}, "whole numbers"),
        ({"input_ids": [True]}, "whole numbers"),
        ({"input_ids": [[1, 2]]}, "flat list"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "shifted"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "1 items for 2 ids"),
        ({"input_ids": [1, 2], "attention_mask": [1, 2]}, "other values"),
        ({"input_ids": [1, 2], "seq_lengths": [1, 1]}, "several documents"),
    ],
)
def test_bad_records(tokenize, tmp_path, record, message):
    error = tokenize.error(write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [4]}] * 100 + [record]), *TOKENS)
    assert "line 101" in error and message in error


def test_append_dedup_and_where(tokenize, tmp_path):
    def source(name, numbers):
        return write_jsonl(tmp_path / name, [{"input_ids": [n, n], "loss_mask": [0, 1], "n": n} for n in numbers])

    out = tokenize(source("a.jsonl", [1, 2, 2, 9]), *TOKENS, "--dedup", "--where", "n < 9").path
    assert ids(tokenize(source("b.jsonl", [3, 1, 9]), "--append", out=out)) == [[1, 1], [2, 2], [3, 3]]
    assert "in the field 'input_ids'" in tokenize.error(write_jsonl(tmp_path / "c.jsonl", ["text"]), *TOKENS)


@pytest.mark.parametrize("field", ["x.input_ids", "chosen_input_ids"])
def test_labels_and_masks_are_found_beside_a_named_field(tokenize, tmp_path, field):
    own = {"input_ids": [5, 6, 7], "labels": [-100, 6, 7], "attention_mask": [1, 1, 0]}
    record = {"x": own} if "." in field else {f"chosen_{name}": value for name, value in own.items()}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", write_jsonl(tmp_path / "a.jsonl", [record])):
        data = tokenize(source, "--ids-field", field, "--val-tokens", 0)
        assert (ids(data), masks(data)) == ([[5, 6]], [[0, 1]])


def test_a_marker_that_is_there_is_not_added(tokenize, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": each} for each in ([3, 5, 0], [5, 0], [3, 5], [5])])
    assert ids(tokenize(source, *TOKENS, "--eos", "--bos-token", "<s>")) == [[3, 5, 0]] * 4


@pytest.mark.parametrize("labelled", [False, True])
def test_trailing_padding_is_left_out(tokenize, tiny, tmp_path, labelled):
    tokenize.tokenizer = write(tmp_path / "padded/tokenizer.json", tiny.read_bytes())
    roles = {"eos_token": "<|endoftext|>", "pad_token": "<|im_start|>"}  # 0 and 1
    write(tmp_path / "padded/tokenizer_config.json", json.dumps(roles))
    cases = {
        (40, 41, 0, 0, 0): [40, 41, 0],
        (40, 0, 1, 1): [40, 0],
        (40, 41, 1): [40, 41],
        (0, 0, 40, 0): [0, 0, 40, 0],
    }
    cases[40, 0, 5, 5] = [40, 0]  # a special token with no role
    cases[40, 41, 41, 41] = [40, 41, 41, 41]
    records = [{"input_ids": row, **({"labels": row} if labelled else {})} for row in cases]
    data = tokenize(write_jsonl(tmp_path / "a.jsonl", records), *TOKENS)
    assert ids(data) == list(cases.values())
    assert data.manifest["accounting"]["notes"] == {"padding_removed": 4}
