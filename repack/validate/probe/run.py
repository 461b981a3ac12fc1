"""The probe stage: measure, then judge."""

from collections.abc import Callable

from repack.errors import CheckpointError, UnsupportedError
from repack.validate.finding import Finding
from repack.validate.probe.endpoint import sample_endpoint
from repack.validate.probe.options import ProbeOptions
from repack.validate.probe.result import ProbeResult
from repack.validate.probe.text import read_user_text
from repack.validate.rules.probe import judge_probe
from repack.validate.subject import Subject
from repack.workers import Progress, no_progress


def run_probe(
    subject: Subject,
    options: ProbeOptions,
    progress: Progress = no_progress,
    announce: Callable[[str], None] = lambda estimate: None,
) -> tuple[ProbeResult, list[Finding]]:
    """Raises UnsupportedError or CheckpointError, with the reason, if it cannot run."""
    user_text = None if options.text is None else read_user_text(options.text)
    served = ProbeResult()
    if options.endpoint:
        served.endpoint_samples, served.notes = sample_endpoint(
            options.endpoint, subject.model.label, progress
        )

    from repack.validate.probe.measure import measure  # seconds of imports, so bad input goes first

    try:
        result = measure(subject, options, user_text, progress, announce)
    except (UnsupportedError, CheckpointError) as error:
        findings = judge_probe(subject, served)
        if not any(finding.severity == "error" for finding in findings):
            raise
        served.notes.append(f"Only the endpoint was probed: {error}")
        return served, findings
    result.endpoint_samples = served.endpoint_samples
    result.notes += served.notes
    return result, judge_probe(subject, result)
