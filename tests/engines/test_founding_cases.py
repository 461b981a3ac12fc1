"""Five failures that users reported, each on the real geometry and beside a twin that runs."""

import pytest

import repack
from repack.formats.spec import Encoding
from repack.validate.explain import match_log
from tests.support.geometries import (
    FP8_STATIC,
    GEMMA2_9B,
    GEMMA2_27B,
    LLAMA_8B,
    QWEN2_7B,
    check_plan,
    gptq,
    packed,
    plan,
)  # fmt: skip
from tests.support.paths import CHECKPOINTS
from tests.support.synthetic import integer, llama, write_checkpoint

OLD = "vllm==0.5.4"
SPARSE_QWEN = plan(QWEN2_7B, packed(group=0, format="marlin-24"), torch_dtype="float16")
GPTQ_QWEN = plan(QWEN2_7B, gptq(bits=8), torch_dtype="float16")
W8A16_LLAMA = plan(LLAMA_8B, packed(8, group=0))


@pytest.fixture
def findings(tmp_path):
    def run(config, **target):
        found = reversed(check_plan(tmp_path, config, **target).findings)
        found = (f for f in found if f.code != "unknown-release")  # none of these releases was run
        return {f.code: f for f in found if f.severity == "error" or f.blame == "target"}

    return run


def test_1a_marlin24_needs_512_outputs_on_each_rank(findings):
    finding = findings(SPARSE_QWEN, engine=OLD, gpu="l20", tp=4)["kernel-shape"]
    assert finding.severity == "error"
    assert "prob_m = 1152 is not divisible by thread_m = 512" in finding.message
    assert "4608" in finding.message
    assert finding.message.endswith("It works at TP 1.")
    assert not findings(SPARSE_QWEN, engine=OLD, gpu="l20", tp=1)
    assert not findings(plan(QWEN2_7B, packed(group=0)), engine=OLD, gpu="l20", tp=4)


def test_1a_marlin24_is_gone_after_0_15_1(findings):
    assert not findings(SPARSE_QWEN, engine="vllm==0.15.1", gpu="l20")
    finding = findings(SPARSE_QWEN, engine="vllm==0.16.0", gpu="l20")["sparsity-refused"]
    assert "0.15.1 was the last" in finding.message


def test_1b_unpermuted_group_scales_are_flagged():
    def codes(name):
        report = repack.check(CHECKPOINTS / name, depth="weights", engine=OLD, gpu="l20")
        return {finding.code for finding in report.findings}

    assert "marlin24-scale-order" in codes("ct2024-marlin24-w4-g128")
    assert "marlin24-scale-order" not in codes("ct-marlin24-w4-g128")


@pytest.mark.parametrize("gpu", ["a100", "a30"])
def test_2_fp8_at_load_crashes_without_fp8_hardware(findings, gpu):
    finding = findings(LLAMA_8B, engine=OLD, gpu=gpu, quantization="fp8")["fp8-at-load"]
    assert finding.severity == "error"
    assert "shape '[-1, 32]' is invalid for input of size 1" in finding.message


@pytest.mark.parametrize(
    ("config", "engine", "gpu"),
    [
        (LLAMA_8B, OLD, "h100"),
        (LLAMA_8B, OLD, "l20"),
        (LLAMA_8B, "vllm==0.5.5", "a100"),
        (plan(LLAMA_8B, FP8_STATIC), OLD, "a100"),
    ],
)
def test_2_twins(tmp_path, config, engine, gpu):
    report = check_plan(tmp_path, config, engine=engine, gpu=gpu, quantization="fp8")
    doubts = [finding.code for finding in report.findings if finding.verdict != "pass"]
    assert (report.verdict, doubts) == ("incomplete", ["unknown-release"])


def test_3_gptq_times_out_on_pascal(findings):
    (finding,) = findings(GPTQ_QWEN, engine="vllm==0.5.1", gpu="p40").values()
    assert (finding.code, finding.severity) == ("slow-prefill", "warning")
    assert "VLLM_ENGINE_ITERATION_TIMEOUT_S" in finding.message
    assert not findings(plan(QWEN2_7B, torch_dtype="float16"), engine="vllm==0.5.1", gpu="p40")


def test_3_pascal_is_unsupported_after_0_21(findings):
    assert "gpu-too-old" not in findings(GPTQ_QWEN, engine="vllm==0.21.0", gpu="p40")
    assert findings(GPTQ_QWEN, engine="vllm==0.22.0", gpu="p40")["gpu-too-old"].severity == "error"


def test_4_heads_of_256_need_a_newer_flashinfer(findings):
    target = {"engine": "vllm==0.5.1", "gpu": "RTX A6000", "dtype": "float16"}
    (finding,) = findings(GEMMA2_9B, **target).values()
    assert (finding.code, finding.severity) == ("flashinfer-head-size", "warning")
    assert "FlashInfer 0.1.1" in finding.message
    assert not findings(GEMMA2_27B, **target)
    assert not findings(GEMMA2_9B, **target | {"gpu": "a100"})


def test_4_gemma2_in_float16_is_now_refused(findings):
    assert findings(GEMMA2_9B, gpu="a6000", dtype="float16")["dtype-refused"].severity == "error"
    assert not findings(GEMMA2_9B, gpu="a6000")


def test_5_channel_scales_are_lost_when_inputs_are_cut(findings):
    target = {"engine": "vllm==0.5.3.post1", "gpu": "a6000", "tp": 2}
    finding = findings(W8A16_LLAMA, **target)["channel-scales-lost"]
    assert finding.severity == "error"
    assert {name.rpartition(".")[2] for name in finding.modules} == {"o_proj", "down_proj"}
    assert not findings(W8A16_LLAMA, **target | {"tp": 1})
    assert not findings(W8A16_LLAMA, **target | {"engine": OLD})


def test_5_fix_repeats_the_scales_as_groups(tmp_path):
    source = write_checkpoint(tmp_path / "source", llama(), "w8a16")
    repack.fix(source, tmp_path / "out", engine="vllm==0.5.3.post1", gpu="a6000", tp=2)
    module = repack.load(tmp_path / "out").modules["model.layers.0.self_attn.o_proj"]
    assert module.declared == Encoding("pack-quantized", integer(8, 128))


@pytest.mark.parametrize(
    ("log", "code"),
    [
        ("RuntimeError: prob_m = 1152 is not divisible by thread_m = 512", "kernel-shape"),
        ("RuntimeError: shape '[-1, 32]' is invalid for input of size 1", "fp8-at-load"),
        ("asyncio.exceptions.TimeoutError", "slow-prefill"),
        ("asyncio.TimeoutError", "slow-prefill"),
        ("ValueError: Unsupported max_frags_z: 0", "flashinfer-head-size"),
        ("CUDA error: an illegal memory access was encountered", "channel-scales-lost"),
    ],
)
def test_each_error_text_leads_to_its_rule(log, code):
    assert match_log(f"Traceback (most recent call last):\n{log}\n")[0].code == code


def test_1b_exclamation_marks_lead_to_the_probe():
    assert "probe" in {rule.stage for rule in match_log("Generated text: '!!!!!!!!!!!!!!!!'")}
