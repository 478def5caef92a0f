from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lmshard
from lmshard.display import Observer
from lmshard.jobs.pack import tasks
from lmshard.jobs.pack.job import pack as pack_job
from lmshard.jobs.pack.placement import RowShape, place
from lmshard.options.commands import PackOptions
from tests.support import everything, files, pack, rows, run, run_json, write, write_jsonl
from tests.vocabularies import template

STRATEGIES = ("best-fit", "greedy", "pad", "concat")


def every_document(data):
    return [document for split in data.splits for document in data.documents(split)]


def trained(data):
    return sum(int(document.loss_mask.sum()) for document in every_document(data))


def plain_pieces(documents, length, strategy, overlong, before):
    """Each piece as (document, offset, size), and the losses. A document is its size and its first trained token."""
    pieces, losses, column = [], Counter(), before % length
    for number, (size, first_trained) in enumerate(documents):
        if size > length and overlong != "split":
            if overlong == "drop" or first_trained >= length:
                losses.update(dropped_documents=1, dropped_tokens=size, untrainable_documents=int(overlong != "drop"))
                continue
            losses.update(truncated_documents=1, cut_tokens=size - length)
            size = length
        offset, count = 0, len(pieces)
        while offset < size:
            taken = min(size - offset, length - column if strategy == "concat" else length)
            pieces.append((number, offset, taken))
            offset, column = offset + taken, (column + taken) % length
        losses.update(split_documents=int(len(pieces) > count + 1))
    return pieces, losses


def plain_rows(sizes, length, strategy):
    """How many tokens each row holds, by the textbook algorithm."""
    filled = []
    for size in sorted(sizes, reverse=True) if strategy == "best-fit" else sizes:
        candidates = {"best-fit": range(len(filled)), "greedy": range(len(filled))[-1:], "pad": []}[strategy]
        if fitting := [row for row in candidates if filled[row] + size <= length]:
            filled[max(fitting, key=filled.__getitem__)] += size
        else:
            filled.append(size)
    return filled


@pytest.mark.parametrize("strategy", STRATEGIES)
@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    documents=st.lists(st.tuples(st.integers(0, 8) | st.integers(0, 70), st.integers(0, 40)), min_size=1, max_size=40),
    length=st.integers(1, 32),
    overlong=st.sampled_from(["split", "truncate", "drop"]),
    before=st.integers(0, 50),
)
def test_placement_equals_a_plain_model(strategy, documents, length, overlong, before):
    overlong, before = ("split", before) if strategy == "concat" else (overlong, 0)
    sizes, first_trained = np.array(documents).T
    placed = place(sizes, first_trained, RowShape(length), strategy, overlong, key=1, before=before)
    pieces, losses = plain_pieces(documents, length, strategy, overlong, before)

    found = list(zip(placed.documents.tolist(), placed.offsets.tolist(), placed.lengths.tolist()))
    assert (sorted(found) if strategy == "best-fit" else found) == pieces
    assert +placed.losses == +losses
    assert placed.lengths.sum() + placed.losses["cut_tokens"] + placed.losses["dropped_tokens"] == sizes.sum()

    ends = placed.starts + placed.lengths
    assert (np.append(placed.starts, placed.size) >= np.append(0, ends)).all(), "pieces overlap"
    row_of, columns = np.divmod(before + placed.starts, length)
    assert (columns + placed.lengths <= length).all()
    if strategy == "concat":
        assert placed.size == sizes.sum()
    else:
        filled = np.bincount(row_of, placed.lengths).tolist()
        expected = plain_rows([size for _, _, size in pieces], length, strategy)
        assert len(filled) <= len(expected) if strategy == "best-fit" else filled == expected
        assert placed.size == len(filled) * length and all(filled)


