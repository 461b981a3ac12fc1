"""Puts the `repack fix` command that cures a finding in its remedy, with what it would cost."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace

from repack.engines.flags import cure_by_flag
from repack.engines.fleet import fleet_flags
from repack.engines.target import Target
from repack.errors import CheckpointError, FixRefusedError
from repack.model.model import Model
from repack.rewrite.planner.plan import NoPlanError, Plan, applied_needs, make_plan
from repack.rewrite.repair import Repaired, repair
from repack.rewrite.request import parse_request
from repack.validate.finding import Finding
from repack.validate.fleet import Outcomes
from repack.validate.rules.memory import OUT_OF_MEMORY
from repack.validate.subject import Subject


def repair_from_headers(
    subject: Subject, findings: tuple[Finding, ...], targets: Sequence[Target] = ()
) -> Repaired:
    """`repair`, for when the values are not to be read again."""
    lasting = tuple(f for f in findings if f.stage != "headers" and not f.needs)

    def findings_of(model: Model) -> tuple[Finding, ...]:
        outcomes = Outcomes.of_headers(replace(subject, model=model), targets or [subject.target])
        return outcomes.merged().findings + lasting

    return repair(subject.model, findings, subject.base, findings_of)


def with_offers(outcomes: Outcomes) -> Outcomes:
    """A flag comes first, if one will do. Otherwise one `fix` serves all the targets."""
    subjects = [subject for subject, _ in outcomes.by_target]
    failing = (subject for subject in subjects if not subject.prediction.runs)
    flags = {each.target: cure_by_flag(each.model, [each.target]) for each in failing}
    offer = _rewrite_offer(subjects[0], outcomes.merged().findings, [s.target for s in subjects])

    def with_offer(subject: Subject, finding: Finding) -> Finding:
        remedy = offer(finding)
        if _stops_the_engine(finding) and (cure := flags.get(subject.target)):
            remedy = f"With {cure} it needs no rewriting. {remedy}"
        return replace(finding, remedy=remedy)

    return outcomes.with_findings(with_offer)


def _rewrite_offer(
    subject: Subject, findings: tuple[Finding, ...], targets: Sequence[Target]
) -> Callable[[Finding], str]:
    try:
        request = parse_request(targets, None, None)
        plan = make_plan(repair_from_headers(subject, findings, targets), request)
    except (FixRefusedError, CheckpointError) as refusal:
        advice = refusal.advice if isinstance(refusal, NoPlanError) else ""
        return lambda finding: advice if advice and _stops_the_engine(finding) else finding.remedy
    command = _command(subject, plan)

    def remedy(finding: Finding) -> str:
        if _stops_the_engine(finding) or (applied_needs(finding) and plan.needs_consent):
            return f"{_cost(plan)}:  {command}"
        return f"Repair:  {command}" if applied_needs(finding) else finding.remedy

    return remedy


def _stops_the_engine(finding: Finding) -> bool:
    return finding.predicted and finding.severity == "error" and finding.code != OUT_OF_MEMORY


def _cost(plan: Plan) -> str:
    draft = plan.draft
    words = ["Lossy fix" if plan.needs_consent else "Exact fix"]
    if round(draft.growth, 3):
        words.append(f"{draft.growth:+.1%} size")
    if draft.kv_growth:
        words.append(f"{draft.kv_growth:+.0%} KV cache")
    if draft.model.checkpoint.config_only:
        words.append("once it is quantized")
    return ", ".join(words)


def _command(subject: Subject, plan: Plan) -> str:
    model, target = subject.model, plan.request.targets[-1]
    source = model.label.rstrip("/") or "/"
    commit = model.checkpoint.store.commit
    if model.checkpoint.config_only:
        source = "MODEL"
    out = source.rpartition("/")[2] if commit else source
    if re.search(r"(^|/)\.\.?$", out) and model.checkpoint.store.folder:
        out = str(model.checkpoint.store.folder.resolve())
    words = ["repack", "fix", source, f"{out}-{f'tp{target.tp}' if target.tp > 1 else 'fixed'}"]
    words += fleet_flags(plan.request.targets)
    if commit:
        words += ["--revision", commit]
    words += ["--base", subject.base.label] if subject.base else []
    if plan.needs_consent:
        words.append("--allow-lossy")
    return shlex.join(words)
