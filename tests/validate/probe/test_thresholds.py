"""The rules that only a fluent model can trip, on figures that real models gave."""

import math

import numpy as np
import pytest

import repack
from repack.engines.target import parse_target
from repack.validate.probe.result import PassageScore, ProbeResult, Score
from repack.validate.probe.statistics import repeat_cost
from repack.validate.rules.probe import judge_probe
from repack.validate.subject import Subject
from tests.support.paths import CHECKPOINTS


def passage(excess, name="english"):
    return PassageScore(name, Score(100, 100, excess * math.log(2), 0), usual=1)


def judge(*passages, **measured):
    result = ProbeResult(passages=list(passages), saw_every_kind=True, **measured)
    subject = Subject(repack.load(CHECKPOINTS / "ct-w4a16-g128-sym"), parse_target())
    return {found.code: found.severity for found in judge_probe(subject, result)}


@pytest.mark.parametrize(
    ("excess", "cost", "expected"),
    [
        (1.27, 0.31, {}),
        (1.0, 0.86, {"context-ignored": "warning"}),
        (1.47, 0.86, {"context-ignored": "error"}),
        (1.8, 0.35, {"low-quality": "warning"}),
        (2.25, 0.75, {"low-quality": "error"}),
    ],
)
def test_quality_and_repeating(excess, cost, expected):
    assert judge(passage(excess), passage(5, "code"), repeat_cost=cost) == expected


@pytest.mark.parametrize(
    ("start", "end", "severity"),
    [(0.5, 0.9, None), (1.2, 1.3, None), (0.9, 1.6, "warning"), (0.9, 3.0, "error")],
)
def test_a_long_input_that_ends_badly(start, end, severity):
    found = judge(passage(0.8, "code"), long_input=(passage(start), passage(end)))
    assert found.get("long-input-decay") == severity


def test_the_repeat_is_compared_token_for_token():
    first, second = [50, 50, 4, 6], [99, 50, 50, 1, 1]  # the very first token is never scored
    assert repeat_cost(np.float32(first + second)) == pytest.approx(0.2)
