"""Check, before any record is read, that a template and a tokenizer were made for each other."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from msgspec.structs import replace
from tokenizers import Tokenizer

from lmshard.encode.chat.dialect import PROBE_ANSWERS, PROBE_TEXTS, Dialect, plain_probe
from lmshard.encode.chat.masks import TAG, MaskedText, Masker
from lmshard.encode.chat.sandbox import LimitExceeded, limits
from lmshard.encode.chat.template import ChatTemplate
from lmshard.encode.documents import ChatSettings
from lmshard.errors import LmshardError
from lmshard.format.events import BadRecord
from lmshard.tokenizer.description import Description
from lmshard.tokenizer.engine import Engine

FIX_TEMPLATE = "Fix the template, or pass another with --chat-template"
_THINK_TAG = re.compile(r"</?think>")
_MAX_SHOWN = 5
_REMEDY = "Use the --tokenizer that the template was made for, or another --chat-template."


@contextmanager
def probing() -> Iterator[None]:
    """For a block that compiles a template, and tries it on probes."""
    try:
        with limits():
            yield
    except LimitExceeded as error:
        raise LmshardError(f"On a plain question and answer, the chat template {error}. {FIX_TEMPLATE}.") from None


def require_stop_token(chat: ChatSettings, tokenizer: Description) -> None:
    """Refuse a template whose answers end in no token at which generation could stop."""
    tokens = [token for token in tokenizer.known_ids if token.strip()]
    for _, source in chat.templates:
        with probing():
            dialect = Dialect(ChatTemplate(source, dict(chat.variables), chat.now))
            written = _answer_endings(dialect, chat, tokens)
        endings = [ending.strip() for ending in written]
        spelled = [token for token in tokens if any(token in ending for ending in endings)]
        if not endings or (spelled and _is_matched(spelled, written, tokenizer)):
            continue
        if spelled:
            cause = f"writes {spelled[0]!r:.60} right after an answer, where this tokenizer takes it for plain text"
            remedy = 'Write a space before it, or set its "normalized" and "single_word" to false in tokenizer.json'
        elif not endings[-1]:
            cause = "puts no token at the end of an answer"
            remedy = "Write {{ eos_token }} after each answer, within its loop over the messages, and check --eos-token"
        elif _has_one_id(endings[-1], tokenizer):
            continue
        else:
            cause = f"ends an answer with {endings[-1]!r:.60}, which is not a token of this tokenizer"
            remedy = (
                "Use the --tokenizer that the template was made for, add its control tokens to this one (docs/chat.md "
                "has a recipe), or end each answer with {{ eos_token }}"
            )
        raise LmshardError(
            f"The chat template {cause}, so the model would have no stop token to learn. {remedy}. To go on without "
            "one, pass --no-eos."
        )


def _answer_endings(dialect: Dialect, chat: ChatSettings, tokens: list[str]) -> list[str]:
    """What is trained after each answer of a plain conversation. Tags are the user's own mask, and are not checked."""
    try:
        if chat.train_on == "all" or dialect.template.has_tags:
            text = dialect.render(plain_probe(4)).text
            document = MaskedText(text, [(0, len(text))])
        else:
            masker = Masker(dialect, replace(chat, train_on="assistant", per_turn=False), tokens)
            (document,), _ = masker.documents(plain_probe(4))
    except BadRecord:  # it may take the user's records all the same
        return []
    splits = (
        document.text[start:end].partition(PROBE_TEXTS[n]) for n in PROBE_ANSWERS for start, end in document.spans
    )
    return [after.partition(PROBE_TEXTS[2])[0] for _, answer, after in splits if answer]


def _is_matched(tokens: list[str], endings: list[str], tokenizer: Description) -> bool:
    """Whether one of them becomes its id after an answer. In early Llama files, only one that follows a space does."""
    parts = msgspec.json.decode(tokenizer.text, type=dict[str, msgspec.Raw])
    flags = ["single_word", "normalized"] if bytes(parts["normalizer"]) != b"null" else ["single_word"]
    added = msgspec.json.decode(parts["added_tokens"])
    if not any(token[flag] for token in added for flag in flags if token["content"] in tokens):
        return True  # which spares loading it
    reference = Tokenizer.from_str(tokenizer.text)
    found = (reference.encode(f"Yes.{ending}", add_special_tokens=False).ids for ending in endings)
    return not {tokenizer.known_ids[token] for token in tokens}.isdisjoint(itertools.chain.from_iterable(found))


def _has_one_id(text: str, tokenizer: Description) -> bool:
    # Not through an Engine: a batch would start threads, and the driver forks.
    return len(Tokenizer.from_str(tokenizer.text).encode(text, add_special_tokens=False).ids) == 1


def turn_markup(dialect: Dialect) -> str:
    """Text in which the tokens that open and close turns occur, but none that marks reasoning or a tool call."""
    return _THINK_TAG.sub("", dialect.text_of(plain_probe(3)))


def vocabulary_warnings(dialect: Dialect, engine: Engine, trains_answers: bool) -> list[str]:
    text = _THINK_TAG.sub("", dialect.text_of(plain_probe(4)))
    preamble, asked, turns = text.partition(PROBE_TEXTS[0])
    _, answered, ending = turns.rpartition(PROBE_TEXTS[-1])
    if not asked or not answered:
        return []
    tokens = [token.content for token in engine.added_tokens.values() if token.content.strip()]
    # A default system prompt may mention tags of its own, such as <answer>. Those with a bar are never prose.
    tags = [tag for tag in TAG.findall(preamble) if "|" in tag or "\uff5c" in tag] + TAG.findall(turns)
    split = [tag for tag in dict.fromkeys(tags) if not any(tag in token for token in tokens)]
    split = [tag for tag in split if len(engine.encode_reference([tag]).ids) != 1]
    warnings = []
    if split:
        warnings.append(
            "These control tokens of the chat template are not single tokens of the tokenizer, so they are trained as "
            f"text and a message can forge them: {', '.join(split[:_MAX_SHOWN])}. {_REMEDY}"
        )
    if not ending and trains_answers:
        warnings.append(
            "The chat template writes no end of turn after a conversation's last answer, so the model is not "
            "trained to stop there. Pass a --chat-template that writes one, such as this one's _training version in "
            "TRL. If the template writes eos_token, check --eos-token."
        )
    return warnings
