"""Adds what a running server writes to a check, whether or not the checkpoint could be run here."""

from dataclasses import replace

from repack.errors import UnsupportedError
from repack.validate.check import Outcome
from repack.validate.probe.endpoint import sample_endpoint
from repack.validate.probe.result import ProbeResult
from repack.validate.rules.probe import judge_probe
from repack.validate.subject import Subject
from repack.workers import Progress


def check_endpoint(subject: Subject, outcome: Outcome, url: str, progress: Progress) -> Outcome:
    try:
        served = sample_endpoint(url, subject.model.label, progress)
    except UnsupportedError as error:
        gaps = filter(None, (outcome.gaps.get("probe"), str(error)))
        return outcome.extended("probe", [], "; ".join(gaps))
    local = outcome.probe or ProbeResult(notes=["Only the endpoint was probed."])
    result = replace(
        local, endpoint_samples=served.endpoint_samples, notes=local.notes + served.notes
    )
    return replace(outcome.extended("probe", judge_probe(subject, served)), probe=result)
