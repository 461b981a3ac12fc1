"""Today's producers' exports, on either side of what vLLM 0.36.0 did with them."""

import pytest

import repack
from tests.support.geometries import LLAMA_8B, check_plan, plan
from tests.support.paths import EXPORTS


@pytest.mark.parametrize(
    ("name", "gpu", "tp", "codes"),
    [
        ("autoround-mixed-bits-asym", "h100", 1, {"unsupported-format"}),
        ("autoround-w4-g128-asym", "a100", 1, set()),
        ("autoround-w4-g128-asym", "a100", 2, {"group-split"}),
        ("autoround-w4-g128-ragged", "a100", 1, {"group-split"}),
        ("ct-quip", "h100", 1, set()),
        ("ct-quip", "h100", 2, {"online-rotation"}),
        ("ct-spinquant-r1r2", "h100", 2, set()),
        ("modelopt-mixed", "a100", 2, set()),
        ("modelopt-mxfp8", "a100", 2, set()),
        ("modelopt-nvfp4-kv-fp8", "a100", 1, {"kv-cache-refused"}),
        ("modelopt-nvfp4-kv-fp8", "h100", 1, set()),
        ("modelopt-sidefile-fp8", "a100", 2, set()),
        ("quark-fp8-kv-fp8", "l4", 1, set()),
        ("quark-fp8-kv-fp8", "a100", 1, {"gpu-too-old", "kv-cache-refused"}),
        ("quark-mxfp4", "a100", 2, set()),
    ],
)
def test_verdict(name, gpu, tp, codes):
    report = repack.check(EXPORTS / name, depth="headers", gpu=gpu, tp=tp)
    assert {finding.code for finding in report.findings if finding.severity == "error"} == codes
    assert report.verdict == ("fail" if codes else "pass")


@pytest.mark.parametrize("method", ["bitsandbytes", "gguf", "hqq"])
def test_unread_methods_that_vllm_dropped_fail(method, tmp_path):
    report = check_plan(tmp_path, plan(LLAMA_8B, {"quant_method": method}), gpu="h100")
    (error,) = [finding for finding in report.findings if finding.severity == "error"]
    assert error.code == "unsupported-format"
    assert "vLLM" in error.message
    assert repr(method) in error.message
