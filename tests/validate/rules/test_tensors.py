import numpy as np
import pytest

import repack
from tests.support.editing import (
    BF16,
    drop_all,
    edit_json,
    edit_quantization,
    edit_scheme,
    edit_tensors,
    make_float,
)
from tests.support.families import family_config, wrapper_config
from tests.support.faults import ATTN, MLP
from tests.support.findings import assert_repaired, faults, sole_fault
from tests.support.synthetic import write_checkpoint

DOWN = f"{MLP}.down_proj"


@pytest.mark.parametrize(
    ("source", "suffix", "code"),
    [
        ("gptq-v1-w4-g128", "v_proj.qzeros", "missing-tensor"),
        ("gptq-v1-w4-g128", "v_proj.qweight", "missing-tensor"),
        ("gptq-v1-w4-desc-act", "v_proj.g_idx", "missing-tensor"),
        ("awq-gemm-w4-g128", "v_proj.scales", "missing-tensor"),
        ("ct-w4a16-g128-sym", "v_proj.weight_packed", "missing-tensor"),
        ("ct-w4a16-actorder-group", "v_proj.weight_g_idx", "missing-tensor"),
        ("ct-w4a16-moe", "experts.1.up_proj.weight_scale", "missing-tensor"),
        ("ct-nvfp4", "v_proj.weight_global_scale", "missing-tensor"),
        ("ct-mxfp4", "v_proj.weight_scale", "missing-tensor"),
        ("fp8-static-tensor", "v_proj.input_scale", "missing-tensor"),
        ("fp8-block-scale-inv", "v_proj.weight_scale_inv", "missing-tensor"),
        ("ct-marlin24-w4-g128", "v_proj.meta", "missing-tensor"),
        ("ct-sparse24-bitmask-bf16", "v_proj.bitmask", "missing-tensor"),
        ("ct-w8a8-int", "model.norm.weight", "missing-module"),
        ("ct-w8a8-int", "embed_tokens.weight", "missing-module"),
        ("awq-gemm-w4-g128", "v_proj.bias", "missing-module"),
        ("ct-fp8-kv-cache", "self_attn.v_scale", "missing-kv-scale"),
    ],
)
def test_a_missing_tensor_is_one_error(source, suffix, code, copy):
    folder = copy(source)
    drop_all(folder, suffix)
    sole_fault(folder, code, "error", *suffix.removesuffix(".weight").rsplit(".", 1))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"num_hidden_layers": 3}, "num_hidden_layers"),
        ({"attention_bias": True}, "attention_bias"),
    ],
)
def test_a_config_that_calls_for_more_is_named_but_not_changed(changes, named, copy):
    folder = copy("ct-w8a8-int")
    with edit_json(folder / "config.json") as config:
        config |= changes
    assert sole_fault(folder, "missing-module", "error", named).needs == ()


def test_a_missing_weight_shape_is_written_again(copy):
    folder = copy("ct-w4a16-g128-sym")
    drop_all(folder, "weight_shape")
    sole_fault(folder, "missing-tensor", "warning", "weight_shape")
    assert_repaired(folder)


@pytest.mark.parametrize(
    ("source", "tensor", "change", "code"),
    [
        ("ct-w4a16-g128-sym", f"{DOWN}.weight_scale", lambda t: t[:-1], "malformed-tensor"),
        ("ct-w4a16-g128-sym", f"{DOWN}.weight_scale", lambda t: t[:, :2], "malformed-tensor"),
        ("ct-w4a16-g128-sym", f"{DOWN}.weight_scale", lambda t: t[:, :1], "malformed-tensor"),
        ("ct-w4a16-g128-sym", f"{DOWN}.weight_packed", lambda t: t.view("f4"), "malformed-tensor"),
        ("ct-w4a16-g128-asym", f"{DOWN}.weight_zero_point", lambda t: t.T, "malformed-tensor"),
        ("gptq-v1-w4-g128", f"{DOWN}.g_idx", lambda t: t[:-1], "malformed-tensor"),
        ("ct-fp8-block", f"{DOWN}.weight", lambda t: t.astype(BF16), "malformed-tensor"),
        ("ct-fp8-dynamic-channel", f"{DOWN}.weight", lambda t: t[:, :128], "wrong-shape"),
        ("ct-w8a8-int", "model.norm.weight", lambda t: t[None], "wrong-shape"),
        ("ct-w8a8-int", "model.norm.weight", lambda t: t[0], "wrong-shape"),
        ("ct-w8a8-int", "model.norm.weight", lambda t: t[:-1], "wrong-shape"),
        ("ct-w8a8-int", "model.norm.weight", lambda t: t.astype("i1"), "vector-dtype"),
    ],
)
def test_a_misshapen_tensor_is_one_error_with_no_repair(source, tensor, change, code, copy):
    folder = copy(source)
    with edit_tensors(folder) as tensors:
        tensors[tensor] = change(tensors[tensor])
    assert sole_fault(folder, code, "error", tensor.rpartition(".")[0]).needs == ()


