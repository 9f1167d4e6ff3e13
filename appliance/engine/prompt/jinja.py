"""Jinja as chat templates expect it, for templates that nobody has vouched for.

Jinja's sandbox keeps a template away from Python. This adds a budget of time and memory, so it
offers only the filters and methods whose cost can be told.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import wraps
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.filters import do_indent, make_attrgetter
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import SandboxedEnvironment, safe_range
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from appliance.engine.prompt.budget import Budget
from appliance.engine.prompt.marks import restore_marks_in_json

MAX_SOURCE_LENGTH = 2**19

_PICKING_FILTERS = frozenset({
    "abs", "count", "d", "default", "dictsort", "first", "float", "int", "items", "last", "length",
    "list", "map", "max", "min", "reject", "rejectattr", "reverse", "select", "selectattr", "sort",
    "unique",
})  # fmt: skip
_PRINTING_FILTERS = frozenset({
    "capitalize", "lower", "string", "title", "trim", "truncate", "upper", "wordcount",
})  # fmt: skip
_METHODS: dict[type, set[str]] = {
    str: {
        "capitalize", "count", "endswith", "find", "format", "index", "isalnum", "isalpha",
        "isdigit", "islower", "isspace", "isupper", "join", "lower", "lstrip", "partition",
        "removeprefix", "removesuffix", "replace", "rfind", "rindex", "rpartition", "rsplit",
        "rstrip", "split", "splitlines", "startswith", "strip", "title", "upper",
    },
    list: {"append", "copy", "count", "extend", "index", "pop"},
    tuple: {"count", "index"},
    dict: {"copy", "get", "items", "keys", "pop", "update", "values"},
}  # fmt: skip
_STORING_METHODS = frozenset({"append", "extend", "update"})

_budget: ContextVar[Budget] = ContextVar("budget")


class TemplateFailure(Exception):
    """A template did not compile, refused its input, or broke a limit."""


class Program:
    """A compiled template. Any thread may run it."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE_LENGTH:
            raise TemplateFailure(f"it is longer than {MAX_SOURCE_LENGTH} characters")
        environment = _Environment()
        try:
            tree = _Meter().visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment))
        except Exception as error:
            raise TemplateFailure(f"it does not compile: {_reason(error)}") from None

    def run(self, variables: Mapping[str, Any]) -> str:
        budget = Budget(variables)
        running = _budget.set(budget)
        try:
            text: str = budget.made(self._template.render(variables))
        except Exception as error:  # Foreign code can raise anything.
            raise TemplateFailure(_reason(error)) from None
        finally:
            _budget.reset(running)
        return text


def _reason(error: Exception) -> str:
    return "it nests too deeply" if isinstance(error, RecursionError) else str(error)[:300]


