"""Values that real vLLM 0.36.0 refuses, most of them found by `make differential`."""

import json
from functools import reduce
from operator import getitem

import pytest
import tokenizers

import repack
from repack.errors import FixRefusedError
from tests.support.editing import edit_json
from tests.support.families import family_config
from tests.support.findings import assert_repaired, faults, sole_fault
from tests.support.geometries import check_plan

WEIGHTS = "quantization_config.config_groups.group_0.weights"
WITH_ONE_READING = [
    ("config.json", "max_position_embeddings", 512.0),
    ("config.json", "tie_word_embeddings", "true"),
    ("config.json", "hidden_act", "SILU"),
    ("config.json", "dtype", "bf16"),
    ("config.json", "num_labels", 2.0),
    ("config.json", f"{WEIGHTS}.strategy", "tensor_group"),
    ("generation_config.json", "temperature", "0.6"),
    ("tokenizer_config.json", "padding_side", "LEFT"),
]
WITH_NONE = [
    ("config.json", "model_type", "lama"),
    ("config.json", "architectures", "LlamaForCausalLM"),
    ("config.json", "rms_norm_eps", None),
    ("config.json", "rope_scaling", {"rope_type": "llama3", "factor": 8.0}),
    ("config.json", "layer_types", ["sliding_attention"]),
    ("config.json", "model_max_length", {}),
    ("config.json", "id2label", {"first": "LABEL_0"}),
    ("config.json", "rope_scaling", {"rope_type": "yarn", "factor": 2.0, "beta_slow": 0.0}),
    ("tokenizer.json", "model.vocab", {}),
    ("tokenizer_config.json", "auto_map", {"AutoTokenizer": ["own.Own"]}),
    ("config.json", "initializer_range", -0.02),
    ("config.json", f"{WEIGHTS}.strategy", "channel"),
    ("config.json", "quantization_config.ignore", None),
    ("config.json", "quantization_config.sparsity_config", {"targets": []}),
    ("generation_config.json", "top_p", 0.0),
    ("generation_config.json", "cache_implementation", "hybird"),
    ("tokenizer_config.json", "unk_token", ""),
    ("tokenizer_config.json", "eos_token", {"content": "!"}),
    ("tokenizer.json", "normalizer", {"type": "NFX"}),
    ("config.json", "rope_parameters", {"rope_type": "default", "rope_theta": {}}),
    ("tokenizer.json", "post_processor.single", []),
    ("tokenizer.json", "model.merges", [["no", "such"]]),
]


@pytest.fixture
def folder(copy):
    return copy("ct-w4a16-g128-sym")


def put(file, place, value):
    *parents, key = place.split(".")
    with edit_json(file) as document:
        reduce(getitem, parents, document)[key] = value


@pytest.mark.parametrize(("file", "place", "value"), WITH_ONE_READING)
def test_a_value_with_one_reading_fails_and_is_respelled(file, place, value, folder):
    put(folder / file, place, value)
    report = repack.check(folder, depth="headers")
    assert report.verdict == "fail"
    assert place.rpartition(".")[2] in report.findings[0].message
    assert repack.check(assert_repaired(folder), depth="headers").verdict == "pass"


@pytest.mark.parametrize(("file", "place", "value"), WITH_NONE)
def test_any_other_fails_and_fix_does_not_copy_it(file, place, value, folder, tmp_path):
    put(folder / file, place, value)
    assert repack.check(folder, depth="headers").verdict == "fail"
    with pytest.raises(FixRefusedError):
        repack.fix(folder, tmp_path / "out", format="dense" if "quant" not in place else None)
    assert not (tmp_path / "out").exists()


def test_a_model_of_remote_code_needs_the_flag(folder):
    put(folder / "config.json", "model_type", "own")
    put(folder / "config.json", "auto_map", {"AutoConfig": "own.Config"})

    def codes(**flags):
        return {finding.code for finding in repack.check(folder, depth="headers", **flags).findings}

    assert codes() - codes(trust_remote_code=True) == {"remote-code"}


def test_old_token_files_count_only_where_transformers_reads_them(folder):
    (folder / "added_tokens.json").write_text('{"<|end|>": []}')
    sole_fault(folder, "invalid-side-file", "error", "added_tokens.json")
    put(folder / "tokenizer_config.json", "added_tokens_decoder", {})
    assert faults(folder) == []


