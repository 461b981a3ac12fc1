"""A rule is one unit: its stable code, its explanation, its check and its remedy."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from inspect import cleandoc
from typing import Any, Generic, TypeVar

from repack.model.needs import Need
from repack.validate.finding import Blame, Finding, Severity, Stage

Evidence = TypeVar("Evidence")


@dataclass(frozen=True)
class Hit:
    """What a check found. The rule supplies whatever is left unset."""

    message: str
    modules: Iterable[str] = ()
    needs: tuple[Need, ...] = ()
    severity: Severity | None = None
    remedy: str | None = None
    blame: Blame | None = None


Check = Callable[[Evidence], Iterable[Hit]]


@dataclass(frozen=True)
class Rule(Generic[Evidence]):
    code: str
    stage: Stage
    severity: Severity
    blame: Blame
    explanation: str
    remedy: str
    symptoms: tuple[str, ...]
    """Regular expressions for what an engine prints when it meets this fault."""

    needs_geometry: bool
    check: Check[Evidence]

    @property
    def summary(self) -> str:
        return self.explanation.partition("\n\n")[0].replace("\n", " ")

    def finding(self, hit: Hit) -> Finding:
        return Finding(
            self.code,
            hit.severity or self.severity,
            hit.message,
            tuple(hit.modules),
            hit.remedy or self.remedy,
            hit.blame or self.blame,
            self.stage,
            hit.needs,
        )


class RuleSet(Generic[Evidence]):
    """The rules that judge one kind of evidence. An instance decorates each rule's check."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.rules: list[Rule[Evidence]] = []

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
            code, explanation = check.__name__.replace("_", "-"), cleandoc(check.__doc__ or "")
            self.rules.append(
                Rule(
                    code=code,
                    stage=self.stage,
                    severity=severity,
                    blame=blame,
                    explanation=explanation,
                    remedy=remedy,
                    symptoms=symptoms,
                    needs_geometry=needs_geometry,
                    check=check,
                )
            )
            RULES[code] = self.rules[-1]
            return check

        return register

    def run(self, evidence: Evidence, *, has_geometry: bool = True) -> list[Finding]:
        rules = (rule for rule in self.rules if has_geometry or not rule.needs_geometry)
        return [rule.finding(hit) for rule in rules for hit in rule.check(evidence)]


RULES: dict[str, Rule[Any]] = {}
"""Every registered rule by code. It is complete once `catalog` is imported."""