@pytest.mark.parametrize(
    ("source", "suffix", "change"),
    [
        ("gptq-v1-w4-g128", "scales", np.transpose),
        ("awq-gemm-w4-g128", "scales", np.transpose),
        ("ct-w8a16-channel", "weight_scale", np.transpose),
        ("ct-fp8-dynamic-channel", "weight_scale", np.ravel),
        ("ct-fp8-static-tensor", "weight_scale", np.atleast_2d),
    ],
)
def test_scales_in_another_shape_are_put_right(source, suffix, change, copy):
    folder = copy(source)
    with edit_tensors(folder) as tensors:
        tensors[f"{DOWN}.{suffix}"] = change(tensors[f"{DOWN}.{suffix}"])
    sole_fault(folder, "scale-layout", "error", DOWN)
    assert_repaired(folder)


@pytest.mark.parametrize(
    ("prefix", "severity"),
    [
        ("_orig_mod.model.", "error"),
        ("base_model.model.model.", "error"),
        ("model.model.", "error"),
        ("transformer.", "error"),
        ("", "warning"),
    ],
)
def test_a_wrong_prefix_is_removed(prefix, severity, copy):
    folder = copy("gptq-v1-w4-g128")
    with edit_tensors(folder) as tensors:
        for name in list(tensors):
            tensors[name.replace("model.", prefix, 1)] = tensors.pop(name)
    sole_fault(folder, "misnamed-tensor", severity, prefix)
    assert_repaired(folder)


@pytest.mark.parametrize(
    ("source", "tensor", "array", "code", "is_repaired"),
    [
        ("ct-w8a8-int", f"{MLP}.extra.weight", np.ones((4, 4), "f2"), "unexpected-tensor", False),
        ("ct-w8a8-int", "value_head.gain", np.ones(4, "f2"), "unexpected-tensor", False),
        ("ct-w8a8-int", f"{DOWN}.input_scale", np.ones(1, "f4"), "unexpected-tensor", False),
        ("ct-w8a8-int", f"{DOWN}.input_zero_point", np.zeros(1, "i1"), "unexpected-tensor", True),
        (
            "ct-w8a8-int",
            f"{DOWN}.weight_zero_point",
            np.zeros((128, 1), "i1"),
            "scheme-mismatch",
            True,
        ),
        ("ct-w8a8-int", f"{DOWN}.bias", np.ones(128, BF16), "undeclared-bias", False),
        (
            "ct-w4a16-g128-sym",
            f"{DOWN}.weight_g_idx",
            np.arange(384, dtype="i4") // 128,
            "scheme-mismatch",
            True,
        ),
    ],
)
def test_an_extra_tensor_goes_only_if_it_says_nothing(
    source, tensor, array, code, is_repaired, copy
):
    folder = copy(source)
    with edit_tensors(folder) as tensors:
        tensors[tensor] = array
    assert bool(sole_fault(folder, code, "error").needs) == is_repaired
    if is_repaired:
        assert_repaired(folder)


@pytest.mark.parametrize("name", ["rotary_emb.inv_freq", "k_scale", "k_proj.output_scale"])
def test_what_vllm_skips_is_not_reported(name, copy):
    folder = copy("fp8-static-tensor")
    with edit_tensors(folder) as tensors:
        tensors[f"{ATTN}.{name}"] = np.ones(1, "f4")
    assert faults(folder) == []


def test_autogptqs_zero_biases_are_dropped(copy):
    folder = copy("autogptq-w4-g64")
    sole_fault(folder, "undeclared-bias", "warning", "all zeros")
    assert_repaired(folder)


def test_trained_biases_get_their_flag_back(tmp_path):
    folder = write_checkpoint(tmp_path / "m", family_config("llama", attention_bias=True))
    with edit_json(folder / "config.json") as config:
        config["attention_bias"] = False
    sole_fault(folder, "undeclared-bias", "error", depth="headers")
    assert_repaired(folder)


