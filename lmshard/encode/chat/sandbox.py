"""The Jinja environment in which chat templates run, and the limits on what they may use.

The environment is Jinja's immutable sandbox with what transformers adds to it. Importing it from there would take
seconds; tests/encode/test_environment.py compares the two.

The sandbox keeps a template from Python's objects, but not from using up the machine. So `limits` sets a CPU timer and
a limit on the process's memory. Both are set once for a batch; a rendering only records in `current` that it has begun.
"""

import json
import resource
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.exceptions import SecurityError, TemplateError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from lmshard.encode.chat.conversation import Conversation

# For one rendering. A long conversation is allowed more output and more time.
MAX_CHARACTERS = 16_000_000
MAX_SECONDS = 3
MAX_MEMORY = 1 << 30
_OUTPUT_PER_CHARACTER = 8
_CHARACTERS_PER_SECOND = 100_000
_PAIRS_PER_SECOND = 25_000  # of messages and tool calls, since some templates scan them all for each one
_MAX_POWER_BITS = 1 << 16
_TICK_SECONDS = 0.1
_KILL_SECONDS = 30

_DICT_ATTRIBUTES = frozenset(dir({}))
_LOOP_COUNTERS = frozenset({"first", "last", "index", "index0"})
_TEXT_METHODS = frozenset({"strip", "lstrip", "rstrip", "split", "startswith", "endswith"})


class LimitExceeded(BaseException):
    """The message follows "the chat template". It is no Exception, because Jinja swallows some of those."""


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self.filters["tojson"] = _to_json
        self.globals.update(
            dict=_DictMaker(), namespace=_PublicNamespace, raise_exception=_raise_exception, strftime_now=_strftime_now
        )
        self._safe_attributes: set[tuple[type, str]] = set()

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Refuse a huge repetition or power before it is computed."""
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            if (left.bit_length() - 1) * right > _MAX_POWER_BITS:
                raise LimitExceeded(f"computes a power of over {_MAX_POWER_BITS:,} bits")
        elif operator == "*":
            items, count = (right, left) if isinstance(left, int) else (left, right)
            if isinstance(items, Sequence) and isinstance(count, int) and len(items) * count > MAX_CHARACTERS:
                raise LimitExceeded(f"repeats a text or list to a length of over {MAX_CHARACTERS:,}")
        return super().call_binop(context, operator, left, right)

    # The next three methods change no result. They are shortcuts for what templates do most.

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja would first try `message.role` as an attribute, and catch the error."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        if type(obj) is str and attribute in _TEXT_METHODS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A string's method wants no context, and Jinja takes longer to find that out than to call it."""
        if type(obj) is BuiltinMethodType and type(obj.__self__) is str and kwargs.keys() <= {"_loop_vars"}:
            return obj(*args)
        return super().call(context, obj, *args, **kwargs)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """The answer depends only on the type and the name."""
        if (type(obj), attr) in self._safe_attributes:
            return True
        safe = super().is_safe_attribute(obj, attr, value)
        if safe:
            self._safe_attributes.add((type(obj), attr))
        return safe


def is_generation_block(node: nodes.Node) -> bool:
    return isinstance(node, nodes.CallBlock) and getattr(node.call.node, "name", "") == "write_generation"


class _GenerationTag(Extension):
    """{% generation %} writes its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("write_generation"), [], [], body, lineno=line)

    def write_generation(self, caller: Callable[[], str]) -> str:
        return caller()


class _DictMaker:
    """The class itself would lead a template to Python's other classes."""

    def __call__(self, /, *items: Any, **named: Any) -> dict[Any, Any]:
        return dict(*items, **named)

    def fromkeys(self, *arguments: Any) -> dict[Any, Any]:
        return dict.fromkeys(*arguments)


class _PublicNamespace(Namespace):
    """Python would act on an attribute such as `__html__`."""

    def __init__(self, /, *items: Any, **named: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*items, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(name, str) and name.startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}, which begins with an underscore")
        Namespace.__setitem__(self, name, value)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes HTML, and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


@dataclass
class _Progress:
    """What the timer knows of the rendering that is under way."""

    conversation: Conversation | None = None  # None between renderings
    ticks: int = 0


current = _Progress()  # one for the process, as its signal handler is


def max_output(conversation: Conversation) -> int:
    return MAX_CHARACTERS + _OUTPUT_PER_CHARACTER * len(str(conversation))


def _max_seconds(conversation: Conversation) -> int:
    items = sum(1 + len(message.get("tool_calls", ())) for message in conversation.messages)
    return MAX_SECONDS + len(str(conversation)) // _CHARACTERS_PER_SECOND + items * items // _PAIRS_PER_SECOND


@contextmanager
def limits() -> Iterator[None]:
    """Limit the CPU time and the memory of each rendering in this block, which must run in the main thread."""
    memory_limits = resource.getrlimit(resource.RLIMIT_DATA)
    seconds = MAX_SECONDS

    def tick(*_: object) -> None:
        nonlocal seconds
        # Python cannot interrupt one operation in C. If one keeps this from running, SIGVTALRM ends the process.
        signal.setitimer(signal.ITIMER_VIRTUAL, _KILL_SECONDS)
        if current.conversation is None or current.ticks == 0:
            _limit_memory(*memory_limits)  # anew, so that what earlier renderings gave does not count
            seconds = MAX_SECONDS
        if current.conversation is None:
            return
        current.ticks += 1
        if current.ticks * _TICK_SECONDS >= seconds:
            seconds = _max_seconds(current.conversation)  # which is too slow to work out for every rendering
            if current.ticks * _TICK_SECONDS >= seconds:
                raise LimitExceeded(f"takes over {seconds:,} s of CPU time")

    _limit_memory(*memory_limits)
    handler = signal.signal(signal.SIGPROF, tick)
    kill_timer = signal.setitimer(signal.ITIMER_VIRTUAL, _KILL_SECONDS)
    tick_timer = signal.setitimer(signal.ITIMER_PROF, _TICK_SECONDS, _TICK_SECONDS)
    try:
        yield
    finally:
        current.conversation = None
        signal.setitimer(signal.ITIMER_PROF, *tick_timer)
        signal.signal(signal.SIGPROF, handler or signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_VIRTUAL, *kill_timer)
        resource.setrlimit(resource.RLIMIT_DATA, memory_limits)


def _limit_memory(soft: int, hard: int) -> None:
    """Let the process grow by MAX_MEMORY, within the limits that it was given. Only Linux enforces this."""
    if sys.platform == "linux":
        data_pages = int(Path("/proc/self/statm").read_bytes().split()[5])
        limit = data_pages * resource.getpagesize() + MAX_MEMORY
        resource.setrlimit(resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard))
