"""Runs the stages of a check, and decides its verdict."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import repack.validate.catalog  # noqa: F401 (registers the rules)
from repack import wording
from repack.engines.predict import working_sizes
from repack.engines.problem import Verdict, worst
from repack.errors import CheckpointError, UnsupportedError
from repack.validate.finding import STAGES, Finding, Stage
from repack.validate.probe.options import ProbeOptions
from repack.validate.probe.result import ProbeResult
from repack.validate.rule import judge
from repack.validate.rules.memory import memory_problems
from repack.validate.scan.results import ModuleStatistics
from repack.validate.subject import Subject, config_rule, header_rule
from repack.workers import Progress, Workers


@dataclass(frozen=True)
class Outcome:
    findings: tuple[Finding, ...]
    requested: Stage
    """The deepest stage that has been tried."""

    gaps: Mapping[Stage, str] = field(default_factory=dict)
    """Why each of those stages could not run in full."""

    statistics: Mapping[str, ModuleStatistics] = field(default_factory=dict)
    probe: ProbeResult | None = None

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def unknowns(self) -> list[Finding]:
        """What repack does not know, and so keeps the verdict from being a pass."""
        return [finding for finding in self.findings if finding.verdict == "incomplete"]

    @property
    def stages(self) -> dict[Stage, str]:
        tried = STAGES[: STAGES.index(self.requested) + 1]
        ran = {stage: "could not run" if stage in self.gaps else "ran" for stage in tried}
        return {stage: ran.get(stage, "not requested") for stage in STAGES}

    def verdict(self, *, strict: bool = False) -> Verdict:
        if strict and self.findings:
            return "fail"
        stages: Verdict = "incomplete" if self.gaps else "pass"
        return worst([stages, *(finding.verdict for finding in self.findings)])

    def extended(self, stage: Stage, findings: list[Finding], gap: str | None = None) -> "Outcome":
        gaps = {**self.gaps, stage: gap} if gap else self.gaps
        ordered = sorted([*self.findings, *findings], key=lambda f: f.severity != "error")
        return replace(self, findings=tuple(ordered), requested=stage, gaps=gaps)


def check_headers(subject: Subject) -> Outcome:
    model = subject.model
    has_geometry = model.architecture is not None
    rule_sets = [config_rule] if model.checkpoint.config_only else [header_rule, config_rule]
    problems = (
        p for rules in rule_sets for p in rules.problems(subject, has_geometry=has_geometry)
    )
    findings = judge(problems, subject.target, "headers") + _predicted_findings(subject)
    findings += judge(memory_problems(subject), subject.target, "headers", predicted=True)
    unknown = model.unknown_format or model.unknown_architecture
    gap = f"repack does not model {unknown}" if unknown else None
    return Outcome((), "headers").extended("headers", findings, gap)


def _predicted_findings(subject: Subject) -> list[Finding]:
    model, target, prediction = subject.model, subject.target, subject.prediction
    findings = judge(prediction.problems, target, "headers", predicted=True)
    if prediction.runs or target.tp == 1 or not (sizes := working_sizes(model, target)):
        return findings
    works = f" It works at TP {wording.listing(sizes, most=len(sizes))}."
    return [replace(f, message=f.message + works) if f.severity == "error" else f for f in findings]


def check_weights(
    subject: Subject, outcome: Outcome, workers: Workers, *, checksums: bool = False
) -> Outcome:
    from repack.validate.scan.run import scan_weights

    if gap := _why_no_values(subject):
        return outcome.extended("weights", [], gap)
    if folder := subject.model.checkpoint.store.folder:
        workers.require_visible(folder)
    scan = scan_weights(subject, workers, checksums=checksums)
    return replace(outcome.extended("weights", scan.findings), statistics=scan.statistics)


def check_forward_pass(
    subject: Subject,
    outcome: Outcome,
    options: ProbeOptions,
    progress: Progress,
    announce: Callable[[str], None],
) -> Outcome:
    from repack.validate.probe.run import run_probe

    damaged = any(not module.reading.decodable for module in subject.model.modules.values())
    if gap := _why_no_values(subject) or ("some weights cannot be decoded" if damaged else None):
        return outcome.extended("probe", [], gap)
    try:
        result, findings = run_probe(subject, options, progress, announce)
    except (UnsupportedError, CheckpointError) as error:
        return outcome.extended("probe", [], str(error))
    return replace(outcome.extended("probe", findings), probe=result)


def _why_no_values(subject: Subject) -> str | None:
    model = subject.model
    if model.checkpoint.config_only:
        return "a lone config has no weights"
    if model.unknown_format:
        return f"repack does not model {model.unknown_format}"
    return None if model.checkpoint.tensors else "no weight file could be read"
