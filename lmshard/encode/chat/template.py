"""Compile a chat template, and render conversations with it, recording where each message is written.

Comparing the renderings of a conversation's prefixes goes wrong on templates that rewrite earlier turns. So the
template's own loop is traced instead: calls of a tracer are added to its syntax tree before it is compiled.
"""

import re
from collections.abc import Callable
from datetime import datetime, timezone
from typing import Any, NamedTuple

from jinja2 import nodes
from jinja2.runtime import Context

from lmshard.encode.chat import sandbox
from lmshard.encode.chat.conversation import Conversation, Message
from lmshard.encode.chat.sandbox import LimitExceeded, Sandbox, is_generation_block
from lmshard.encode.chat.tokens import Span
from lmshard.errors import LmshardError, brief
from lmshard.format.events import BadRecord

_COPY = -1  # stands for the index of an assistant's message that the template has built itself
_DEEP_RECORD = 32  # levels; a real template makes a call or two for each


class Rendering(NamedTuple):
    text: str
    turns: dict[int, Span]  # by the message's index in the conversation
    tagged: list[Span]  # inside {% generation %}


class ChatTemplate:
    """Make it and use it within `sandbox.limits()`. Either may raise LimitExceeded."""

    def __init__(self, source: str, variables: dict[str, str], now: str | None) -> None:
        self.source = source
        environment = Sandbox()
        environment.filters["lmshard_mark"] = _Tracer.mark
        self._variables: dict[str, Any] = {**environment.globals, "documents": None, **variables}
        if now is not None:
            self._variables["strftime_now"] = _clock_at(datetime.fromisoformat(now))
        sandbox.current.ticks = 0
        sandbox.current.conversation = Conversation([], None, {})  # compiling evaluates constant expressions
        try:
            tree = environment.parse(source)
            had_tags = _has_tags(tree)
            tree.body = _instrument(tree.body)
            # Instrumenting replaces each tag that it can trace. If one is left, as in a macro, none can be relied on.
            self.has_tags = had_tags and not _has_tags(tree)
            tree.set_environment(environment).set_lineno(1)
            self._template = environment.from_string(tree)
        except MemoryError:
            raise _out_of_memory() from None
        except Exception as error:
            raise LmshardError(
                f"The chat template does not compile ({brief(error)}). Fix it, or pass another with --chat-template."
            ) from None
        finally:
            sandbox.current.conversation = None

    def render(self, conversation: Conversation, generation_prompt: bool = False) -> Rendering:
        """Raises BadRecord if the template fails, and RecursionError if the record is nested too deeply for it."""
        tracer = _Tracer(conversation.messages)
        variables = {
            **self._variables,
            **conversation.variables,
            "messages": conversation.messages,
            "tools": conversation.tools,
            "add_generation_prompt": generation_prompt,
            "lmshard_tracer": tracer,
        }
        chunks = []
        max_output = sandbox.MAX_CHARACTERS
        sandbox.current.ticks = 0
        sandbox.current.conversation = conversation
        template = self._template
        try:  # Jinja's low-level API. `generate` does the same, but copies the variables three times more.
            for chunk in template.root_render_func(Context(template.environment, variables, None, template.blocks)):
                chunks.append(chunk)
                tracer.position += len(chunk)
                # The conversation is measured only when the fixed allowance is used up.
                if tracer.position > max_output and tracer.position > (max_output := sandbox.max_output(conversation)):
                    raise LimitExceeded(f"writes over {max_output:,} characters")
            return tracer.rendering("".join(chunks))
        except MemoryError:
            raise _out_of_memory() from None
        except RecursionError:
            if _is_nested(conversation, _DEEP_RECORD):
                raise
            raise LimitExceeded("nests its calls too deeply") from None
        except Exception as error:  # a template is a program, and can fail in any way
            detail = (
                f"the chat template refuses this conversation ({brief(error)}). Fix it, or pass another --chat-template"
            )
            raise BadRecord("template_error", detail) from None
        finally:
            sandbox.current.conversation = None


def _out_of_memory() -> LimitExceeded:
    return LimitExceeded(f"needs over {sandbox.MAX_MEMORY >> 20:,} MiB of memory")


def _clock_at(now: datetime) -> Callable[[str], str]:
    """The C library would work out %s, the seconds since 1970, in the machine's own time zone."""
    seconds = str(int(now.replace(tzinfo=timezone.utc).timestamp()))

    def strftime_now(format: str) -> str:
        return now.strftime(re.sub("%[%s]", lambda code: seconds if code[0] == "%s" else code[0], format))

    return strftime_now


def _is_nested(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 1 or any(_is_nested(item, levels - 1) for item in items)


class _Tracer:
    """Records where the template writes each message. The template calls `mark` as it runs, with these events:

    - "loop" before a for loop, "item" at the start of each pass through it, and "done" after it;
    - "set" when it picks an item of a list by its index;
    - "tag" and "untag" around a {% generation %} block.
    """

    def __init__(self, messages: list[Message]) -> None:
        self._messages = messages
        self._indices = {id(message): index for index, message in enumerate(messages)}
        # For each loop or block that is running: the index of the message that it is writing, if any, and where that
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
                self._open[-1] = (self._indices.get(id(targets[0])), self._open[-1][1])
            return ""
        index, start = self._open.pop()
        if event == "untag":
            self._tagged.append((start, self.position))
        elif index is not None and start < self.position:
            self._wrote(index, (start, self.position))
        if event == "item":
            self._open.append((self._index_of(targets), self.position))
        return ""

    def _index_of(self, targets: tuple[Any, ...]) -> int | None:
        for item in targets:
            if id(item) in self._indices:
                return self._indices[id(item)]
            if type(item) is dict and item.get("role") == "assistant":
                return _COPY
        return None

    def _wrote(self, index: int, span: Span) -> None:
        enclosing = [outer for outer, _ in self._open if outer is not None] if self._open else []
        if not enclosing and index == _COPY:
            self._copies.append(span)
        elif not enclosing:
            self._turns[index] = span
        elif index != _COPY and index not in enclosing:  # one turn holds another, as a call may hold its result
            self._turns.setdefault(index, span)

    def rendering(self, text: str) -> Rendering:
        if self._copies:
            answers = [index for index, message in enumerate(self._messages) if message["role"] == "assistant"]
            if len(answers) == len(self._copies) and self._turns.keys().isdisjoint(answers):  # none was merged
                self._turns.update(zip(answers, self._copies))
        return Rendering(text, self._turns, self._tagged)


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
        elif is_generation_block(node):
            assert isinstance(node, nodes.CallBlock)
            result += [mark("tag"), nodes.Scope(_instrument(node.body)), mark("untag")]
        else:
            if isinstance(node, nodes.If):
                for branch in (node, *node.elif_):
                    branch.body = _instrument(branch.body)
                node.else_ = _instrument(node.else_)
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


def _has_tags(tree: nodes.Template) -> bool:
    return any(map(is_generation_block, tree.find_all(nodes.CallBlock)))
