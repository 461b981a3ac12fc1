"""The config values that the tensors' shapes contradict, and what the shapes say in their place."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from repack.checkpoint.json_file import Json
from repack.model.architecture import Architecture
from repack.model.geometry import EXPERT_COUNT_KEYS, ROLE_AXES, Axis
from repack.model.module import Module


def measured_settings(architecture: Architecture, modules: Mapping[str, Module]) -> Json:
    """The settings that every module disagrees with, and agrees on another value for."""
    geometry, settings = architecture.geometry, architecture.settings
    lengths = _output_lengths(modules.values())
    wrong = {axis: n for axis, n in lengths.items() if n != geometry.size(axis)}
    keys: dict[Axis, str] = {
        "hidden": "hidden_size",
        "vocab": "vocab_size",
        "mlp": "intermediate_size",
    }
    if experts := architecture.family.experts:
        keys["expert"] = experts.width_key
        keys["experts"] = next((k for k in EXPERT_COUNT_KEYS if k in settings), "num_experts")
        if experts.shared == "shared_expert":
            keys["shared"] = "shared_expert_intermediate_size"
    measured = {keys[axis]: length for axis, length in wrong.items() if axis in keys}

    # A stated head size that one of q and k confirms settles the number of the other's heads.
    if settings.get("head_dim") and len(wrong.keys() & {"query", "kv"}) == 1:
        counts: dict[Axis, str] = {"query": "num_attention_heads", "kv": "num_key_value_heads"}
        for axis, key in counts.items():
            if axis in wrong and "kv" in lengths and wrong[axis] % geometry.head_dim == 0:
                measured[key] = wrong[axis] // geometry.head_dim

    layers = _stored_layers(architecture, modules)
    is_fixed = "layer_types" in settings or settings.get("num_nextn_predict_layers")
    if layers > geometry.layers and not is_fixed:
        measured["num_hidden_layers"] = layers
    return measured


def _output_lengths(modules: Iterable[Module]) -> dict[Axis, int]:
    seen = {(m.slot.role, m.spec.shape[0]) for m in modules if m.slot and m.spec}
    lengths: dict[Axis, set[int]] = defaultdict(set)
    for role, rows in seen:
        axes = ROLE_AXES[role][0]
        if len(set(axes)) == 1:
            lengths[axes[0]].add(rows // len(axes))
    return {axis: min(found) for axis, found in sorted(lengths.items()) if len(found) == 1}


def _stored_layers(architecture: Architecture, modules: Mapping[str, Module]) -> int:
    layer = re.compile(re.escape(architecture.naming.text) + r"layers\.(\d{1,4})\.")
    unlisted = (layer.match(name) for name, module in modules.items() if module.slot is None)
    return max((int(match[1]) + 1 for match in unlisted if match), default=0)
