"""What a release answered about random cases, and how `check` stands to those answers."""

import gzip
from pathlib import Path
from typing import NamedTuple

import msgspec

import repack
from repack.checkpoint.checkpoint import CONFIG
from repack.engines.installed import AFTER_LOADING, WHILE_LOADING
from repack.engines.kernels.names import METHOD_NAMES, short_name
from repack.engines.oracle.client import Answer
from repack.engines.problem import WRONG_NUMBERS
from repack.engines.releases import Release
from repack.report.check import Report
from repack.validate.finding import Finding
from tests.support.paths import ROOT
from tools.engines.answers import Trial
from tools.engines.case import Case

FOLDER = ROOT / "fixtures" / "engines"
NO_ANSWER = "no answer"
OUTCOMES = (
    "both run",
    "both fail",
    "fails later",
    "incomplete",
    NO_ANSWER,
    "false pass",
    "false error",
)
_SIDE_FILES = ("tokenizer-missing", "processor-missing")  # a case has none, and needs none
ROLES = {"fused_qkv_a": "qkv_a", "kv_a_proj_with_mqa": "kv_a"}


class Comparison(NamedTuple):
    outcome: str
    """One of `OUTCOMES`."""

    detail: str = ""
    kernels_agree: bool = True


def check(case: Case, release: Release, scratch: Path) -> Report:
    folder = case.write(scratch)
    source = folder if case.has_tensors else folder / CONFIG
    return repack.check(source, depth="headers", **case.target_options(release))


def objections(report: Report) -> list[Finding]:
    return [f for f in report.findings if f.verdict != "pass" and f.code not in _SIDE_FILES]


def compare(trial: Trial, release: Release, scratch: Path) -> Comparison:
    case, answer = trial.case, trial.answer
    if answer.fell_short:
        return Comparison(NO_ANSWER, answer.fault)
    report = check(case, release, scratch)
    fault, findings = answer.fault, objections(report)
    errors = [finding for finding in findings if finding.severity == "error"]
    if findings and not errors:
        return Comparison("incomplete", f"{findings[0].message} The engine: {fault or 'runs'}")
    if fault:
        return Comparison("both fail" if errors else "false pass", f"{fault} {answer.where}")
    if errors:
        unseen = AFTER_LOADING if case.has_tensors else AFTER_LOADING | WHILE_LOADING
        seen = [e for e in errors if e.code not in unseen and e.consequence is not WRONG_NUMBERS]
        return Comparison("false error" if seen else "fails later", (seen or errors)[0].message)
    theirs = {
        ROLES.get(role, role): {*map(short_name, each)} for role, each in answer.kernels.items()
    }
    ours = {role: {*each.split("+")} for role, each in report.to_dict()["kernels"].items()}
    differing = {
        role: (ours.get(role), names)
        for role, names in theirs.items()
        if role in ours and names != ours[role] and names.isdisjoint(METHOD_NAMES)
    }
    return Comparison("both run", f"repack's and the engine's: {differing}", not differing)


def evidence_path(release: Release, draw: str) -> Path:
    return FOLDER / f"{release.engine}-{release.number}-{draw.lower()}.json.gz"


def read_trials(path: Path) -> list[Trial]:
    return msgspec.json.decode(gzip.decompress(path.read_bytes()), type=list[Trial])


def write_trials(path: Path, trials: list[Trial]) -> None:
    brief = [Trial(trial.case, _shortened(trial.answer)) for trial in trials]
    path.write_bytes(gzip.compress(msgspec.json.encode(brief), mtime=0))


def _shortened(answer: Answer) -> Answer:
    return msgspec.structs.replace(
        answer,
        error=answer.error and answer.error[:300],
        unloaded=answer.unloaded[:2],
        misfits=dict(list(answer.misfits.items())[:2]),
        untiled=dict(list(answer.untiled.items())[:2]),
    )
