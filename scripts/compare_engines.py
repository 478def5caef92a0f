"""Search for texts on which lmshard's fast engine and the reference give different ids.

    python scripts/compare_engines.py                 # every code point, then random texts, under each pattern
    python scripts/compare_engines.py o200k --raw     # fastokens itself, with no text sent to the reference

Run it before allowing a new version of either library. It exits with 1 if it finds a difference. A character that
predicts one belongs in lmshard/tokenizer/engine.py, and any other text in lmshard/tokenizer/probe.py.
"""

import argparse
import functools
import itertools
import json
import random
import sys
from collections.abc import Iterable, Iterator

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from lmshard.runner.process import configure_libraries
from lmshard.tokenizer import patterns
from lmshard.tokenizer.engine import Engine

SPLITS = {
    "gpt2": [],
    "smollm2": [],
    "llama3": [patterns.LLAMA3],
    "qwen": [patterns.QWEN],
    "qwen3.5": [patterns.QWEN35],
    "o200k": [patterns.O200K],
    "tekken": [patterns.TEKKEN],
    "deepseek": list(patterns.DEEPSEEK),
    # fastokens has hand-written scanners for the others. It gives a pattern that it does not know to PCRE2.
    "unknown": [patterns.LLAMA3.replace("{1,3}", "{1,2}")],
}
PIECES = [
    *("'s", "'t", "'re", "'ve", "'m", "'ll", "'d", "'S", "'T", "'Re", "'vE", "'M", "'LL", "'D", "'", "'", "’"),
    *("it", "e", "s", "I", "WORD", "Word", "camelCase", "é", "я", "Я", "日本", "の", "ー", "한", "ก"),
    *"\u017f\u212a\u212b\u0130\u0131\u00df\u1e9e\u1e9b\ufb05\ufb06\u01c5\u02b0\u03c2\u00aa",  # odd cases
    *"\u0301\u0307\u0323\u0345\u093e\u20dd\ufe0f\u07fd\u1161\u11ab\u1112",  # marks, and what NFC joins
    *("1", "23", "4567", "٣", "²", "½", "Ⅻ", "〇", "𝟙"),
    *(" ", " ", " ", "  ", "\n", "\n", "\r", "\r\n", "\t"),
    *"\x0b\x0c\x1c\x85\xa0\u1680\u180e\u2003\u2028\u3000\u200b\u200d\ufeff\xad\x00\x7f",
    *(".", "!?", "/", "-", "_", "$", "+", "。", "😀", "\ue000", "\U0010ffff"),
    *("<|end|>", "<|end", "<tag>", "<left>", "<right>"),
]
_CHARACTERS_A_TEXT = 32
_TEXTS_A_BATCH = 256


@functools.cache
def _revealing_model(seed: int) -> models.BPE:
    """A vocabulary that shows where a text was split: any two bytes that can meet between characters merge."""
    letters = bytes_to_unicode()
    last_bytes, first_bytes = range(0xC0), [*range(0x80), *range(0xC2, 0xF5)]
    merges = [(letters[last], letters[first]) for last in last_bytes for first in first_bytes]
    random.Random(seed).shuffle(merges)  # merges compete for a one-byte character, so each order hides a few splits
    tokens = [*letters.values(), *map("".join, merges)]
    return models.BPE({token: number for number, token in enumerate(tokens)}, merges)


def tokenizer_json(name: str, seed: int) -> str:
    tokenizer = Tokenizer(_revealing_model(seed))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[name]]
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not steps)
    if name == "smollm2":
        steps = [pre_tokenizers.Digits(individual_digits=True)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, byte_level]) if steps else byte_level
    if name.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(["<|end|>"])
    stripping = [AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True, normalized=False)]
    tokenizer.add_tokens(["<tag>", *stripping])
    if name == "unknown":
        tokenizer.add_tokens([AddedToken("Word", single_word=True)])
    return tokenizer.to_str()


def code_point_texts(step: int) -> Iterator[str]:
    """Each character after an apostrophe, and among capitals, small letters, digits, symbols and spaces."""
    characters = [chr(code) for code in range(0, sys.maxunicode + 1, step) if not 0xD800 <= code < 0xE000]
    for at in range(0, len(characters), _CHARACTERS_A_TEXT):
        yield "".join(f"a'{c}b{c}A{c}1.{c}. {c}\n" for c in characters[at : at + _CHARACTERS_A_TEXT])


def random_texts(count: int, seed: int) -> Iterator[str]:
    """Mostly short. Some pieces repeat, to cross the blocks of a vectorized scanner."""
    rng = random.Random(seed)
    for _ in range(count):
        pieces = rng.sample(PIECES, rng.choice([3, 8, 30]))
        chosen = rng.choices(pieces, k=rng.choice([3, 6, 12, 60]))
        yield "".join(piece * rng.randint(2, 70) if rng.random() < 0.02 else piece for piece in chosen)


def long_texts(seed: int) -> Iterator[str]:
    """fastokens divides a text of over 64 kB, and reuses its work on a start that the text before shared."""
    text = "".join(random_texts(2000, seed)).replace("<", "")
    text = (
        text.replace("\u017f", "").replace("\u180e", "").replace("Word", "")
    )  # nothing that would divide or divert it
    yield text
    for ending in random_texts(10, seed):
        yield text[:5000] + ending


def differences(engine: Engine, texts: Iterable[str], raw: bool = False) -> Iterator[str]:
    """Each text whose ids are not the reference's, cut down to what matters."""

    def differ(batch: list[str]) -> bool:
        found = engine.try_fast(batch) if raw else engine.encode(batch)
        encodings = engine.reference.encode_batch_fast(batch, add_special_tokens=False)
        return found is not None and not np.array_equal(found.ids, [n for each in encodings for n in each.ids])

    def shortened(text: str) -> str:
        size = len(text) // 2
        while size:
            shorter = (text[:at] + text[at + size :] for at in range(0, len(text), size))
            if found := next((each for each in shorter if differ([each])), None):
                text = found
            else:
                size //= 2
        return text

    remaining = iter(texts)
    while batch := list(itertools.islice(remaining, _TEXTS_A_BATCH)):
        if differ(batch):
            alone = [text for text in batch if differ([text])]
            yield from map(shortened, alone) if alone else ["".join(batch)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="PATTERN", help=f"any of {', '.join(SPLITS)} (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--texts", type=int, default=30_000, help="random texts for each pattern")
    parser.add_argument("--step", type=int, default=1, help="try every STEP-th code point")
    parser.add_argument("--raw", action="store_true", help="leave out the probe, and send no text to the reference")
    options = parser.parse_args()
    if unknown := set(options.names) - set(SPLITS):
        parser.error(f"there is no pattern {unknown.pop()!r}. Choose from {', '.join(SPLITS)}")
    configure_libraries()
    failed = False
    for name in options.names or SPLITS:
        engine = Engine(tokenizer_json(name, options.seed), parse_special=bool(options.seed % 2), fast=True)
        if not options.raw and engine.fallback:
            print(json.dumps({"pattern": name, "fallback": engine.fallback}), flush=True)
            continue
        seed = options.seed
        texts = itertools.chain(code_point_texts(options.step), random_texts(options.texts, seed), long_texts(seed))
        found = sorted(set(differences(engine, texts, options.raw)))
        print(json.dumps({"pattern": name, "differences": found}), flush=True)
        failed = failed or bool(found)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
