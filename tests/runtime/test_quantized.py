"""Quantized checkpoints against transformers with compressed-tensors, and streaming itself."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.transform import TransformConfig, apply_transform_config
from safetensors.torch import save_file

import repack
from repack.errors import CheckpointError, UnsupportedError
from repack.runtime import rounding
from repack.runtime.device import describe_compute
from repack.runtime.library import quiet_library
from repack.runtime.runtime import Runtime, open_runtime
from repack.runtime.scoring import Scorer, Window, plan_batches
from tests.support.editing import copy_checkpoint, edit_json, edit_tensors
from tests.support.families import family_config
from tests.support.files import config_of
from tests.support.networks import CPU, TEXT, save_network, some_ids, streamed_logits
from tests.support.paths import CHECKPOINTS, EXPORTS
from tests.support.synthetic import write_checkpoint
from tests.support.versions import from_compressed_tensors

LOADED_BY_TRANSFORMERS = [
    "ct-w4a16-g128-asym",
    "ct-w4a16-sharded",
    "ct-w8a16-channel",
    "ct-w8a8-int",
    "ct-fp8-static-tensor",
    "ct-fp8-dynamic-channel",
    "ct-fp8-block",
    "ct-fp8-kv-cache",
    "ct-nvfp4",
    from_compressed_tensors("0.16", "ct-mxfp4"),
]


@pytest.mark.parametrize("name", LOADED_BY_TRANSFORMERS)
def test_logits_match_with_activations_and_cache_rounded(name, monkeypatch):
    monkeypatch.setattr(rounding, "PIECE_VALUES", 5000)
    ids = some_ids()
    network = transformers.AutoModelForCausalLM.from_pretrained(
        CHECKPOINTS / name, dtype=torch.float32
    )
    with torch.no_grad():
        with suppress(RuntimeError):  # the first call decompresses, FP4 to bfloat16
            network(ids)
        torch.nn.Module.float(network)
        if name == "ct-nvfp4":  # undo that rounding, which would flip 4-bit activations
            for module in (model := repack.load(CHECKPOINTS / name)).modules:
                weight, exact = network.get_submodule(module).weight, model.dequantize(module)
                np.testing.assert_allclose(weight, exact, rtol=0.01)
                weight.copy_(torch.from_numpy(exact))
        expected = network(ids).logits
    error = (streamed_logits(CHECKPOINTS / name, ids) - expected).norm() / expected.norm()
    assert error < 1e-3


@pytest.mark.parametrize("family", ["qwen2", "mixtral", "deepseek_v3"])
def test_pieces_and_batches_change_nothing(family, tmp_path):
    folder = write_checkpoint(tmp_path / "m", family_config(family), "gptq-act-order")
    rows = [row[:length] for row, length in zip(some_ids(4).tolist(), (24, 9, 2, 23), strict=True)]
    windows = [Window(row, max(1, len(row) // 3)) for row in rows]
    small = {"resident_bytes": 0, "strip_weights": 1, "pass_tokens": 50, "piece_logits": 1}
    with quiet_library():
        runtime = Runtime(
            repack.load(folder), replace(describe_compute(CPU, torch.float32), **small)
        )
        scored = Scorer(runtime).score(windows)
    assert not runtime.keeps_weights
    for window, predictions in zip(windows, scored, strict=True):
        ids = torch.tensor(window.ids)
        logs = streamed_logits(folder, ids[None, :-1])[0].log_softmax(-1)[window.start - 1 :]
        expected = -logs.gather(1, ids[window.start :, None])[:, 0]
        np.testing.assert_allclose(predictions.losses, expected, rtol=1e-4)


def test_kl_divergence_is_torchs():
    folders, ids = [CHECKPOINTS / "ct-w4a16-moe", CHECKPOINTS / "awq-gemm-w4-g128"], some_ids(1)
    with open_runtime(repack.load(folders[0]), CPU, "float32") as runtime:
        base = Runtime(repack.load(folders[1]), runtime.compute)
        [predictions] = Scorer(runtime, base).score([Window(ids[0].tolist(), 1)])
    own, other = (streamed_logits(folder, ids)[0, :-1].log_softmax(-1) for folder in folders)
    expected = torch.nn.functional.kl_div(own, other, reduction="none", log_target=True).sum(-1)
    np.testing.assert_allclose(predictions.kl, expected, atol=1e-5)


def test_a_batch_ends_when_full_or_when_padding_outweighs_a_pass():
    rows = [(0,) * length for length in (30, 1000, 90, 100, 95, 1000, 1000)]
    batches = plan_batches(rows, most_tokens=2048, overhead=64)
    assert [list(map(len, b)) for b in batches] == [[1000, 1000], [1000], [100, 95, 90], [30]]


def test_a_missing_tensor_is_named_before_any_work(tmp_path):
    folder = copy_checkpoint("ct-w4a16-g128-sym", tmp_path / "m")
    with edit_tensors(folder) as tensors:
        del tensors["model.norm.weight"]
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight is missing"):
        Runtime(repack.load(folder), describe_compute(CPU, torch.float32))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architectures": ["GPT2ForSequenceClassification"]}, "not a decoder-only"),
        ({"n_layer": 10**9}, "over the limit"),
        ({"n_layer": 3}, r"h\.2\.ln_1\.\w+ is missing"),
        ({"n_inner": 32}, "the config needs"),
        ({"activation_function": "unknown"}, "cannot build"),
    ],
)
def test_a_config_that_cannot_run_says_why(settings, message, tmp_path):
    save_network(tmp_path, "gpt2", n_embd=64, n_layer=2, n_head=4, vocab_size=256)
    with edit_json(tmp_path / "config.json") as config:
        config.update(settings)
    with pytest.raises((CheckpointError, UnsupportedError), match=message):
        streamed_logits(tmp_path, some_ids())


@pytest.mark.parametrize("type", ["hadamard", "random-hadamard"])
def test_online_rotations_undo_those_in_the_weights(type, tmp_path):
    network = save_network(tmp_path, "llama", **TEXT)
    with torch.no_grad():
        expected = network(some_ids()).logits
    rotations = config_of(EXPORTS / "ct-quip")["quantization_config"]["transform_config"]
    for group in rotations["config_groups"].values():
        group["type"] = type
    apply_transform_config(network, TransformConfig.model_validate(rotations))
    rotated = {name: tensor.contiguous().clone() for name, tensor in network.state_dict().items()}
    save_file(rotated, tmp_path / "model.safetensors")
    assert (streamed_logits(tmp_path, some_ids()) - expected).abs().max() > 1
    with edit_json(tmp_path / "config.json") as config:
        labels = {"quant_method": "compressed-tensors", "transform_config": rotations}
        config["quantization_config"] = labels
    torch.testing.assert_close(streamed_logits(tmp_path, some_ids()), expected, atol=1e-3, rtol=0)
