"""Marks a report as one that fell short of the depth that was asked for."""

from dataclasses import replace

from repack.report.check import Report
from repack.validate.finding import STAGES, Stage


def stopped_short(report: Report, depth: Stage, reason: str) -> Report:
    """`report`, with `reason` for why no stage after the headers ran in full, up to `depth`."""
    outcome = report.outcome
    for stage in STAGES[1 : STAGES.index(depth) + 1]:
        outcome = outcome.extended(stage, [], reason)
    return replace(report, outcome=outcome)
