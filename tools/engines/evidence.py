"""What a release answered about random cases, and how `check` stands to those answers."""

import gzip
import hashlib
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

import repack
from repack.checkpoint.checkpoint import CONFIG
from repack.engines.installed import AFTER_LOADING, WHILE_LOADING
from repack.engines.kernels.names import METHOD_NAMES, short_name
from repack.engines.oracle.client import Answer, Request
from repack.engines.problem import WRONG_NUMBERS
from repack.engines.releases import Release
from repack.report.check import Report
from tests.support.paths import ROOT
from tools.engines.checkpoints import write_headers
from tools.engines.draw import Case

FOLDER = ROOT / "fixtures" / "engines"
AGREEMENTS = ("both run", "both fail", "fails later")
_SIDE_FILES = ("tokenizer-missing", "processor-missing")  # a case has none, and needs none
_ROLES = {"fused_qkv_a": "qkv_a", "kv_a_proj_with_mqa": "kv_a"}


class Trial(msgspec.Struct, frozen=True):
    case: Case
    answer: Answer


class Comparison(NamedTuple):
    outcome: str
    """One of `AGREEMENTS`, `incomplete`, `false pass` or `false error`."""

    detail: str = ""
    kernels_agree: bool = True


def write_case(case: Case, scratch: Path) -> Path:
    folder = (
        scratch / hashlib.sha256(msgspec.json.encode([case.config, case.has_tensors])).hexdigest()
    )
    if case.has_tensors:
        return write_headers(case.config, folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_bytes(msgspec.json.encode(case.config))
    return folder


def request_of(case: Case, folder: Path) -> Request:
    return Request(str(folder), case.tp, case.dtype, case.quantization, case.expert_parallel)


def target_options(case: Case, release: Release) -> dict[str, object]:
    keys = "tp", "dtype", "quantization", "expert_parallel", "cuda_toolkit"
    return {key: getattr(case, key) for key in keys} | {
        "gpu": case.chip,
        "engine": release.requirement,
    }


@lru_cache(maxsize=1024)
def _report(source: Path, **target: object) -> Report:
    return repack.check(source, depth="headers", **target)


def compare(trial: Trial, release: Release, scratch: Path) -> Comparison:
    case, answer = trial.case, trial.answer
    folder = write_case(case, scratch)
    source = folder if case.has_tensors else folder / CONFIG
    report = _report(source, **target_options(case, release))
    fault = answer.fault
    findings = [f for f in report.findings if f.verdict != "pass" and f.code not in _SIDE_FILES]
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
        _ROLES.get(role, role): {*map(short_name, each)} for role, each in answer.kernels.items()
    }
    ours = {role: {*each.split("+")} for role, each in report.to_dict()["kernels"].items()}
    differing = {
        role: (ours.get(role), names)
        for role, names in theirs.items()
        if role in ours and names != ours[role] and names.isdisjoint(METHOD_NAMES)
    }
    return Comparison("both run", f"repack's and the engine's: {differing}", not differing)


def evidence_path(release: Release, platform: str) -> Path:
    return FOLDER / f"{release.engine}-{release.number}-{platform.lower()}.json.gz"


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
