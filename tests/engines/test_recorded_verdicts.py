"""Agreement with what real vLLM 0.36.0 did, as recorded in fixtures/vllm."""

from collections import defaultdict
from functools import cache

import pytest

from repack.engines.predict import predict
from repack.validate.explain import match_log
from tests.support.recorded_verdicts import FIXTURES, compare, open_case, read_verdicts, target_of
from tools.engines.checkpoints import read_config

SUITES = ("real-models", "probes", "rewritten", "configs", "loads", "checkpoints")

ACCEPTED_BUT_WRONG = {
    "unseen: mixed-fusion": {
        "targets q,k only Llama-3.1-8B",  # qkv is built unquantized, and q and k are packed
        "targets q,k only Mistral-7B",
        "q w4, kv w8 Llama-3.1-8B",  # qkv is built with q's 4 bits
        "q w4, kv w8 Mistral-7B",
    },
    "unseen: unsupported-format": {
        "awq gemv",  # read as gemm
        "gptq marlin fmt",  # read as plain GPTQ
        "gptq marlin24 fmt",
    },
    "unseen: dtype-refused": {
        "ct-w4a16-g128 fp32",  # Marlin: "`a` must be float16 or bfloat16"
        "ct-w8a8-int8 fp32",  # cutlass_scaled_mm asserts the same of its output
    },
    "unseen: group-split": {
        "DeepSeek-V2-Lite ct-nvfp4",  # at TP 8 a rank's 1368 inputs get 85 scales, for 85.5 groups
    },
    "unseen: kernel-fault": {
        "ct 30B pad1024",  # Marlin's experts, one group wide on each rank
    },
    "unseen: kernel-limit": {
        "fp8 block64 0.5B",  # Marlin and Humming take blocks of 128 only
        "ct block64 0.5B",
        "ct block64 135M",
        "ct-w8a8-int8",  # on Blackwell
        "ct-w8a8-int8 moe",
    },
}


@cache
def recorded(suite):
    return read_verdicts(FIXTURES / "vllm" / f"{suite}.jsonl.gz")


@pytest.mark.parametrize("suite", SUITES)
def test_verdicts_and_kernels_agree(suite, tmp_path):
    verdicts = recorded(suite)
    comparisons = [compare(v, open_case(v, tmp_path / str(n))) for n, v in enumerate(verdicts)]
    pairs = list(zip(comparisons, verdicts, strict=True))
    assert [pair for pair in pairs if not pair[0].agrees] == []
    accepted = [comparison for comparison in comparisons if comparison.outcome == "runs"]
    assert len(accepted) >= 50
    assert sum(comparison.kernels_agree for comparison in accepted) >= 0.99 * len(accepted)


def test_only_the_listed_real_models_fail_though_vllm_builds_them():
    failures = defaultdict(set)
    for verdict in recorded("real-models") + recorded("probes"):
        if verdict["ok"]:
            outcome = compare(verdict, read_config(verdict["config"])).outcome
            assert (outcome == "wrong") == ("split_groups" in verdict)
            failures[outcome].add(verdict["probe"])
    assert {k: v for k, v in failures.items() if k.startswith("unseen")} == ACCEPTED_BUT_WRONG


def test_the_error_that_vllm_printed_leads_to_a_rule_that_check_raises():
    explain = cache(lambda error: {rule.code for rule in match_log(error)})
    refusals = [v for suite in ("real-models", "probes", "configs") for v in recorded(suite)]
    refusals = [v for v in refusals if not v["ok"] and v["error"] != "AssertionError"]
    assert [v["error"] for v in refusals if not explain(v["error"])] == []

    def is_raised(verdict):
        problems = predict(read_config(verdict["config"]), target_of(verdict)).problems
        return any(problem.code in explain(verdict["error"]) for problem in problems)

    # A model with several faults may meet another one first.
    assert sum(map(is_raised, refusals)) >= 0.98 * len(refusals)
