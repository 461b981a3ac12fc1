"""The whole runtime on a GPU, against itself on the CPU."""

import pytest
import torch

import repack
from repack.runtime import device, gpu
from tests.support.families import family_config
from tests.support.networks import some_ids, streamed_logits
from tests.support.paths import CHECKPOINTS
from tests.support.synthetic import write_checkpoint

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
WITH_A_BASE = ["ct-fp8-kv-cache", "ct-nvfp4", "ct-w8a8-int"]


@pytest.mark.parametrize("share", [0, 0.4], ids=["streamed", "kept"])
@pytest.mark.parametrize(
    ("family", "scheme"), [("qwen3_moe", "awq"), ("gemma2", "gptq"), ("deepseek_v3", "dense")]
)
def test_logits_match_the_cpus(family, scheme, share, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "RESIDENT_GPU_SHARE", share)
    monkeypatch.setattr(gpu, "PREFETCH_DEPTH", 3)
    folder, ids = write_checkpoint(tmp_path / "m", family_config(family), scheme), some_ids()
    on_gpu = streamed_logits(folder, ids, device.find_device("cuda"))
    torch.testing.assert_close(on_gpu, streamed_logits(folder, ids), atol=1e-3, rtol=1e-3)


def probed_on_both(name, **options):
    return (
        repack.check(CHECKPOINTS / name, device=place, tokens=256, **options).to_dict()["probe"]
        for place in ("cuda", "cpu")
    )


@pytest.mark.parametrize("name", [*WITH_A_BASE, "fp8-block-scale-inv"])
def test_the_probe_measures_the_same(name):
    on_gpu, on_cpu = probed_on_both(name)
    assert on_gpu["device"] == "cuda"
    assert len(on_gpu["samples"]) == 4
    assert on_gpu["perplexity"] == pytest.approx(on_cpu["perplexity"], rel=0.005)


@pytest.mark.parametrize("name", WITH_A_BASE)
def test_the_distance_from_the_base_is_the_same(name):
    on_gpu, on_cpu = probed_on_both(name, base=CHECKPOINTS / "ct-sparse24-dense")
    assert on_gpu["base"]["kl_mean"] == pytest.approx(on_cpu["base"]["kl_mean"], rel=0.02)
