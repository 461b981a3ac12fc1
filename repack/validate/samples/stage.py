"""Adds the comparison with the base to a check."""

from dataclasses import replace

from repack.validate.base_model import matching_base
from repack.validate.check import Outcome
from repack.validate.fleet import Outcomes
from repack.validate.rule import judge
from repack.validate.samples.compare import compare_with_base
from repack.validate.samples.result import BaseComparison
from repack.validate.subject import Subject
from repack.workers import Progress


def check_against_base(
    outcomes: Outcomes, progress: Progress
) -> tuple[Outcomes, BaseComparison | None]:
    """The samples are taken once, however many targets there are."""
    subject = outcomes.by_target[0][0]
    model, base = subject.model, matching_base(subject.model, subject.base)
    if base is None or any(m.unknown_format or not m.checkpoint.tensors for m in (model, base)):
        return outcomes, None
    comparison, problems = compare_with_base(model, base, progress)

    def add_findings(subject: Subject, outcome: Outcome) -> Outcome:
        # What the scan has explained needs no second name, and the base settles its doubts.
        explained = {name for f in outcome.errors if f.stage == "weights" for name in f.modules}
        news = (problem for problem in problems if not explained.issuperset(problem.modules))
        kept = tuple(
            f
            for f in outcome.findings
            if f.code != "identical-layers" or not comparison.errors.keys() >= {*f.modules}
        )
        found = judge(news, subject.target, "weights")
        return replace(outcome, findings=kept).extended(outcome.requested, found)

    return outcomes.after(add_findings), comparison
