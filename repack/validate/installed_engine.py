"""Lets the engine that `--engine-python` names have the last word on what it can see."""

from dataclasses import replace

from repack.validate.check import Outcome
from repack.validate.finding import Finding
from repack.validate.rule import judge
from repack.validate.subject import Subject


def with_installed_engine(subject: Subject, outcome: Outcome) -> Outcome:
    """Where both refuse, repack's finding stands alone, as it names the cause and the cure."""
    model, target = subject.model, subject.target
    if target.engine_python is None or not model.checkpoint.config:
        return outcome
    from repack.engines.installed import ask_installed

    ruling = ask_installed(model, target)

    def is_moot(finding: Finding) -> bool:
        is_about_engine = finding.predicted or finding.code == "unknown-architecture"
        return is_about_engine and ruling.overrules(finding.code, finding.consequence)

    kept = tuple(finding for finding in outcome.findings if not is_moot(finding))
    is_explained = any(finding.predicted and finding.severity == "error" for finding in kept)
    gaps = {s: gap for s, gap in outcome.gaps.items() if s != "headers" or not ruling.is_settled}
    added = [] if is_explained else judge(ruling.problems, target, "headers")
    return replace(outcome, findings=kept, gaps=gaps).extended(outcome.requested, added)
