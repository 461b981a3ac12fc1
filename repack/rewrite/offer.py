"""Puts the `repack fix` command that cures a finding in its remedy, with what it would cost."""

import re
import shlex
from dataclasses import replace

from repack.errors import CheckpointError, FixRefusedError
from repack.rewrite.plan import NoPlanError, Plan, applied_needs, make_plan
from repack.rewrite.repair import Repaired, repair
from repack.rewrite.request import Request
from repack.validate.check import check_headers
from repack.validate.finding import Finding
from repack.validate.subject import Subject


def repair_from_headers(subject: Subject, findings: tuple[Finding, ...]) -> Repaired:
    """`repair`, for when the values are not to be read again."""
    lasting = tuple(f for f in findings if f.stage != "headers" and not f.needs)
    return repair(
        subject.model,
        findings,
        subject.base,
        lambda model: check_headers(replace(subject, model=model)).findings + lasting,
    )


def with_offers(subject: Subject, findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
    try:
        plan = make_plan(repair_from_headers(subject, findings), Request([subject.target]))
    except NoPlanError as refusal:
        advice = refusal.advice
        return tuple(
            replace(f, remedy=advice) if advice and _stops_the_engine(f) else f for f in findings
        )
    except (FixRefusedError, CheckpointError):
        return findings
    command = _command(subject, plan)

    def with_offer(finding: Finding) -> Finding:
        if _stops_the_engine(finding) or (applied_needs(finding) and plan.needs_consent):
            return replace(finding, remedy=f"{_cost(plan)}:  {command}")
        return replace(finding, remedy=f"Repair:  {command}") if applied_needs(finding) else finding

    return tuple(map(with_offer, findings))


def _stops_the_engine(finding: Finding) -> bool:
    return finding.predicted and finding.severity == "error"


def _cost(plan: Plan) -> str:
    draft = plan.draft
    words = ["Lossy fix" if plan.needs_consent else "Exact fix"]
    words += [f"{draft.growth:+.1%} size"] * bool(round(draft.growth, 3))
    words += [f"{draft.kv_growth:+.0%} KV cache"] * bool(draft.kv_growth)
    return ", ".join(words + ["once it is quantized"] * draft.model.checkpoint.config_only)


def _command(subject: Subject, plan: Plan) -> str:
    model, target = subject.model, subject.target
    source = model.label.rstrip("/") or "/"
    commit = model.checkpoint.store.commit
    if model.checkpoint.config_only:
        source = "MODEL"
    out = source.rpartition("/")[2] if commit else source
    if re.search(r"(^|/)\.\.?$", out) and model.checkpoint.store.folder:
        out = str(model.checkpoint.store.folder.resolve())
    words = ["repack", "fix", source, f"{out}-{f'tp{target.tp}' if target.tp > 1 else 'fixed'}"]
    words += target.flags() + ["--revision", str(commit)] * bool(commit)
    words += ["--base", subject.base.label] if subject.base else []
    return shlex.join(words + ["--allow-lossy"] * plan.needs_consent)
