import os

import pytest

from repack.engines.gpus import GPUS, find_gpu
from repack.engines.target import Target, parse_target
from repack.errors import UsageError


@pytest.mark.parametrize(
    ("typed", "capability", "gibibytes"),
    [
        ("Tesla P40", 61, 24),
        ("v100", 70, 32),
        ("T4", 75, 16),
        ("a10", 86, 24),
        ("A30", 80, 24),
        ("NVIDIA A100-SXM4-40GB", 80, 40),
        ("a100 80G", 80, 80),
        ("NVIDIA RTX A6000", 86, 48),
        ("l40s", 89, 48),
        ("rtx3090", 86, 24),
        ("NVIDIA GeForce RTX 4090", 89, 24),
        ("5090", 120, 32),
        ("NVIDIA H100 80GB HBM3", 90, 80),
        ("h200", 90, 141),
        ("B200", 100, 180),
    ],
)
def test_gpus_by_the_names_that_people_type(typed, capability, gibibytes):
    gpu = find_gpu(typed)
    assert gpu.capability == capability
    assert gpu.memory == pytest.approx(gibibytes << 30, rel=0.07)


@pytest.mark.parametrize(
    ("typed", "mebibytes"), [("l4", 23034), ("L4 24GB", 23034), ("NVIDIA H100 NVL", 95830)]
)
def test_a_card_has_its_real_size(typed, mebibytes):
    assert find_gpu(typed).memory == mebibytes << 20


@pytest.mark.parametrize(("typed", "capability"), [("sm_80", 80), ("SM90a", 90), ("sm_120", 120)])
def test_a_capability_has_no_known_memory(typed, capability):
    assert (find_gpu(typed).capability, find_gpu(typed).memory) == (capability, None)


@pytest.mark.parametrize(
    ("typed", "chip"),
    [
        ("AMD Instinct MI300X", "gfx942"),
        ("mi325x", "gfx942"),
        ("mi355x", "gfx950"),
        ("Radeon RX 7900 XTX", "gfx1100"),
        ("RDNA 3", "gfx1100"),
        ("gfx950", "gfx950"),
    ],
)
def test_amd_gpus(typed, chip):
    assert find_gpu(typed).chip.name == chip


def test_an_unknown_gpu_lists_near_matches():
    with pytest.raises(UsageError, match=r"Did you mean .*H100"):
        find_gpu("h1000")


def test_auto_asks_nvidia_smi(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'NVIDIA H100 80GB HBM3, 9.0, 81559'\n")
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    with pytest.raises(UsageError, match="no GPU"):
        find_gpu("auto")
    tool.chmod(0o755)
    gpu = find_gpu("auto")
    assert (gpu.name, gpu.capability, gpu.memory) == ("H100", 90, 81559 << 20)


@pytest.mark.parametrize("gpu", [*GPUS, find_gpu("a100-40gb"), find_gpu("sm_87")], ids=str)
def test_flags_lead_back_to_the_same_gpu(gpu):
    assert find_gpu(Target(gpu=gpu).flags()[1]) == gpu


def test_a_target_in_words_and_flags():
    assert (str(parse_target()), parse_target().flags()) == ("vLLM 0.36.0, TP 1", [])
    target = parse_target(tp=2, gpu="A100", engine="vllm==0.5.3.post1", dtype="half")
    assert str(target) == "vLLM 0.5.3.post1, TP 2, A100, float16"
    assert (
        " ".join(target.flags()) == "--tp 2 --gpu a100 --engine vllm==0.5.3.post1 --dtype float16"
    )


@pytest.mark.parametrize(
    "option",
    [
        {"tp": 0},
        {"tp": "2"},
        {"tp": True},
        {"gpu": ""},
        {"gpu": "sm_5"},
        {"gpu": "sm_99"},
        {"engine": "tgi"},
        {"gpu": "gfx90a"},
        {"engine": ""},
        {"engine": "vllm>=0.6"},
        {"engine": "vllm==0.4.3"},
        {"dtype": "int8"},
        {"quantization": "gguf"},
    ],
)
def test_bad_options_are_named(option):
    with pytest.raises(UsageError, match=f"--{next(iter(option))}"):
        parse_target(**option)
