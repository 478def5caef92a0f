"""Chat data, against a loop over apply_chat_template."""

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
    with open(source, "w", encoding="utf-8") as file:
        for _ in range(CONVERSATIONS):
            pairs = zip(["user", "assistant"] * rng.randint(1, 4), itertools.islice(turns, 8))
            print(json.dumps({"messages": [{"role": role, "content": text} for role, text in pairs]}), file=file)
    ours = bench.seconds(*bench.tokenize(source, bench.warmed(SMOL)))
    theirs = bench.seconds(*PEERS, "chat-loop", source, SMOL, bench.out)
    yield {"MB": source.stat().st_size / 1e6, "lmshard": ours, "loop": theirs, "loop / lmshard": theirs / ours}
