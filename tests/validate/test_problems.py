import ast

import pytest

import repack
from repack.engines.chips import cuda_chip
from repack.engines.kernels import choose
from repack.engines.problem import ENGINE, TRANSFORMERS, Consequence, Problem
from repack.engines.target import parse_target
from repack.validate.rule import RULES
from tests.support.paths import CHECKPOINTS, ROOT

SOUND = CHECKPOINTS / "ct-w4a16-g128-sym"


@pytest.mark.parametrize(
    ("consequence", "readers", "target", "verdict"),
    [
        ("refused", (ENGINE,), {}, "fail"),
        ("wrong numbers", (ENGINE,), {}, "fail"),
        ("not known", (ENGINE,), {}, "incomplete"),
        ("slow", (ENGINE,), {}, "pass"),
        ("suspicious", (ENGINE,), {}, "pass"),
        ("refused", (TRANSFORMERS,), {}, "pass"),
        ("refused", (ENGINE._replace(chips=(cuda_chip(80),)),), {}, "pass"),
        ("refused", (ENGINE._replace(chips=(cuda_chip(80),)),), {"gpu": "a100"}, "fail"),
    ],
)
def test_the_target_decides_the_verdict(consequence, readers, target, verdict):
    problem = Problem(Consequence(consequence), "", readers=readers)
    assert problem.verdict(parse_target(**target)) == verdict


def test_a_problem_that_no_rule_describes_is_still_reported(monkeypatch):
    monkeypatch.delitem(RULES, "head-split")
    report = repack.check(SOUND, depth="headers", tp=3)
    assert "head-split" in [finding.code for finding in report.findings]
    assert report.verdict == "fail"


def test_a_format_with_no_kernel_chooser_is_not_a_pass(monkeypatch):
    monkeypatch.delitem(choose._CHOOSERS, "pack-quantized")
    report = repack.check(SOUND, depth="headers", gpu="p100")
    assert report.verdict == "incomplete"
    assert "unknown-kernel" in [finding.code for finding in report.findings]


def test_every_code_that_a_problem_states_has_a_rule():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "repack").rglob("*.py"))
    keywords = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.keyword))
    codes = {
        k.value.value for k in keywords if k.arg == "code" and isinstance(k.value, ast.Constant)
    }
    assert len(codes) > 20
    assert codes <= RULES.keys()
