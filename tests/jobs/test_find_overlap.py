"""find --overlap gives the documents that plain sets of n-grams do."""

import gzip
import json
import random
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lmshard
from lmshard.jobs.find import grams, overlap, testset
from lmshard.jobs.find.decoder import BatchDecoder
from lmshard.tokenizer import engine, patterns
from tests import vocabularies
from tests.inputs.servers import Server
from tests.jobs.finding import listed, mixed_texts, ngrams, search, train, whole_documents
from tests.support import Tokenize, conversations, jsonl, pack, questions, real, run, run_json, write, write_jsonl

QUESTION = "Which river runs through the old town of Zanzibar, and why?"
CHOICES = ["None does", "The Nile", "4"]


def forms(tokenizer, text):
    """Its ids alone, after a space and after a line break."""

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False).ids

    yield encode(text)
    for opening in ("a ", "a\n"):
        own, ids = encode(opening), encode(opening + text)
        while own and own[0] == ids[0]:
            own, ids = own[1:], ids[1:]
        yield ids


def telling_ngrams(tokenizer, ids, length):
    """Without those that are mostly white space and repeats."""
    blank = {token for token in set(ids) if not tokenizer.decode([token], skip_special_tokens=False).strip()}
    counts = {gram: len(list(groupby(t for t in gram if t not in blank))) for gram in ngrams(ids, length)}
    return {gram for gram, count in counts.items() if count >= min(13, length / 2)}


def excerpts(texts):
    """Long enough to have n-grams to spare. Some are changed in the middle, and some are nowhere."""
    rng, records = random.Random(0), []
    for text in rng.sample([text for text in texts if len(text.split()) > 45], 12):
        start = rng.randrange(20)
        records.append(text[start : start + 120] + rng.choice(["", " zq "]) + text[start + 120 : start + 400])
    unseen = [" ".join(f"{rng.random():.4f}" for _ in range(20)) for _ in range(3)]
    return [*records, *unseen, records[0], unseen[0] + " " * 300 + "x"]


def assert_plain_sets_agree(data, searched, records, out, ngram, **options):
    tokenizer = data.tokenizer
    wanted = [set().union(*(telling_ngrams(tokenizer, ids, ngram) for ids in forms(tokenizer, t))) for t in records]
    every = set().union(*wanted)
    shared = {key: found for key, ids in whole_documents(data) if (found := ngrams(ids, ngram) & every)}
    findings, hits = search(
        searched, out, overlap=write_jsonl(out.with_name("test.jsonl"), records), ngram=ngram, **options
    )
    assert {key: hit["ngrams"] for key, hit in hits.items()} == {key: len(found) for key, found in shared.items()}
    for key, hit in hits.items():
        firsts = {next(number for number, its in enumerate(wanted, 1) if gram in its) for gram in shared[key]}
        assert set(hit["records"]) <= firsts
        assert len(hit["records"]) + hit.get("more_records", 0) == len(firsts)
    seen = set().union(*shared.values())
    assert [record.get("ngrams_found", 0) for record in findings["records"]] == [len(its & seen) for its in wanted]
    assert findings["overlap"]["found"] == sum(bool(its & seen) for its in wanted) > 0
    for record, its in zip(findings["records"], wanted):
        if example := record.get("example"):
            assert any(key[:2] == tuple(example.values()) and found & its for key, found in shared.items())


@pytest.mark.parametrize("name", ["byte-level", "byte-fallback", "unigram", "wordpiece"])
def test_unpacked_and_packed(tmp_path, name):
    texts = mixed_texts(200)
    tokenize = Tokenize(tmp_path, train(name, tmp_path / "tokenizer.json"))
    data = tokenize(write_jsonl(tmp_path / "a.jsonl", texts), "--shard-tokens", "9k", "--val-tokens", "3k")
    assert_plain_sets_agree(data, data, excerpts(texts), tmp_path / "hits", 13, task_tokens=7000)
    strategy = "best-fit" if name.startswith("byte") else "concat"
    packed = pack(data, tmp_path / "packed", "--seq-len", 11, "--strategy", strategy, "--shard-tokens", "9k")
    assert_plain_sets_agree(data, packed, excerpts(texts), tmp_path / "hits", 13, task_tokens=7000)


