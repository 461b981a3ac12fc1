"""The CPU's decoder and the GPU's torch code, bit for bit against `Weight.values`."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

import repack
from repack.formats.spec import Encoding
from repack.runtime import cpu, gpu
from repack.runtime.device import describe_compute
from tests.support import synthetic
from tests.support.networks import CPU
from tests.support.paths import ROOT

DTYPES = [torch.bfloat16, torch.float32]
PRODUCED = sorted(path.parent for path in (ROOT / "fixtures").glob("*/*/expected.json"))


def on_cpu(module, dtype):
    compute = replace(describe_compute(CPU, dtype), strip_weights=10_000)
    with closing(cpu.CpuDecoder(compute)) as decoder:
        return torch.cat([strip.clone() for _, strip in decoder.strips(module, keep=False)])


def with_gpu_code(module, dtype):
    rows = slice(0, module.spec.shape[0])
    sent = gpu.send_rows(module.weight(), rows, lambda array: torch.from_numpy(np.array(array)))
    return gpu.decode_rows(sent, rows, dtype)


def on_gpu(module, dtype):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    compute = replace(describe_compute(torch.device("cuda"), dtype), strip_weights=10_000)
    with closing(gpu.GpuDecoder(compute, [module])) as decoder:
        return torch.cat([strip for _, strip in decoder.strips(module, keep=False)]).cpu()


@pytest.fixture(params=[on_cpu, with_gpu_code, on_gpu])
def decode(request, monkeypatch):
    monkeypatch.setattr(cpu, "TASK_WEIGHTS", 4_000)
    monkeypatch.setattr(gpu, "TRANSFER_BYTES", 10_000)
    monkeypatch.setattr(gpu, "PINNED_BYTES", 3_000)
    return request.param


def assert_decodes(decode, module):
    values = torch.from_numpy(module.weight().dequantize())
    for dtype in DTYPES:
        decoded, expected = decode(module, dtype), values.to(dtype)
        assert torch.equal(decoded.isnan(), expected.isnan()), module.name
        bits = [one.masked_fill(one.isnan(), 0).view(torch.uint8) for one in (decoded, expected)]
        assert torch.equal(*bits), module.name


@pytest.mark.parametrize("folder", PRODUCED, ids=lambda folder: folder.name)
def test_every_producers_weights(decode, folder):
    for module in repack.load(folder).modules.values():
        if module.parts:
            assert_decodes(decode, module)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 7, 8])
def test_widths_that_fill_no_word_group_or_strip(decode, bits, tmp_path):
    encoding = Encoding("pack-quantized", synthetic.integer(bits, 64, symmetric=False))
    config = synthetic.llama(intermediate_size=166 + bits % 3)
    model = repack.load(
        synthetic.write_checkpoint(tmp_path / "m", config, ("compressed-tensors", encoding))
    )
    for role in ("up", "down"):
        assert_decodes(decode, model.modules[f"model.layers.0.mlp.{role}_proj"])


def test_scales_that_are_not_finite_or_nearly_so(decode, tmp_path):
    folder = synthetic.write_checkpoint(tmp_path / "m", synthetic.llama(), "w4a16")
    module = repack.load(folder).modules["model.layers.0.mlp.up_proj"]
    scales = module.parts["weight_scale"]
    with scales.file.path.open("r+b") as file:
        file.seek(scales.offset)
        file.write(np.uint16([0x7FFF, 0xFFFF, 0x7F80, 0x7F7F, 0x0001, 0x8000]).tobytes())
    assert np.isnan(module.weight().dequantize()[0]).all()
    assert_decodes(decode, module)
