"""Both searches of `find`, beside tokenizing the same corpus."""

import json
import os
import random
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer

from scripts.bench.harness import LMSHARD, Bench, Results, clocked, output

TEST_TOKENS = 10**6
STRINGS = 100
_SAMPLED_DOCUMENTS = 0.1


def measure(bench: Bench) -> Results:
    rng = random.Random(0)
    sample = [text for text in bench.texts() if rng.random() < _SAMPLED_DOCUMENTS]
    sites = [word for number in range(STRINGS) for word in ("--text", f"{rng.getrandbits(32):x}-{number}.example")]
    searches = {
        "a rare string": ["--text", "some words"],
        "'e'": ["--text", "e"],
        "8 spaces": ["--text", " " * 8],
        f"{STRINGS} strings": sites,
        "test set, 1% leaked": ["--overlap", _test_set(bench, "clean", _records(sample, 0.01, (6, 200)))],
        "test set, all leaked": ["--overlap", _test_set(bench, "leaked", _records(sample, 1, (30, 200)))],
        "test set, all leaked, some short": ["--overlap", _test_set(bench, "short", _records(sample, 1, (3, 100)))],
    }
    hits = bench.scratch / "hits.jsonl"
    find = [*LMSHARD, "find", bench.dataset, "-o", hits, "--overwrite"]
    rounds, counts = [], {}
    for _ in range(bench.repeats):  # they take turns, so that a slow spell of the machine falls on all of them
        times = [bench.seconds(*bench.tokenize(bench.corpus / "jsonl", bench.gpt2))]
        bench.clear()
        for name, flags in searches.items():
            times.append(clocked(lambda flags=flags: output(*find, *flags)))
            counts[name] = hits.read_bytes().count(b"\n")
        rounds.append(times)
    tokenizing, *searching = (statistics.median(times) for times in zip(*rounds))
    for name, seconds in zip(searches, searching):
        yield {
            "search": name,
            "hits": counts[name],
            "seconds": seconds,
            "tokenize seconds": tokenizing,
            "ratio": seconds / tokenizing,
            "load": os.getloadavg()[0],
        }


def _records(documents: list[str], leaked: float, lengths: tuple[int, int]) -> Iterator[str]:
    """Passages of so many words. Those that are not leaked have their words shuffled, and single spaces between."""
    rng = random.Random(1)
    while True:
        words = re.findall(r"\s*\S+", rng.choice(documents)[:20_000])
        count = rng.randint(*lengths)
        if len(words) < count:
            continue
        start = rng.randint(0, len(words) - count)
        passage = words[start : start + count]
        if rng.random() < leaked:
            yield "".join(passage).strip()
        else:
            yield " ".join(word.strip() for word in rng.sample(passage, count))


def _test_set(bench: Bench, name: str, records: Iterator[str]) -> Path:
    tokenizer = Tokenizer.from_file(str(bench.gpt2))
    path, tokens = bench.scratch / f"test-{name}.jsonl", 0
    with open(path, "w") as file:
        while tokens < TEST_TOKENS:
            text = next(records)
            tokens += len(tokenizer.encode(text).ids)
            file.write(json.dumps({"text": text}) + "\n")
    return path