@pytest.mark.parametrize("ngram", [1, 7, 13, 30])
def test_other_lengths_across_blocks(dataset, texts, tmp_path, monkeypatch, ngram):
    for module in (grams, overlap):
        monkeypatch.setattr(module, "BLOCK", 257)
    monkeypatch.setattr(overlap, "_MOST_PENDING", 5000)
    assert_plain_sets_agree(dataset, dataset, excerpts(texts), tmp_path / "hits", ngram)


def test_a_hash_decides_nothing(dataset, texts, tmp_path, monkeypatch):
    """With powers of 1, a hash is the sum of the tokens, and nearly all collide."""
    monkeypatch.setattr(grams, "_POWERS", np.ones_like(grams._POWERS))
    monkeypatch.setattr(grams, "_INVERSE_POWERS", np.full_like(grams._POWERS, 1 << 50))
    assert_plain_sets_agree(dataset, dataset, excerpts(texts), tmp_path / "hits", 13)


def test_no_match_crosses_into_the_next_document(tokenize, tmp_path):
    halves = ["1 2 3 4 5 6 7 8", " 9 8 7 6 5 4 3 2", "~^`" * 4, "~^`" * 4, "~^`" * 14]
    data = tokenize(write_jsonl(tmp_path / "a.jsonl", halves), "--no-eos", "--val-tokens", 0)
    test = write_jsonl(tmp_path / "test.jsonl", [halves[0] + halves[1], "~^`" * 20])
    for searched in (data, pack(data, tmp_path / "packed", "--seq-len", 64)):
        findings, hits = search(searched, tmp_path / "hits", overlap=test, ngram=20)
        assert [row for _, row, _ in hits] == [5]
        assert [record["state"] for record in findings["records"]] == ["not_found", "found"]


def leaks(question):
    choices = " / ".join(CHOICES)
    frames = ["{}", "He asked {} and left.", "Quiz\n{}\nNext", 'Say "{}"', "({})", "Q:{}\n\n", "  - {} "]
    return [f"{frame.format(question)} {choices}" for frame in frames]