def test_a_large_vocabulary_is_opened_only_at_depth_weights(folder):
    path = folder / "tokenizer.json"
    put(path, "model.merges", [["no", "such"]])
    path.write_text(path.read_text() + " " * (1 << 20))
    with pytest.raises(Exception, match="out of vocabulary"):
        tokenizers.Tokenizer.from_file(str(path))
    assert faults(folder, "headers") == []
    sole_fault(folder, "invalid-vocabulary", "error", "out of vocabulary")


def test_a_generation_config_that_is_no_object_stops_the_server(folder):
    (folder / "generation_config.json").write_text(json.dumps([]))
    sole_fault(folder, "unreadable-file", "error")


def test_a_damaged_file_that_vllm_passes_over_is_a_warning(copy):
    folder = copy("gptq-v1-w4-g128")
    (folder / "quantize_config.json").write_text("{")
    sole_fault(folder, "unreadable-file", "warning", "quantize_config.json")


@pytest.mark.parametrize(
    "place",
    ["global_quant_config.weight.ch_axis", "layer_quant_config.*v_proj.output_tensors.block_size"],
)
def test_quark_modules_that_vllm_joins_must_agree_in_every_key(place, copy):
    folder = copy("quark-fp8-kv-fp8")
    assert faults(folder) == []
    put(folder / "config.json", f"quantization_config.{place}", 1)
    sole_fault(folder, "quark-settings-differ", "error")


@pytest.mark.parametrize(
    ("file", "place", "value"),
    [("config.json", "quantization_config", {}), ("hf_quant_config.json", "producer.name", "me")],
)
def test_modelopts_file_where_vllm_would_not_read_it(file, place, value, copy):
    folder = copy("modelopt-sidefile-fp8")
    put(folder / file, place, value)
    sole_fault(folder, "modelopt-file-misread", "error")
    assert_repaired(folder)


def test_a_config_that_names_no_class(folder):
    put(folder / "config.json", "architectures", None)
    sole_fault(folder, "architectures-missing", "error", "LlamaForCausalLM")
    assert_repaired(folder)


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({}, "pass"),
        ({"q_lora_rank": None}, "pass"),
        ({"topk_group": None}, "fail"),
        ({"hidden_act": "swish"}, "incomplete"),
        ({"first_k_dense_replace": 0, "mlp_layer_types": ["dense", "sparse"]}, "incomplete"),
    ],
)
def test_what_only_transformers_is_known_to_take(changes, verdict, tmp_path):
    config = family_config("deepseek_v3", qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
    config |= {"model_type": "glm4_moe_lite", "architectures": ["Glm4MoeLiteForCausalLM"]}
    assert check_plan(tmp_path, config | changes, gpu="h100").verdict == verdict


def test_a_leftover_modelopt_file_wins_over_a_legacy_config(copy):
    folder = copy("ct2024-w4a16-g64")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    sole_fault(folder, "modelopt-file-misread", "error", "compression_config")


def test_a_stored_head_under_a_class_that_has_none(copy):
    folder = copy("autogptq-w4-g64")
    put(folder / "config.json", "architectures", ["LlamaModel"])
    sole_fault(
        folder,
        "architectures-missing",
        "error",
        "lm_head",
        skip=["undeclared-bias", "weight-file-names"],
    )


def test_a_rotation_that_the_config_has_lost(copy):
    folder = copy("ct-quip")
    with edit_json(folder / "config.json") as config:
        rotations = config["quantization_config"]["transform_config"]["config_groups"]
        rotations["v"]["apply"][0]["targets"] = []
    sole_fault(folder, "rotation-undeclared", "error", "v_input")


@pytest.mark.parametrize(
    ("fixture", "place", "value", "code"),
    [
        ("modelopt-mxfp8", "ignore", ["model.embed_tokens"], "vendor-setting"),
        ("autoround-w4-g128-asym", "data_type", "int2", "vendor-setting"),
        ("quark-fp8-kv-fp8", "export.kv_cache_group", ["*k_proj"], "quark-settings-differ"),
        ("ct-nvfp4", "config_groups.group_0.input_activations.type", "int", "invalid-scheme"),
    ],
)
def test_settings_that_are_sound_alone_and_not_together(fixture, place, value, code, copy):
    folder = copy(fixture)
    put(folder / "config.json", f"quantization_config.{place}", value)
    sole_fault(folder, code, "error")


def test_the_type_of_a_kv_cache_in_capitals(copy):
    folder = copy("ct-fp8-kv-cache")
    put(folder / "config.json", "quantization_config.kv_cache_scheme.type", "FLOAT")
    report = repack.check(folder).to_dict()
    assert report["verdict"] == "fail"
    assert "kv_cache_scheme.type" in json.dumps(report["findings"])
