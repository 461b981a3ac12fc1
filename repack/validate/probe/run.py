"""The probe stage: measure, then judge."""

from collections.abc import Callable

from repack.validate.finding import Finding
from repack.validate.probe.imports import import_probe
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

    import_probe(options.device)  # it takes seconds, so bad input goes first
    from repack.validate.probe.measure import measure

    result = measure(subject, options, user_text, progress, announce)
    return result, judge_probe(subject, result, options)
