"""Adds the comparison with the base to a check."""

from dataclasses import replace

from repack.validate.check import Outcome
from repack.validate.lineage import true_base
from repack.validate.rule import judge
from repack.validate.samples.compare import compare_with_base
from repack.validate.samples.result import BaseComparison
from repack.validate.subject import Subject
from repack.workers import Progress


def check_against_base(
    subject: Subject, outcome: Outcome, progress: Progress
) -> tuple[Outcome, BaseComparison | None]:
    model, base = subject.model, true_base(subject.model, subject.base)
    if base is None or any(m.unknown_format or not m.checkpoint.tensors for m in (model, base)):
        return outcome, None
    comparison, problems = compare_with_base(model, base, progress)
    # What the scan has explained needs no second name, and the base settles what it left in doubt.
    explained = {name for f in outcome.errors if f.stage == "weights" for name in f.modules}
    problems = [problem for problem in problems if not explained.issuperset(problem.modules)]
    kept = tuple(
        finding
        for finding in outcome.findings
        if finding.code != "identical-layers" or not comparison.errors.keys() >= {*finding.modules}
    )
    found = judge(problems, subject.target, "weights")
    return replace(outcome, findings=kept).extended(outcome.requested, found), comparison
