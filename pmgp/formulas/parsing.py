"""Reads a formula into its terms. `formulae` gives the syntax tree, and nothing is evaluated."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from formulae import expr
from formulae.parser import ParseError, Parser
from formulae.scanner import ScanError, Scanner

AREAS = "areas"
# Each function's fewest and most columns, and its options.
_FUNCTIONS = {
    "s": (1, 1, ("k", "period", "by")),
    "te": (2, 2, ("k",)),
    "gp": (1, 20, ("by",)),
    AREAS: (1, 1, ()),
    "offset": (1, 1, ()),
}
_HOW = (
    "A term is x, a:b, a*b, s(x), te(a, b), gp(a, b), areas(g), (1 + x | g) or offset(x). Work out "
    "anything else as a column beforehand, and put an odd name in backticks."
)


@dataclass(frozen=True)
class FormulaTerm:
    """One term on the right of a formula, such as `s(x, k=10)`.

    `kind` is a function's name, "product" for columns that multiply, or "group" for `(x | g)`.

    A product of no columns is the intercept.
    """

    kind: str
    columns: tuple[str, ...] = ()
    by: str | None = None
    k: int | None = None
    period: float | str | None = None
    has_level: bool = False  # whether a group's effects include an intercept

    @property
    def name(self) -> str:
        if self.kind == "product":
            return ":".join(self.columns) or "Intercept"
        if self.kind == "group":
            return f"({' + '.join([str(int(self.has_level)), *self.columns])} | {self.by})"
        options = [f"{key}={x}" for key, x in (("period", self.period), ("by", self.by)) if x]
        return f"{self.kind}({', '.join([*self.columns, *options])})"

    @property
    def reads(self) -> tuple[str, ...]:
        return self.columns if self.by is None else (*self.columns, self.by)


INTERCEPT = FormulaTerm("product")


class ModelFormula(NamedTuple):
    response: str
    terms: list[FormulaTerm]


def parse(formula: str) -> ModelFormula:
    if not isinstance(formula, str):
        raise TypeError(f'formula is {formula!r}. Pass text, such as "y ~ s(x)".')
    try:
        parser = Parser(Scanner(formula).scan(add_intercept=False))
        tree = parser.parse()
        if not parser.at_end():
            raise ParseError(f"Nothing joins {parser.peek().lexeme!r} to what is before it")
    except (ScanError, ParseError, IndexError, RecursionError) as error:
        cause = "A backtick is not closed" if isinstance(error, IndexError) else str(error)
        raise ValueError(f"formula cannot be read. {cause.rstrip('.')}. {_HOW}") from None
    if _operator(tree) != "~":
        raise ValueError(f'formula is {formula!r}. Put the response first, as in "y ~ s(x)".')
    response, terms = _column(tree.left), _sum(tree.right)
    names = [each.name for each in terms]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"formula has two terms called {twice[0]}. Keep one.")
    if any(response in each.reads for each in terms):
        raise ValueError(f"formula has the response {response!r} on both sides. Remove one.")
    return ModelFormula(response, terms)


def _operator(node: Any) -> str | None:
    return node.operator.lexeme if isinstance(node, expr.Binary | expr.Unary) else None


def _refused(node: Any) -> ValueError:
    if isinstance(node, expr.Call) and isinstance(node.callee, expr.Variable):
        what = f"{node.callee.name.lexeme}(…) where it cannot be"
    elif isinstance(node, expr.Literal):
        what = f"{node.value!r} where a column should be"
    else:
        what = f"{_operator(node) or 'an expression'} where it has no meaning"
    return ValueError(f"formula has {what}. {_HOW}")


def _column(node: Any) -> str:
    if isinstance(node, expr.QuotedName):
        return node.expression.lexeme[1:-1]
    if isinstance(node, expr.Variable) and node.level is None:
        return node.name.lexeme
    raise _refused(node)


def _signed(node: Any) -> Iterator[tuple[bool, Any]]:
    """Yield each summand, and whether it is added."""
    if (operator := _operator(node)) not in ("+", "-"):
        yield True, node
        return
    if isinstance(node, expr.Binary):
        yield from _signed(node.left)
    yield operator == "+", node.right


def _sum(node: Any) -> list[FormulaTerm]:
    """Return the terms of a sum, which starts with an intercept."""
    terms = [INTERCEPT]
    for is_added, each in _signed(node):
        is_digit = isinstance(each, expr.Literal) and repr(each.value) in ("0", "1")
        is_added = is_added == bool(each.value) if is_digit else is_added
        for term in [INTERCEPT] if is_digit else _expanded(each):
            others = [x for x in terms if _unordered(x) != _unordered(term)]
            if not is_added:
                terms = others
            elif len(others) == len(terms):
                terms.append(term)
    return terms


def _unordered(term: FormulaTerm) -> object:
    return frozenset(term.columns) if term.kind == "product" else term


def _expanded(node: Any) -> list[FormulaTerm]:
    if isinstance(node, expr.Call):
        return [_call(node)]
    if isinstance(node, expr.Grouping) and _operator(node.expression) == "|":
        within = _sum(node.expression.left)
        if not within or any(x.kind != "product" or len(x.columns) > 1 for x in within):
            raise ValueError("formula must have only 1 and columns before |, as in (1 + x | g).")
        slopes = tuple(column for each in within for column in each.columns)
        by = _column(node.expression.right)
        return [FormulaTerm("group", slopes, by, has_level=INTERCEPT in within)]
    return [FormulaTerm("product", each) for each in _products(node)]


def _products(node: Any) -> list[tuple[str, ...]]:
    if isinstance(node, expr.Grouping):
        return _products(node.expression)
    if not isinstance(node, expr.Binary) or (operator := _operator(node)) not in ("+", ":", "*"):
        return [(_column(node),)]
    left, right = _products(node.left), _products(node.right)
    both = [tuple(dict.fromkeys(a + b)) for a, b in product(left, right)]
    return {"+": left + right, ":": both, "*": left + right + both}[operator]


def _call(node: Any) -> FormulaTerm:
    if (kind := _column(node.callee)) not in _FUNCTIONS:
        raise _refused(node)
    (fewest, most, keys), options = _FUNCTIONS[kind], dict[str, Any]()
    for each in (x for x in node.args if isinstance(x, expr.Assign)):
        if (key := _column(each.name)) not in keys or key in options:
            takes = ", ".join(keys) or "no option"
            raise ValueError(f"formula gives {key}= to {kind}(…), which takes {takes}, once each.")
        options[key] = _column(each.value) if key == "by" else _setting(key, each.value)
    columns = tuple(_column(each) for each in node.args if not isinstance(each, expr.Assign))
    term = FormulaTerm(kind, columns, **options)
    if not fewest <= len(columns) <= most or len(set(term.reads)) < len(term.reads):
        raise ValueError(
            f"formula has {term.name}. Give s(…), areas(…) and offset(…) one column, te(…) two and "
            "gp(…) up to 20, and name none twice."
        )
    return term


def _setting(key: str, node: Any) -> Any:
    value = node.value if isinstance(node, expr.Literal) else None
    if key == "k" and not (type(value) is int and value >= 3):
        raise ValueError("formula must give k= a whole number of 3 or more.")
    if key == "period" and not (isinstance(value, str | int | float) and value):
        raise ValueError("formula must give period= a positive number, or text such as '7D'.")
    return value
