"""Healthy checkpoints that only look damaged."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

import repack
from tests.support.editing import copy_checkpoint, edit_json, edit_tensors
from tests.support.faults import FP8, GPTQ, INT4, INT8, MLP, SHARDED
from tests.support.findings import new_findings


def negative_scales(folder):
    """Wherever it is exact, a group's scale is negated and its codes are mirrored about 8."""
    shifts = np.arange(0, 32, 4, dtype=np.uint32).reshape(1, 8, 1)
    with edit_tensors(folder) as tensors:
        for module in [key.removesuffix(".scales") for key in tensors if key.endswith(".scales")]:
            packed, scales = (
                tensors[f"{module}.qweight"].view(np.uint32),
                tensors[f"{module}.scales"],
            )
            groups, outputs = scales.shape
            codes = (packed[:, None] >> shifts & 15).reshape(groups, -1, outputs)
            flip = codes.min(axis=1) > 0  # code 0 has no mirror image
            codes = np.where(flip[:, None], 16 - codes, codes).reshape(-1, 8, outputs)
            packed[:] = (codes << shifts).sum(axis=1)
            scales[flip] *= -1


def zero_padded_channel(folder):
    """The last output channel of gate_proj and up_proj is padding: zero values, zero scale."""
    with edit_tensors(folder) as tensors:
        for module in (f"{MLP}.gate_proj", f"{MLP}.up_proj"):
            tensors[f"{module}.weight_packed"].view(np.uint8)[-1] = 0x80  # zero, offset by 128
            tensors[f"{module}.weight_scale"][-1] = 0


def scalar_scales(folder):
    with edit_tensors(folder) as tensors:
        for key in tensors:
            if key.endswith("_scale"):
                tensors[key] = tensors[key].reshape(())


def legacy_config_key(folder):
    with edit_json(folder / "config.json") as config:
        config["compression_config"] = config.pop("quantization_config")


def config_with_crlf(folder):
    path = folder / "config.json"
    path.write_bytes(b"\r\n".join(path.read_bytes().splitlines()))


def hub_cache_symlinks(folder):
    """Every file is a relative symlink to a blob outside the folder, named by its hash."""
    (folder.parent / "_blobs").mkdir()
    for path in sorted(folder.iterdir()):
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        path.replace(folder.parent / "_blobs" / digest)
        path.symlink_to(Path("..", "_blobs", digest))


def unrelated_files(folder):
    (folder / "README.md").write_bytes(b"# Notes\n")
    (folder / "training_args.bin").write_bytes(bytes(range(256)))
    (folder / "eval").mkdir()
    (folder / "eval" / "config.json").write_bytes(b'{"task": ')


@pytest.mark.parametrize("depth", ["headers", "weights"])
@pytest.mark.parametrize(
    ("source", "change", "codes"),
    [
        (GPTQ, negative_scales, []),
        (INT8, zero_padded_channel, []),
        (FP8, scalar_scales, []),
        (INT4, legacy_config_key, ["legacy-config"]),
        (INT8, config_with_crlf, []),
        (SHARDED, hub_cache_symlinks, []),
        ("ct-w4a16-g128-asym", unrelated_files, []),
    ],
)
def test_it_passes_even_in_a_folder_with_an_awkward_name(source, change, codes, depth, tmp_path):
    folder = copy_checkpoint(source, tmp_path / "modèle quantifié (copie 2)")
    change(folder)
    report = repack.check(folder, depth=depth)
    assert report.verdict == "pass"
    assert [finding.code for finding in new_findings(report, source)] == codes
