"""What a variable can hold while a constructor runs on a config whose values are not known."""

import ast
import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Formula:
    """A Python expression over the config `c`, its JSON `raw`, and the loop variables."""

    text: str


UNKNOWN = Formula("unknown")
"""Evaluating it fails, so a config that needs it is built for real instead."""

UNSET = Formula("absent")


@dataclass(frozen=True)
class Choice:
    test: str
    yes: Any
    no: Any


@dataclass(eq=False)
class Instance:
    """A module or a config under construction."""

    cls: type
    depth: int
    """How many clauses were open when it was made."""

    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Config:
    """A finished config, as a module's constructor sees it."""

    text: str
    cls: type
    overrides: dict[str, Any] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Repeat:
    """A list with one `item` for each value of a loop variable."""

    variable: str
    count: str
    item: Any


@dataclass(frozen=True)
class Tensor:
    shape: tuple[Any, ...] | None
    is_saved: bool = False


class Clause(NamedTuple):
    """A condition that holds or does not, or with `variable` a loop that runs `text` times."""

    text: str
    holds: bool = True
    variable: str | None = None


def is_concrete(value):
    if isinstance(value, list | tuple | set):
        return all(map(is_concrete, value))
    if isinstance(value, dict):
        return all(map(is_concrete, value.values()))
    return not isinstance(value, Formula | Choice | Instance | Config | Repeat | Tensor)


def is_data(value):
    """Whether a formula can stand for it."""
    if isinstance(value, Choice):
        return is_data(value.yes) and is_data(value.no)
    if isinstance(value, list | tuple | set | frozenset | range):
        return all(map(is_data, value))
    if isinstance(value, dict):
        return all(map(is_data, value.values()))
    return value is None or isinstance(value, Formula | Config | int | float | str)


def text_of(value):
    match value:
        case Formula(text) | Config(text):
            return text
        case Choice(test, yes, no):
            return f"({text_of(yes)} if {test} else {text_of(no)})"
        case dict():
            return "{" + ", ".join(f"{text_of(k)}: {text_of(v)}" for k, v in value.items()) + "}"
        case set() | frozenset():
            return text_of(sorted(value, key=repr))
        case list() | tuple() | range():
            return "[" + ", ".join(map(text_of, value)) + "]"
        case float() if value - value != 0:
            return f"float('{value}')"
        case bool() | None:
            return repr(value)
        case str():
            return repr(str.__str__(value))
        case int() | float():
            return f"({value!r})"
    return UNKNOWN.text


def formula(template, *operands):
    """A formula made of others. It is unknown if one of them is."""
    texts = [text_of(operand) for operand in operands]
    return UNKNOWN if UNKNOWN.text in texts else Formula(f"({template.format(*texts)})")


def choose(test, yes, no):
    if isinstance(test, bool):
        return yes if test else no
    yes, no = assuming(yes, [Clause(test)]), assuming(no, [Clause(test, False)])
    return yes if type(yes) is type(no) and yes == no else Choice(test, yes, no)


def assuming(value, clauses):
    """The value, without the branches that the clauses rule out."""
    if not isinstance(value, Choice):
        return value
    for clause in clauses:
        if clause.text == value.test and not clause.variable:
            return assuming(value.yes if clause.holds else value.no, clauses)
    yes, no = assuming(value.yes, clauses), assuming(value.no, clauses)
    return value if yes is value.yes and no is value.no else Choice(value.test, yes, no)


def overwritten(old, clauses, new):
    """What a variable holds after an assignment that happens only if the clauses do."""
    if not clauses:
        return new
    clause, *rest = clauses
    inner = overwritten(assuming(old, [clause]), rest, new)
    return choose(clause.text, inner, old) if clause.holds else choose(clause.text, old, inner)


def each_branch(value, function):
    if isinstance(value, Choice):
        yes, no = each_branch(value.yes, function), each_branch(value.no, function)
        return choose(value.test, yes, no)
    return function(value)


@cache
def tidy(text):
    text = re.sub(r"raw\.get\(('\w+'), unknown\)", r"raw[\1]", text)
    return ast.unparse(ast.parse(text, mode="eval"))
