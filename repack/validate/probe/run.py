"""The probe stage: measure, then judge."""

import importlib
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from repack.validate.finding import Finding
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


def import_probe(device: str) -> None:
    """Seconds of imports, which other work can overlap.

    A GPU starts meanwhile, unless the program had torch already, and may have chosen one.
    """
    is_fresh = "torch" not in sys.modules
    from repack.runtime.device import start_device

    with ThreadPoolExecutor(1) as aside:
        if is_fresh:
            aside.submit(start_device, device)
        importlib.import_module("repack.validate.probe.measure")
