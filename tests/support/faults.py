"""Damaged copies of the fixtures, and healthy ones that only look damaged.

Most follow public bug reports. The verdicts are model-labelled, for vLLM on one GPU.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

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

ATTN = "model.layers.0.self_attn"
MLP = "model.layers.0.mlp"
INDEX = "model.safetensors.index.json"
SHARD_2 = "model-00002-of-00004.safetensors"
SHARD_3 = "model-00003-of-00004.safetensors"


class Case(NamedTuple):
    name: str
    source: str
    """The fixture that it is made from."""

    expect: Literal["fail", "flag", "pass"]
    """An error; at least a warning; or no error."""

    depth: Literal["headers", "weights"]
    names: str | None
    """Text that a good message contains."""

    repair: Literal["exact", "none"]
    code: str | None
    """The rule that finds it, unless that is one of the engine's."""

    damage: Callable[[Path], None]

    def write(self, parent):
        """Make the case in a new folder under `parent`, where it may put other folders too."""
        folder = copy_checkpoint(self.source, parent / self.name)
        self.damage(folder)
        return folder


CASES: list[Case] = []


def case(source, expect, depth, names=None, repair="none", *, code=None, folder=None):
    def register(damage):
        name = folder or damage.__name__.replace("_", "-")
        CASES.append(Case(name, source, expect, depth, names, repair, code, damage))
        return damage

    return register


# The config and the tensors disagree.


@case(
    "ct-w4a16-g128-sym",
    "fail",
    "headers",
    "intermediate_size",
    "exact",
    code="config-contradicts-tensors",
)
def config_narrower_than_tensors(folder):
    """The config's intermediate_size is cut from 384 to 256 and the tensors are left alone."""
    with edit_json(folder / "config.json") as config:
        config["intermediate_size"] = 256


@case("ct-w4a16-g128-sym", "fail", "headers", "group_size", "exact", code="scheme-mismatch")
def wrong_group_size(folder):
    """The config gives a group size of 64 for scales that each cover 128 inputs."""
    with edit_scheme(folder) as scheme:
        scheme["group_size"] = 64


@case("awq-gemm-w4-g128", "fail", "headers", "qweight", "exact", code="scheme-mismatch")
def awq_labelled_gptq(folder):
    """Tensors packed the AWQ way get a GPTQ config."""
    with edit_json(folder / "config.json") as config:
        config["quantization_config"] = {
            "quant_method": "gptq",
            "bits": 4,
            "group_size": 128,
            "sym": True,
            "desc_act": False,
        }


@case("ct-w4a16-moe", "fail", "headers", "mlp.gate", "exact", code="float-module-targeted")
def router_not_ignored(folder):
    """The float router is taken off the ignore list."""
    with edit_quantization(folder) as quantization:
        quantization["ignore"].remove(f"{MLP}.gate")


@case("ct-fp8-static-tensor", "fail", "headers", "k_proj")
def fused_group_partly_float(folder):
    """k_proj is stored as float and ignored while q_proj and v_proj stay FP8."""
    make_float(folder, f"{ATTN}.k_proj")
    with edit_quantization(folder) as quantization:
        quantization["ignore"].append(f"{ATTN}.k_proj")


@case("ct-fp8-static-tensor", "fail", "headers", "down_proj", "exact", code="float-module-targeted")
def float_layer_not_ignored(folder):
    """down_proj is stored as float, without scales, but the config still targets it."""
    make_float(folder, f"{MLP}.down_proj")


@case("ct-w8a16-channel", "fail", "headers", "o_proj", "exact", code="quantized-module-ignored")
def quantized_layer_ignored(folder):
    """The packed o_proj is put on the ignore list."""
    with edit_quantization(folder) as quantization:
        quantization["ignore"].append(f"{ATTN}.o_proj")


@case("ct-w8a16-channel", "flag", "headers", "actorder", "exact", code="actorder-without-groups")
def actorder_without_groups(folder):
    """A per-channel scheme is given an activation order, which only older readers refuse."""
    with edit_scheme(folder) as scheme:
        scheme["actorder"] = "static"


