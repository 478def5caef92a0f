"""The sandbox for chat templates, made to count what a template does against a Budget.

Every pass of a loop and every call is a step. Every value that a template builds is measured, and so is its output.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.visitor import NodeTransformer

from lmshard.encode.chat import growth
from lmshard.encode.chat.budget import DEPTH, Budget, Runaway, size_of
from lmshard.encode.chat.environment import TemplateEnvironment

# These filters pick from their input, so they need no measuring.
_PICKING = {
    *("count", "d", "default", "dictsort", "first", "items", "last", "length", "list", "max", "min"),
    *("reject", "rejectattr", "reverse", "select", "selectattr", "sort", "unique"),
}
_DICT_ATTRIBUTES = frozenset(dir({}))
_LOOP_COUNTERS = frozenset({"first", "last", "index", "index0"})


class TooDeep(Runaway):
    """Either the template never stops calling itself, or it follows a record that is nested very deeply."""


class BoundedSandbox(TemplateEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self.code_generator_class = _CountingGenerator
        self.budget = budget
        self.filters = {name: self._counted(name, function) for name, function in self.filters.items()}
        self._depth = 0
        self._safe_attributes: set[tuple[type, str]] = set()

    def _counted(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        if name in _PICKING:
            return function
        budget, grows_by = self.budget, growth.OF_FILTERS.get(name)
        first = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja passes some filters its own state first

        @functools.wraps(function)
        def counted(*args: Any, **kwargs: Any) -> Any:
            if name == "join":
                args = _listed(args)
            if grows_by:
                budget.require_room(grows_by(*args[first:], **kwargs))
            result = function(*args, **kwargs)
            return self._counted_items(result) if name == "map" else budget.made(result)

        return counted

    def _counted_items(self, items: Iterable[Any]) -> Iterator[Any]:
        size = 0
        for item in items:
            size += size_of(item)
            self.budget.require_room(size)
            yield item

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator != "%" or type(left) is not int:
            self.budget.spend(max(growth.of_operator(operator, left, right), 0))
        return self.binop_table[operator](left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.budget.step()
        if type(function) is BuiltinMethodType and type(function.__self__) is dict:
            return super().call(context, function, *args, **kwargs)  # such as `get`, which makes nothing
        if not isinstance(function, Macro):
            args = self._require_room_for_call(function, args, kwargs)
        if self._depth >= DEPTH:
            raise TooDeep(f"nests calls over {DEPTH} deep")
        self._depth += 1
        try:
            return self.budget.made(super().call(context, function, *args, **kwargs))
        finally:
            self._depth -= 1

    def _require_room_for_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Returns the arguments to call it with."""
        name = getattr(function, "__name__", "")
        if name not in growth.OF_METHODS and name not in growth.OF_FUNCTIONS:
            return args
        named = {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}
        if name in growth.OF_FUNCTIONS:
            self.budget.require_room(growth.OF_FUNCTIONS[name](*args, **named))
            return args
        if name == "join":
            args = _listed(args)
        method = function if hasattr(function, "__self__") else function.__wrapped__  # Jinja wraps `format`
        self.budget.require_room(growth.OF_METHODS[name](method.__self__, *args, **named))
        return args

    # The next two methods change no result. They win back the time that counting takes.

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja would first try `message.role` as an attribute, and catch the error."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """The answer depends only on the type and the name."""
        if (type(obj), attr) in self._safe_attributes:
            return True
        safe = super().is_safe_attribute(obj, attr, value)
        if safe:
            self._safe_attributes.add((type(obj), attr))
        return safe

    def new_buffer(self) -> "_Output":
        return _Output(self.budget)


def _listed(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """With lists for iterators, whose items can then be counted."""
    return tuple(list(each) if isinstance(each, Iterator) else each for each in args)


class _Output(list[str]):
    """What a macro or a `set`, `filter` or `call` block has written so far."""

    __slots__ = ("_budget", "_size")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._size = 0

    def append(self, text: str) -> None:
        self._size += len(text)
        if self._size > self._budget.most_characters:
            self._budget.require_room(self._size)
        list.append(self, text)

    def extend(self, texts: Iterable[str]) -> None:
        for text in texts:
            self.append(text)


def _budget_call(method: str, *arguments: nodes.Expr) -> nodes.Expr:
    """A node that no template can spell."""
    return nodes.Call(nodes.EnvironmentAttribute(f"budget.{method}"), list(arguments), [], None, None, lineno=1)


class _Counting(NodeTransformer):
    """Adds the budget's calls to a template's tree."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        if node.test is None:
            node.body.insert(0, nodes.ExprStmt(_budget_call("step"), lineno=1))
        else:
            node.test = nodes.And(_budget_call("step"), node.test, lineno=1)
        return node

    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        if _holds_a_constant(node):  # so it is a sum of texts or of numbers, and only the whole needs measuring
            return _budget_call("made", self._terms_visited(node))
        return _budget_call("add", self.visit(node.left), self.visit(node.right))

    def _terms_visited(self, node: nodes.Expr) -> Any:
        if not isinstance(node, nodes.Add):
            return self.visit(node)
        node.left, node.right = self._terms_visited(node.left), self._terms_visited(node.right)
        return node

    def _measured(self, node: nodes.Expr) -> nodes.Node:
        if getattr(node, "ctx", "load") != "load":  # a tuple that is assigned to
            return node
        if all(isinstance(child, nodes.Const) for child in node.iter_child_nodes()):
            return node
        self.generic_visit(node)
        return _budget_call("made", node)

    visit_Concat = visit_List = visit_Tuple = visit_Dict = _measured


def _holds_a_constant(node: nodes.Expr) -> bool:
    if isinstance(node, nodes.Add):
        return _holds_a_constant(node.left) or _holds_a_constant(node.right)
    return isinstance(node, nodes.Const)


class _CountingGenerator(CodeGenerator):
    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        super().visit_Template(_Counting().visit(node).set_environment(self.environment), frame)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        if isinstance(node.node, nodes.EnvironmentAttribute):  # the budget's, which needs no slow sandboxed call
            self.visit(node.node, frame)
            self.write("(")
            for argument in node.args:
                self.visit(argument, frame)
                self.write(", ")
            self.write(")")
        else:
            super().visit_Call(node, frame, forward_caller=forward_caller)

    def buffer(self, frame: Frame) -> None:
        frame.buffer = self.temporary_identifier()
        self.writeline(f"{frame.buffer} = environment.new_buffer()")
