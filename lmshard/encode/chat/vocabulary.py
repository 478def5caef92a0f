"""Warn when a template and a tokenizer were not made for each other."""

import re

from lmshard.encode.chat import probes
from lmshard.encode.chat.dialect import Dialect
from lmshard.encode.chat.turns import TAG
from lmshard.encode.engine import Engine

_THINK_TAG = re.compile(r"</?think>")
_MOST_SHOWN = 5
_REMEDY = "Use the --tokenizer that the template was made for, or another --chat-template."


def structure(dialect: Dialect) -> str:
    """Text in which the tokens that open and close turns occur, but none that marks reasoning or a tool call."""
    return _THINK_TAG.sub("", dialect.text_of(probes.plain(3)))


def vocabulary_warnings(dialect: Dialect, engine: Engine, trains_answers: bool) -> list[str]:
    text = _THINK_TAG.sub("", dialect.text_of(probes.plain(4)))
    preamble, asked, turns = text.partition(probes.TEXTS[0])
    _, answered, ending = turns.rpartition(probes.TEXTS[-1])
    if not asked or not answered:
        return []
    tokens = [token.content for token in engine.added_tokens.values() if token.content.strip()]
    # A default system prompt may mention tags of its own, such as <answer>. Those with a bar are never prose.
    tags = [tag for tag in TAG.findall(preamble) if "|" in tag or "\uff5c" in tag] + TAG.findall(turns)
    split = [tag for tag in dict.fromkeys(tags) if not any(tag in token for token in tokens)]
    split = [tag for tag in split if not _is_one_token(tag, engine)]
    warnings = []
    if split:
        warnings.append(
            "These control tokens of the chat template are not single tokens of the tokenizer, so they are trained as "
            f"text and a message can forge them: {', '.join(split[:_MOST_SHOWN])}. {_REMEDY}"
        )
    if not ending:
        if trains_answers:
            warnings.append(
                "The chat template writes no end of turn after a conversation's last answer, so the model is not "
                "trained to stop there. Pass a --chat-template that writes one, such as this one's _training twin in "
                "TRL. If the template writes eos_token, check --eos-token."
            )
    elif not any(token in ending for token in tokens) and not _is_one_token(ending.strip() or ending, engine):
        warnings.append(
            f"The chat template's end of turn, {ending.strip() or ending!r:.60}, is not a single token of the "
            f"tokenizer, so generation has no token to stop at. {_REMEDY}"
        )
    return warnings


def _is_one_token(text: str, engine: Engine) -> bool:
    return len(engine.encode_reference([text]).ids) == 1