@case("ct-w4a16-g128-sym", "fail", "headers", "sparsity_config", "exact")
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


@case(
    "ct-fp8-block",
    "fail",
    "headers",
    "quantization_config",
    "exact",
    code="quantization-config-missing",
)
def quantization_config_deleted(folder):
    """The quantization block is deleted from the config of an FP8 model."""
    with edit_json(folder / "config.json") as config:
        del config["quantization_config"]


# Tensors are missing, misnamed or the wrong shape.


@case("ct-w4a16-g128-sym", "fail", "headers", "language_model", "exact", code="misnamed-tensor")
def repeated_key_prefix(folder):
    """Every tensor name of a text-only model gains the component language_model, twice."""
    with edit_tensors(folder) as tensors:
        for key in list(tensors):
            renamed = key.replace("model.", "model.language_model.language_model.", 1)
            tensors[renamed] = tensors.pop(key)


@case("ct-w4a16-sharded", "fail", "headers", "layers.1.self_attn.o_proj", code="missing-tensor")
def indexed_scale_absent(folder):
    """One scale is removed from its shard and stays in the index."""
    with edit_tensors(folder, SHARD_2) as tensors:
        del tensors["model.layers.1.self_attn.o_proj.weight_scale"]


@case("ct-fp8-block", "fail", "headers", "o_proj", code="missing-tensor")
def block_scale_absent(folder):
    """The block scales of o_proj are removed."""
    drop_all(folder, "o_proj.weight_scale")


@case("ct-nvfp4", "fail", "headers", "down_proj", code="missing-tensor")
def input_scale_absent(folder):
    """The calibrated input scale of down_proj is removed."""
    drop_all(folder, "down_proj.input_global_scale")


@case("ct-w4a16-g128-asym", "fail", "headers", "up_proj", code="missing-tensor")
def zero_point_absent(folder):
    """The zero points of up_proj are removed from an asymmetric model."""
    drop_all(folder, "up_proj.weight_zero_point")


@case("gptq-v1-w4-g128", "flag", "headers", "g_idx", "exact", code="missing-group-index")
def g_idx_absent(folder):
    """Every group index is removed from a model whose groups are in their natural order."""
    drop_all(folder, ".g_idx")


@case("ct-w4a16-g128-sym", "fail", "headers", "down_proj", "exact", code="scale-layout")
def transposed_scale(folder):
    """The scales of down_proj are stored as [groups, outputs] instead of [outputs, groups]."""
    key = f"{MLP}.down_proj.weight_scale"
    with edit_tensors(folder) as tensors:
        tensors[key] = tensors[key].T


# Stored values are wrong.


@case("ct-w4a16-g128-sym", "fail", "weights", "up_proj", code="non-finite-scale")
def nan_scale(folder):
    """One group scale of up_proj is NaN."""
    with edit_tensors(folder) as tensors:
        tensors[f"{MLP}.up_proj.weight_scale"][17, 1] = np.nan


@case("ct-nvfp4", "fail", "weights", "o_proj", code="non-finite-scale")
def nan_block_scale(folder):
    """One FP8 block scale of o_proj is the NaN byte 0x7F."""
    with edit_tensors(folder) as tensors:
        tensors[f"{ATTN}.o_proj.weight_scale"].view(np.uint8)[40, 3] = 0x7F


@case("ct-fp8-static-tensor", "fail", "weights", "gate_proj", code="non-finite-weight")
def nan_fp8_weight(folder):
    """One FP8 weight of gate_proj is the NaN byte 0x7F."""
    with edit_tensors(folder) as tensors:
        tensors[f"{MLP}.gate_proj.weight"].view(np.uint8)[100, 50] = 0x7F


@case("ct-fp8-kv-cache", "fail", "weights", "k_scale", code="kv-scale")
def kv_scales_zero(folder):
    """Both KV-cache scales are zero."""
    with edit_tensors(folder) as tensors:
        tensors[f"{ATTN}.k_scale"].fill(0)
        tensors[f"{ATTN}.v_scale"].fill(0)


