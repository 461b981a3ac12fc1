"""Damage to one module that leaves its tensors well-formed. Each edits arrays in place."""

import numpy as np

from repack.formats.reading import FORMATS

_GLOBAL_SCALES = {"weight_global_scale": -1, "weight_scale_2": 1}


def codes_of(module):
    return FORMATS[module.spec.encoding.format].main


def zero(parts, module, other, draw):
    """The codes that decode to zero: no scale gives it away."""
    scheme, codes = module.spec.encoding.weights, parts[codes_of(module)].view(np.uint8)
    if scheme and scheme.type == "int" and not scheme.symmetric:
        parts[FORMATS[module.spec.encoding.format].scale][...] = 0
    else:
        codes[...] = 0x88 if scheme and (scheme.type, scheme.bits) == ("int", 4) else 0


def swap(parts, module, other, draw):
    for suffix, array in parts.items():
        array[...], other[suffix][...] = other[suffix].copy(), array.copy()


def repeat(parts, module, other, draw):
    for suffix, array in parts.items():
        array[...] = other[suffix]


def shift_in_part(parts, module, other, draw):
    """A stretch of the codes, from a tenth to a half of them, moves by some words."""
    words = parts[codes_of(module)].reshape(-1).view(np.uint32)
    length = int(len(words) * draw.uniform(0.1, 0.5))
    stretch = words[(start := draw.integers(len(words) - length + 1)) : start + length]
    stretch[...] = np.roll(stretch, draw.integers(1, length // 2))


def replace_with_stranger(parts, module, other, draw):
    """Codes of the usual distribution that the base has nowhere, as another model's would be."""
    repeat(parts, module, other, draw)
    codes = parts[codes_of(module)]
    codes[...] = codes[draw.permutation(len(codes))]


def rescale(parts, module, other, draw):
    """By a factor from 1.25 to 4, up or down."""
    factor = np.exp(draw.uniform(np.log(1.25), np.log(4)) * draw.choice([-1, 1]))
    scale = FORMATS[module.spec.encoding.format].scale
    suffix = next(each for each in (*_GLOBAL_SCALES, scale, "weight") if each in parts)
    scaled = parts[suffix].astype(np.float32) * factor ** _GLOBAL_SCALES.get(suffix, 1)
    parts[suffix][...] = scaled.astype(parts[suffix].dtype)


DAMAGE = {
    "zeroed": zero,
    "swapped": swap,
    "repeated": repeat,
    "shifted in part": shift_in_part,
    "from another model": replace_with_stranger,
    "wrongly scaled": rescale,
}


def mapped(tensor):
    """Its bytes in the file, for writing."""
    dtype, shape = tensor.array().dtype, tensor.shape or (1,)
    return np.memmap(tensor.file.path, dtype, "r+", tensor.offset, shape)


def stored_parts(module):
    return {suffix: mapped(tensor) for suffix, tensor in module.parts.items()}
