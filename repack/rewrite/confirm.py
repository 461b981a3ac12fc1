"""Asks the installed engine about a plan, before anything is written."""

from dataclasses import replace

from repack.checkpoint.checkpoint import Checkpoint
from repack.checkpoint.store import MemoryStore
from repack.errors import FixRefusedError
from repack.rewrite.plan import Plan, explain_finding
from repack.validate.check import Outcome
from repack.validate.finding import Finding
from repack.validate.installed_engine import with_installed_engine
from repack.validate.rule import judge
from repack.validate.subject import Subject


def unknowns_of(plan: Plan) -> tuple[Finding, ...]:
    """What is not known about the planned config. Raises FixRefusedError if it is refused."""
    draft, unknowns = plan.draft, []
    config = Checkpoint(MemoryStore(draft.model.label, {}), True, draft.model.config)
    for prediction in draft.predictions:
        findings = judge(prediction.problems, prediction.target, "headers", predicted=True)
        subject = Subject(replace(draft.model, checkpoint=config), prediction.target)
        outcome = with_installed_engine(subject, Outcome(tuple(findings), "headers"))
        if outcome.errors:
            reasons = map(explain_finding, outcome.errors[:3])
            raise FixRefusedError("\n".join(["The rewritten checkpoint would fail.", *reasons]))
        unknowns += outcome.unknowns
    return tuple(dict.fromkeys(unknowns))