@case("ct-nvfp4", "flag", "weights", "up_proj", code="fused-global-scales")
def fused_global_scales_differ(folder):
    """up_proj gets a global scale 0.6 times that of gate_proj, with block scales to match."""
    with edit_tensors(folder) as tensors:
        for key in (f"{MLP}.up_proj.weight_global_scale", f"{MLP}.up_proj.weight_scale"):
            tensors[key] = (tensors[key].astype(np.float32) * 0.6).astype(tensors[key].dtype)


@case("gptq-v1-w4-g128", "flag", "weights", "qzeros", "exact", code="zero-point-version")
def v2_zeros_labelled_v1(folder):
    """Every stored zero point is 8, as in GPTQ v2, while the config still says v1."""
    with edit_tensors(folder) as tensors:
        for key in tensors:
            if key.endswith(".qzeros"):
                tensors[key].view(np.uint8).fill(0x88)


@case("gptq-v1-w4-desc-act", "fail", "weights", "down_proj", code="group-index-damaged")
def g_idx_out_of_range(folder):
    """One input of down_proj is assigned to a fourth group, and there are three."""
    with edit_tensors(folder) as tensors:
        tensors[f"{MLP}.down_proj.g_idx"][200] = 3


@case("ct-sparse24-dense", "flag", "weights", "up_proj", "exact", code="not-two-of-four")
def three_of_four_nonzero(folder):
    """One block of four in up_proj has three non-zeros although the config declares 2:4."""
    with edit_tensors(folder) as tensors:
        tensors[f"{MLP}.up_proj.weight"][33, 64:68] = 0.02, -0.03, 0.0, 0.01


@case("ct-sparse24-bitmask-bf16", "fail", "weights", "v_proj", code="bitmask-damaged")
def bitmask_extra_bit(folder):
    """The bitmask of v_proj marks one more position than there are stored values."""
    with edit_tensors(folder) as tensors:
        mask = tensors[f"{ATTN}.v_proj.bitmask"]
        mask[9, 5] |= mask[9, 5] + 1  # sets the lowest clear bit


@case("ct-marlin24-w4-g128", "fail", "weights", "gate_proj", code="marlin24-metadata")
def marlin24_bad_metadata(folder):
    """One metadata nibble of gate_proj is 0xF, which puts both kept values in one position."""
    with edit_tensors(folder) as tensors:
        tensors[f"{MLP}.gate_proj.meta"][3, 77] |= 0xF


# Files are damaged.


@case("ct-w4a16-sharded", "fail", "headers", SHARD_3, code="missing-shard")
def shard_missing(folder):
    """The third of four shards is deleted."""
    (folder / SHARD_3).unlink()


@case("ct-w4a16-sharded", "fail", "headers", SHARD_3, "exact", code="stale-index")
def index_stale(folder):
    """The third shard is renamed and the index keeps its old name."""
    (folder / SHARD_3).rename(folder / "model-00003.safetensors")


@case("ct-w4a16-sharded", "fail", "headers", f"../_outside/{SHARD_3}", code="index-leaves-folder")
def index_leaves_folder(folder):
    """The third shard is moved to a sibling folder and the index follows it with '..'."""
    (folder.parent / "_outside").mkdir()
    (folder / SHARD_3).rename(folder.parent / "_outside" / SHARD_3)
    with edit_json(folder / INDEX) as index:
        for key, file in index["weight_map"].items():
            if file == SHARD_3:
                index["weight_map"][key] = f"../_outside/{file}"


@case("ct-w4a16-sharded", "fail", "headers", SHARD_2, code="unreadable-file")
def shard_truncated(folder):
    """The second shard loses its last 1,000 bytes."""
    path = folder / SHARD_2
    path.write_bytes(path.read_bytes()[:-1000])


@case("ct-w4a16-sharded", "flag", "weights", "layers.1.mlp.down_proj", code="zero-filled")
def shard_zero_filled(folder):
    """An 8 KiB stretch inside one packed weight is zeros, as after an interrupted download."""
    with edit_tensors(folder, SHARD_3) as tensors:
        packed = tensors["model.layers.1.mlp.down_proj.weight_packed"]
        raw(packed)[3000 : 3000 + 8192] = 0


