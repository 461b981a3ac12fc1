import json
import random

import pytest

import repack
from tests.support.editing import edit_json, edit_quantization, edit_scheme, suit_transformers_4
from tests.support.findings import assert_repaired, faults, sole_fault
from tests.support.paths import CHECKPOINTS


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": None}, "model_type"),
        ({"hidden_size": "128"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps"),
        ({"max_position_embeddings": 0}, "max_position_embeddings"),
        ({"tie_word_embeddings": "true"}, "tie_word_embeddings"),
        ({"layer_types": ["full_attention"] * 2}, "layer_types"),
        ({"quantization_config": "fp8"}, "quantization_config"),
        ({"quantization_config": {"quant_method": "gptq", "bits": "four"}}, "bits"),
    ],
)
def test_a_malformed_config_is_one_error(changes, named, copy):
    folder = copy("ct-w8a8-int")
    with edit_json(folder / "config.json") as config:
        config |= changes
    sole_fault(folder, "invalid-config", "error", named)


def test_a_token_cannot_choose_more_experts_than_there_are(copy):
    folder = copy("ct-w4a16-moe")
    with edit_json(folder / "config.json") as config:
        config["num_experts_per_tok"] = 99
    sole_fault(folder, "invalid-config", "error", "num_experts_per_tok")


def test_default_dtypes_that_older_readers_forbid_are_deleted(copy):
    folder = copy("ct-w4a16-g128-asym")
    with edit_scheme(folder) as scheme:
        scheme |= {"scale_dtype": None, "zp_dtype": "torch.int8"}
    sole_fault(folder, "config-key-too-new", "warning", "scale_dtype and zp_dtype")
    assert_repaired(folder)


def test_a_key_that_no_reader_knows_is_not_deleted(copy):
    folder = copy("ct-w4a16-g128-asym")
    with edit_scheme(folder) as scheme:
        scheme["codebook"] = "nf4"
    assert sole_fault(folder, "config-key-too-new", "error", "codebook").needs == ()


@pytest.mark.parametrize("name", ["ct2024-w4a16-g64", "ct2024-w4a16-g64-asym"])
def test_a_2024_checkpoint_is_rewritten_so_that_transformers_reads_it(name, copy):
    import numpy as np
    import torch
    from transformers import AutoModelForCausalLM

    folder = copy(name)
    loaded = AutoModelForCausalLM.from_pretrained(assert_repaired(folder), dtype=torch.float32)
    with torch.no_grad():
        read = loaded.model.layers[0].mlp.down_proj
        loaded(torch.tensor([[1]]))
        weight = read(torch.eye(256)).T.numpy()
    expected = repack.load(folder).dequantize("model.layers.0.mlp.down_proj")
    np.testing.assert_allclose(weight, expected, atol=1e-4)


def test_rope_settings_are_written_for_both_versions(copy):
    folder = suit_transformers_4(copy("fp8-block-scale-inv"))
    with edit_json(folder / "config.json") as config:
        config["rope_parameters"] = {"rope_theta": 5e5, "rope_type": "linear", "factor": 2.0}
    assert faults(folder) == []
    old = {"engine": "vllm==0.11.0", "gpu": "h100"}
    sole_fault(folder, "rope-settings", "error", "rope_theta", **old)
    config = json.loads((assert_repaired(folder, **old) / "config.json").read_bytes())
    assert config["rope_theta"] == 5e5
    assert config["rope_scaling"] == {"rope_type": "linear", "factor": 2.0}


def test_two_rope_bases_are_not_settled(copy):
    folder = copy("fp8-block-scale-inv")
    with edit_json(folder / "config.json") as config:
        config["rope_theta"] = 5e5
    assert sole_fault(folder, "rope-settings", "warning").needs == ()


@pytest.mark.parametrize(("key", "value", "is_settled"), [("group_size", 32, 1), ("sym", False, 0)])
def test_a_side_config_that_disagrees(key, value, is_settled, copy):
    folder = copy("gptq-v1-w4-g128")
    with edit_json(folder / "quantize_config.json") as side:
        side[key] = value
    assert len(sole_fault(folder, "side-config-differs", "warning", key).needs) == is_settled


def test_bitsandbytes_is_named(copy):
    folder = copy("ct-w8a8-int")
    with edit_quantization(folder) as quantization:
        quantization["quant_method"] = "bitsandbytes"
    sole_fault(folder, "unknown-format", "warning", "bitsandbytes")


JUNK = [None, True, 0, -1, 3, 10**400, 0.5, float("nan"), "", "re:(", "\ud800", [], [[1]], [None]]
JUNK += [{}, {"a": {}}, ["x"]]
EXTRA_KEYS = ["text_config", "vision_config", "rope_parameters", "layer_types", "chat_template"]
EXTRA_KEYS += ["head_dim", "num_nextn_predict_layers", "ignore", "modules_to_not_convert"]


def containers(value):
    if isinstance(value, dict):
        yield value
        for key in value.keys() - {"vocab"}:
            yield from containers(value[key])


@pytest.mark.parametrize(
    "name", ["ct-w4a16-moe", "gptq-v1-w4-g128", "fp8-block-scale-inv", "ct-sparse24-dense"]
)
def test_no_value_of_any_json_type_raises(name, copy):
    folder, draw = copy(name), random.Random(0)
    paths = sorted(folder.glob("*.json")) + [folder / "config.json"] * 6
    for _ in range(60):
        path = draw.choice(paths)
        original = path.read_bytes()
        with edit_json(path) as content:
            holder = draw.choice(sorted(containers(content), key=sorted))
            holder[draw.choice([*holder, *EXTRA_KEYS])] = draw.choice(JUNK)
        report = repack.check(folder, depth="weights", base=CHECKPOINTS / name)
        assert report.verdict != "fail" or report.findings
        path.write_bytes(original)
