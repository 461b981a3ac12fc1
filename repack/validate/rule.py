"""A rule is a stable code with its explanation and remedy, and often the check that raises it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from inspect import cleandoc
from typing import Generic, TypeVar

from repack import wording
from repack.engines.problem import Blame, Problem, Severity
from repack.engines.target import Target
from repack.validate.finding import Finding, Stage
from repack.wording import and_more

Evidence = TypeVar("Evidence")
Check = Callable[[Evidence], Iterable[Problem]]


@dataclass(frozen=True)
class Rule:
    code: str
    stage: Stage
    severity: Severity
    """The usual one, for the reference. A finding's follows from its problem and the target."""

    blame: Blame
    explanation: str
    remedy: str
    symptoms: tuple[str, ...] = ()
    """Regular expressions for what an engine prints when it meets this fault."""

    needs_geometry: bool = False

    @property
    def summary(self) -> str:
        return self.explanation.partition("\n\n")[0].replace("\n", " ")


RULES: dict[str, Rule] = {}
"""Every rule by code. It is complete once `catalog` is imported."""


class RuleSet(Generic[Evidence]):
    """The rules that judge one kind of evidence. An instance decorates each rule's check."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.checks: dict[str, Check[Evidence]] = {}

    def describe(
        self,
        code: str,
        explanation: str,
        severity: Severity = "error",
        *,
        remedy: str,
        blame: Blame = "checkpoint",
        symptoms: tuple[str, ...] = (),
        needs_geometry: bool = False,
    ) -> None:
        """Enters a rule whose problems are raised elsewhere: by an engine, or by the scan."""
        text = cleandoc(explanation)
        RULES[code] = Rule(
            code, self.stage, severity, blame, text, remedy, symptoms, needs_geometry
        )

    def __call__(
        self,
        severity: Severity = "error",
        *,
        remedy: str,
        blame: Blame = "checkpoint",
        symptoms: tuple[str, ...] = (),
        needs_geometry: bool = False,
    ) -> Callable[[Check[Evidence]], Check[Evidence]]:
        """The check's name gives the code, and its docstring the explanation."""

        def register(check: Check[Evidence]) -> Check[Evidence]:
            code = check.__name__.replace("_", "-")
            self.describe(
                code,
                check.__doc__ or "",
                severity,
                remedy=remedy,
                blame=blame,
                symptoms=symptoms,
                needs_geometry=needs_geometry,
            )
            self.checks[code] = check
            return check

        return register

    def problems(self, evidence: Evidence, *, has_geometry: bool = True) -> Iterator[Problem]:
        for code, check in self.checks.items():
            if has_geometry or not RULES[code].needs_geometry:
                yield from (replace(each, code=each.code or code) for each in check(evidence))


def judge(
    problems: Iterable[Problem], target: Target, stage: Stage, *, predicted: bool = False
) -> list[Finding]:
    """A finding for every problem, even for one that no rule describes."""
    undescribed = Rule("", stage, "error", "checkpoint", "", "repack knows no remedy for this.")
    return [
        Finding(
            problem.code,
            problem.consequence,
            problem.verdict(target),
            _full_message(problem.told_for(target)),
            tuple(problem.modules),
            problem.remedy or RULES.get(problem.code, undescribed).remedy,
            problem.blame or RULES.get(problem.code, undescribed).blame,
            stage,
            problem.needs,
            predicted,
        )
        for problem in problems
    ]


def _full_message(problem: Problem) -> str:
    if not problem.example:
        return problem.message
    extent = and_more(problem.modules)
    if problem.noun and problem.instances > 1:
        extent = f", the first of {wording.count(problem.instances, problem.noun)}"
    return f"{problem.example}{extent}. {problem.message}"
