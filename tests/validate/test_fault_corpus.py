import pytest

import repack
from tests.support.faults import CASES
from tests.support.findings import ABOUT_THE_PRODUCER, faults
from tests.support.paths import CHECKPOINT_NAMES, CHECKPOINTS

PRODUCER_BUGS = {
    "autogptq-w4-zero-wrap": [("zero-point-wrap", "error")],
    "gptq-v1-w4-zero-wrap": [("zero-point-wrap", "warning")],
    "ct-sparse24-bitmask-int8": [("dropped-int8-minimum", "warning")],
    "ct2024-marlin24-w4-g128": [("marlin24-scale-order", "error")],
}
GARBAGE_IN_TRANSFORMERS = [
    *("fp8-gptqmodel-block", "fp8-static-tensor", "ct-sparse-bitmask", "ct-sparse24-bitmask-bf16"),
    *(name for name in CHECKPOINT_NAMES if name.startswith("ct2024")),
]


def causes(report):
    return {(finding.code, finding.message) for finding in report.findings}


def test_the_corpus_is_whole():
    assert len(CASES) == 44


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_case_gets_its_verdict_and_one_finding_that_names_the_fault(case, tmp_path):
    before = causes(repack.check(CHECKPOINTS / case.source, depth="weights"))
    folder = case.write(tmp_path)
    for depth in dict.fromkeys([case.depth, "weights"]):
        report = repack.check(folder, depth=depth)
        new = [f for f in report.findings if (f.code, f.message) not in before]
        if case.expect == "pass":
            assert report.verdict == "pass"
            assert [finding.code for finding in new] == [case.code] * bool(case.code)
            continue
        own = [finding for finding in new if finding.code == case.code] if case.code else new
        [finding] = own
        assert [f for f in new if not f.predicted] in ([], own)
        assert case.names in finding.message
        assert case.expect == "flag" or (finding.severity, report.verdict) == ("error", "fail")
        assert finding.needs or case.repair == "none" or not case.code


@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_only_a_producer_bug_is_blamed_on_a_real_checkpoint(name):
    found = faults(CHECKPOINTS / name, skip=(*ABOUT_THE_PRODUCER, "undeclared-bias"))
    assert [(f.code, f.severity) for f in found] == PRODUCER_BUGS.get(name, [])


@pytest.mark.parametrize("name", GARBAGE_IN_TRANSFORMERS)
def test_what_transformers_loads_as_garbage_gets_a_warning(name):
    findings = repack.check(CHECKPOINTS / name, depth="headers").findings
    assert {finding.code for finding in findings} & {"legacy-config", "transformers-misreads"}
