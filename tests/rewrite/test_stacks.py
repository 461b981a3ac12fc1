"""Stacked experts, read as modules and written back."""

import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from safetensors.torch import load_file
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import repack
from repack.errors import UnsupportedError
from repack.model.axis_map import AxisMap
from repack.model.unstacking import unstacked
from repack.rewrite.conversion import Conversion
from repack.rewrite.pipeline import ModuleJob
from repack.rewrite.stacking import ALWAYS_STACKED
from repack.rewrite.tasks import encoding_task, write_tasks
from repack.workers import Workers
from tests.support.architectures import CASES
from tests.support.networks import save_network, take_experts_apart
from tests.support.paths import EXPORTS, ROOT

LLAMA4 = EXPORTS / "modelopt-nvfp4-stacked"
GPT_OSS = ROOT / "fixtures" / "modules" / "gpt-oss-mxfp4"


def experts_of(model):
    return [module for module in model.modules.values() if module.stack]


def write(jobs, source, folder):
    tasks = [encoding_task(job, job.weight().spec, {}) for job in jobs]
    write_tasks(tasks, folder, 1 << 30, Workers())
    shutil.copyfile(source / "config.json", folder / "config.json")
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("width", [16, 32, 64])  # some make a stack square
def test_the_way_up_is_read_from_the_shapes(transposed, width, tmp_path):
    random = np.random.default_rng(0)
    shapes = {"gate_up_proj": (3, 2 * width, 32), "down_proj": (3, 32, width)}
    stacks = {f"mlp.experts.{name}": random.random(s, np.float32) for name, s in shapes.items()}
    stored = {name: s.swapaxes(1, 2).copy() if transposed else s for name, s in stacks.items()}
    save_file(stored, tmp_path / "model.safetensors")
    model = repack.load(tmp_path)
    assert model.tensors == {}
    for name, stack in stacks.items():
        np.testing.assert_array_equal(model.dequantize(f"{name}.2"), stack[2])


@pytest.mark.parametrize("source", [LLAMA4, GPT_OSS], ids=lambda path: path.name)
def test_encoding_the_experts_again_gives_the_producers_tensors(source, tmp_path):
    model = repack.load(source)
    write(map(ModuleJob, experts_of(model)), source, tmp_path)
    written = repack.load(tmp_path).checkpoint.tensors
    stored = {t.name: t for stack in model.stacks.values() for t in stack.tensors.values()}
    assert written.keys() == stored.keys()
    for name, tensor in written.items():
        assert (tensor.dtype, tensor.shape) == (stored[name].dtype, stored[name].shape)
        assert tensor.raw().tobytes() == stored[name].raw().tobytes()


@pytest.mark.parametrize("source", [LLAMA4, GPT_OSS], ids=lambda path: path.name)
def test_floats_are_stacked_as_transformers_holds_them(source, tmp_path):
    model, conversion = repack.load(source), Conversion("dense", dense_dtype="F32")
    written = write([ModuleJob(m, conversion) for m in experts_of(model)], source, tmp_path)
    assert written.keys() == model.stacks.keys()
    for module in experts_of(model):
        expert = written[module.stack.name][module.expert]
        np.testing.assert_array_equal(expert.T, model.dequantize(module.name))


def test_padded_experts_stay_in_their_own_format(tmp_path):
    model = repack.load(GPT_OSS)
    padding = AxisMap.extended(128, 128), AxisMap.extended(192, 256)
    write([ModuleJob(module, padding=padding) for module in experts_of(model)], GPT_OSS, tmp_path)
    padded = repack.load(tmp_path)
    for module in experts_of(model):
        expected = np.pad(model.dequantize(module.name), ((0, 0), (0, 64)))
        np.testing.assert_array_equal(padded.dequantize(module.name), expected)


def test_unstacked_experts_are_the_halves_of_the_stacked():
    model = repack.load(LLAMA4)
    apart = unstacked(model)
    assert not apart.stacks
    for module in experts_of(model):
        parts = [apart.dequantize(name) for name in module.listed_names]
        np.testing.assert_array_equal(np.concatenate(parts), model.dequantize(module.name))
        assert all(apart.modules[n].spec.encoding == module.declared for n in module.listed_names)


def test_experts_with_biases_stay_stacked():
    with pytest.raises(UnsupportedError, match="biases"):
        unstacked(repack.load(GPT_OSS))


@pytest.mark.parametrize("model_type", ["llama4_text", "qwen3_vl_moe", "gemma4_text", "granitemoe"])
def test_transformers_loads_float_experts_that_were_apart(model_type, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    settings = deepcopy(CASES[model_type])
    if model_type == "qwen3_vl_moe":  # transformers cannot tell the way up of a square stack
        settings["text_config"] |= {"moe_intermediate_size": 48, "norm_topk_prob": True}
    network = save_network(source, model_type, **settings)
    network.save_pretrained(source, save_original_format=False)
    take_experts_apart(source, transposed=model_type == "llama4_text")
    assert "Stack the experts" in repack.fix(source, out, format="dense").steps[-1].text
    loaded = type(network).from_pretrained(out).state_dict()
    torch.testing.assert_close(loaded, network.state_dict(), rtol=0, atol=0)
    assert repack.diff(source, out).to_dict()["same"]


@pytest.mark.parametrize("model_type", [*sorted(ALWAYS_STACKED), "qwen3_moe", "glm4_moe"])
def test_experts_are_stacked_only_where_transformers_does_not_merge_them(model_type):
    conversions = get_checkpoint_conversion_mapping(model_type) or []
    merges = any("experts.*." in each for one in conversions for each in one.source_patterns)
    assert merges == (model_type not in ALWAYS_STACKED)
