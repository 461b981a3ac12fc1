"""Runs the source of a constructor once, for every config at the same time.

Both sides of an `if` run, and an assignment is kept with the conditions that led to it. A loop
over a length that the config gives runs once, on a loop variable. What cannot be followed is
`UNKNOWN`.
"""

import ast
import inspect
import re
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from tools.architectures.expressions import Expressions
from tools.architectures.values import (
    UNKNOWN,
    UNSET,
    Choice,
    Clause,
    Formula,
    assuming,
    formula,
    is_data,
    overwritten,
    text_of,
)

LOOP_VARIABLES = "ijklmn"


@dataclass
class Frame:
    globals: dict[str, Any]
    depth: int
    owner: type | None = None
    variables: dict[str, Any] = field(default_factory=dict)


@cache
def _definitions(module):
    return {
        node.name: node
        for node in ast.parse(inspect.getsource(module)).body
        if hasattr(node, "name")
    }


def find_source(module_name, *path, decorator=None):
    """A definition as it was written, whatever decorators have since made of it."""
    node = _definitions(sys.modules[module_name]).get(path[0])
    for name in path[1:]:
        members = [each for each in getattr(node, "body", ()) if getattr(each, "name", "") == name]
        marked = (m for m in members if decorator in (None, *map(ast.unparse, m.decorator_list)))
        node = next(marked, None)
    return node


class Interpreter(Expressions):
    """A subclass says what attributes, calls and special containers mean."""

    def __init__(self):
        self.clauses = []
        self.frames = []
        self.refusals = []
        """The clauses and the message of each `raise`."""
        self.never_none = set()
        self._running = []

    @property
    def frame(self):
        return self.frames[-1]

    @contextmanager
    def within(self, clause):
        self.clauses.append(clause)
        try:
            yield
        finally:
            self.clauses.pop()

    @contextmanager
    def own_variables(self):
        outer = self.frame
        self.frames.append(
            Frame(outer.globals, len(self.clauses), outer.owner, dict(outer.variables))
        )
        try:
            yield
        finally:
            self.frames.pop()

    @contextmanager
    def looping(self, sequence):
        """One round of a loop over a formula: its clause, and the value that it is at."""
        variable = LOOP_VARIABLES[sum(bool(clause.variable) for clause in self.clauses)]
        self.never_none.add(variable)
        count, value = _nth(ast.parse(text_of(sequence), mode="eval").body, variable)
        with self.within(loop := Clause(count, variable=variable)):
            yield loop, value

    def conditions(self, depth):
        """The conditions that have opened since `depth`, and in this round of any loop."""
        loops = (n + 1 for n, clause in enumerate(self.clauses) if clause.variable)
        return self.clauses[max([depth, *loops]) :]

    def run_function(self, node, module_name, owner, arguments, keywords):
        if node is None or self._running.count(node) > (2 if node.name == "__init__" else 0):
            return UNKNOWN
        self.frames.append(Frame(vars(sys.modules[module_name]), len(self.clauses), owner))
        self._running.append(node)
        try:
            self.frame.variables = self._bind(node.args, arguments, dict(keywords))
            return self.run(node.body)
        finally:
            self._running.pop()
            self.frames.pop()

    def _bind(self, signature, arguments, keywords):
        positional = [each.arg for each in (*signature.posonlyargs, *signature.args)]
        named = [each.arg for each in signature.kwonlyargs]
        defaults = dict(zip(reversed(positional), reversed(signature.defaults), strict=False))
        defaults |= dict(zip(named, signature.kw_defaults, strict=True))
        variables = dict(zip(positional, arguments, strict=False))
        for name in positional[len(arguments) :] + named:
            given = keywords.pop(name, UNSET)
            variables[name] = self.evaluate(defaults.get(name)) if given is UNSET else given
        if signature.vararg:
            variables[signature.vararg.arg] = list(arguments[len(positional) :])
        if signature.kwarg:
            variables[signature.kwarg.arg] = keywords.get("**", keywords)
        return variables

    def run(self, statements):
        """The value that the statements return."""
        for position, node in enumerate(statements):
            rest = statements[position + 1 :]
            match node:
                case ast.Return(value):
                    return value and self.evaluate(value)
                case ast.Continue():
                    return None
                case ast.Raise(error):
                    texts = getattr(error, "args", ())
                    self.refusals.append(
                        ([*self.clauses], self.evaluate(texts[0]) if texts else "")
                    )
                    return UNKNOWN
                case ast.If(test, body, orelse) if _contains(node, ast.Return | ast.Continue):
                    return self._branch(test, body + rest, orelse + rest)
                case ast.If(test, body, orelse):
                    self._branch(test, body, orelse)
                case ast.With(body=body) | ast.Try(body=body):
                    return self.run(body + rest)
                case _:
                    self._execute(node)
        return None

    def _branch(self, test, body, orelse):
        return self.either(self.evaluate(test), lambda: self.run(body), lambda: self.run(orelse))

    def _execute(self, node):
        match node:
            case ast.Expr(value):
                self.evaluate(value)
            case ast.Assign(targets, value):
                result = self.evaluate(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target, value=value) if value:
                self.assign(target, self.evaluate(value))
            case ast.AugAssign(target, operator, value):
                self.assign(target, self.evaluate(ast.BinOp(target, operator, value)))
            case ast.Delete(targets):
                for target in targets:
                    self.assign(target, UNSET)
            case ast.For() if not _contains(node, ast.Break | ast.Return):
                self._loop(node)
            case ast.For() | ast.While():
                for target in (*_assigned(node), *_accumulated(node)):
                    self.assign(target, UNKNOWN)

    def _loop(self, node):
        sequence = self.evaluate(node.iter)
        if isinstance(sequence, list | tuple | range | dict | set | str):
            for value in sequence:
                self.assign(node.target, value)
                self.run(node.body)
            return
        accumulators = _accumulated(node)
        before = [self._under_any_conditions(target) for target in accumulators]
        with self.looping(sequence) as (loop, value):
            for target in _assigned(node):  # what one round leaves for the next is not followed
                self.assign(target, UNKNOWN)
            for target, empty in accumulators.items():
                self.assign(target, empty)
            self.assign(node.target, value)
            self.run(node.body)
            added = [self.evaluate(target) for target in accumulators]
            for target in _assigned(node):
                self.assign(target, UNKNOWN)
            for target, old in zip(accumulators, before, strict=True):
                self.assign(target, old)
        for (target, empty), old, new in zip(accumulators.items(), before, added, strict=True):
            old = assuming(old, self.clauses)
            if empty == []:
                self.assign(target, self.concatenate(old, self.gather(loop, new)))
            elif not re.search(rf"{{}}\[|{UNKNOWN.text}", text_of(new)):
                changes = self.gather(loop, formula("list({}.items())", new))
                self.assign(target, formula("updated({}, {})", old, changes))
            else:  # a round reads what it should only write
                self.assign(target, UNKNOWN)

    def _under_any_conditions(self, target):
        """A variable's value, with what it holds where the open conditions do not."""
        clauses, self.clauses = self.clauses, []
        try:
            return self.evaluate(target)
        finally:
            self.clauses = clauses

    def assign(self, target, value):
        match target:
            case ast.Name(name):
                self.store(self.frame.variables, name, value, self.frame.depth)
            case ast.Attribute(owner, name):
                self.set_attribute(self.evaluate(owner), name, value)
            case ast.Tuple(targets) | ast.List(targets):
                for position, each in enumerate(targets):
                    self.assign(each, self.item(value, position))
            case ast.Subscript(owner, key):
                container, key = self.evaluate(owner), self.evaluate(key)
                if hasattr(container, "put"):
                    container.put(key, value)
                elif isinstance(container, dict) and isinstance(key, str | int):
                    self.assign(owner, container | {key: value})
                elif is_data(container):
                    self.assign(owner, formula("updated({}, {})", container, [[key, value]]))

    def store(self, names, name, value, depth, old=UNSET):
        names[name] = overwritten(names.get(name, old), self.conditions(depth), value)

    def mutate(self, call):
        """Runs `items.append(...)` and the like as an assignment. None if it is another call."""
        match call:
            case ast.Call(ast.Attribute(owner, "append" | "extend" as method), [argument]):
                added = self.evaluate(argument)
                added = [added] if method == "append" else added
                self.assign(owner, self.concatenate(self.evaluate(owner), added))
                return UNKNOWN
            case ast.Call(ast.Attribute(owner, "insert" | "update" | "remove" | "sort")):
                container = self.evaluate(owner)
                if isinstance(container, list | dict | Formula | Choice):
                    self.assign(owner, UNKNOWN)
                return UNKNOWN
        return None