@case("awq-gemm-w4-g128", "fail", "headers", "model.safetensors", code="unreadable-file")
def lfs_pointer(folder):
    """The weight file is replaced by its Git LFS pointer."""
    path = folder / "model.safetensors"
    data = path.read_bytes()
    digest = hashlib.sha256(data).hexdigest()
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {len(data)}\n"
    path.write_bytes(pointer.encode())


@case("ct-w8a16-channel", "fail", "headers", "config.json", "exact", code="byte-order-mark")
def config_with_bom(folder):
    """config.json starts with a UTF-8 byte order mark, which transformers cannot parse."""
    path = folder / "config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())


@case("ct-w8a16-channel", "flag", "headers", "truncation", "exact", code="tokenizer-truncates")
def tokenizer_truncates(folder):
    """tokenizer.json cuts every input to 64 tokens."""
    with edit_json(folder / "tokenizer.json") as tokenizer:
        tokenizer["truncation"] = {
            "direction": "Right",
            "max_length": 64,
            "strategy": "LongestFirst",
            "stride": 0,
        }


@case("ct-w8a16-channel", "flag", "headers", "eos_token", code="end-tokens")
def end_tokens_disagree(folder):
    """Both configs stop on a token that is not the tokenizer's end token."""
    for file in ("config.json", "generation_config.json"):
        with edit_json(folder / file) as config:
            config["eos_token_id"] += 1


# Healthy look-alikes.


@case("gptq-v1-w4-g128", "pass", "weights")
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


@case("ct-w8a16-channel", "pass", "weights")
def zero_padded_channel(folder):
    """The last output channel of gate_proj and up_proj is padding: zero values, zero scale."""
    with edit_tensors(folder) as tensors:
        for module in (f"{MLP}.gate_proj", f"{MLP}.up_proj"):
            tensors[f"{module}.weight_packed"].view(np.uint8)[-1] = 0x80  # zero, offset by 128
            tensors[f"{module}.weight_scale"][-1] = 0


@case("ct-fp8-static-tensor", "pass", "headers")
def scalar_scales(folder):
    """Every per-tensor scale has shape [] instead of [1]."""
    with edit_tensors(folder) as tensors:
        for key in tensors:
            if key.endswith("_scale"):
                tensors[key] = tensors[key].reshape(())


@case("ct-w4a16-g128-sym", "pass", "headers", code="legacy-config")
def legacy_config_key(folder):
    """The quantization block is stored under its older name, compression_config."""
    with edit_json(folder / "config.json") as config:
        config["compression_config"] = config.pop("quantization_config")


@case("ct-w8a16-channel", "pass", "headers")
def config_with_crlf(folder):
    """config.json has Windows line endings."""
    path = folder / "config.json"
    path.write_bytes(b"\r\n".join(path.read_bytes().splitlines()))


@case("ct-w4a16-sharded", "pass", "headers")
def hub_cache_symlinks(folder):
    """Every file is a relative symlink to a blob outside the folder, named by its hash."""
    (folder.parent / "_blobs").mkdir()
    for path in sorted(folder.iterdir()):
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        path.replace(folder.parent / "_blobs" / digest)
        path.symlink_to(Path("..", "_blobs", digest))


@case("ct-w4a16-sharded", "pass", "headers", folder="modèle quantifié (copie 2)")
def awkward_folder_name(folder):
    """The folder's name has spaces, accents and brackets."""


@case("ct-w4a16-g128-asym", "pass", "headers")
def unrelated_files(folder):
    """The folder also holds notes, a stray binary file and a subfolder with broken JSON."""
    (folder / "README.md").write_bytes(b"# Notes\n")
    (folder / "training_args.bin").write_bytes(bytes(range(256)))
    (folder / "eval").mkdir()
    (folder / "eval" / "config.json").write_bytes(b'{"task": ')