@pytest.mark.parametrize("strategy", STRATEGIES[:3])
@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    sizes=st.lists(st.integers(0, 8) | st.integers(0, 90), min_size=1, max_size=60),
    slots=st.integers(1, 16),
    align=st.sampled_from([1, 3, 8]),
    cap=st.none() | st.integers(1, 5),
)
def test_rows_are_aligned_and_capped(strategy, sizes, slots, align, cap):
    length = slots * align
    placed = place(np.array(sizes), None, RowShape(length, align, cap), strategy, "split", key=1)
    pieces, _ = plain_pieces([(size, 0) for size in sizes], length, strategy, "split", 0)
    assert sorted(zip(placed.documents.tolist(), placed.offsets.tolist(), placed.lengths.tolist())) == pieces
    assert placed.losses["alignment_tokens"] == sum(-size % align for _, _, size in pieces)
    by_row = defaultdict(list)
    for start, size in zip(placed.starts.tolist(), placed.lengths.tolist()):
        assert start % length == sum(by_row[start // length])
        by_row[start // length].append(size + -size % align)
    assert list(by_row) == list(range(placed.size // length))
    assert all(sum(row) <= length and len(row) <= (cap or length) for row in by_row.values())


@pytest.mark.parametrize("length", [2048, 16384])
@pytest.mark.parametrize("seed", range(3))
def test_rows_are_fair_samples(length, seed):
    once = np.random.default_rng(seed).lognormal(5.3, 0.35, 450).astype(int)
    sizes = np.tile(once, 2)  # every document stands twice
    placed = place(sizes, None, RowShape(length), "best-fit", "split", key=seed)
    row_of = (placed.starts // length)[np.argsort(placed.documents)]
    count = placed.size // length
    assert count <= len(plain_rows(sizes.tolist(), length, "best-fit"))
    assert np.count_nonzero(row_of[:450] == row_of[450:]) < 3 * 450 / count + 5
    assert np.percentile(np.bincount(row_of), 90) < 1.7 * np.percentile(np.bincount(row_of), 10)


@pytest.mark.parametrize("spread", [1, 1.5])
@pytest.mark.parametrize("seed", range(3))
def test_copies_part_though_no_row_can_be_spared(spread, seed):
    sizes = np.tile(np.random.default_rng(seed).lognormal(6.3, spread, 2000).astype(int).clip(1, 8000), 2)
    placed = place(sizes, None, RowShape(8192), "best-fit", "split", key=seed)
    row_of = (placed.starts // 8192)[np.argsort(placed.documents)]
    assert placed.size // 8192 <= len(plain_rows(sizes.tolist(), 8192, "best-fit"))
    assert np.bincount(row_of, sizes).max() <= 8192
    assert np.count_nonzero(row_of[:2000] == row_of[2000:]) < 100  # best fit joins over 500


@pytest.mark.parametrize("cap", [4, 8, 10])
def test_a_cap_keeps_most_copies_apart(cap):
    sizes = np.tile(np.random.default_rng(0).lognormal(5.3, 0.35, 450).astype(int), 2)
    placed = place(sizes, None, RowShape(2048, 1, cap), "best-fit", "split", key=0)
    row_of = (placed.starts // 2048)[np.argsort(placed.documents)]
    assert np.count_nonzero(row_of[:450] == row_of[450:]) < 45


def test_a_cap_costs_few_rows():
    sizes = np.random.default_rng(0).lognormal(5, 1, 5000).astype(int).clip(1, 2048)
    for cap in (4, 9, 16):
        placed = place(sizes, None, RowShape(2048, 1, cap), "best-fit", "split", key=0)
        assert placed.size / 2048 < 1.04 * max(sizes.sum() / 2048, len(sizes) / cap)


@pytest.mark.parametrize(("length", "expected"), [(8, 3), (9, 3), (17, 2)])
def test_six_documents_of_four_tokens(tokenize, tmp_path, length, expected):
    data = tokenize(write_jsonl(tmp_path / "a.jsonl", ["\x01\x02\x03"] * 6), "--val-tokens", 0)
    compared = run_json("pack", data.path, "--seq-len", length, "--dry-run")["strategies"]
    assert {found["strategy"]: found["rows"] for found in compared} == dict.fromkeys(STRATEGIES, expected) | {"pad": 6}


@pytest.mark.parametrize("kind", ["text", "chat"])
@pytest.mark.parametrize(
    ("strategy", "overlong"),
    [(s, o) for s in STRATEGIES for o in ("split", "truncate", "drop") if s != "concat" or o == "split"],
)
def test_every_token_is_packed_or_reported(dataset, chat_dataset, tmp_path, kind, strategy, overlong):
    source, length = (dataset, 150) if kind == "text" else (chat_dataset, 230)
    options = PackOptions(
        dataset=str(source.path),
        out=str(tmp_path / "p"),
        seq_len=length,
        strategy=strategy,
        overlong=overlong,
        shard_tokens=5000,
        group_documents=70,
    )
    report = pack_job(options, Observer()).manifest["packing"]
    packed, cut, dropped, untrainable = lmshard.open(tmp_path / "p"), 0, 0, 0
    for split in source.splits:
        pieces = defaultdict(list)
        for piece in packed.documents(split):
            pieces[piece.row].append(piece)
        for document in source.documents(split):
            mine, size = sorted(pieces[document.row], key=lambda piece: piece.offset), len(document.tokens)
            kept = size if size <= length or overlong == "split" else length * (overlong == "truncate")
            if kept < size and kept and not document.loss_mask[1:kept].any():
                kept, untrainable = 0, untrainable + 1
            cut, dropped = cut + (size - kept) * bool(kept), dropped + size * (not kept)
            assert [t for piece in mine for t in piece.tokens] == document.tokens[:kept].tolist()
            assert [m for piece in mine for m in piece.loss_mask] == document.loss_mask[:kept].tolist()
            assert strategy == "concat" or len(mine) == -(-kept // length)
        assert strategy == "best-fit" or rows(packed, split) == sorted(rows(packed, split))
    assert (report["cut_tokens"], report["dropped_tokens"], report["untrainable_documents"]) == (
        cut,
        dropped,
        untrainable,
    )
    assert bool(untrainable) == (kind == "chat" and overlong == "truncate")
    assert report["input_tokens"] == report["packed_tokens"] + cut + dropped
    assert (report["input_trained_tokens"], report["packed_trained_tokens"]) == (trained(source), trained(packed))
    shapes = [np.load(path).shape for path in (packed.path / "shards").iterdir()]
    assert ({shape[1] for shape in shapes}, sum(shape[0] for shape in shapes)) == ({length}, report["rows"])
    loaders = (
        lmshard.Loader(packed, batch_size=64, split=split, epochs=1, fields=("attention_mask",))
        for split in packed.splits
    )
    assert sum(batch["attention_mask"].sum() for loader in loaders for batch in loader) == report["packed_tokens"]
    run("verify", packed.path, "--against-source", 10)


def test_packing_is_reproducible_and_its_rows_are_not_sorted(dataset, tmp_path):
    one, five = (
        pack(dataset, tmp_path / str(n), "--seq-len", 512, "--shard-tokens", "9k", "--workers", n) for n in (1, 5)
    )
    assert files(one) == files(five)
    assert one.manifest["packing"] == run_json("pack", dataset.path, "--seq-len", 512, "--dry-run")["strategies"][0]
    counts = next(lmshard.Loader(one, batch_size=150, shuffle=False, fields=("segment_ids",)))["segment_ids"].max(
        axis=1
    )
    assert abs(np.corrcoef(counts, np.arange(150))[0, 1]) < 0.3
    assert (
        "already complete" in run("pack", dataset.path, "-o", one.path, "--seq-len", 512, "--shard-tokens", "9k").stdout
    )
    assert "--seq-len was 512" in run("pack", dataset.path, "-o", one.path, "--seq-len", 64, code=1).stderr


def test_refusals(dataset, chat_dataset, tmp_path):
    def error(source, *flags, out=tmp_path / "p"):
        return run("pack", source, "-o", out, "--seq-len", 4, *flags, code=1).stderr

    assert "write over" in error(dataset.path, "--overwrite", out=dataset.path)
    assert "--pad-token" in error(dataset.path, "--pad-token", "<none>")
    assert "bare folder" in error(dataset.path / "shards")
    assert "every document is dropped" in error(chat_dataset.path, "--overlong", "truncate")
    assert "packed already" in error(pack(chat_dataset, tmp_path / "p", "--seq-len", 4000).path, out=tmp_path / "q")


@pytest.mark.parametrize(("length", "readings"), [("32k", "32000 or 32768"), ("1M", "1000000 or 1048576")])
def test_a_length_takes_no_suffix(dataset, tmp_path, length, readings):
    for command in (["pack", "--dry-run"], ["inspect", "--tokens", "1M"], ["show", "--step", 0]):
        assert readings in run(*command, dataset.path, "--seq-len", length, code=2).stderr
    config = write(tmp_path / "c.yaml", f"seq_len: {length}")
    assert readings in run("pack", dataset.path, "--dry-run", "--config", config, code=2).stderr
    with pytest.raises(lmshard.LmshardError, match=readings):
        lmshard.pack(dataset, seq_len=length, dry_run=True)
    with pytest.raises(lmshard.LmshardError, match=readings):
        lmshard.Loader(dataset, seq_len=length, batch_size=1)


def exchange(letters):
    """The small tokenizer has no merge for this letter, so each is a token."""
    return {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "\x01" * letters}]}


@pytest.mark.slow
def test_a_loss_of_trained_tokens_stops_the_run_until_it_is_accepted(chat_dataset, tmp_path):
    documents = every_document(chat_dataset)
    total, lost = trained(chat_dataset), sum(int(document.loss_mask[230:].sum()) for document in documents)
    longest = max(len(document.tokens) for document in documents)
    out = tmp_path / "packed"
    command = ("pack", chat_dataset.path, "-o", out, "--seq-len", 230)
    error = run(*command, code=1).stderr
    assert f"{lost:,} of the {total:,} trained tokens ({lost / total:.1%})" in error
    assert f"--seq-len {longest}," in error
    assert not out.exists()
    with pytest.raises(lmshard.LmshardError, match="--overlong"):
        lmshard.pack(chat_dataset, out, seq_len=230)
    best_fit_row = run(*command, "--dry-run").stdout.splitlines()[1]
    assert best_fit_row.split()[-3:] == [f"{total:,}", f"{total - lost:,}", f"{lost / total:.1%}"]

    summary = run(*command, "--config", write(tmp_path / "c.yaml", "overlong: truncate")).stdout
    assert f"{total:,} trained tokens in = {total - lost:,} packed + {lost:,} cut or dropped" in summary
    before = everything(out)
    assert "already complete" in run(*command).stdout
    assert "trained tokens" in run(*command, "--overwrite", code=1).stderr
    assert everything(out) == before
    assert trained(pack(chat_dataset, out, "--seq-len", longest, "--overwrite")) == total


def test_one_percent_may_be_lost_and_what_is_excluded_does_not_count(tokenize, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [exchange(n) for n in (*[93] * 9, 153, 3000)])
    data = tokenize(source, "--chat-template", template("smollm2"), "--val-tokens", 0)
    *kept, _ = data.documents()
    listed = write_jsonl(tmp_path / "list.jsonl", [{"source": str(source), "row": 11}])
    last_trained = int(np.flatnonzero(kept[-1].loss_mask)[-1])
    allowed = sum(int(document.loss_mask.sum()) for document in kept) // 100
    command = ("pack", data.path, "-o", tmp_path / "packed", "--exclude", listed, "--seq-len")
    assert f"--seq-len {len(kept[-1].tokens)}," in run(*command, last_trained - allowed, code=1).stderr
    assert run_json(*command, last_trained - allowed + 1)["packing"]["truncated_documents"] == 1


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_bytes_do_not_depend_on_how_many_pieces_are_copied_at_once(chat_dataset, tmp_path, monkeypatch, strategy):
    def packed(name):
        options = {"seq_len": 500, "strategy": strategy, "overlong": "split", "shard_tokens": 9000}
        pack_job(PackOptions(dataset=chat_dataset.path, out=tmp_path / name, group_documents=9, **options), Observer())
        return files(tmp_path / name)

    expected = packed("a")
    monkeypatch.setattr(tasks, "_COPY_PIECES", 2)
    assert packed("b") == expected


def test_beside_long_documents_some_rows_stay_cheap():
    sizes = np.random.default_rng(0).lognormal(6.5, 1.4, 20_000).astype(int) + 1
    placed = place(sizes, None, RowShape(16384), "best-fit", "split", key=0)
    costs = np.bincount(placed.starts // 16384, (placed.lengths / 16384) ** 2)
    assert len(costs) <= 1.002 * sizes.sum() / 16384
    assert np.quantile(costs, 0.1) < 1 / 16