class _Environment(SandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            extensions=["jinja2.ext.do", "jinja2.ext.loopcontrols", _GenerationTag],
        )
        self.globals = {
            "dict": dict,
            "namespace": _Namespace,
            "raise_exception": _raise_exception,
            "range": safe_range,
        }
        printing: dict[str, Callable[..., Any]] = {
            **{name: self.filters[name] for name in _PRINTING_FILTERS},
            "format": lambda text, *given, **named: self._modulo(str(text), named or given),
            "from_json": json.loads,
            "indent": _indent,
            "replace": _replace,
            "safe": str,  # Jinja's own would escape, as HTML, whatever is added to its result.
            "tojson": _tojson,
        }
        self.filters = {
            **{name: _paying(self.filters[name]) for name in _PICKING_FILTERS},
            **{name: _paying(function, prints=True) for name, function in printing.items()},
            "join": _paying(self._join),
            "budget.made": lambda value: _budget.get().made(value),
            "budget.printed": lambda value: _budget.get().printed(value),
            "budget.metered": lambda values: _budget.get().metered(values),
        }
        # Jinja's own apply `%` to anything, and on a string that is formatting.
        self.tests |= {
            "divisibleby": lambda number, divisor: int(number) % divisor == 0,
            "even": lambda number: int(number) % 2 == 0,
            "odd": lambda number: int(number) % 2 == 1,
        }

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Most look-ups are of a message's keys, which Jinja reaches only through an exception.
        if type(obj) is dict and attribute not in _METHODS[dict] and attribute in obj:
            return obj[attribute]
        # Gemma's reads a namespace for every pair of messages. One holds only what was put there.
        if type(obj) is _Namespace and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, LoopContext | Namespace):
            return super().is_safe_attribute(obj, attr, value)
        return attr in _METHODS.get(type(obj), ())

    def call(self, context: Context, function: Any, /, *given: Any, **named: Any) -> Any:
        budget = _budget.get()
        # Jinja wraps `str.format` in a function of its own.
        method = getattr(function, "__wrapped__", function)
        owner = getattr(method, "__self__", None)
        if isinstance(owner, str):
            given = tuple(list(each) if isinstance(each, Iterator) else each for each in given)
            own = [value for name, value in named.items() if not name.startswith("_")]
            budget.before_text(method.__name__, owner, [*given, *own])
        elif isinstance(owner, list | dict) and method.__name__ in _STORING_METHODS:
            budget.printed(given)
        return budget.made(super().call(context, function, *given, **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator != "+":
            budget.before_operator(operator, left, right)
        return budget.made(self.binop_table[operator](left, right))

    def _modulo(self, text: str, given: Any) -> str:
        _budget.get().before_operator("%", text, given)
        return str(text % given)

    def _join(self, values: Any, d: Any = "", attribute: str | None = None) -> str:
        items = list(values if attribute is None else map(make_attrgetter(self, attribute), values))
        separator = str(_budget.get().printed(d))
        _budget.get().before_text("join", separator, [items])
        return separator.join(map(str, items))


class _Meter(NodeTransformer):
    """Makes a template pay for what Jinja compiles to plain Python, out of the sandbox's sight."""

    def generic_visit(self, node: nodes.Node, *given: Any, **named: Any) -> nodes.Node:
        node = super().generic_visit(node)
        match node:
            case nodes.For():
                node.iter = _through("metered", node.iter)
            case nodes.Output() | nodes.Concat():
                node.nodes = [_through("printed", child) for child in node.nodes]
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _through("printed", node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _through("made", node)
        return node


def _through(payment: str, node: nodes.Node) -> nodes.Expr:
    return nodes.Filter(node, f"budget.{payment}", [], [], None, None, lineno=node.lineno)


class _GenerationTag(Extension):
    """`{% generation %}` tells trainers which text is the model's, and changes nothing here."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        """Leaves out the contents, which the budget cannot see."""
        return "namespace"


def _paying(function: Callable[..., Any], *, prints: bool = False) -> Callable[..., Any]:
    @wraps(function)
    def paid(*given: Any, **named: Any) -> Any:
        budget = _budget.get()
        if prints:
            for value in (*given, *named.values()):
                budget.printed(value)
        result = function(*given, **named)
        if isinstance(result, Iterator):
            return budget.metered(result)
        return budget.made(result)

    return paid


def _raise_exception(message: object) -> NoReturn:
    raise TemplateError(str(_budget.get().printed(message)))


def _replace(text: Any, old: Any, new: Any, count: int = -1) -> str:
    _budget.get().before_text("replace", str(text), [old, new])
    return str(text).replace(str(old), str(new), count)


def _indent(text: str, width: int | str = 4, first: bool = False, blank: bool = False) -> str:
    each = len(width) if isinstance(width, str) else max(width, 0)
    _budget.get().spend(each * (len(text.splitlines()) + 1))
    return do_indent(text, width, first, blank)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """As in `transformers`: keys keep their order, and nothing is escaped for HTML."""
    if (indent or 0) > 8 or len("".join(separators or ())) > 8:
        raise TemplateError("tojson takes only a short indent and short separators")
    text = json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return restore_marks_in_json(text) if ensure_ascii else text
