"""Make a template report which message it is writing.

Comparing the renderings of a conversation's prefixes goes wrong on templates that rewrite earlier turns, so the
template's own loop is traced instead.
"""

from typing import Any, NamedTuple

from jinja2 import nodes

from lmshard.encode.chat.conversation import Message
from lmshard.encode.chat.offsets import Span

_COPY = -1  # stands for the place of an assistant's message that the template has built itself


class Rendering(NamedTuple):
    text: str
    turns: dict[int, Span]  # by the message's place in the conversation
    tagged: list[Span]  # inside {% generation %}


class Tracer:
    """Records where the template writes each message. The template calls `mark` as it runs, with these events:

    - "loop" before a for loop, "item" at the start of each pass through it, and "done" after it;
    - "set" when it picks an item of a list by its index;
    - "tag" and "untag" around a {% generation %} block.
    """

    def __init__(self, messages: list[Message]) -> None:
        self._messages = messages
        self._places = {id(message): place for place, message in enumerate(messages)}
        # For each loop or block that is running: the place of the message that it is writing, if any, and where that
        # output began. These are plain tuples because `mark` runs for every message.
        self._open: list[tuple[int | None, int]] = []
        self.position = 0
        self._turns: dict[int, Span] = {}
        self._copies: list[Span] = []
        self._tagged: list[Span] = []

    def mark(self, event: str, *targets: Any) -> str:
        if event in ("loop", "tag"):
            self._open.append((None, self.position))
            return ""
        if event == "set":
            if self._open and self._open[-1][0] is None:
                self._open[-1] = (self._places.get(id(targets[0])), self._open[-1][1])
            return ""
        place, start = self._open.pop()
        if event == "untag":
            self._tagged.append((start, self.position))
        elif place is not None and start < self.position:
            self._wrote(place, (start, self.position))
        if event == "item":
            self._open.append((self._place_of(targets), self.position))
        return ""

    def _place_of(self, targets: tuple[Any, ...]) -> int | None:
        for item in targets:
            if id(item) in self._places:
                return self._places[id(item)]
            if type(item) is dict and item.get("role") == "assistant":
                return _COPY
        return None

    def _wrote(self, place: int, span: Span) -> None:
        enclosing = [outer for outer, _ in self._open if outer is not None] if self._open else []
        if not enclosing and place == _COPY:
            self._copies.append(span)
        elif not enclosing:
            self._turns[place] = span
        elif place != _COPY and place not in enclosing:  # one turn holds another, as a call may hold its result
            self._turns.setdefault(place, span)

    def rendering(self, text: str) -> Rendering:
        if self._copies:
            answers = [place for place, message in enumerate(self._messages) if message["role"] == "assistant"]
            if len(answers) == len(self._copies) and self._turns.keys().isdisjoint(answers):  # none was merged
                self._turns.update(zip(answers, self._copies))
        return Rendering(text, self._turns, self._tagged)


def instrument(body: list[nodes.Node]) -> list[nodes.Node]:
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
            node.body = [mark("item", *loop_variables), *instrument(node.body)]
            result += [mark("loop"), node, mark("done")]
        elif _is_generation(node):
            assert isinstance(node, nodes.CallBlock)
            result += [mark("tag"), nodes.Scope(instrument(node.body)), mark("untag")]
        else:
            if isinstance(node, nodes.If):
                for branch in (node, *node.elif_):
                    branch.body = instrument(branch.body)
                node.else_ = instrument(node.else_)
            result.append(node)
            if _picks_by_index(node):
                assert isinstance(node, nodes.Assign) and isinstance(node.target, nodes.Name)
                result.append(mark("set", nodes.Name(node.target.name, "load")))
    return result


def _picks_by_index(node: nodes.Node) -> bool:
    """Such as `set message = messages[i]`."""
    if not isinstance(node, nodes.Assign) or not isinstance(node.target, nodes.Name):
        return False
    return isinstance(node.node, nodes.Getitem) and isinstance(node.node.arg, nodes.Name)


def _is_generation(node: nodes.Node) -> bool:
    return isinstance(node, nodes.CallBlock) and getattr(node.call.node, "name", "") == "_generation_support"


def has_generation(tree: nodes.Template) -> bool:
    return any(_is_generation(node) for node in tree.find_all(nodes.CallBlock))
