"""Chat data, against the same text as plain documents, and a loop over apply_chat_template."""

import itertools
import json
import random

from scripts.bench.harness import PEERS, Bench, Results
from tests.vocabularies import SMOL

CONVERSATIONS = 40_000


def measure(bench: Bench) -> Results:
    """Conversations of two to eight turns, cut from the corpus."""
    rng, source = random.Random(0), bench.scratch / "chat.jsonl"
    turns = (text[at : at + 600] for text in bench.texts() for at in range(0, len(text), 600))
    plain = bench.scratch / "plain.jsonl"
    with open(source, "w", encoding="utf-8") as file, open(plain, "w", encoding="utf-8") as plain_file:
        for _ in range(CONVERSATIONS):
            pairs = list(zip(["user", "assistant"] * rng.randint(1, 4), itertools.islice(turns, 8)))
            print(json.dumps({"messages": [{"role": role, "content": text} for role, text in pairs]}), file=file)
            print(json.dumps({"text": "\n".join(text for _, text in pairs)}), file=plain_file)
    chat, text = bench.medians(bench.tokenize(source, bench.warmed(SMOL)), bench.tokenize(plain, SMOL), of_cpu=True)
    yield {"chat CPU": chat, "plain CPU": text, "chat / plain": chat / text}
    ours = bench.seconds(*bench.tokenize(source, SMOL))
    theirs = bench.seconds(*PEERS, "chat-loop", source, SMOL, bench.out)
    yield {"MB": source.stat().st_size / 1e6, "lmshard": ours, "loop": theirs, "loop / lmshard": theirs / ours}
