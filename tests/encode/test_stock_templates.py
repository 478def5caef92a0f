"""Every stock template that TRL ships, against apply_chat_template and its tagged twin."""

import copy
import json
import re

import pytest
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from lmshard.encode.chat.checks import require_stop_token
from lmshard.tokenizer.description import describe
from tests.encode.in_process import VARIABLES, WEATHER, Chat, call, result, say
from tests.vocabularies import template

STOCK = sorted(path.stem for path in template("any").parent.glob("*.jinja") if "_training" not in path.stem)
PLAIN = [say("user", "Q1"), say("assistant", "A1"), say("user", 'Q2 "é"'), say("assistant", "A2")]
CALLS = [say("user", "Q1"), say("assistant", tool_calls=[call(1, "Oslo")]), result(1, 'T1 "é"')]
CALLS += [say("assistant", tool_calls=[call(2, "Rome")]), result(2, "T2"), *PLAIN[1:]]
# Where a twin tags more or less than lmshard trains: reasoning tags that the prompt writes, and an EOS after the loop.
_EITHER_WAY = re.compile(r"\s|</?think>|</s>$")
_TOKEN = re.compile(r"<[\w|/\uff5c\u2581]+>|\[/?[A-Z_]{3,}\]")


def forms_of(messages):
    """The ways in which a caller of apply_chat_template may write these messages."""
    yield messages
    yield [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
    strings = copy.deepcopy(messages)
    for each in (each for message in strings for each in message.get("tool_calls", ())):
        each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
    yield strings
    for form in (messages, strings):
        yield [{**message, "content": message["content"] or None} for message in form]


def their_texts(name, messages, tools):
    """Those that hold every answer and call."""
    wanted = ["A1", "A2", *(["Oslo", "Rome"] if tools else [])]
    source = template(name).read_text()
    for form in forms_of(messages):
        try:
            (text,), _ = render_jinja_template([form], tools, chat_template=source, **VARIABLES)
        except Exception:
            continue
        if all(each in text for each in wanted):
            yield text


def undated(text):
    return re.sub(r"\d+ \w{3} 20\d\d|20\d\d-\d\d-\d\d", "", text)


@pytest.mark.slow
@pytest.mark.parametrize("name", STOCK)
def test_a_stock_template(tiny, name):
    tokenizer = Tokenizer.from_file(str(tiny))
    tokenizer.add_tokens(sorted(set(_TOKEN.findall(template(name).read_text()))))
    ours = Chat(tokenizer.to_str(), name)
    twin = Chat(tokenizer.to_str(), f"{name}_training") if template(f"{name}_training").exists() else None
    for each in filter(None, (ours, twin)):
        require_stop_token(each.settings, describe(tokenizer.to_str(), {}))
    for messages, tools in ((PLAIN, None), (CALLS, WEATHER)):
        expected = next(their_texts(name, messages, tools), None)
        ours(messages, tools)
        if expected is None:
            assert tools
            assert ours.events.keys() & {"template_error", "template_drops_tool_call"}
            continue
        assert [undated(text) for text in ours.texts] == [undated(expected)]
        assert ours.events.keys() <= ({"tool_definition_dropped"} if tools and "Looks." not in expected else set())
        trained = re.findall("Oslo|Rome|[AQT][12]", ours.trained)
        assert trained == [*(["Oslo", "Rome"] if tools else []), "A1", "A2"]
        # A stock template with tags of its own is followed, whatever its twin does.
        if not twin or "endgeneration" in template(name).read_text() or not twin(messages, tools).texts:
            continue
        mine, theirs = ([_EITHER_WAY.sub("", run) for run in each.runs[0]] for each in (ours, twin))
        if twin.texts == ours.texts:
            assert mine == theirs
        elif not tools:  # the twin ends the conversation in its own way
            assert mine[0] == theirs[0]
