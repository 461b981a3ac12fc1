"""Checkpoints of any family, geometry and encoding, with random values."""

import shutil
import zlib
from functools import cached_property

import numpy as np

from repack.checkpoint.json_file import dump_json
from repack.checkpoint.places import fill_places
from repack.checkpoint.tensor import numpy_dtype
from repack.checkpoint.writer import Entry, create_shards
from repack.engines.layers import NOT_LINEAR
from repack.formats.bits import pack, word_count
from repack.formats.format import companion_layout
from repack.formats.methods.detect import METHODS
from repack.formats.reading import FORMATS, full_layout
from repack.formats.spec import DENSE, Encoding, Scheme, WeightSpec
from repack.formats.weight import Weight
from repack.model.identify import identify
from repack.model.names import StoredNames
from tests.support.paths import CHECKPOINTS

FP8_TENSOR = Scheme("float", 8, "tensor")
FP8_BLOCK = Scheme("float", 8, "block", 128, 128)
FP8_GROUPS = Scheme("float", 8, "group", 128, dynamic=True)
FP8_TOKENS = Scheme("float", 8, "token", dynamic=True)
NVFP4 = Scheme("float", 4, "group", 16, global_scale=True)
_COMPANIONS = {"weight_scale_2": 1 / 12000}  # ModelOpt's global scale multiplies


def integer(bits=4, group=128, **options):
    return Scheme("int", bits, "group" if group else "channel", group, **options)


SCHEMES = {
    "dense": ("dense", DENSE),
    "w4a16": ("compressed-tensors", Encoding("pack-quantized", integer())),
    "w4a16-g64": ("compressed-tensors", Encoding("pack-quantized", integer(4, 64))),
    "w4a16-asym": ("compressed-tensors", Encoding("pack-quantized", integer(symmetric=False))),
    "w3a16": ("compressed-tensors", Encoding("pack-quantized", integer(3, 64))),
    "w8a16": ("compressed-tensors", Encoding("pack-quantized", integer(8, 0))),
    "w8a8": (
        "compressed-tensors",
        Encoding("int-quantized", integer(8, 0), Scheme("int", 8, "token", dynamic=True)),
    ),
    "ct-fp8": (
        "compressed-tensors",
        Encoding("float-quantized", FP8_TENSOR.regrouped("channel"), FP8_TOKENS),
    ),
    "ct-fp8-block": ("compressed-tensors", Encoding("float-quantized", FP8_BLOCK, FP8_GROUPS)),
    "nvfp4": ("compressed-tensors", Encoding("nvfp4-pack-quantized", NVFP4)),
    "mxfp4": (
        "compressed-tensors",
        Encoding("mxfp4-pack-quantized", Scheme("float", 4, "group", 32)),
    ),
    "gptq": ("gptq", Encoding("gptq", integer())),
    "gptq-asym": ("gptq", Encoding("gptq", integer(symmetric=False))),
    "gptq-8bit": ("gptq", Encoding("gptq", integer(8))),
    "gptq-act-order": ("gptq", Encoding("gptq", integer(act_order=True))),
    "awq": ("awq", Encoding("awq", integer(symmetric=False))),
    "fp8": ("fp8", Encoding("float-quantized", FP8_TENSOR, FP8_TENSOR)),
    "fp8-block": ("fp8", Encoding("fp8-scale-inv", FP8_BLOCK, FP8_GROUPS)),
}
"""The method and the encoding of each named scheme."""


def llama(**changes):
    """A small config. Give `model_type` and `architectures` for another family."""
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 1,
        "vocab_size": 256,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
        "bos_token_id": 188,
        "eos_token_id": 188,
        "torch_dtype": "bfloat16",
    } | changes


