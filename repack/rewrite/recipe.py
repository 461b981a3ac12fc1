"""The quantization config that llm-compressor's recipe.yaml implies."""

from collections.abc import Iterator
from typing import Any

from repack.checkpoint.json_file import Json, read_file
from repack.checkpoint.store import Store
from repack.errors import CheckpointError

RECIPE = "recipe.yaml"
RECIPE_BYTES = 1 << 20
MOST_NODES = 100_000  # YAML aliases can make a small file a huge tree


def _scheme(type: str, bits: int, strategy: str, **more: object) -> Json:
    return {"type": type, "num_bits": bits, "strategy": strategy, **more}


_INT8_TOKENS = _scheme("int", 8, "token", dynamic=True)
_NVFP4 = _scheme("float", 4, "tensor_group", group_size=16)
_MXFP4 = _scheme("float", 4, "group", group_size=32)

PRESETS: dict[str, tuple[Json, Json | None]] = {
    "W4A16": (_scheme("int", 4, "group", group_size=128), None),
    "W4A16_ASYM": (_scheme("int", 4, "group", group_size=128, symmetric=False), None),
    "W8A16": (_scheme("int", 8, "channel"), None),
    "W8A8": (_scheme("int", 8, "channel"), _INT8_TOKENS),
    "INT8": (_scheme("int", 8, "channel"), _INT8_TOKENS),
    "FP8": (_scheme("float", 8, "tensor"), _scheme("float", 8, "tensor")),
    "FP8_DYNAMIC": (_scheme("float", 8, "channel"), _scheme("float", 8, "token", dynamic=True)),
    "FP8_BLOCK": (
        _scheme("float", 8, "block", block_structure=[128, 128]),
        _scheme("float", 8, "group", group_size=128, dynamic=True),
    ),
    "NVFP4": (_NVFP4, _NVFP4 | {"dynamic": "local"}),
    "NVFP4A16": (_NVFP4, None),
    "MXFP4": (_MXFP4, _MXFP4 | {"dynamic": True}),
    "MXFP4A16": (_MXFP4, None),
}
"""The weight and activation arguments of compressed-tensors' named schemes."""


def config_from_recipe(store: Store) -> Json:
    import yaml

    try:
        recipe = yaml.safe_load(read_file(store, RECIPE, RECIPE_BYTES))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise CheckpointError(f"{RECIPE}: not valid YAML: {error}") from None
    modifiers = dict(_modifiers(recipe))
    if any(word in name for name in modifiers for word in ("QuIP", "SpinQuant", "Transform")):
        raise CheckpointError(f"{RECIPE}: it applies rotations, which repack does not model")
    quantizers = [m for m in modifiers.values() if m.get("scheme") or m.get("config_groups")]
    if len(quantizers) != 1:
        raise CheckpointError(f"{RECIPE}: it has {len(quantizers)} quantizing modifiers, not one")
    modifier = quantizers[0]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "config_groups": modifier.get("config_groups") or _preset_groups(modifier),
        "ignore": modifier.get("ignore"),
        "kv_cache_scheme": modifier.get("kv_cache_scheme"),
    }


def _modifiers(recipe: object) -> Iterator[tuple[str, Json]]:
    nodes: list[tuple[Any, Any]] = [("", recipe)]
    for name, node in nodes:
        if len(nodes) > MOST_NODES:
            raise CheckpointError(f"{RECIPE}: it has more than {MOST_NODES:,} values")
        if isinstance(node, dict):
            nodes += node.items()
            if str(name).endswith("Modifier"):
                yield name, node
        elif isinstance(node, list):
            nodes += enumerate(node)


def _preset_groups(modifier: Json) -> Json:
    scheme, targets = modifier["scheme"], modifier.get("targets") or "Linear"
    presets = scheme if isinstance(scheme, dict) else {str(scheme): targets}
    groups = {}
    for name, targets in presets.items():
        if str(name).upper() not in PRESETS:
            raise CheckpointError(f"{RECIPE}: repack does not know the scheme {name!r}")
        weights, activations = PRESETS[name.upper()]
        groups[name] = {
            "targets": [targets] if isinstance(targets, str) else targets,
            "weights": weights,
            "input_activations": activations,
        }
    return groups
