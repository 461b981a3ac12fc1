import pytest

import repack
from tests.support.faults import CASES
from tests.support.findings import ABOUT_THE_PRODUCER, faults, new_findings
from tests.support.paths import CHECKPOINT_NAMES, CHECKPOINTS, EXPORTS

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


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_case_gets_its_verdict_and_one_finding_that_names_the_fault(case, tmp_path):
    folder = case.write(tmp_path)
    for depth in dict.fromkeys([case.depth, "weights"]):
        report = repack.check(folder, depth=depth)
        new = new_findings(report, case.source)
        [finding] = (each for each in new if each.code == case.code)
        assert [each for each in new if not each.predicted] in ([], [finding])
        assert case.names in finding.message
        expected = ("warning", "pass") if case.warns else ("error", "fail")
        assert (finding.severity, report.verdict) == expected
        assert finding.needs or finding.predicted or not case.exact


@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_only_a_producer_bug_is_blamed_on_a_real_checkpoint(name):
    found = faults(CHECKPOINTS / name, skip=(*ABOUT_THE_PRODUCER, "undeclared-bias"))
    assert [(f.code, f.severity) for f in found] == PRODUCER_BUGS.get(name, [])


@pytest.mark.parametrize("name", GARBAGE_IN_TRANSFORMERS)
def test_what_transformers_loads_as_garbage_gets_a_warning(name):
    findings = repack.check(CHECKPOINTS / name, depth="headers").findings
    assert {finding.code for finding in findings} & {"legacy-config", "transformers-misreads"}


@pytest.mark.parametrize(
    "name", ["modelopt-sidefile-fp8", "modelopt-mxfp8", "ct-quip", "ct-spinquant-r1r2"]
)
def test_an_export_gets_a_warning_if_transformers_drops_its_scales_or_rotations(name):
    from transformers import AutoModelForCausalLM

    _, loading = AutoModelForCausalLM.from_pretrained(EXPORTS / name, output_loading_info=True)
    codes = {finding.code for finding in repack.check(EXPORTS / name, depth="headers").findings}
    assert ("transformers-misreads" in codes) == bool(loading["unexpected_keys"])