@pytest.mark.parametrize(
    "name",
    [
        *("byte-level", "byte-fallback", "wordpiece"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpt2", "llama")),
    ],
)
def test_a_short_record_is_matched_whole_wherever_it_stands(tmp_path, name):
    if name == "gpt2":
        from huggingface_hub import hf_hub_download

        tokenizer = hf_hub_download(vocabularies.GPT2, "tokenizer.json")
    elif name == "llama":
        tokenizer = real("tokenizers/llama_sp_bpe.tokenizer.json")
    else:
        tokenizer = train(name, tmp_path / "tokenizer.json")
    near_misses = [QUESTION, leaks(QUESTION.replace("Which", "What"))[0], " ".join(CHOICES), "Yes"]
    source = write_jsonl(tmp_path / "a.jsonl", leaks(QUESTION) + near_misses)
    data = Tokenize(tmp_path, tokenizer)(source, "--val-tokens", 0)
    tests = [
        write_jsonl(tmp_path / "questions.jsonl", [{"question": QUESTION, "choices": CHOICES}]),
        write_jsonl(tmp_path / "texts.jsonl", ["Yes", QUESTION.replace("old", "new")]),
    ]
    findings, hits = search(data, tmp_path / "hits", overlap=tests, ngram=50)
    assert [row for _, row, _ in hits] == list(range(1, len(leaks(QUESTION)) + 1))
    assert [record["state"] for record in findings["records"]] == ["found", "too_short", "not_found"]
    assert findings["records"][0]["whole"]
    assert findings["first_hits"][0]["match"].lower().startswith(QUESTION[:-1].lower())

    # A record of just one n-gram has other tokens at its ends in most of these.
    length = len(data.tokenizer.encode(QUESTION, add_special_tokens=False).ids)
    _, hits = search(data, tmp_path / "hits", overlap=write_jsonl(tmp_path / "one.jsonl", [QUESTION]), ngram=length)
    assert [row for _, row, _ in hits] == list(range(1, len(leaks(QUESTION)) + 2))


def test_frames_and_templates_do_not_match(chat_dataset, choice_dataset, tmp_path):
    unseen = "ÿþ " * 8
    chat = [{"messages": [{"role": "user", "content": unseen}, {"role": "assistant", "content": unseen}]}]
    question = [{"question": unseen, "choices": ["ÿ", "þ"], "answer": 0}]
    for data, records, leaked in ((chat_dataset, chat, conversations(120)), (choice_dataset, question, questions(23))):
        findings, hits = search(data, tmp_path / "hits", overlap=write_jsonl(tmp_path / "t.jsonl", records), ngram=4)
        assert (hits, findings["overlap"]["not_found"]) == ({}, 1)
        findings, hits = search(data, tmp_path / "hits", overlap=write_jsonl(tmp_path / "t.jsonl", leaked[:9]))
        assert findings["overlap"]["found"] == 9
        assert {row for _, row, _ in hits} >= set(range(1, 10))


def test_any_input_of_tokenize(dataset, texts, tmp_path):
    leaked = [text for text in texts if len(text) > 300][:6]
    folder = tmp_path / "tests"
    write(folder / "a.jsonl.gz", gzip.compress(jsonl(leaked[:1])))
    write(folder / "b.txt", leaked[1])
    write_jsonl(folder / "c.jsonl", [{"instruction": "Go on.", "output": leaked[2]}])
    pq.write_table(pa.table({"question": [leaked[3]], "choices": [["a", "b"]]}), folder / "d.parquet")
    with Server() as server:
        server.files = {"/e.jsonl": jsonl(leaked[4:5])}
        result = run_json("find", dataset.path, "--overlap", folder, "--overlap", f"{server.url}/e.jsonl")
    assert [item["kind"] for item in result["overlap"]["inputs"]] == ["text", "text", "chat", "choice", "text"]
    assert [record["state"] for record in result["records"]] == ["found"] * 5

    other = write_jsonl(tmp_path / "gsm.jsonl", [{"question": "How?", "answer": leaked[5]}])
    error = run("find", dataset.path, "--overlap", other, code=1).stderr
    assert "has question, answer" in error
    assert "--prompt-field" in error
    for flags in (("--text-field", "answer"), ("--prompt-field", "question", "--completion-field", "answer")):
        assert run_json("find", dataset.path, "--overlap", other, *flags)["overlap"]["found"] == 1


@pytest.mark.slow
def test_the_test_split_is_the_default(dataset, texts, tmp_path):
    from datasets import Dataset, DatasetDict

    splits = {"train": Dataset.from_dict({"text": texts[:3]}), "test": Dataset.from_dict({"text": texts[:2]})}
    DatasetDict(splits).save_to_disk(tmp_path / "saved")
    arguments = ("find", dataset.path, "--overlap", tmp_path / "saved")
    assert run_json(*arguments)["overlap"]["records"] == 2
    assert run_json(*arguments, "--split", "train")["overlap"]["records"] == 3


def test_a_compressed_test_set_is_refused_where_it_passes_the_limit(dataset, tmp_path):
    member = gzip.compress(jsonl(["word " * (1 << 18)]))  # 1.25 MiB of text
    source = write(tmp_path / "t.jsonl.gz", member * 100 + b"never read")
    message = run("find", dataset.path, "--overlap", source, "-o", tmp_path / "hits.jsonl", code=1).stderr
    assert "t.jsonl.gz, row 52: here the test set passes 64 MiB of text" in message
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_RECORDS"])
def test_the_lists_of_a_test_sets_parts_exclude_what_its_own_would(dataset, texts, tmp_path, monkeypatch, limit):
    records = [text[:300] for text in texts if text.isascii() and len(text) > 300][:6]
    parts = [write_jsonl(tmp_path / f"{n}.jsonl", records[n : n + 4]) for n in (0, 2)]  # which share hits
    both = ("find", dataset.path, "--overlap", parts[0], "--overlap", parts[1])
    run(*both, "-o", tmp_path / "whole")
    monkeypatch.setattr(testset, f"_{limit}", {"MOST_BYTES": 1200, "MOST_RECORDS": 4}[limit])
    assert "2.jsonl, row 1: here the test set passes" in run(*both, code=1).stderr
    for part in parts:
        run("find", dataset.path, "--overlap", part, "-o", part.with_suffix(".hits"))
    joined = write(tmp_path / "joined", b"".join(part.with_suffix(".hits").read_bytes() for part in parts))

    def served(exclude):
        loader = lmshard.Loader(dataset.path, seq_len=512, batch_size=8, epochs=1, exclude=exclude)
        return [batch["input_ids"].tolist() for batch in loader]

    assert served(joined) == served(tmp_path / "whole") != served(None)


def test_a_test_record_that_no_engine_can_take_stops_the_search(dataset, tmp_path, monkeypatch):
    for module in (engine, patterns):
        monkeypatch.setattr(module, "PIECE_CHARACTERS", 50)
    monkeypatch.setattr(patterns, "MOST_BYTES", 1000)
    source = write_jsonl(tmp_path / "t.jsonl", [QUESTION, "x" * 2000])
    assert "record that begins 'xxx" in run("find", dataset.path, "--overlap", source, code=1).stderr


def test_blank_test_records_and_a_few_bad_ones_do_not_stop_a_search(dataset, tmp_path):
    source = write_jsonl(tmp_path / "t.jsonl", [*[QUESTION] * 90, *[" "] * 9, {"other": 1}])
    assert run_json("find", dataset.path, "--overlap", source)["overlap"]["unreadable"] == 10


def test_every_record_is_counted_and_reported(dataset, texts, tmp_path):
    lines = jsonl([max(texts, key=len), "ÿþ " * 20, "No", {"other": 1}]) + b'{"text": broken\n'
    command = ("find", dataset.path, "--overlap", write(tmp_path / "t.jsonl", lines), "-o", tmp_path / "hits.jsonl")
    assert "2 test records of 5 could not be read" in run(*command, code=1).stderr
    result = run(*command, "--on-error", "skip")
    assert "5 = 1 found + 1 not found + 1 too short + 2 unreadable" in result.stdout
    assert "2 test records could not be read" in result.stderr
    assert "Only verbatim text" in result.stdout
    records = json.loads((tmp_path / "hits.jsonl.report.json").read_text())["records"]
    assert [(record["row"], record["state"]) for record in records] == list(
        enumerate(["found", "not_found", "too_short", "unreadable", "unreadable"], 1)
    )
    assert all(hit["records"] == [1] for hit in listed(tmp_path / "hits.jsonl").values())

    for data, message in ((jsonl(["No"]), "too short"), (b"", "holds no record")):
        assert (
            message
            in run(
                "find", dataset.path, "--overlap", write(tmp_path / "u.jsonl", data), "-o", tmp_path / "u", code=1
            ).stderr
        )
        assert not (tmp_path / "u.unfinished").exists()


def test_a_stock_phrase_that_makes_many_hits_is_named(tokenize, tmp_path):
    data = tokenize(write_jsonl(tmp_path / "a.jsonl", [f"{number}\n{'~^`' * 4}~" for number in range(30)]))
    printed = run(
        "find", data.path, "--overlap", write_jsonl(tmp_path / "t.jsonl", ["ÿþ" * 9 + "~^`" * 4 + "~"])
    ).stdout
    assert "'~^`~^`~^`~^`~' is in 30" in printed


def test_white_space_and_a_repeated_token_are_no_match(tokenize, tmp_path):
    fillers = [" \t" * 40, "~" * 40, "~ " * 40, "~" + "\t" * 9 + "^"]
    data = tokenize(write_jsonl(tmp_path / "a.jsonl", [f"one{filler}two" for filler in fillers]), "--val-tokens", 0)
    records = [f"{QUESTION} @{filler}@ {QUESTION}" for filler in fillers] + fillers[1:]
    findings, hits = search(data, tmp_path / "hits", overlap=write_jsonl(tmp_path / "t.jsonl", records))
    assert not hits
    assert [record["state"] for record in findings["records"]] == ["not_found"] * 4 + ["too_short"] * 3


@pytest.mark.parametrize("beside", [{}, {"prompt": QUESTION * 2}])
def test_a_text_without_a_usable_ngram_is_matched_whole(tokenize, tmp_path, beside):
    code = "".join("\t" * 20 + f"{name}={number}\n" for number, name in enumerate("jqxzkvw"))
    documents = [f"def f():\n{code}\nprint()", code.replace("z", "y")]
    data = tokenize(write_jsonl(tmp_path / "a.jsonl", documents), "--val-tokens", 0)
    test = write_jsonl(tmp_path / "t.jsonl", [{**beside, "completion": code} if beside else code])
    findings, hits = search(data, tmp_path / "hits", overlap=test)
    assert [row for _, row, _ in hits] == [1]
    assert (findings["records"][0]["whole"], findings["overlap"]["short_texts"]) == (True, 0)


@pytest.mark.slow
def test_indented_code_under_gpt2(tmp_path):
    from huggingface_hub import hf_hub_download

    prompt = 'def count_crates(sheds):\n    """Return how many crates all of the sheds hold together."""\n'
    body = "    total = 0\n    for shed in sheds:\n        if shed:\n            total += len(shed)\n    return total\n"
    unrelated = "if a:\n    if b:\n        if c:\n            print(1)\n"
    source = write_jsonl(tmp_path / "a.jsonl", [unrelated, unrelated + prompt, f"def f(sheds):\n{body}{unrelated}"])
    data = Tokenize(tmp_path, hf_hub_download(vocabularies.GPT2, "tokenizer.json"))(source, "--val-tokens", 0)
    test = write_jsonl(tmp_path / "t.jsonl", [{"prompt": prompt, "completion": body}])
    assert [row for _, row, _ in search(data, tmp_path / "hits", overlap=test)[1]] == [2, 3]


def test_the_edges_of_short_texts(tokenize, tmp_path):
    prime = "Which of these is a prime?"
    documents = [f'He asked "{QUESTION}"?! and left.', f"{prime} 21, 49 or 67", f"{prime} 1, 2 or 4"]
    data = tokenize(write_jsonl(tmp_path / "a.jsonl", documents), "--val-tokens", 0)
    chat = write_jsonl(tmp_path / "chat.jsonl", [{"prompt": QUESTION[2:-2], "completion": "not there " * 40}])
    ngram = len(data.tokenizer.encode(QUESTION[2:-2]).ids)
    assert [row for _, row, _ in search(data, tmp_path / "hits", overlap=chat, ngram=ngram)[1]] == [1]
    quiz = write_jsonl(tmp_path / "quiz.jsonl", [{"question": prime, "choices": ["1", "2", "4"]}])
    assert [row for _, row, _ in search(data, tmp_path / "hits", overlap=quiz, ngram=40)[1]] == [3]


def test_mistakes_that_would_spoil_a_search(dataset, tmp_path):
    lines = write(tmp_path / "tests/a.txt", f"{QUESTION}\nAnd what is the second question?\n")
    assert "--separator" in run("find", dataset.path, "--overlap", lines).stderr
    assert "warning" not in run("find", dataset.path, "--overlap", lines, "--separator", "\\n").stderr
    inside = run("find", dataset.path, "--overlap", lines.parent, "-o", lines.parent / "hits.jsonl", code=1)
    assert "lies in the test set's folder" in inside.stderr
    assert "standard output" in run("find", dataset.path, "--text", "a", "-o", "-", code=2).stderr


@pytest.mark.parametrize("leaked", ["prompt", "completion"])
def test_a_record_is_found_by_any_of_its_short_texts(tokenize, tmp_path, leaked):
    texts = {"prompt": QUESTION[2:-2], "completion": QUESTION[2:-2].replace("Zanzibar", "Zanqibar")}
    data = tokenize(write_jsonl(tmp_path / "a.jsonl", [f"Wh{texts[leaked]}y?"]))
    ngram = min(len(data.tokenizer.encode(text).ids) for text in texts.values())
    _, hits = search(data, tmp_path / "hits", overlap=write_jsonl(tmp_path / "t.jsonl", [texts]), ngram=ngram)
    assert [hit["records"] for hit in hits.values()] == [[1]]
    (verdict,) = json.loads((tmp_path / "hits.report.json").read_text())["records"]
    assert (verdict["state"], verdict.get("whole")) == ("found", True)


@pytest.mark.parametrize("name", ["byte-level", "byte-fallback", "unigram", "wordpiece"])
def test_the_tokens_beside_an_anchor_spare_decoding_and_lose_no_hit(tmp_path, texts, monkeypatch, inline, name):
    """Fragments are cut anywhere, so their first and last tokens are seldom those of their document."""
    data = Tokenize(tmp_path, train(name, tmp_path / "tokenizer.json"))(write_jsonl(tmp_path / "a.jsonl", texts))
    rng = random.Random(0)
    starts = [(text, rng.randrange(len(text) - 40)) for text in texts[:300]]
    tests = write_jsonl(tmp_path / "test.jsonl", [text[start : start + 40] for text, start in starts])
    decode, decoded = BatchDecoder.decode, []

    def counting(self, tokens, edges):
        decoded[-1] += len(tokens)
        return decode(self, tokens, edges)

    def hits(out):
        decoded.append(0)
        findings, found = search(data, tmp_path / out, overlap=tests, ngram=50)
        assert findings["overlap"]["found"] > 100
        return found

    monkeypatch.setattr(BatchDecoder, "decode", counting)
    checked = hits("checked")
    monkeypatch.setattr(overlap, "_MOST_SHARING", 0)  # so that every document with an anchor is decoded
    assert hits("all") == checked
    assert decoded[0] < decoded[1]