class RandomWeight(Weight):
    """Values of about 0.03 in size, drawn from the module's name and the range asked for."""

    def __init__(self, name, spec):
        self.spec = spec
        self.seed = zlib.crc32(name.encode())

    def random(self, *key):
        return np.random.default_rng([self.seed, *key])

    def words(self, rows, columns):
        height, width = rows.stop - rows.start, columns.stop - columns.start
        count = word_count(width, self.bits)
        raw = self.random(rows.start, columns.start).bit_generator.random_raw(height * count)
        words = raw.view(np.uint32)[: height * count].reshape(height, count)
        scheme = self.spec.encoding.weights
        if scheme is None:
            return words & 0x80FF80FF | 0x3C003C00  # bfloat16 values below 1/32
        if (scheme.type, scheme.bits) == ("float", 8):
            return words & 0xF7F7F7F7  # never NaN
        if width * self.bits % 32:
            return pack(
                self.random().integers(0, 2**self.bits, (height, width), np.uint8), self.bits
            )
        return words

    @cached_property
    def scales(self):
        scheme = self.spec.scheme
        largest = scheme.midpoint or {4: 6, 8: 240}[scheme.bits]
        size = 100 if scheme.global_scale else 0.05 / largest
        values = (self.random(1).random(self.spec.grid, np.float32) + 0.5) * size
        return values.astype(numpy_dtype(self.spec.dtype))

    @cached_property
    def zero_points(self):
        scheme = self.spec.scheme
        if scheme.symmetric:
            return None
        return self.random(2).integers(-1, 2, self.spec.grid).astype(np.uint8) + scheme.midpoint

    @cached_property
    def group_index(self):
        if not self.spec.scheme.act_order:
            return None
        columns = self.spec.shape[1]
        order = np.random.default_rng(columns).permutation(columns)
        return order // self.spec.scheme.group_size


def write_checkpoint(folder, config, scheme="w4a16", shard_bytes=5_000_000_000):
    """Write a checkpoint for `config`. `scheme` is a key of SCHEMES, or such a pair."""
    method, encoding = SCHEMES[scheme] if isinstance(scheme, str) else scheme
    architecture = identify(config, StoredNames())
    scale_dtype = {"gptq": "F16", "awq": "F16", "fp8": "F32"}.get(method, "BF16")
    scale_dtype = getattr(FORMATS[encoding.format], "scale_dtype", scale_dtype)
    specs, linears = {}, {}
    for name, slot in architecture.matrices.items():
        is_linear = slot.blueprint.module_class == "Linear" and slot.role not in NOT_LINEAR
        stored = (encoding, scale_dtype) if is_linear and encoding.weights else (DENSE, "BF16")
        if slot.role != "embedding":
            linears[name] = stored[0]
        if not (slot.role == "head" and architecture.tied):
            specs[name] = WeightSpec(slot.blueprint.matrix, *stored)
    shapes = {name: slot.blueprint.shape for name, slot in architecture.vectors.items()}

    folder.mkdir(parents=True)
    groups = [
        {f"{name}.{suffix}": Entry(*part) for suffix, part in full_layout(spec).items()}
        for name, spec in specs.items()
    ]
    groups += [{name: Entry("BF16", shape)} for name, shape in shapes.items()]
    places = create_shards(folder, groups, shard_bytes)
    for name, spec in specs.items():
        pieces = FORMATS[spec.encoding.format].encode(RandomWeight(name, spec), spec)
        for suffix in companion_layout(spec.encoding):
            pieces[suffix] = [
                np.float32([12000 if "global" in suffix else _COMPANIONS.get(suffix, 0.05)])
            ]
        fill_places((places[f"{name}.{suffix}"], tensor) for suffix, tensor in pieces.items())
    for name, shape in shapes.items():
        noise = np.random.default_rng(zlib.crc32(name.encode())).normal(0, 0.05, shape)
        values = (noise + name.endswith("weight")).astype(numpy_dtype("BF16"))
        fill_places([(places[name], [values])])

    if encoding.weights:
        config = config | {"quantization_config": METHODS[method].describe(linears, None)}
    (folder / "config.json").write_bytes(dump_json(config))
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(CHECKPOINTS / "ct-w4a16-g128-sym" / name, folder / name)
    return folder
