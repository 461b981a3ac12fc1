"""The plans for real models, from their configs alone."""

import json

import pytest

import repack
from tests.support import geometries as real
from tests.support.geometries import awq, gptq, packed, plan

FP8_BLOCK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP8_BLOCK |= {"modules_to_not_convert": [f"model.layers.{n}.mlp.gate" for n in (0, 1)]}
QWEN3_235B = plan(
    real.QWEN3_30B, hidden_size=4096, num_attention_heads=64, moe_intermediate_size=1536
)
DEEPSEEK_LITE = real.model(
    "DeepseekV2", "deepseek_v2", 2048, 10944, 16, 16, 102400, q_lora_rank=None,
    n_routed_experts=64, n_shared_experts=2, moe_intermediate_size=1408, first_k_dense_replace=1,
)  # fmt: skip


@pytest.fixture
def dry_run(tmp_path):
    def run(config, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return repack.fix(tmp_path / "config.json", tmp_path / "out", dry_run=True, **options)

    return run


def sizes(result):
    return dict(result.plan.draft.choices.sizes)


def kernels(result):
    return set(result.to_dict()["kernels_after"].values()) - {"unquantized"}


@pytest.mark.parametrize("labels", [gptq(), awq()], ids=["gptq", "awq"])
@pytest.mark.parametrize(("gpu", "kernel"), [("a100", "Marlin"), ("h100", "Machete")])
@pytest.mark.parametrize("tp", [2, 4, 8, "2,4,8"])
def test_qwen_72b_is_padded_and_no_more(dry_run, labels, gpu, kernel, tp):
    result = dry_run(plan(real.QWEN2_72B, labels), tp=tp, gpu=gpu)
    assert [step.text for step in result.steps] == [
        "Pad the MLP with zeros, from 29568 to 29696 channels"
    ]
    assert kernels(result) == {kernel}


def test_qwen_7b_gets_four_zero_heads_and_keeps_its_kv_cache(dry_run):
    result = dry_run(plan(real.QWEN2_7B, gptq()), tp=8, gpu="a100")
    assert (sizes(result)["num_attention_heads"], sizes(result)["num_key_value_heads"]) == (32, 4)
    assert result.exact
    assert kernels(result) == {"Marlin"}


def test_qwen3_235b_in_fp8_blocks_pads_its_experts(dry_run):
    result = dry_run(plan(QWEN3_235B, FP8_BLOCK), tp=8, gpu="a100")
    assert sizes(result) == {"moe_intermediate_size": 2048}
    assert result.exact


def test_experts_with_channel_scales_need_no_rounding(dry_run):
    assert dry_run(plan(DEEPSEEK_LITE, packed(8, group=0)), tp=8, gpu="h100").exact


def test_marlin24_becomes_marlin_on_the_release_that_crashed(dry_run):
    config = plan(real.QWEN2_7B, packed(group=0, format="marlin-24"), torch_dtype="float16")
    result = dry_run(config, tp=4, gpu="l20", engine="vllm==0.5.4")
    assert result.exact
    assert kernels(result) == {"Marlin"}


def test_channel_scales_keep_marlin_on_the_release_that_wants_them(dry_run):
    config = plan(real.LLAMA_8B, real.FP8_STATIC)
    result = dry_run(config, scales="channel", gpu="a100", engine="vllm==0.5.4")
    assert "from per tensor to per channel" in result.steps[0].text
    assert kernels(result) == {"Marlin"}


def test_dense_takes_gptq_off_pascals_slow_kernel(dry_run):
    config = plan(real.QWEN2_7B, gptq(bits=8), torch_dtype="float16")
    result = dry_run(config, format="dense", gpu="p40", engine="vllm==0.5.1")
    assert result.steps[-1] == ("lossy", "Round 14 modules to F16")
    assert not kernels(result)


def test_a_refusal_names_the_format_or_tp_size_that_works(dry_run):
    with pytest.raises(repack.FixRefusedError, match="Without --format there is an exact plan"):
        dry_run(plan(real.QWEN2_7B, awq()), format="gptq")
    with pytest.raises(repack.FixRefusedError, match=r"(?s)--allow-lossy.*exact fix, at TP 1\."):
        dry_run(plan(real.model("Olmo2", "olmo2", 896, 4864, 14, 2, 256), FP8_BLOCK), tp=2)
