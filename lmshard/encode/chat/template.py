"""Render a chat template, and find in the result what the assistant wrote.

Comparing the renderings of a conversation's prefixes goes wrong on templates that rewrite earlier turns. Instead,
the template's own loop is made to report which message it is writing. A made-up conversation shows what header and
trailer the template puts round an answer, and the rest of each assistant turn is the span.
"""

import os
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from jinja2 import nodes

from lmshard.encode.chat.budget import Budget
from lmshard.encode.chat.conversation import Conversation, Message
from lmshard.encode.chat.offsets import Span
from lmshard.encode.chat.sandbox import BoundedSandbox, TooDeep
from lmshard.errors import LmshardError, brief
from lmshard.format.events import BadRecord

_PROBE = ["lmshard first question", "Qlmshard0", "lmshard second question", "Zlmshard1"]
_PROBE_ANSWERS = (1, 3)  # the places of the assistant's messages
_DEEP_RECORD = 32  # levels; a real template makes a call or two for each
_THINK_TAG = re.compile(r"</?think>")
_UNCLOSED_TAG = re.compile(r"<[^<>]*$")
_USER_HEADER = re.compile("user|human|inst", re.IGNORECASE)
_TAGS = "Mark the assistant's text with {% generation %} tags, in a template given by --chat-template"


class Rendering(NamedTuple):
    text: str
    turns: dict[int, Span]  # by the message's place in the conversation
    tagged: list[Span]  # inside {% generation %}


class _Tracer:
    """Records where the template writes each message. The template calls `mark` as it runs, with these events:

    - "loop" before a for loop, "item" at the start of each pass through it, and "done" after it;
    - "tag" and "untag" around a {% generation %} block.
    """

    def __init__(self, messages: list[Message]) -> None:
        self._places = {id(message): place for place, message in enumerate(messages)}
        # For each loop or block that is running: the place of the message that it is writing, if any, and where that
        # output began. These are plain tuples because `mark` runs for every message.
        self._open: list[tuple[int | None, int]] = []
        self.position = 0
        self.turns: dict[int, Span] = {}
        self.tagged: list[Span] = []

    def mark(self, event: str, *targets: Any) -> str:
        if event in ("loop", "tag"):
            self._open.append((None, self.position))
            return ""
        place, start = self._open.pop()
        if event == "untag":
            self.tagged.append((start, self.position))
        elif place is not None and start < self.position and all(place != outer for outer, _ in self._open):
            # The pass wrote something, and no enclosing loop is writing the same message.
            self.turns[place] = (start, self.position)
        if event == "item":
            place = next((self._places[id(item)] for item in targets if id(item) in self._places), None)
            self._open.append((place, self.position))
        return ""


def _instrument(body: list[nodes.Node]) -> list[nodes.Node]:
    """Add the tracer's calls. Macros and `set` blocks are left alone: their output has no position yet."""

    def mark(event: str, *targets: nodes.Expr) -> nodes.Node:
        # A filter, because the sandbox makes every call expensive.
        arguments = [nodes.Const(event), *targets]
        return nodes.ExprStmt(
            nodes.Filter(nodes.Name("lmshard_tracer", "load"), "lmshard_mark", arguments, [], None, None)
        )

    result: list[nodes.Node] = []
    for node in body:
        if isinstance(node, nodes.For) and not node.recursive:
            targets = [node.target] if isinstance(node.target, nodes.Name) else node.target.find_all(nodes.Name)
            loop_variables = [nodes.Name(target.name, "load") for target in targets]
            node.body = [mark("item", *loop_variables), *_instrument(node.body)]
            result += [mark("loop"), node, mark("done")]
        elif _is_generation(node):
            assert isinstance(node, nodes.CallBlock)
            result += [mark("tag"), nodes.Scope(_instrument(node.body)), mark("untag")]
        else:
            if isinstance(node, nodes.If):
                for branch in (node, *node.elif_):
                    branch.body = _instrument(branch.body)
                node.else_ = _instrument(node.else_)
            result.append(node)
    return result


def _is_generation(node: nodes.Node) -> bool:
    return isinstance(node, nodes.CallBlock) and getattr(node.call.node, "name", "") == "_generation_support"


def _has_generation(tree: nodes.Template) -> bool:
    return any(_is_generation(node) for node in tree.find_all(nodes.CallBlock))


