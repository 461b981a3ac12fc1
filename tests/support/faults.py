"""Damaged copies of the fixtures. Most follow public bug reports.

The verdicts are model-labelled, for vLLM on one GPU.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support.editing import (
    copy_checkpoint,
    drop_all,
    edit_json,
    edit_quantization,
    edit_scheme,
    edit_tensors,
    make_float,
    raw,
)
from tests.support.geometries import gptq

ATTN = "model.layers.0.self_attn"
MLP = "model.layers.0.mlp"
INDEX = "model.safetensors.index.json"
SHARD_2 = "model-00002-of-00004.safetensors"
SHARD_3 = "model-00003-of-00004.safetensors"
INT4, INT8, FP8 = "ct-w4a16-g128-sym", "ct-w8a16-channel", "ct-fp8-static-tensor"
SHARDED, GPTQ = "ct-w4a16-sharded", "gptq-v1-w4-g128"


class Case(NamedTuple):
    damage: Callable[[Path], None]
    depth: str
    source: str
    """The fixture that it is made from."""

    code: str
    names: str
    """Text that a good message contains."""

    warns: bool = False
    exact: bool = False
    """Whether `fix` has an exact repair."""

    @property
    def name(self):
        return self.damage.__name__.replace("_", "-")

    def write(self, parent):
        """Make the case in a new folder under `parent`, where it may put other folders too."""
        folder = copy_checkpoint(self.source, parent / self.name)
        self.damage(folder)
        return folder


CASES: list[Case] = []


def _case(*details, **flags):
    return lambda damage: CASES.append(Case(damage, *details, **flags))


in_headers, in_values = partial(_case, "headers"), partial(_case, "weights")


@in_headers(INT4, "config-contradicts-tensors", "intermediate_size", exact=True)
def config_narrower_than_tensors(folder):
    with edit_json(folder / "config.json") as config:
        config["intermediate_size"] = 256


@in_headers(INT4, "scheme-mismatch", "group_size", exact=True)
def wrong_group_size(folder):
    with edit_scheme(folder) as scheme:
        scheme["group_size"] = 64


@in_headers("awq-gemm-w4-g128", "scheme-mismatch", "qweight", exact=True)
def awq_labelled_gptq(folder):
    with edit_json(folder / "config.json") as config:
        config["quantization_config"] = gptq()


@in_headers("ct-w4a16-moe", "float-module-targeted", "mlp.gate", exact=True)
def router_not_ignored(folder):
    with edit_quantization(folder) as quantization:
        quantization["ignore"].remove(f"{MLP}.gate")


@in_headers(FP8, "mixed-fusion", "k_proj")
def fused_group_partly_float(folder):
    make_float(folder, f"{ATTN}.k_proj")
    with edit_quantization(folder) as quantization:
        quantization["ignore"].append(f"{ATTN}.k_proj")


@in_headers(FP8, "float-module-targeted", "down_proj", exact=True)
def float_layer_not_ignored(folder):
    make_float(folder, f"{MLP}.down_proj")


@in_headers(INT8, "quantized-module-ignored", "o_proj", exact=True)
def quantized_layer_ignored(folder):
    with edit_quantization(folder) as quantization:
        quantization["ignore"].append(f"{ATTN}.o_proj")


@in_headers(INT8, "actorder-without-groups", "actorder", warns=True, exact=True)
def actorder_without_groups(folder):
    """A per-channel scheme is given an activation order, which only older readers refuse."""
    with edit_scheme(folder) as scheme:
        scheme["actorder"] = "static"


@in_headers(INT4, "sparsity-refused", "sparsity_config", exact=True)
def needless_sparsity_block(folder):
    """A model that was never pruned gets a dense, unstructured sparsity block with targets."""
    with edit_quantization(folder) as quantization:
        quantization["sparsity_config"] = {
            "format": "dense",
            "global_sparsity": 0.14,
            "ignore": ["lm_head"],
            "sparsity_structure": "unstructured",
            "targets": ["Linear"],
        }


@in_headers("ct-fp8-block", "quantization-config-missing", "quantization_config", exact=True)
def quantization_config_deleted(folder):
    with edit_json(folder / "config.json") as config:
        del config["quantization_config"]


@in_headers(INT4, "misnamed-tensor", "language_model", exact=True)
def repeated_key_prefix(folder):
    with edit_tensors(folder) as tensors:
        for key in list(tensors):
            renamed = key.replace("model.", "model.language_model.language_model.", 1)
            tensors[renamed] = tensors.pop(key)


@in_headers(SHARDED, "missing-tensor", "layers.1.self_attn.o_proj")
def indexed_scale_absent(folder):
    with edit_tensors(folder, SHARD_2) as tensors:
        del tensors["model.layers.1.self_attn.o_proj.weight_scale"]


@in_headers("ct-fp8-block", "missing-tensor", "o_proj")
def block_scale_absent(folder):
    drop_all(folder, "o_proj.weight_scale")


@in_headers("ct-nvfp4", "missing-tensor", "down_proj")
def input_scale_absent(folder):
    drop_all(folder, "down_proj.input_global_scale")


@in_headers("ct-w4a16-g128-asym", "missing-tensor", "up_proj")
def zero_point_absent(folder):
    drop_all(folder, "up_proj.weight_zero_point")


@in_headers(GPTQ, "missing-group-index", "g_idx", warns=True, exact=True)
def g_idx_absent(folder):
    drop_all(folder, ".g_idx")


@in_headers(INT4, "scale-layout", "down_proj", exact=True)
def transposed_scale(folder):
    key = f"{MLP}.down_proj.weight_scale"
    with edit_tensors(folder) as tensors:
        tensors[key] = tensors[key].T


@in_values(INT4, "non-finite-scale", "up_proj")
def nan_scale(folder):
    with edit_tensors(folder) as tensors:
        tensors[f"{MLP}.up_proj.weight_scale"][17, 1] = np.nan


@in_values("ct-nvfp4", "non-finite-scale", "o_proj")
def nan_block_scale(folder):
    with edit_tensors(folder) as tensors:
        tensors[f"{ATTN}.o_proj.weight_scale"].view(np.uint8)[40, 3] = 0x7F


@in_values(FP8, "non-finite-weight", "gate_proj")
def nan_fp8_weight(folder):
    with edit_tensors(folder) as tensors:
        tensors[f"{MLP}.gate_proj.weight"].view(np.uint8)[100, 50] = 0x7F


@in_values("ct-fp8-kv-cache", "kv-scale", "k_scale")
def kv_scales_zero(folder):
    with edit_tensors(folder) as tensors:
        tensors[f"{ATTN}.k_scale"].fill(0)
        tensors[f"{ATTN}.v_scale"].fill(0)


@in_values("ct-nvfp4", "fused-global-scales", "up_proj")
def fused_global_scales_differ(folder):
    """up_proj gets a global scale 0.6 times that of gate_proj, with block scales to match."""
    with edit_tensors(folder) as tensors:
        for key in (f"{MLP}.up_proj.weight_global_scale", f"{MLP}.up_proj.weight_scale"):
            tensors[key] = (tensors[key].astype(np.float32) * 0.6).astype(tensors[key].dtype)


@in_values(GPTQ, "zero-point-version", "qzeros", warns=True, exact=True)
def v2_zeros_labelled_v1(folder):
    """Every stored zero point is 8, as in GPTQ v2, while the config still says v1."""
    with edit_tensors(folder) as tensors:
        for key in tensors:
            if key.endswith(".qzeros"):
                tensors[key].view(np.uint8).fill(0x88)


@in_values("gptq-v1-w4-desc-act", "group-index-damaged", "down_proj")
def g_idx_out_of_range(folder):
    with edit_tensors(folder) as tensors:
        tensors[f"{MLP}.down_proj.g_idx"][200] = 3


@in_values("ct-sparse24-dense", "not-two-of-four", "up_proj", exact=True)
def three_of_four_nonzero(folder):
    with edit_tensors(folder) as tensors:
        tensors[f"{MLP}.up_proj.weight"][33, 64:68] = 0.02, -0.03, 0.0, 0.01


@in_values("ct-sparse24-bitmask-bf16", "bitmask-damaged", "v_proj")
def bitmask_extra_bit(folder):
    with edit_tensors(folder) as tensors:
        mask = tensors[f"{ATTN}.v_proj.bitmask"]
        mask[9, 5] |= mask[9, 5] + 1  # sets the lowest clear bit


@in_values("ct-marlin24-w4-g128", "marlin24-metadata", "gate_proj")
def marlin24_bad_metadata(folder):
    """One metadata nibble of gate_proj is 0xF, which puts both kept values in one position."""
    with edit_tensors(folder) as tensors:
        tensors[f"{MLP}.gate_proj.meta"][3, 77] |= 0xF


@in_headers(SHARDED, "missing-shard", SHARD_3)
def shard_missing(folder):
    (folder / SHARD_3).unlink()


@in_headers(SHARDED, "stale-index", SHARD_3, exact=True)
def index_stale(folder):
    (folder / SHARD_3).rename(folder / "model-00003.safetensors")


@in_headers(SHARDED, "index-leaves-folder", f"../_outside/{SHARD_3}")
def index_leaves_folder(folder):
    (folder.parent / "_outside").mkdir()
    (folder / SHARD_3).rename(folder.parent / "_outside" / SHARD_3)
    with edit_json(folder / INDEX) as index:
        for key, file in index["weight_map"].items():
            if file == SHARD_3:
                index["weight_map"][key] = f"../_outside/{file}"


@in_headers(SHARDED, "unreadable-file", SHARD_2)
def shard_truncated(folder):
    path = folder / SHARD_2
    path.write_bytes(path.read_bytes()[:-1000])


@in_values(SHARDED, "zero-filled", "layers.1.mlp.down_proj")
def shard_zero_filled(folder):
    with edit_tensors(folder, SHARD_3) as tensors:
        packed = tensors["model.layers.1.mlp.down_proj.weight_packed"]
        raw(packed)[3000 : 3000 + 8192] = 0


@in_headers("awq-gemm-w4-g128", "unreadable-file", "model.safetensors")
def lfs_pointer(folder):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 384000\n"
    (folder / "model.safetensors").write_text(pointer)


@in_headers(INT8, "byte-order-mark", "config.json", exact=True)
def config_with_bom(folder):
    path = folder / "config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())


@in_headers(INT8, "tokenizer-truncates", "truncation", warns=True, exact=True)
def tokenizer_truncates(folder):
    with edit_json(folder / "tokenizer.json") as tokenizer:
        tokenizer["truncation"] = {"max_length": 64, "strategy": "LongestFirst", "stride": 0}


@in_headers(INT8, "end-tokens", "eos_token", warns=True)
def end_tokens_disagree(folder):
    for file in ("config.json", "generation_config.json"):
        with edit_json(folder / file) as config:
            config["eos_token_id"] += 1