@pytest.mark.parametrize(
    ("source", "changes", "named"),
    [
        ("ct-w4a16-g128-sym", {"num_bits": 8}, "num_bits"),
        ("ct-w8a16-channel", {"num_bits": 4}, "num_bits"),
        ("ct-w4a16-g128-sym", {"strategy": "channel", "group_size": None}, "strategy"),
        ("ct-w3a16-g64", {"group_size": 128}, "group_size"),
        ("ct-w4a16-g128-asym", {"symmetric": True}, "symmetric"),
        ("ct-fp8-dynamic-channel", {"strategy": "tensor"}, "strategy"),
        ("ct-fp8-static-tensor", {"strategy": "channel"}, "strategy"),
        ("ct-fp8-block", {"block_structure": [64, 64]}, "block_structure"),
        ("gptq-v1-w4-g128", {"bits": 8}, "bits"),
        ("gptq-v1-w4-g128", {"group_size": 32}, "group_size"),
        ("gptq-v1-w4-g128", {"quant_method": "awq"}, "qweight"),
        ("awq-gemm-w4-g128", {"group_size": 64}, "group_size"),
        ("fp8-block-scale-inv", {"weight_block_size": [64, 64]}, "weight_block_size"),
    ],
)
def test_a_wrong_scheme_is_one_error_and_is_relabelled(source, changes, named, copy):
    folder = copy(source)
    (folder / "quantize_config.json").unlink(missing_ok=True)
    with (edit_scheme if source.startswith("ct") else edit_quantization)(folder) as scheme:
        scheme |= changes
    sole_fault(folder, "scheme-mismatch", "error", named)
    assert_repaired(folder)


def test_a_float_module_under_fp8_is_added_to_the_ignored_layers(copy):
    folder = copy("fp8-static-tensor")
    make_float(folder, DOWN)
    sole_fault(folder, "float-module-targeted", "error", DOWN)
    assert_repaired(folder)


def test_an_ignore_entry_that_matches_nothing(copy):
    folder = copy("ct-fp8-static-tensor")
    make_float(folder, DOWN)
    with edit_quantization(folder) as quantization:
        quantization["ignore"].append("down_proj")
    sole_fault(folder, "float-module-targeted", "error", DOWN)
    with edit_quantization(folder) as quantization:
        quantization["ignore"].append("re:.*down_proj")
    assert faults(folder) == []


@pytest.mark.parametrize("entry", [DOWN, "re:.*(down_proj|lm_head)"])
@pytest.mark.parametrize("source", ["ct-fp8-static-tensor", "ct-w8a8-int", "ct-nvfp4"])
def test_a_module_comes_off_the_ignore_list_with_its_activation_scheme(source, entry, copy):
    folder = copy(source)
    before = repack.load(folder).modules[DOWN].declared
    with edit_quantization(folder) as quantization:
        quantization["ignore"].append(entry)
    sole_fault(folder, "quantized-module-ignored", "error", DOWN)
    assert repack.load(assert_repaired(folder)).modules[DOWN].declared == before


def test_a_quantized_router_that_is_ignored(tmp_path):
    folder = write_checkpoint(tmp_path / "m", family_config("qwen3_moe"), "ct-fp8")
    with edit_tensors(folder) as tensors:
        for part in ("weight", "weight_scale"):
            tensors[f"{MLP}.gate.{part}"] = tensors[f"{ATTN}.q_proj.{part}"][:4]
    sole_fault(folder, "quantized-module-ignored", "error", "mlp.gate")
    assert_repaired(folder)


def test_a_gptq_override_that_skips_a_packed_module(copy):
    folder = copy("gptq-v1-w4-g128")
    with edit_quantization(folder) as quantization:
        quantization["dynamic"] = {"-:.*down_proj": {}}
    sole_fault(folder, "quantized-module-ignored", "error", DOWN)
    assert_repaired(folder)


@pytest.fixture
def multimodal(tmp_path):
    folder = write_checkpoint(tmp_path / "m", wrapper_config("qwen3_vl"), "fp8-block")
    (folder / "preprocessor_config.json").write_text("{}")
    assert faults(folder) == []
    return folder


def test_a_repeated_prefix_in_a_multimodal_model(multimodal):
    with edit_tensors(multimodal) as tensors:
        for name in list(tensors):
            wrong = name.replace("language_model.", "language_model." * 3)
            tensors[wrong.replace("model.visual", "model.language_model.visual")] = tensors.pop(
                name
            )
    sole_fault(multimodal, "misnamed-tensor", "error")
    assert_repaired(multimodal)


def test_a_lost_vision_tower(multimodal):
    with edit_tensors(multimodal) as tensors:
        for name in [name for name in tensors if ".visual." in name]:
            del tensors[name]
    sole_fault(multimodal, "missing-vision-tower", "error")


def test_a_lost_processor(multimodal):
    (multimodal / "preprocessor_config.json").unlink()
    sole_fault(multimodal, "processor-missing", "warning")


def test_an_exclusion_that_a_text_only_load_would_miss(multimodal):
    name = "model.language_model.layers.0.mlp.down_proj"
    with edit_tensors(multimodal) as tensors:
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"].astype(BF16) / BF16.type(1000)
        del tensors[f"{name}.weight_scale_inv"]
    with edit_quantization(multimodal) as quantization:
        for key in ("ignored_layers", "modules_to_not_convert"):
            quantization[key].append(name)
    sole_fault(multimodal, "ignore-list-prefix", "warning", DOWN)
    assert_repaired(multimodal)
