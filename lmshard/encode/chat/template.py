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

from lmshard.encode.chat.conversation import Conversation, Message
from lmshard.encode.chat.offsets import Span
from lmshard.errors import LmshardError, brief
from lmshard.format.events import BadRecord

_PROBE = ["lmshard first question", "Qlmshard0", "lmshard second question", "Zlmshard1"]
_TAGS = "Mark the assistant's text with {% generation %} tags, in a template given by --chat-template"


class Rendering(NamedTuple):
    text: str
    turns: dict[int, Span]  # by the message's place in the conversation
    tagged: list[Span]  # inside {% generation %}


class _Tracer:
    """Called by the template as it runs. It writes nothing."""

    def __init__(self, messages: list[Message]) -> None:
        self._places = {id(message): place for place, message in enumerate(messages)}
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
            node.body = [
                mark("item", *(nodes.Name(target.name, "load") for target in targets)),
                *_instrument(node.body),
            ]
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


class ChatTemplate:
    def __init__(self, source: str, variables: dict[str, str], now: str | None) -> None:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        self._variables: dict[str, Any] = {"documents": None, **variables}
        if now is not None:
            self._variables["strftime_now"] = lambda pattern: datetime.fromisoformat(now).strftime(pattern)
        try:
            sandbox = _compile_jinja_template(source).environment
            sandbox.filters["lmshard_mark"] = _Tracer.mark
            tree = sandbox.parse(source)
            tag_count = sum(map(_is_generation, tree.find_all(nodes.CallBlock)))
            tree.body = _instrument(tree.body)
            self._has_tags = tag_count > 0 and not any(map(_is_generation, tree.find_all(nodes.CallBlock)))
            self._template = sandbox.from_string(tree.set_environment(sandbox).set_lineno(1))
        except Exception as error:
            raise LmshardError(
                f"The chat template does not compile ({brief(error)}). Fix it, or pass another with --chat-template."
            ) from None
        self._headers: list[str] = []
        self._trailers: list[str] = []

    def render(self, conversation: Conversation, generation_prompt: bool = False) -> Rendering:
        tracer, chunks = _Tracer(conversation.messages), []
        given = {"messages": conversation.messages, "tools": conversation.tools, "lmshard_tracer": tracer}
        try:
            for chunk in self._template.generate(
                self._variables | conversation.variables | given, add_generation_prompt=generation_prompt
            ):
                chunks.append(chunk)
                tracer.position += len(chunk)
        except Exception as error:  # a template is a program, and can fail in any way
            detail = (
                f"the chat template refuses this conversation ({brief(error)}). Fix it, or pass another --chat-template"
            )
            raise BadRecord("template_error", detail) from None
        return Rendering("".join(chunks), tracer.turns, tracer.tagged)

    def structure(self) -> str:
        """Text in which the tokens that open and close turns occur, but none that marks reasoning or a tool call."""
        try:
            text = self.render(_probe(3)).text
        except BadRecord:
            return ""
        return re.sub(r"</?think>", "", text)

    def learn_turns(self, added_tokens: list[str]) -> None:
        """Find what surrounds an answer, or say that the template does not show it."""
        try:
            plain, prompted = self.render(_probe(1)).text, self.render(_probe(1), generation_prompt=True).text
            text, turns, tagged = self.render(_probe(4))
        except BadRecord as error:
            if self._has_tags:  # it may only insist on a system message
                return
            raise LmshardError(f"On a plain question and answer, {error.detail}.") from None
        if self._has_tags:
            if not any(_PROBE[3] in text[start:end] for start, end in tagged):
                raise LmshardError(f"This chat template does not write a plain answer inside its tags. {_TAGS}.")
            return
        prompt = prompted[len(_shared_start(plain, prompted)) :]
        tokens = [token for token in added_tokens if token.strip()]
        for place in (1, 3):
            start, end = turns.get(place, (0, 0))
            before, found, after = text[start:end].partition(_PROBE[place])
            # Some templates end an answer with the next turn's header, which leaves the last answer without an end.
            unended = place == 1 and not after.strip() and text.startswith(tuple(tokens), end)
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
                yield next((place for place, turn in turns.items() if turn[0] <= span[0] < turn[1]), number), span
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


def _probe(turns: int) -> Conversation:
    roles = ["user", "assistant"] * 2
    return Conversation([{"role": role, "content": text} for role, text in zip(roles, _PROBE[:turns])], None, {})


def _headers(prompt: str, before: str, earlier: str) -> list[str]:
    """What may open an assistant's turn without being the model's to produce."""
    if not prompt:  # the template has no generation prompt: a lone space belongs to the answer's first word
        return [before if before.strip() else ""]
    if earlier.endswith(prompt):  # the user's turn has written it
        return [""]
    for form in (prompt, prompt.lstrip()):
        # A prompt may go on to open a reasoning block, which a turn without reasoning lacks or closes.
        shared = _shared_start(form, before)
        if shared.strip() and (shared == before or form[len(shared) :].lstrip()[:1] in ("", "<")):
            return [form, shared]
    raise LmshardError(f"This chat template's generation prompt does not open its assistant turns. {_TAGS}.")


def _shared_start(one: str, other: str) -> str:
    """The common prefix, short of a tag that it would cut in two."""
    shared = os.path.commonprefix([one, other])
    return shared if shared in (one, other) else re.sub(r"<[^<>]*$", "", shared)


def _trailer(after: str, tokens: list[str]) -> str:
    """What follows the token that ends a turn."""
    ends = [after.index(token) + len(token) for token in tokens if token in after]
    if not ends:
        return after[len(after.rstrip()) :] if after.strip() else ""
    opens_next_turn = re.search("user|human|inst", after, re.IGNORECASE)
    return after[min(ends) if opens_next_turn else max(ends) :]
