"""The quantization config that llm-compressor's recipe.yaml implies."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from repack.checkpoint.json_file import Json, read_file
from repack.checkpoint.store import Store
from repack.engines.readers.tables import PRESETS
from repack.errors import CheckpointError

RECIPE = "recipe.yaml"
RECIPE_BYTES = 1 << 20
MOST_NODES = 100_000  # YAML aliases can make a small file a huge tree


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
        listed = [targets] if isinstance(targets, str) else targets
        groups[name] = {"targets": listed, **deepcopy(PRESETS[name.upper()])}
    return groups
