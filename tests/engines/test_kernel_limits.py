"""What kernels refuse or get wrong after loading, and that `fix` stays out of those shapes."""

from dataclasses import replace

import pytest

import repack
from tests.support.geometries import QWEN2_72B, QWEN3_30B, check_plan, gptq, packed, plan
from tests.support.paths import CHECKPOINTS
from tests.support.synthetic import SCHEMES, llama, write_checkpoint
from tools.gpu.sources import blocks, experts, grouped

DENSE = llama()


def errors(path, **target):
    report = repack.check(path, depth="headers", **target)
    return {finding.code for finding in report.findings if finding.severity == "error"}


@pytest.mark.parametrize("scheme", ["gptq", "awq", "w4a16"])
def test_marlin_is_wrong_for_experts_that_are_one_group_wide(scheme, tmp_path):
    source = write_checkpoint(tmp_path / "source", experts(256), scheme)
    assert errors(source, gpu="a100") == set()
    assert errors(source, gpu="a100", tp=2) == {"kernel-fault"}
    assert errors(source, gpu="h100", tp=2) == set()
    assert errors(source, gpu="h100", tp=2, engine="vllm==0.26.0") == {"kernel-fault"}


@pytest.mark.parametrize("engine", ["vllm==0.26.0", "vllm"])
@pytest.mark.parametrize("gpu", ["h100", "a100", None])
def test_no_fix_leaves_a_rank_with_one_group_of_each_expert(engine, gpu, tmp_path):
    config = experts(768) | {"num_attention_heads": 8, "num_experts": 8}
    source = write_checkpoint(tmp_path / "source", config)
    repack.fix(source, tmp_path / "out", tp=8, gpu=gpu, engine=engine)
    assert errors(tmp_path / "out", tp=8, gpu="a100", engine=engine) == set()


@pytest.mark.parametrize(("gpu", "tp"), [("h100", 2), ("h100", 8), ("a100", 4)])
def test_weight_only_blocks_are_not_split(gpu, tp, tmp_path):
    source, out = CHECKPOINTS / "fp8-gptqmodel-block", tmp_path / "out"
    repack.fix(source, out, tp=tp, gpu=gpu)
    schemes = {module.declared.weights for module in repack.load(out).modules.values()}
    assert {(scheme.block_rows, scheme.group_size) for scheme in schemes if scheme} == {(128, 128)}


@pytest.mark.parametrize(
    ("scheme", "runs", "fails", "code"),
    [
        (blocks("fp8-block", 64), {"gpu": "h100"}, {"gpu": "a100"}, "kernel-limit"),
        (
            blocks("ct-fp8-block", 128, weight_only=True),
            {"gpu": "h100"},
            {"gpu": "h100", "engine": "vllm==0.26.0"},
            "kernel-limit",
        ),
        ("mxfp4", {"gpu": "a100"}, {"gpu": "a100", "dtype": "float16"}, "dtype-refused"),
        ("w8a8", {"gpu": "h100"}, {"gpu": "b200"}, "kernel-limit"),
        (
            grouped("w4a16-asym", 64, bits=3),
            {"gpu": "h100"},
            {"gpu": "h100", "engine": "vllm==0.26.0"},
            "unsupported-scheme",
        ),
        (
            "gptq-act-order",
            {"gpu": "h100", "engine": "vllm==0.26.0"},
            {"gpu": "h100", "engine": "vllm==0.26.0", "tp": 2},
            "kernel-fault",
        ),
    ],
)
def test_each_side_of_a_limit(scheme, runs, fails, code, tmp_path):
    source = write_checkpoint(tmp_path / "source", DENSE, scheme)
    assert errors(source, **runs) == set()
    assert errors(source, **fails) == {code}


def test_humming_takes_no_zero_points_with_activations_as_wide(tmp_path):
    method, encoding = grouped("w4a16-asym", 128, bits=8)
    with_inputs = replace(encoding, activations=SCHEMES["w8a8"][1].activations)
    source = write_checkpoint(tmp_path / "source", DENSE, (method, with_inputs))
    assert errors(source, gpu="a100") == {"kernel-limit"}


def test_a_cut_group_crashes_machete_and_misleads_humming(tmp_path):
    def message(tp):
        findings = check_plan(tmp_path, plan(QWEN2_72B, gptq()), tp=tp, gpu="h100").findings
        return next(finding.message for finding in findings if finding.code == "group-split")

    assert "Machete stops" in message(2)
    assert "applies the wrong scales" in message(4)


def test_small_batches_crash_experts_that_marlin_declines_in_older_releases(tmp_path):
    def verdict(quantization):
        config = plan(QWEN3_30B, quantization)
        return check_plan(tmp_path, config, tp=8, gpu="h100", engine="vllm==0.26.0").verdict

    assert (verdict(gptq()), verdict(packed(group=32))) == ("fail", "pass")
