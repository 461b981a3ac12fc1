"""`repack plan`. `make plan-example` takes its recipe through real llm-compressor and vLLM."""

import json

import pytest
import yaml
from compressed_tensors.quantization import QuantizationConfig

import repack
from repack.errors import UnsupportedError
from tests.support.command import run
from tests.support.geometries import LLAMA_8B, QWEN2_72B, check_plan, gptq, plan

QWEN35_MOE = {"model_type": "qwen3_5_moe", "architectures": ["Qwen3_5MoeForConditionalGeneration"]}
WHOLE_72B = plan(QWEN2_72B, num_hidden_layers=80)


def advice(folder, config, **targets):
    (folder / "base.json").write_text(json.dumps(config))
    return repack.plan(folder / "base.json", **targets).to_dict()


def test_each_option_gets_the_verdict_and_memory_that_check_gives_its_config(tmp_path):
    options = advice(tmp_path, QWEN35_MOE, tp=2, gpu="h100")["options"]
    assert len(options) > 5
    for option in options:
        QuantizationConfig.model_validate(option["quantization_config"])
        config = plan(QWEN35_MOE, option["quantization_config"])
        report = check_plan(tmp_path, config, tp=2, gpu="h100").to_dict()
        assert (report["verdict"], report["memory"]) == (option["verdict"], option["memory"])


@pytest.mark.parametrize(
    ("module", "is_ignored"),
    [
        ("lm_head", True),
        ("model.visual.merger.linear_fc1", True),
        ("model.language_model.layers.0.mlp.gate", True),
        ("model.language_model.layers.0.mlp.shared_expert_gate", True),
        ("model.language_model.layers.0.linear_attn.in_proj_a", True),
        ("model.language_model.layers.0.mlp.experts.7.gate_proj", False),
        ("model.language_model.layers.3.self_attn.q_proj", False),
    ],
)
def test_the_ignore_list_as_compressed_tensors_reads_it(module, is_ignored, tmp_path):
    from compressed_tensors.utils.match import match_name

    ignore = advice(tmp_path, QWEN35_MOE, gpu="h100")["options"][0]["quantization_config"]["ignore"]
    assert any(match_name(module, entry) for entry in ignore) == is_ignored


def test_the_best_is_the_most_exact_that_fits_and_runs_at_full_speed(tmp_path):
    def best(config, **target):
        return advice(tmp_path, config, **target)["options"][0]["name"]

    assert best(LLAMA_8B, gpu="h100") == "FP8, per channel"
    assert best(LLAMA_8B, gpu="a100") == "W8A16, groups of 128"
    assert best(WHOLE_72B, gpu="a100") == "W4A16, groups of 128"


def test_a_scheme_that_needs_padding_says_so(tmp_path):
    options = advice(tmp_path, WHOLE_72B, target=["tp=4,gpu=a100", "gpu=h200"])["options"]
    [option] = (each for each in options if each["name"] == "W4A16, groups of 128")
    assert option["verdict"] == "fixable"
    assert "29696" in option["padding"]["steps"][0]


def test_the_command_writes_a_recipe_once(tmp_path):
    base, recipe = tmp_path / "config.json", tmp_path / "recipe.yaml"
    base.write_text(json.dumps(plan(WHOLE_72B, gptq())))
    assert run("plan", base, "--gpu", "l4", "--recipe", recipe).exit_code == 1
    assert not recipe.exists()
    assert run("plan", base, "--gpu", "a100", "--recipe", recipe).exit_code == 0
    written = recipe.read_text()
    modifier = yaml.safe_load(written)["quant_stage"]["quant_modifiers"]["GPTQModifier"]
    assert modifier["config_groups"]["group_0"]["weights"]["num_bits"] == 4
    assert run("plan", base, "--gpu", "h200", "--recipe", recipe).exit_code == 1
    assert recipe.read_text() == written


def test_an_unknown_architecture_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="novel"):
        advice(tmp_path, {"model_type": "novel"})
