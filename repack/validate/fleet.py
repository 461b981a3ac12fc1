"""One check for several targets. The values are read once for all that would read them alike."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace

from repack.engines.fleet import short_names
from repack.engines.kernels.sharded_layer import unrounded_modules
from repack.engines.target import Target
from repack.validate.check import Outcome, check_headers
from repack.validate.finding import STAGES, Finding
from repack.validate.installed_engine import with_installed_engine
from repack.validate.rules.zero_points import reads_zero_points
from repack.validate.subject import Subject


@dataclass(frozen=True)
class Outcomes:
    by_target: Sequence[tuple[Subject, Outcome]]

    @classmethod
    def of_headers(cls, subject: Subject, targets: Sequence[Target]) -> "Outcomes":
        subjects = (subject if t == subject.target else replace(subject, target=t) for t in targets)
        return cls([(each, check_headers(each)) for each in subjects])

    def with_installed_engines(self) -> "Outcomes":
        return self._mapped(with_installed_engine)

    def after(
        self, stage: Callable[[Subject, Outcome], Outcome], *, runs_model: bool = False
    ) -> "Outcomes":
        done: dict[Hashable, tuple[Outcome, Outcome]] = {}
        by_target = []
        for subject, outcome in self.by_target:
            unrounded = runs_model and unrounded_modules(subject.prediction.problems)
            if (key := (_way_of_computing(subject), unrounded)) not in done:
                done[key] = outcome, stage(subject, outcome)
            by_target.append((subject, _changed_alike(outcome, *done[key])))
        return Outcomes(by_target)

    def with_findings(self, change: Callable[[Subject, Finding], Finding]) -> "Outcomes":
        def changed(subject: Subject, outcome: Outcome) -> Outcome:
            return replace(outcome, findings=tuple(change(subject, f) for f in outcome.findings))

        return self._mapped(changed)

    def without_warnings(self, codes: Collection[str]) -> "Outcomes":
        """What keeps the verdict from being a pass cannot be left out."""

        def kept(_: Subject, outcome: Outcome) -> Outcome:
            findings = (f for f in outcome.findings if f.verdict != "pass" or f.code not in codes)
            return replace(outcome, findings=tuple(findings))

        return self._mapped(kept)

    def _mapped(self, change: Callable[[Subject, Outcome], Outcome]) -> "Outcomes":
        return Outcomes([(subject, change(subject, seen)) for subject, seen in self.by_target])

    def merged(self) -> Outcome:
        """Each cause once, with the targets that it holds on, unless that is all of them."""
        subjects, outcomes = zip(*self.by_target, strict=True)
        first: Outcome = outcomes[0]
        if len(outcomes) == 1:
            return first
        causes: dict[Hashable, dict[str, Finding]] = {}
        for name, outcome in zip(short_names([s.target for s in subjects]), outcomes, strict=True):
            seen: Counter[Hashable] = Counter()
            for finding in outcome.findings:
                # A split's numbers differ from target to target, and its cause does not.
                kind = finding.code, finding.verdict, finding.predicted or finding.message
                seen[kind] += 1
                causes.setdefault((kind, seen[kind]), {})[name] = finding
        findings = [_joined(alike, len(outcomes)) for alike in causes.values()]
        gaps = {stage: why for outcome in outcomes for stage, why in outcome.gaps.items()}
        findings.sort(key=lambda finding: STAGES.index(finding.stage))
        return replace(first, findings=(), gaps=gaps).extended(first.requested, findings)


def _way_of_computing(subject: Subject) -> Hashable:
    """All that the stages after the headers ask about a target."""
    return subject.prediction.dtype, subject.target.gpu is None, reads_zero_points(subject)


def _changed_alike(outcome: Outcome, before: Outcome, after: Outcome) -> Outcome:
    if outcome is before:
        return after
    kept = [f for f in outcome.findings if f in after.findings or f not in before.findings]
    added = [finding for finding in after.findings if finding not in before.findings]
    gaps = {**outcome.gaps, **{s: gap for s, gap in after.gaps.items() if s not in before.gaps}}
    return replace(after, findings=(), gaps=gaps).extended(after.requested, kept + added)


def _joined(alike: dict[str, Finding], targets: int) -> Finding:
    (name, first), *others = alike.items()
    modules = tuple(dict.fromkeys(module for each in alike.values() for module in each.modules))
    if all(other.message == first.message for _, other in others):
        place = "" if len(alike) == targets else f"On {'; '.join(alike)}: "
        message = place + first.message
    else:
        message = f"On {name}: {first.message} Likewise on {'; '.join(dict(others))}."
    return replace(first, message=message, modules=modules)
