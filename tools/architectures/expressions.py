"""Evaluates Python expressions whose operands may be formulas."""

import ast
import builtins

from tools.architectures.values import (
    UNKNOWN,
    UNSET,
    Choice,
    Clause,
    Config,
    Formula,
    Instance,
    Repeat,
    Tensor,
    assuming,
    choose,
    each_branch,
    formula,
    is_concrete,
    is_data,
    text_of,
)


class Expressions:
    """The half of `Interpreter` that computes values. Each `on_X` takes one kind of node."""

    def evaluate(self, node):
        handler = getattr(self, f"on_{type(node).__name__}", None)
        return assuming(handler(node), self.clauses) if handler else UNKNOWN

    def truth(self, value):
        """True or False if that is certain, and otherwise a formula's text."""
        if isinstance(value, Instance | Config):
            return True
        if isinstance(value, list | tuple | dict) or is_concrete(value):
            return bool(value)
        text = text_of(value if is_data(value) else each_branch(value, self._as_flag))
        known = (c.holds for c in self.clauses if c.text == text and not c.variable)
        return next(known, text)

    def _as_flag(self, value):
        return value if is_data(value) else isinstance(value, Instance | Repeat) or UNKNOWN

    def on_Constant(self, node):
        return node.value

    def on_Name(self, node):
        for names in (self.frame.variables, self.frame.globals, vars(builtins)):
            if node.id in names:
                return names[node.id]
        return UNKNOWN

    def on_NamedExpr(self, node):
        value = self.evaluate(node.value)
        self.assign(node.target, value)
        return value

    def on_Attribute(self, node):
        return each_branch(self.evaluate(node.value), lambda v: self.attribute(v, node.attr))

    def on_List(self, node):
        items = self.unstarred(node.elts)
        return UNKNOWN if items is None else items

    on_Tuple = on_Set = on_List

    def on_Dict(self, node):
        keys = [key and self.evaluate(key) for key in node.keys]
        if None in node.keys or not all(isinstance(key, str | int) for key in keys):
            return UNKNOWN
        return dict(zip(keys, map(self.evaluate, node.values), strict=True))

    def on_FormattedValue(self, node):
        return self.evaluate(node.value)

    def on_JoinedStr(self, node):
        parts = [self.evaluate(part) for part in node.values]
        if is_concrete(parts):
            return "".join(map(str, parts))
        return formula("''.join(map(str, {}))", [p if is_data(p) else "?" for p in parts])

    def on_IfExp(self, node):
        return self.either(
            self.evaluate(node.test),
            lambda: self.evaluate(node.body),
            lambda: self.evaluate(node.orelse),
        )

    def either(self, condition, if_true, if_false):
        test = self.truth(condition)
        if isinstance(test, bool):
            return if_true() if test else if_false()
        with self.within(Clause(test)):
            yes = if_true()
        with self.within(Clause(test, False)):
            no = if_false()
        return choose(test, yes, no)

    def on_BoolOp(self, node):
        is_and = isinstance(node.op, ast.And)
        value = self.evaluate(node.values[0])
        for operand in node.values[1:]:
            if isinstance(test := self.truth(value), bool):
                value = self.evaluate(operand) if test == is_and else value
            else:
                word = "and" if is_and else "or"
                value = Formula(f"({text_of(value)} {word} {text_of(self.evaluate(operand))})")
        return value

    def on_UnaryOp(self, node):
        operand = self.evaluate(node.operand)
        if not isinstance(node.op, ast.Not):
            return self.operate(ast.UnaryOp(node.op, ast.Name("{}")), operand)
        test = self.truth(operand)
        return not test if isinstance(test, bool) else Formula(f"(not {test})")

    def on_BinOp(self, node):
        left, right = self.evaluate(node.left), self.evaluate(node.right)
        if isinstance(node.op, ast.Add) and isinstance(left, list) and isinstance(right, list):
            return left + right
        if isinstance(node.op, ast.Pow) and not is_concrete(right):
            return formula("power({}, {})", left, right)
        if (
            isinstance(node.op, ast.Mult)
            and isinstance(left, list | str)
            and not is_concrete(right)
        ):
            return formula("{} * len(range({}))", left, right)  # `range` is held to a limit
        return self.operate(ast.BinOp(ast.Name("{}"), node.op, ast.Name("{}")), left, right)

    def on_Compare(self, node):
        operands = [self.evaluate(operand) for operand in (node.left, *node.comparators)]
        first, *_, last = operands
        if isinstance(node.ops[0], ast.In | ast.NotIn) and hasattr(last, "contains"):
            found = last.contains(first)
            return found if isinstance(node.ops[0], ast.In) else formula("not {}", found)
        if isinstance(node.ops[0], ast.In | ast.NotIn) and isinstance(last, dict):
            operands[-1] = list(last)
        if isinstance(node.ops[0], ast.Is | ast.IsNot) and last is None:
            wanted = isinstance(node.ops[0], ast.Is)
            return each_branch(first, lambda value: self._is_none(value, wanted))
        blanks = [ast.Name("{}") for _ in node.ops]
        return self.operate(ast.Compare(ast.Name("{}"), node.ops, blanks), *operands)

    def _is_none(self, value, wanted):
        if isinstance(value, Formula | Config) and value.text not in self.never_none:
            return formula("{} is None" if wanted else "{} is not None", value)
        return (value is None) == wanted

    def operate(self, operation, *operands):
        template = ast.unparse(operation)
        if tensors := [operand for operand in operands if isinstance(operand, Tensor)]:
            return Tensor(tensors[0].shape)
        if not is_concrete(operands):
            return formula(template, *operands)
        names = {f"_{n}": operand for n, operand in enumerate(operands)}
        try:
            return eval(template.format(*names), names)
        except (TypeError, ArithmeticError):
            return UNKNOWN

    def on_Subscript(self, node):
        container = self.evaluate(node.value)
        if not isinstance(node.slice, ast.Slice):
            key = self.evaluate(node.slice)
            return self.item(container, key)
        bounds = (node.slice.lower, node.slice.upper, node.slice.step)
        bounds = [bound and self.evaluate(bound) for bound in bounds]
        if isinstance(container, list | tuple | str) and is_concrete(bounds):
            return container[slice(*bounds)]
        return formula("{}[{}:{}:{}]", container, *bounds)

    def item(self, container, key):
        if isinstance(container, Choice) and not is_data(container):
            return each_branch(container, lambda branch: self.item(branch, key))
        if (special := self.special_item(container, key)) is not None:
            return special
        if isinstance(container, list | tuple | dict | str) and is_concrete(key):
            try:
                return container[key]
            except (LookupError, TypeError):
                return UNKNOWN
        if isinstance(container, dict) and not is_data(container):
            found = UNKNOWN
            for name, value in reversed(container.items()):
                found = choose(text_of(formula("{} == {}", key, name)), value, found)
            return found
        return formula("{}[{}]", container, key)

    def on_ListComp(self, node):
        return self.comprehend(node.generators, lambda: self.evaluate(node.elt))

    on_GeneratorExp = on_SetComp = on_ListComp

    def on_DictComp(self, node):
        pairs = self.comprehend(
            node.generators, lambda: [self.evaluate(node.key), self.evaluate(node.value)]
        )
        if isinstance(pairs, list) and all(isinstance(key, str | int) for key, _ in pairs):
            return dict(pairs)
        return formula("dict({})", pairs)

    def comprehend(self, generators, element):
        if not generators:
            return [element()]
        first, *rest = generators
        condition = ast.BoolOp(ast.And(), [ast.Constant(True), *first.ifs])

        def items(value):
            self.assign(first.target, value)
            return self.either(
                self.evaluate(condition), lambda: self.comprehend(rest, element), list
            )

        with self.own_variables():
            sequence = self.evaluate(first.iter)
            if isinstance(sequence, list | tuple | range | dict | set | str):
                found = []
                for value in sequence:
                    found = self.concatenate(found, items(value))
                return found
            with self.looping(sequence) as (loop, value):
                return self.gather(loop, items(value))

    def concatenate(self, first, second):
        if isinstance(first, list) and isinstance(second, list):
            return first + second
        if first == []:
            return second
        if isinstance(first, Choice):
            return each_branch(first, lambda branch: self.concatenate(branch, second))
        if isinstance(first, Repeat) and isinstance(second, list) and len(second) == 1:
            item = choose(f"({first.variable} < {first.count})", first.item, second[0])
            return Repeat(first.variable, f"({first.count} + 1)", item)
        return formula("{} + {}", first, second)

    def gather(self, loop, items):
        """The list that a loop builds if each of its rounds adds `items`."""

        def only(branch):
            return branch[0] if isinstance(branch, list) and len(branch) == 1 else UNSET

        item, rounds = each_branch(items, only), f"for {loop.variable} in range({loop.text})"
        if not is_data(item):
            return Repeat(loop.variable, loop.text, item)
        if UNSET.text not in text_of(item):
            return Formula(f"[{text_of(item)} {rounds}]")
        return Formula(f"[each {rounds} for each in {text_of(items)}]")

    def unstarred(self, nodes):
        values = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                values.append(self.evaluate(node))
            elif isinstance(spread := self.evaluate(node.value), list | tuple):
                values += spread
            else:
                return None
        return values

    def on_Call(self, node):
        if (changed := self.mutate(node)) is not None:
            return changed
        function, arguments, keywords = self.evaluate(node.func), self.unstarred(node.args), {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            if keyword.arg or not isinstance(value, dict):
                keywords[keyword.arg or "**"] = value
            else:
                keywords |= value
        return UNKNOWN if arguments is None else self.call(function, arguments, keywords)
