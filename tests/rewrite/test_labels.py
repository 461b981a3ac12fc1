"""What a rewritten config says, and what a rewrite must leave as it was."""

import numpy as np
import pytest

import repack
from repack.formats.spec import Encoding
from tests.support.editing import BF16, copy_checkpoint, edit_json, edit_quantization, edit_tensors
from tests.support.families import family_config
from tests.support.files import config_of
from tests.support.synthetic import FP8_TOKENS, integer, llama, write_checkpoint

DOWN = "model.layers.0.mlp.down_proj"
FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}


def labels(folder):
    return config_of(folder)["quantization_config"]


def test_per_head_kv_scales_and_quantized_queries_survive_a_new_config(tmp_path):
    source = copy_checkpoint("ct-fp8-static-tensor", tmp_path / "source")
    config, per_head = config_of(source), FP8 | {"strategy": "attn_head"}
    queries = {"targets": ["LlamaAttention"], "weights": None, "input_activations": per_head}
    with edit_quantization(source) as quantization:
        quantization["kv_cache_scheme"] = per_head
        quantization["config_groups"]["attention"] = queries
    with edit_tensors(source) as tensors:
        for owner in "qkv":
            heads = config["num_attention_heads" if owner == "q" else "num_key_value_heads"]
            tensors[f"model.layers.0.self_attn.{owner}_scale"] = np.full((heads, 1, 1), 0.01, BF16)
    assert repack.fix(source, tmp_path / "out", scales="channel").exact
    assert labels(tmp_path / "out")["kv_cache_scheme"] == per_head
    assert queries in labels(tmp_path / "out")["config_groups"].values()


def test_fp8_keeps_its_scale_format(tmp_path):
    config = llama(hidden_size=896, num_attention_heads=14)
    config |= {"model_type": "olmo2", "architectures": ["Olmo2ForCausalLM"]}  # takes no new heads
    source = write_checkpoint(tmp_path / "source", config, "fp8-block")
    with edit_quantization(source) as quantization:
        quantization["scale_fmt"] = "ue8m0"
    result = repack.fix(source, tmp_path / "out", tp=2, gpu="h100", allow_lossy=True)
    assert labels(tmp_path / "out")["weight_block_size"] == [64, 64]
    assert labels(tmp_path / "out")["scale_fmt"] == "ue8m0"
    assert result.to_dict()["proof"]["dropped"] == []


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe"])
def test_experts_share_one_target(model_type, tmp_path):
    source = write_checkpoint(tmp_path / "source", family_config(model_type), "gptq-act-order")
    with edit_tensors(source) as tensors:
        for name, index in tensors.items():
            if name.endswith("g_idx") and ".experts." in name:
                index.sort()
    repack.fix(source, tmp_path / "out", format="compressed-tensors", allow_lossy=True)
    experts, attention = labels(tmp_path / "out")["config_groups"].values()
    assert (len(experts["targets"]), experts["weights"]["num_bits"]) == (1, 4)
    parts = [name for name in attention["targets"] if not name.endswith("qkv_proj")]
    assert (len(parts), len(attention["targets"]), attention["weights"]["num_bits"]) == (8, 10, 8)


def test_it_says_when_transformers_will_not_find_mixtrals_experts(tmp_path):
    source = write_checkpoint(tmp_path / "source", family_config("mixtral"))
    assert not repack.fix(source, tmp_path / "out", dry_run=True).to_dict()["notes"]
    with edit_tensors(source) as tensors:
        for old, new in {".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."}.items():
            tensors |= {n.replace(old, new): tensors.pop(n) for n in list(tensors) if old in n}
    [note] = repack.fix(source, tmp_path / "out", dry_run=True).to_dict()["notes"]
    assert "w1, w2 and w3" in note


def test_gptq_overrides_do_not_grow_with_the_layers(tmp_path):
    source = write_checkpoint(tmp_path / "source", llama(num_hidden_layers=12), "gptq-act-order")
    repack.fix(source, tmp_path / "out", allow_lossy=True)
    assert len(labels(tmp_path / "out")["dynamic"]) == 1


def test_unpacked_w4a8_is_packed_for_the_kernel_that_needs_it(tmp_path):
    unpacked = Encoding("int-quantized", integer(), FP8_TOKENS)
    source = write_checkpoint(tmp_path / "source", llama(), ("compressed-tensors", unpacked))
    assert repack.fix(source, tmp_path / "out", gpu="h100").exact
    assert labels(tmp_path / "out")["format"] == "pack-quantized"


def test_padding_keeps_the_range_of_the_scales(tmp_path):
    source = write_checkpoint(tmp_path / "source", llama(intermediate_size=896), "w4a16")
    repack.fix(source, tmp_path / "out", tp=4, gpu="h100")
    before, after = (repack.load(f).weight(DOWN).factors for f in (source, tmp_path / "out"))
    assert after.shape[1] > before.shape[1]
    assert (after.min(), after.max()) == (before.min(), before.max())


def test_dense_says_that_it_drops_kv_scales_that_no_scheme_declares(tmp_path):
    source = copy_checkpoint("fp8-static-tensor", tmp_path / "source")
    with edit_tensors(source) as tensors:
        tensors["model.layers.0.self_attn.kv_scale"] = np.float32([0.02])
    assert "KV-cache" in repack.fix(source, tmp_path / "out", format="dense").steps[-1].text


def test_dense_takes_the_dtype_of_the_norms_if_the_config_has_none(tmp_path):
    source = copy_checkpoint("gptq-v1-w4-g128", tmp_path / "source")
    with edit_json(source / "config.json") as config:
        config["dtype"] = config["torch_dtype"] = None
    with edit_tensors(source) as tensors:
        tensors |= {n: t.astype(np.float16) for n, t in tensors.items() if t.dtype == BF16}
    repack.fix(source, tmp_path / "out", format="dense")
    assert {t.dtype for t in repack.load(tmp_path / "out").checkpoint.tensors.values()} == {"F16"}
