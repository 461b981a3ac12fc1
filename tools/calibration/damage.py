"""Kinds of damage for the probe's calibration. Each edits a copy of a real checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support.editing import edit_json, edit_tensors

LAYER = "model.layers.15."
HEAD_SIZE = 64


class Damage(NamedTuple):
    label: str
    source: str
    edit: Callable[[Path], None] | None = None
    dtype: str = "auto"


def change(ending: str, function: Callable[[np.ndarray], np.ndarray]) -> Callable[[Path], None]:
    """Apply `function` to each tensor whose name has this ending."""

    def edit(folder: Path) -> None:
        with edit_tensors(folder) as tensors:
            chosen = [name for name in tensors if name.endswith(ending)]
            assert chosen, ending
            for name in chosen:
                tensors[name] = function(tensors[name]).astype(tensors[name].dtype, order="C")

    return edit


def swap(first: str, second: str) -> Callable[[Path], None]:
    def edit(folder: Path) -> None:
        with edit_tensors(folder) as tensors:
            for name in [name for name in tensors if first in name]:
                other = name.replace(first, second)
                tensors[name], tensors[other] = tensors[other], tensors[name]

    return edit


def configure(**settings: object) -> Callable[[Path], None]:
    def edit(folder: Path) -> None:
        with edit_json(folder / "config.json") as config:
            config.update(settings)

    return edit


def rope(theta: float) -> Callable[[Path], None]:
    return configure(rope_parameters={"rope_type": "default", "rope_theta": theta})


def first_is_nan(values: np.ndarray) -> np.ndarray:
    values.flat[0] = np.nan
    return values


def codes_plus_one(words: np.ndarray) -> np.ndarray:
    pairs = words.view(np.uint8)
    low, high = (np.minimum(codes + 1, 15) for codes in (pairs & 15, pairs >> 4))
    return (low | high << 4).view(words.dtype)


def swap_nibbles(words: np.ndarray) -> np.ndarray:
    pairs = words.view(np.uint8)
    return (pairs >> 4 | pairs << 4).view(words.dtype)


def interleave_rotary_pairs(folder: Path) -> None:
    """The order of Meta's original checkpoints."""

    def interleave(weight: np.ndarray) -> np.ndarray:
        halves = weight.reshape(-1, 2, HEAD_SIZE // 2, weight.shape[1])
        return halves.swapaxes(1, 2).reshape(weight.shape)

    for projection in ("q_proj.weight", "k_proj.weight"):
        change(projection, interleave)(folder)


def zero_the_end(folder: Path) -> None:
    """As a download that was given its full size and then stopped."""
    path = folder / "model.safetensors"
    size = path.stat().st_size
    with path.open("r+b") as file:
        file.truncate(size * 9 // 10)
        file.truncate(size)


def move_scale_between_projections(folder: Path) -> None:
    """Exact in bfloat16, as smoothing a model's outliers can be."""
    change(f"{LAYER}mlp.up_proj.weight_scale", lambda scales: scales * 2.0**14)(folder)
    change(f"{LAYER}mlp.down_proj.weight_scale", lambda scales: scales * 2.0**-14)(folder)


def times(factor: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda values: values * factor


DOWN_SCALES = f"{LAYER}mlp.down_proj.weight_scale"
DAMAGE = [
    Damage("One NaN scale", "w4a16", change(DOWN_SCALES, first_is_nan)),
    Damage("One `input_scale` of 0", "fp8", change(f"{LAYER}mlp.up_proj.input_scale", times(0))),
    Damage("Every code plus one", "w4a16", change("weight_packed", codes_plus_one)),
    Damage("GPTQ v2 zero points read as v1", "gptq", change("qzeros", lambda z: z ^ np.int32(-1))),
    Damage("Nibbles in the wrong order", "w4a16", change("weight_packed", swap_nibbles)),
    Damage("Scales transposed", "w4a16", change("weight_scale", lambda s: s.T.reshape(s.shape))),
    Damage("One module's scales x100", "w4a16", change(DOWN_SCALES, times(100))),
    Damage("FP8 scales inverted", "fp8", change("weight_scale", lambda scales: 1 / scales)),
    Damage("Every `input_scale` 100x too small", "fp8", change("input_scale", times(0.01))),
    Damage("Pruned to 2:4 in one shot", "pruned-24"),
    Damage("Rounded to 2 bits", "w2a16"),
    Damage("`gate_proj` and `up_proj` swapped", "w4a16", swap("gate_proj", "up_proj")),
    Damage("Rotary pairs in Meta's order", "fp8", interleave_rotary_pairs),
    Damage(
        "Norms shifted by 1, as Gemma's", "w4a16", change("layernorm.weight", lambda norm: norm + 1)
    ),
    Damage(
        "Vocabulary shifted by one",
        "w4a16",
        change("embed_tokens.weight", lambda e: np.roll(e, 1, axis=0)),
    ),
    Damage("Last tenth of the file zeroed", "w4a16", zero_the_end),
    Damage("Attention outputs zeroed", "w4a16", change("o_proj.weight_scale", times(0))),
    Damage("`rope_theta` 100x too small", "w4a16", rope(1_000)),
    Damage("`rope_theta` 10x too small", "w4a16", rope(10_000)),
    Damage("Scale moved between projections", "w4a16", move_scale_between_projections),
    Damage("The same, `--dtype float16`", "w4a16", move_scale_between_projections, "float16"),
    Damage("Rounded to 3 bits", "w3a16"),
    Damage("GELU in place of SiLU", "fp8", configure(hidden_act="gelu")),
    Damage("One module's scales x3", "fp8", change(DOWN_SCALES, times(3))),
    Damage("One module zeroed", "fp8", change(DOWN_SCALES, times(0))),
    Damage("Two layers swapped", "fp8", swap(LAYER, "model.layers.20.")),
]