class ChatTemplate:
    def __init__(self, source: str, variables: dict[str, str], now: str | None, budget: Budget) -> None:
        """Any method may raise Runaway."""
        self._budget = budget
        self._variables: dict[str, Any] = {"documents": None, **variables}
        if now is not None:

            def strftime_now(format: str) -> str:
                return datetime.fromisoformat(now).strftime(format)

            self._variables["strftime_now"] = strftime_now
        sandbox = BoundedSandbox(budget)
        budget.begin(None)  # compiling works out constants
        try:
            sandbox.filters["lmshard_mark"] = _Tracer.mark
            tree = sandbox.parse(source)
            had_tags = _has_generation(tree)
            tree.body = _instrument(tree.body)
            # Instrumenting replaces each tag that it can trace. If one is left, as in a macro, none can be relied on.
            self._has_tags = had_tags and not _has_generation(tree)
            tree.set_environment(sandbox).set_lineno(1)
            self._template = sandbox.from_string(tree)
        except Exception as error:
            raise LmshardError(
                f"The chat template does not compile ({brief(error)}). Fix it, or pass another with --chat-template."
            ) from None
        self._headers: list[str] = []
        self._trailers: list[str] = []

    def render(self, conversation: Conversation, generation_prompt: bool = False) -> Rendering:
        tracer = _Tracer(conversation.messages)
        budget = self._budget
        budget.begin(conversation)
        chunks = []
        given = {"messages": conversation.messages, "tools": conversation.tools, "lmshard_tracer": tracer}
        try:
            for chunk in self._template.generate(
                self._variables | conversation.variables | given, add_generation_prompt=generation_prompt
            ):
                chunks.append(chunk)
                tracer.position += len(chunk)
                if tracer.position > budget.most_characters:
                    budget.require_room(tracer.position)
        except TooDeep:
            if _is_nested(conversation, _DEEP_RECORD):
                raise RecursionError from None  # the record is at fault
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            detail = (
                f"the chat template refuses this conversation ({brief(error)}). Fix it, or pass another --chat-template"
            )
            raise BadRecord("template_error", detail) from None
        finally:
            budget.running = False
        return Rendering("".join(chunks), tracer.turns, tracer.tagged)

    def structure(self) -> str:
        """Text in which the tokens that open and close turns occur, but none that marks reasoning or a tool call."""
        try:
            text = self.render(_probe(3)).text
        except BadRecord:
            return ""
        return _THINK_TAG.sub("", text)

    def learn_turns(self, added_tokens: list[str]) -> None:
        """Learn the headers and trailers that surround an answer. Raises if the template does not reveal them."""
        try:
            plain = self.render(_probe(1)).text
            prompted = self.render(_probe(1), generation_prompt=True).text
            text, turns, tagged = self.render(_probe(4))
        except BadRecord as error:
            if self._has_tags:  # it may only insist on a system message
                return
            raise LmshardError(f"On a plain question and answer, {error.detail}.") from None
        if self._has_tags:
            last_answer = _PROBE[-1]
            if not any(last_answer in text[start:end] for start, end in tagged):
                raise LmshardError(f"This chat template does not write a plain answer inside its tags. {_TAGS}.")
            return
        prompt = prompted[len(_shared_start(plain, prompted)) :]
        tokens = [token for token in added_tokens if token.strip()]
        for place in _PROBE_ANSWERS:
            start, end = turns.get(place, (0, 0))
            before, found, after = text[start:end].partition(_PROBE[place])
            # Some templates end an answer with the next turn's header, which leaves the last answer without an end.
            unended = place == _PROBE_ANSWERS[0] and not after.strip() and text.startswith(tuple(tokens), end)
            if not found or unended or any(other in before + after for other in _PROBE):
                raise LmshardError(
                    f"Cannot tell where this chat template's assistant turns begin and end. {_TAGS}, or pass "
                    "--train-on all."
                )
            self._headers += _headers(prompt, before, text[:start])
            self._trailers.append(_trailer(after, tokens))
        self._headers.sort(key=len, reverse=True)
        self._trailers.sort(key=len, reverse=True)

    def answers(self, conversation: Conversation, rendering: Rendering) -> Iterator[tuple[int, Span]]:
        """Each span that the model must produce, with the place of its message."""
        text, turns, tagged = rendering
        if self._has_tags:
            for number, span in enumerate(tagged):
                place = _place_at(span[0], turns)
                yield (number if place is None else place), span
            return
        for place, message in enumerate(conversation.messages):
            if message["role"] != "assistant":
                continue
            start, end = turns.get(place, (0, 0))
            header = next((header for header in self._headers if text.startswith(header, start, end)), None)
            trailer = next((trailer for trailer in self._trailers if text.endswith(trailer, start, end)), None)
            if header is None or trailer is None or start + len(header) >= end - len(trailer):
                raise BadRecord("no_span", f"cannot tell where message {place + 1} lies in the rendered text. {_TAGS}")
            yield place, (start + len(header), end - len(trailer))


def _is_nested(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 1 or any(_is_nested(item, levels - 1) for item in items)


def _place_at(position: int, turns: dict[int, Span]) -> int | None:
    """The place of the message whose turn holds this position in the rendered text."""
    for place, (start, end) in turns.items():
        if start <= position < end:
            return place
    return None


def _probe(turns: int) -> Conversation:
    """The first messages of the made-up conversation."""
    roles = ["user", "assistant"] * 2
    messages = [{"role": role, "content": text} for role, text in zip(roles, _PROBE[:turns])]
    return Conversation(messages, tools=None, variables={})


def _headers(prompt: str, before: str, earlier: str) -> list[str]:
    """The texts that may open an assistant's turn, and that the model is not trained to produce.

    `prompt` is the generation prompt, `before` is what the turn holds before its answer, and `earlier` is all the text
    before the turn.
    """
    if not prompt:  # the template has no generation prompt: a lone space belongs to the answer's first word
        return [before if before.strip() else ""]
    if earlier.endswith(prompt):  # the user's turn has written it
        return [""]
    for form in (prompt, prompt.lstrip()):
        # A prompt may go on to open a reasoning block, which a turn without reasoning lacks or closes.
        shared = _shared_start(form, before)
        rest = form[len(shared) :].lstrip()
        if shared.strip() and (shared == before or not rest or rest.startswith("<")):
            return [form, shared]
    raise LmshardError(f"This chat template's generation prompt does not open its assistant turns. {_TAGS}.")


def _shared_start(one: str, other: str) -> str:
    """The common prefix, short of a tag that it would cut in two."""
    shared = os.path.commonprefix([one, other])
    if shared in (one, other):
        return shared
    return _UNCLOSED_TAG.sub("", shared)


def _trailer(after: str, tokens: list[str]) -> str:
    """Of the text after an answer, the part that follows the token that ends the turn. It is not trained on."""
    ends = [after.index(token) + len(token) for token in tokens if token in after]
    if ends:
        opens_next_turn = _USER_HEADER.search(after)
        end = min(ends) if opens_next_turn else max(ends)
        return after[end:]
    if not after.strip():  # white space alone ends the turn, so the model must produce it
        return ""
    return after[len(after.rstrip()) :]