def _nth(sequence, variable):
    """The length of a sequence, and its item at a loop variable."""
    match sequence:
        case ast.Call(ast.Name("range"), [count]):
            return f"({ast.unparse(count)})", Formula(variable)
        case ast.Call(ast.Name("enumerate"), [inner]):
            count, value = _nth(inner, variable)
            return count, [Formula(variable), value]
        case ast.Call():
            items = f"list({ast.unparse(sequence)})"
        case _:
            items = f"({ast.unparse(sequence)})"
    return f"len({items})", Formula(f"{items}[{variable}]")


def _contains(node, kind):
    return any(isinstance(each, kind) for each in ast.walk(node))


def _assigned(loop):
    stored = (n for n in ast.walk(loop) if isinstance(getattr(n, "ctx", None), ast.Store))
    grown = set(map(ast.unparse, _accumulated(loop)))
    return [
        n for n in stored if isinstance(n, ast.Name | ast.Attribute) and ast.unparse(n) not in grown
    ]


def _accumulated(loop):
    """The lists that a loop adds to and the containers whose items it sets, each with its zero."""
    found = {}
    for node in ast.walk(loop):
        match node:
            case ast.Call(ast.Attribute(owner, "append" | "extend")) | ast.AugAssign(
                owner, ast.Add(), ast.List()
            ):
                found[ast.unparse(owner)] = owner, []
            case ast.Subscript(owner, ctx=ast.Store()):
                found[ast.unparse(owner)] = owner, {}
    return dict(found.values())
