"""Chat data, against the same text as plain documents, and a loop over apply_chat_template."""

import itertools
import json
import random

from scripts.bench.harness import PEERS, Bench, Results
from scripts.bench.tokenizing import watched
from tests.vocabularies import SMOL

CONVERSATIONS = 40_000
# Llama 2's format, without its system prompt.
LLAMA2_TEMPLATE = """{% for message in messages %}
{% if (message['role'] == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate') }}{% endif %}
{% if message['role'] == 'user' %}{{ bos_token + '[INST] ' + message['content'].strip() + ' [/INST]' }}
{%- else %}{{ ' ' + message['content'].strip() + ' ' + eos_token }}{% endif %}
{% endfor %}"""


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
    cases = [("SmolLM2", SMOL, [])]
    if bench.llama2:
        (bench.scratch / "llama2.jinja").write_text(LLAMA2_TEMPLATE)
        cases.append(("Llama 2", bench.llama2, ["--chat-template", bench.scratch / "llama2.jinja"]))
    for name, tokenizer, flags in cases:
        commands = bench.tokenize(source, bench.warmed(tokenizer), *flags), bench.tokenize(plain, tokenizer)
        seconds = bench.medians(*commands, of_cpu=True)
        for kind, command, its in zip(("chat", "plain"), commands, seconds):
            peaks = {key: value for key, value in watched(bench, command).items() if key.endswith("MB")}
            yield {"tokenizer": name, "kind": kind, "CPU seconds": its, "this / plain": its / seconds[1], **peaks}
    ours = bench.seconds(*bench.tokenize(source, SMOL))
    theirs = bench.seconds(*PEERS, "chat-loop", source, SMOL, bench.out)
    yield {"MB": source.stat().st_size / 1e6, "lmshard": ours, "loop": theirs, "loop / lmshard": theirs / ours}
