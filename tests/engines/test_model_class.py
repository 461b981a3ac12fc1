"""What real vLLM 0.36.0 was seen to refuse in checkpoints that transformers saves and loads."""

import pytest

import repack
from tests.support.architectures import CASES
from tests.support.editing import edit_tensors
from tests.support.families import family_config
from tests.support.networks import save_network
from tests.support.synthetic import write_checkpoint


def errors(folder):
    report = repack.check(folder, depth="weights", gpu="h100")
    return [finding.code for finding in report.findings if finding.severity == "error"]


@pytest.mark.parametrize("is_copy", [True, False])
def test_gemma_2s_stored_head_is_dropped_only_if_it_is_the_embedding(is_copy, tmp_path):
    folder = write_checkpoint(tmp_path / "m", family_config("gemma2"))
    with edit_tensors(folder) as tensors:
        embedding = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = embedding if is_copy else embedding[::-1].copy()
    assert "unsupported-architecture" in errors(folder)
    if is_copy:
        assert errors(repack.fix(folder, tmp_path / "out", gpu="h100").out) == []
    else:
        with pytest.raises(repack.FixRefusedError):
            repack.fix(folder, tmp_path / "out", gpu="h100")


def test_gemma_4_may_not_count_experts_that_it_lacks(tmp_path):
    save_network(
        tmp_path / "m", "gemma4_text", **CASES["gemma4_text"] | {"enable_moe_block": False}
    )
    assert errors(tmp_path / "m") == ["missing-setting"]
    assert errors(repack.fix(tmp_path / "m", tmp_path / "out", gpu="h100").out) == []


def test_an_unquantized_laguna_lacks_its_routers_bias(tmp_path):
    save_network(tmp_path, "laguna", **CASES["laguna"])
    assert errors(tmp_path) == ["unsupported-architecture"]


@pytest.mark.parametrize(("heads", "codes"), [(4, ["unsupported-architecture"]), (2, [])])
def test_blooms_blocks_must_not_span_heads(heads, codes, tmp_path):
    config = {"model_type": "bloom", "architectures": ["BloomForCausalLM"], "vocab_size": 256}
    config |= {"hidden_size": 256, "n_head": heads, "n_layer": 1, "dtype": "bfloat16"}
    assert errors(write_checkpoint(tmp_path / "m", config, "ct-fp8-block")) == codes
