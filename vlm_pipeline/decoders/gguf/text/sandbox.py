"""A Jinja environment for templates from unknown files: no way into Python, bounded time and memory."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from time import thread_time
from typing import Any, cast

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 3.0  # of processor time, for one rendering
MAX_VALUE_SIZE = 5_000_000  # of one value, in characters
MAX_TOTAL_SIZE = 200_000_000  # of all the values that one rendering makes
MAX_NUMBER = 2**64

_MAX_WIDTH = 32  # of an indent, or any other number given to a multiplying call
_ITEM_SIZE = 16  # what an item of a list counts for
# These turn a small argument into a huge result, and chat templates have no use for them.
_BANNED = {"batch", "center", "expandtabs", "format_map", "lipsum", "ljust", "pprint", "rjust"}
_BANNED |= {"slice", "sum", "to_bytes", "translate", "urlize", "wordwrap", "zfill"}
_MULTIPLYING = {"indent", "join", "lstrip", "replace", "round", "rstrip", "strip", "tojson", "trim"}
_WIDE_FIELD = re.compile(r"%(\([^)]*\))?[-#0 +.\d]*(\d{3}|\*)|\{[^{}]*:[^{}]*(\d{3}|\{)")


@dataclass
class _Budget:
    deadline: float
    size: int = MAX_TOTAL_SIZE


_budget: ContextVar[_Budget] = ContextVar("template_budget")


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def load(self, source: str) -> Template:
        """Compile a template, once all filters and globals are in place."""
        self.globals = {name: value for name, value in self.globals.items() if name not in _BANNED}
        self.globals["namespace"] = _OpaqueNamespace
        self.filters = {name: _metered(name, use) for name, use in self.filters.items() if name not in _BANNED}
        self.filters |= {"_charge": _charge, "_paced": _paced}
        tree = _Meter().visit(self.parse(source))
        _budget.set(_Budget(thread_time() + MAX_SECONDS))  # compiling evaluates constant expressions
        return self.from_string(tree.set_environment(self))

    def render(self, template: Template, variables: Mapping[str, Any]) -> str:
        _budget.set(_Budget(thread_time() + MAX_SECONDS))
        text: str = _charge(template.render(variables))
        return text

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        banned = attr in _BANNED and isinstance(obj, str | bytes | int)
        return not banned and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (formatter := super().wrap_str_format(value)) is None:
            return None

        def format_text(*args: Any, **kwargs: Any) -> str:
            _foresee("format", value.__self__, [*args, *kwargs.values()])
            return formatter(*args, **kwargs)

        return format_text

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _charge(None)
        if isinstance(owner := getattr(function, "__self__", None), str | bytes):
            args = tuple(map(_unrolled, args))
            _foresee(function.__name__, owner, args)
        return _charge(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str | bytes):
            _foresee("format", left, [right])
        elif operator == "**":
            _require(abs(right) <= MAX_NUMBER.bit_length())
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            times, value = (left, right) if isinstance(left, int) else (right, left)
            _require(times * _size(value) <= MAX_VALUE_SIZE)
        return _charge(super().call_binop(context, operator, left, right))


class _OpaqueNamespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its contents can grow after it was measured


class _Meter(NodeTransformer):
    """Charges for what the sandbox has no hook for: loops, output, `~`, slices and literals."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_paced", cast(nodes.Expr, node.iter))
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_through("_charge", child) for child in node.nodes]
        return _through("_charge", node) if isinstance(node, nodes.Expr) and _makes_value(node) else node


def _makes_value(node: nodes.Expr) -> bool:
    return (
        isinstance(node, nodes.Concat | nodes.List | nodes.Dict)
        or (isinstance(node, nodes.Tuple) and node.ctx == "load")
        or (isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice))
    )


def _through(name: str, node: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja's own first argument

    @wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        args = tuple(map(_unrolled, args))
        _foresee(name, args[skipped], [*args[skipped + 1 :], *kwargs.values()])
        return _charge(function(*args, **kwargs))

    return metered


def _foresee(name: str, subject: Any, arguments: Iterable[Any]) -> None:
    """Refuse, before it is made, a call that costs the product of its arguments' sizes."""
    if name == "format":
        text = str(subject)
        _require(not _WIDE_FIELD.search(text))
        _require((text.count("%") + text.count("{")) * _size(list(arguments)) <= MAX_TOTAL_SIZE)
    elif name in _MULTIPLYING:
        for argument in arguments:
            _require(not isinstance(argument, int) or abs(argument) <= _MAX_WIDTH)
            _require(_size(subject) * _size(argument) <= MAX_TOTAL_SIZE)


def _unrolled(value: Any) -> Any:
    """A lazy sequence as a list, so that it can be measured."""
    is_lazy = isinstance(value, Iterator) and not isinstance(value, LoopContext)
    return _charge(list(_paced(value))) if is_lazy else value


def _paced(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _charge(None)
        yield item


def _charge(value: Any) -> Any:
    budget, size = _budget.get(), _size(value)
    budget.size -= size
    _require(size <= MAX_VALUE_SIZE and budget.size >= 0)
    _require(not isinstance(value, int) or abs(value) <= MAX_NUMBER)
    if thread_time() > budget.deadline:
        raise SecurityError(f"it ran for over {MAX_SECONDS:g} seconds")
    return value


def _size(value: Any) -> int:
    """About the length of a value in print, or anything over the limit."""
    size, pending = 0, [value]
    while pending and size <= MAX_VALUE_SIZE:
        item = pending.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, range):
            size += _ITEM_SIZE * len(item)
        elif isinstance(item, list | tuple | dict | MappingView):
            size += _ITEM_SIZE * len(item)
            pending.extend(item.items() if isinstance(item, dict) else item)  # type: ignore[arg-type]
    return size


def _require(small_enough: bool) -> None:
    if not small_enough:
        raise SecurityError("it asks for too much memory")
